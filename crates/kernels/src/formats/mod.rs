//! The ways in which a block of weights is stored. No format names an instruction set.
//!
//! A new format is one file that implements [`Format`], and a variant of [`Encoding`].
//!
//! | what sets the format apart | where that goes |
//! |---|---|
//! | The width of a code | The planes of its block, which [`Format::unpack`] shifts and masks |
//! | A table | A field of the format, for [`ByteVector::look_up`] |
//! | The size of its weights | [`Format::RANGE`], by which each instruction set picks a multiply |
//! | A smaller scale group, or a minimum | A variant of [`Scales`], shared by all such formats |

mod encoding;
mod format;
mod q4;
mod q8;

pub use encoding::Encoding;
pub(crate) use encoding::with_format;
pub(crate) use format::{ByteVector, Format, NARROW_LIMIT, Scales, WeightRange};
pub use q4::Table;
pub(crate) use q8::Int8;
