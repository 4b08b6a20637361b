//! Every reader returns exactly the bytes asked for, or an error.

use std::io::{ErrorKind, Write};
use std::sync::Arc;

use pi2_platform::Arena;
use pi2_platform::flash::{FlashFile, Reader, ReaderKind, ReaderOptions, Span};

const LENGTH: usize = (9 << 20) + 123;

#[test]
fn spans_of_any_shape() {
    let contents: Vec<u8> = (0..LENGTH).map(|i| (i ^ i >> 9 ^ i >> 17) as u8).collect();
    let mut temporary = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    temporary.write_all(&contents).unwrap();
    let spans =
        [(0, 1), (4095, 2), (70_001, 300_000), (1, LENGTH - 1), (LENGTH - 5, 5), (LENGTH - 5, 6)];
    let spans = spans.map(|(offset, bytes)| Span { offset: offset as u64, bytes });

    for open in [FlashFile::open, FlashFile::open_buffered] {
        let file = Arc::new(open(temporary.path()).unwrap());
        let plain = |kind| ReaderOptions { kind, ..ReaderOptions::default() };
        let planned =
            |kind| ReaderOptions { core: Some(0), request_bytes: Some(100_000), ..plain(kind) };
        let options =
            [ReaderKind::Auto, ReaderKind::Pread].map(|kind| [plain(kind), planned(kind)]);
        let readers = options.into_iter().flatten().map(|o| Reader::new(&file, o).unwrap());
        for mut reader in readers.chain([Reader::inline(&file)]) {
            let mut arena = Arena::new(2 * LENGTH, file.alignment()).unwrap();
            for (tag, &span) in spans.iter().enumerate() {
                reader.start(tag, span, arena.take(file.buffer_bytes(span)));
            }
            for _ in spans {
                let done = reader.wait().unwrap();
                let Span { offset, bytes } = spans[done.tag];
                match contents[offset as usize..].get(..bytes) {
                    Some(expected) => {
                        assert!(done.result.is_ok() && done.buffer.filled() == expected)
                    }
                    None => assert_eq!(done.result.unwrap_err().kind(), ErrorKind::UnexpectedEof),
                }
            }
            assert_eq!(reader.in_flight(), 0);
        }
    }
}
