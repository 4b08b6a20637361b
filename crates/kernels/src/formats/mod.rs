//! The ways in which a block of weights is stored. No format names an instruction set.
//!
//! A format is a choice on three axes, and every kernel is generic over all three:
//!
//! | axis | choices | file |
//! |---|---|---|
//! | The width of a code | 2, 3, 4, 5, 6 or 8 bits | `packing.rs` |
//! | The integer that a code stands for, its *level* | Itself, centered, or from a table | `levels.rs` |
//! | How levels become weights | A scale for 32 or 16 columns, with or without a minimum | `scales.rs`, `storage.rs` |
//!
//! `encoding.rs` lists the combinations that are compiled. A new one is a line there.

mod encoding;
mod format;
mod levels;
mod packing;
mod row_block;
mod scales;
pub(crate) mod storage;
mod vectors;

pub use encoding::Encoding;
pub(crate) use encoding::{with_format, with_row_format};
pub(crate) use format::{Format, Packed, RowFormat, Superblock};
pub(crate) use levels::{Centered, Int8, NarrowTable, Unsigned, WeightRange, WideTable};
pub use levels::{NARROW_LIMIT, Table};
pub use row_block::{Factor, RowBlock};
pub use scales::ScaleLayout;
pub(crate) use scales::{BlockProducts, BlockScales};
pub(crate) use vectors::{ByteVector, FloatVector, Lanes};
