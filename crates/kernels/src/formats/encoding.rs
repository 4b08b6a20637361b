//! The choice of a format at run time.

use super::format::Format;
use super::q4::Table;
use crate::blocks::{BLOCK, LANES};

/// How a matrix stores its weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// 4.5 bits a weight: a code into the table, times the block's scale.
    Q4(Table),
    /// 8.5 bits a weight: an int8, times the block's scale.
    Q8,
}

/// Evaluates `$body` with `$format` bound to the encoding's [`Format`].
macro_rules! with_format {
    ($encoding:expr, $format:ident => $body:expr) => {
        match $encoding {
            $crate::formats::Encoding::Q4($format) => $body,
            $crate::formats::Encoding::Q8 => {
                let $format = $crate::formats::Int8;
                $body
            }
        }
    };
}
pub(crate) use with_format;

impl Encoding {
    /// The size of a matrix whose dimensions are already padded.
    #[inline]
    pub fn bytes(self, rows: usize, columns: usize) -> usize {
        rows / LANES * (columns / BLOCK) * with_format!(self, format => format.block_bytes())
    }
}
