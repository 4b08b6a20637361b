//! The inputs of matrices, rounded to int8 block by block.

use crate::blocks::BLOCK;

/// `N` blocks of activations as int8, with the sums that undo the bias of unsigned weights.
///
/// With one block, every lane of a panel reads the same. With 16, each lane has its own.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C, align(16))]
pub struct Operand<const N: usize> {
    /// Four columns at a time. No code is -128.
    pub(crate) quads: [[[i8; 4]; N]; 8],
    pub(crate) scales: [f32; N],
    /// `-NARROW_LIMIT` times the sum of the codes.
    pub(crate) offsets: [i32; N],
    /// `offsets` in four parts: by half of the block, then by even or odd pair of columns.
    pub(crate) pair_offsets: [[[i16; 2]; N]; 2],
}

/// One block of an input to a matrix.
pub type Activation = Operand<1>;

impl<const N: usize> Default for Operand<N> {
    fn default() -> Self {
        Self {
            quads: [[[0; 4]; N]; 8],
            scales: [0.0; N],
            offsets: [0; N],
            pair_offsets: [[[0; 2]; N]; 2],
        }
    }
}

impl Activation {
    #[inline(always)]
    pub(crate) fn new(codes: [i8; BLOCK], scale: f32, pair_offsets: [[i16; 2]; 2]) -> Self {
        let offset = pair_offsets.as_flattened().iter().map(|&part| i32::from(part)).sum();
        let (quads, pair_offsets) = (bytemuck::cast(codes), bytemuck::cast(pair_offsets));
        Self { quads, scales: [scale], offsets: [offset], pair_offsets }
    }

    /// The block's codes, and the scale that they share.
    #[inline]
    pub fn parts(&self) -> ([i8; BLOCK], f32) {
        (bytemuck::cast(self.quads), self.scales[0])
    }

    /// The values that the block stands for.
    #[inline]
    pub fn values(&self) -> [f32; BLOCK] {
        let (codes, scale) = self.parts();
        codes.map(|code| f32::from(code) * scale)
    }
}

/// A block whose peak is below this counts as zero, because its factor would overflow.
pub(crate) const SMALLEST_PEAK: f32 = 1e-30;

/// How the values of one block become codes, and back.
pub(crate) struct Rounding {
    /// What a code of 1 stands for.
    pub scale: f32,
    /// What a value is multiplied by before it is rounded.
    pub factor: f32,
}

impl Rounding {
    /// For a block whose largest magnitude is `peak`.
    #[inline(always)]
    pub fn for_peak(peak: f32) -> Self {
        Self { scale: peak / 127.0, factor: if peak > SMALLEST_PEAK { 127.0 / peak } else { 0.0 } }
    }
}
