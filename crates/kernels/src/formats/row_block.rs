//! One block of one row, unpacked: the form in which weights are written and read back.

use half::f16;

use crate::blocks::BLOCK;

/// A scale or a minimum for each half of a block: `unit * eighths[half] / 8`.
///
/// A nested layout stores one `unit` for a whole superblock of the row, so all the blocks of that
/// superblock must be given the same. Counting in eighths lets GGUF's IQ types keep their units
/// exactly, and keeps the units of small weights out of f16's subnormal range.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Factor {
    /// The value of eight eighths.
    pub unit: f16,
    /// For columns 0 to 15, and 16 to 31. [`ScaleLayout`](super::ScaleLayout) says what fits.
    pub eighths: [i8; 2],
}

impl Factor {
    /// The factor `value`, as the layouts without superblocks store it.
    #[inline]
    pub const fn whole(value: f16) -> Self {
        Self { unit: value, eighths: [8; 2] }
    }

    /// The factor of each half. The product is exact.
    #[inline]
    pub fn values(self) -> [f32; 2] {
        let eighth = self.unit.to_f32() / 8.0;
        self.eighths.map(|count| eighth * f32::from(count))
    }
}

/// The weight in a column is `scale * level(code) - minimum`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RowBlock {
    /// [`Encoding::level`](super::Encoding::level) gives the integer that each stands for.
    pub codes: [u8; BLOCK],
    /// What a level of 1 is worth.
    pub scale: Factor,
    /// Zero, unless the layout has minimums.
    pub minimum: Factor,
}

impl RowBlock {
    /// A block with one f16 scale and no minimum.
    #[inline]
    pub fn scaled(scale: f16, codes: [u8; BLOCK]) -> Self {
        Self { codes, scale: Factor::whole(scale), minimum: Factor::default() }
    }
}
