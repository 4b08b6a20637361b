//! However a GGUF header is mangled, reading it neither panics nor allocates what it claims.

use std::alloc::System;
use std::path::Path;

use pi2_convert::{Origin, Weights, project};
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

const NAME: &str = "model.gguf";
const DATA_BYTES: usize = 4096;
/// Sizes at the parser's limits, and where arithmetic overflows.
const EXTREMES: [u64; 10] =
    [0, 1, 255, 1 << 16, 1 << 22, 1 << 24, 90 << 20, u32::MAX as u64, 1 << 63, u64::MAX];

#[derive(Default)]
struct Header {
    bytes: Vec<u8>,
    /// Where each number lies, and its size.
    numbers: Vec<std::ops::Range<usize>>,
}

impl Header {
    fn number(&mut self, value: u64, bytes: usize) -> &mut Self {
        self.numbers.push(self.bytes.len()..self.bytes.len() + bytes);
        self.bytes.extend(&value.to_le_bytes()[..bytes]);
        self
    }

    fn string(&mut self, text: &str) -> &mut Self {
        self.number(text.len() as u64, 8).bytes.extend(text.as_bytes());
        self
    }

    /// A key, and the number of its value's type.
    fn key(&mut self, key: &str, value_type: u64) -> &mut Self {
        self.string(key).number(value_type, 4)
    }

    /// A mixture of experts with a list of each kind, and a few of its tensors.
    fn new(architecture: &str) -> Self {
        let sizes = [
            ("embedding_length", 32),
            ("block_count", 2),
            ("attention.head_count", 2),
            ("feed_forward_length", 32),
            ("expert_count", 2),
            ("expert_used_count", 1),
        ];
        let tensors: [(&str, &[u64], u64); 4] = [
            ("token_embd.weight", &[32, 3], 8),
            ("rope_freqs.weight", &[8], 0),
            ("blk.0.attn_qkv.weight", &[32, 96], 2),
            ("blk.0.ffn_down_exps.weight", &[32, 32, 2], 39),
        ];
        let mut header = Self { bytes: b"GGUF".into(), numbers: Vec::new() };
        header.number(3, 4).number(tensors.len() as u64, 8).number(sizes.len() as u64 + 6, 8);
        header.key("general.architecture", 8).string(architecture);
        header.key("general.alignment", 11).number(32, 8);
        for (key, size) in sizes {
            header.key(&format!("{architecture}.{key}"), 4).number(size, 4);
        }
        header.key("tokenizer.ggml.model", 8).string("llama");
        header.key("tokenizer.ggml.bos_token_id", 11).number(1, 8);
        header.key("tokenizer.ggml.tokens", 9).number(8, 4).number(3, 8);
        header.string("<unk>").string("<s>").string("a");
        header.key("tokenizer.ggml.token_type", 9).number(5, 4).number(3, 8);
        header.number(2, 4).number(3, 4).number(1, 4);
        for (name, shape, gguf_type) in tensors {
            header.string(name).number(shape.len() as u64, 4);
            for &size in shape {
                header.number(size, 8);
            }
            header.number(gguf_type, 4).number(0, 8);
        }
        header
    }

    /// The whole file. Its data are sound both as floats and as blocks.
    fn file(&self) -> Vec<u8> {
        [&self.bytes[..], &[0x3f; DATA_BYTES]].concat()
    }

    fn mangled_file(&self, draw: &mut impl FnMut(usize) -> usize) -> Vec<u8> {
        let mut file = self.file();
        for _ in 0..=draw(3) {
            let number = self.numbers[draw(self.numbers.len())].clone();
            match draw(3) {
                0 => file[draw(self.bytes.len())] ^= 1 << draw(8),
                1 => file[number.start] = draw(48) as u8,
                _ => {
                    let extreme = EXTREMES[draw(EXTREMES.len())].to_le_bytes();
                    file[number.clone()].copy_from_slice(&extreme[..number.len()]);
                }
            }
        }
        if draw(8) == 0 {
            file.truncate(draw(self.bytes.len() + 64));
        }
        file
    }
}

/// The error, if there is one, and all the bytes that were allocated on the way.
fn read(folder: &Path, file: &[u8]) -> (Option<String>, usize) {
    let (path, parts) = (folder.join(NAME), [NAME.to_owned()]);
    std::fs::write(&path, file).unwrap();
    let (origin, region) =
        (Origin { gguf_parts: &parts, ..Origin::folder(&path) }, Region::new(ALLOCATOR));
    let error = project(&origin, "model", Weights::Q8).err().map(|error| error.to_string());
    (error, region.change().bytes_allocated)
}

/// This is the file's only test, because the allocator counts for all threads.
#[test]
fn a_mangled_header_is_read_or_refused_in_little_memory() {
    let (folder, mut state) = (tempfile::tempdir().unwrap(), 1u64);
    let mut draw = |bound: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) as usize % bound
    };

    // An unknown architecture ends the work once the header is parsed.
    let header = Header::new("unheard-of");
    assert!(read(folder.path(), &header.file()).0.unwrap().contains("'unheard-of'"));
    for _ in 0..3000 {
        let (error, allocated) = read(folder.path(), &header.mangled_file(&mut draw));
        assert!(error.as_ref().is_some_and(|error| error.contains(NAME)), "{error:?}");
        assert!(allocated < 16 * header.file().len(), "{allocated} bytes for {error:?}");
    }

    let header = Header::new("llama");
    assert_eq!(read(folder.path(), &header.file()).0, None);
    let errors = (0..3000).filter_map(|_| read(folder.path(), &header.mangled_file(&mut draw)).0);
    assert!((1500..3000).contains(&errors.count()));
}
