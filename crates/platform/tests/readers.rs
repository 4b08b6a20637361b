//! Every reader returns exactly the bytes asked for, or an error.

use std::io::{ErrorKind, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use pi2_platform::Arena;
use pi2_platform::flash::{FlashFile, QUEUE_DEPTH, Reader, ReaderKind, ReaderOptions, Span};
use tempfile::NamedTempFile;

const LENGTH: usize = (9 << 20) + 123;

fn sample() -> (NamedTempFile, Vec<u8>) {
    let contents: Vec<u8> = (0..LENGTH).map(|i| (i ^ i >> 9 ^ i >> 17) as u8).collect();
    let mut temporary = NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    temporary.write_all(&contents).unwrap();
    (temporary, contents)
}

fn plain(kind: ReaderKind) -> ReaderOptions<'static> {
    ReaderOptions { kind, ..ReaderOptions::default() }
}

/// Each reader that this system allows, without an I/O core and with one.
fn readers(file: &Arc<FlashFile>) -> Vec<Reader> {
    let mut readers = vec![Reader::inline(file)];
    for kind in [ReaderKind::Auto, ReaderKind::IoUring, ReaderKind::Aio, ReaderKind::Pread] {
        let planned = ReaderOptions { core: Some(0), request_bytes: Some(100_000), ..plain(kind) };
        for options in [plain(kind), planned] {
            match Reader::new(file, options) {
                Ok(reader) => readers.push(reader),
                Err(error) => {
                    assert!(matches!(kind, ReaderKind::IoUring | ReaderKind::Aio), "{error}");
                    eprintln!("{kind:?} is not tested: {error}");
                }
            }
        }
    }
    readers
}

#[test]
fn spans_of_any_shape() {
    let (temporary, contents) = sample();
    let spans =
        [(0, 1), (4095, 2), (70_001, 300_000), (1, LENGTH - 1), (LENGTH - 5, 5), (LENGTH - 5, 6)];
    let spans = spans.map(|(offset, bytes)| Span { offset: offset as u64, bytes });

    for open in [FlashFile::open, FlashFile::open_buffered] {
        let file = Arc::new(open(temporary.path()).unwrap());
        for mut reader in readers(&file) {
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

/// There are enough reads to go round a completion ring several times. The reader is then dropped
/// with its queue full.
#[test]
fn a_queue_that_is_kept_full() {
    let (temporary, contents) = sample();
    let file = Arc::new(FlashFile::open(temporary.path()).unwrap());
    let span = |tag: usize| Span { offset: (tag * 70_001 % (LENGTH - 5000)) as u64, bytes: 5000 };
    let buffer_bytes = 5000usize.next_multiple_of(file.alignment()) + file.alignment();
    for mut reader in readers(&file) {
        let mut arena = Arena::new(QUEUE_DEPTH * buffer_bytes, file.alignment()).unwrap();
        (0..QUEUE_DEPTH).for_each(|tag| reader.start(tag, span(tag), arena.take(buffer_bytes)));
        let deadline = Instant::now() + Duration::from_secs(60);
        for tag in QUEUE_DEPTH..2000 {
            // Taking a result without waiting and waiting for one are different paths.
            let patience = Duration::from_millis(tag as u64 % 2);
            let done = loop {
                assert!(Instant::now() < deadline, "{} has lost a read", reader.name());
                if let Some(done) = reader.poll(patience).unwrap() {
                    break done;
                }
            };
            let Span { offset, bytes } = span(done.tag);
            done.result.unwrap();
            assert!(done.buffer.filled() == &contents[offset as usize..][..bytes]);
            reader.start(tag, span(tag), done.buffer);
        }
    }
}

#[test]
fn auto_takes_the_first_reader_that_works() {
    let (temporary, _) = sample();
    let file = Arc::new(FlashFile::open(temporary.path()).unwrap());
    let name = |kind| Reader::new(&file, plain(kind)).ok().map(|reader| reader.name());
    let first = [ReaderKind::IoUring, ReaderKind::Aio].into_iter().find_map(name);
    assert_eq!(name(ReaderKind::Auto), first.filter(|_| file.is_direct()).or(Some("pread")));
}

#[test]
fn buffered_reads_never_use_aio() {
    let (temporary, _) = sample();
    let file = Arc::new(FlashFile::open_buffered(temporary.path()).unwrap());
    assert!(Reader::new(&file, plain(ReaderKind::Aio)).is_err());
    assert_eq!(Reader::new(&file, plain(ReaderKind::Auto)).unwrap().name(), "pread");
}
