//! The `.pi2` file: a preamble, sections of data, and a JSON header that locates them.
//!
//! `docs/format.md` specifies it.

mod ffn;
mod file;
mod header;
mod preamble;
mod sections;
mod validate;

pub use ffn::*;
pub use file::ModelFile;
pub(crate) use file::Scanner;
pub use header::*;
pub use preamble::{Preamble, VERSION};
pub use sections::Part;

/// Sections start at multiples of this. It wastes no bandwidth on most disks; the reader copes
/// with larger blocks by reading a margin.
pub const SECTION_ALIGNMENT: u64 = 4096;

/// The largest header, which is parsed in memory.
pub const MAX_HEADER_BYTES: usize = 32 << 20;
/// The largest tokenizer, which is parsed in memory.
pub const MAX_TOKENIZER_BYTES: usize = 64 << 20;

#[cfg(target_endian = "big")]
compile_error!("model files are little-endian, and are used in place");
