//! What a weight format tells the kernels, and the byte operations that it may use to do so.

use half::f16;

use crate::blocks::{BLOCK, LANES, Plane};

/// The largest magnitude of a [`WeightRange::Narrow`] weight. Eight products with int8 then fit a
/// 16-bit lane (8 * 32 * 127 = 32512), which saves AVX2 and plain NEON half of their instructions.
pub(crate) const NARROW_LIMIT: i8 = 32;

/// How large a format's integer weights can be.
#[derive(Clone, Copy)]
pub(crate) enum WeightRange {
    /// Within ±[`NARROW_LIMIT`].
    Narrow,
    /// Any int8.
    Full,
}

/// What turns a block's integer weights into real ones.
///
/// Every kernel takes this apart exhaustively, so the compiler lists those that a new variant
/// concerns. An input already has the sums of its codes, by block and by half, that a minimum
/// would multiply.
pub(crate) enum Scales<'a> {
    /// One factor for all the columns of each row.
    PerRow(&'a [f16; LANES]),
}

/// A SIMD register of any width, as separate bytes.
///
/// No operation moves data from one byte to another. So a format's one `unpack` serves every
/// register width, and also planes whose bytes the axpy has transposed.
pub(crate) trait ByteVector: Copy {
    /// Bits 0 to 3 of each byte.
    fn low_nibbles(self) -> Self;
    /// Bits 4 to 7 of each byte, shifted down.
    fn high_nibbles(self) -> Self;
    /// `table[byte] + bias` for each byte, which must be below 16.
    fn look_up(self, table: [i8; 16], bias: u8) -> Self;
    /// `byte + bias` for each byte, wrapping.
    fn plus(self, bias: u8) -> Self;
}

/// A way of storing blocks of 16 rows by 32 columns. The value holds what all the blocks share.
///
/// Mark `scales`, `planes` and `unpack` as `#[inline(always)]`: only code that is inlined into a
/// kernel is built with its instruction set.
pub(crate) trait Format: Copy {
    type Block: bytemuck::Pod;
    const RANGE: WeightRange;

    fn scales(block: &Self::Block) -> Scales<'_>;
    fn planes(block: &Self::Block) -> &[Plane];

    /// The weights of the four columns from `8 * strip + 4 * half`, each plus `bias`, wrapping.
    ///
    /// `load(n)` gives plane `n`, for as many rows as a register holds. The bias is for x86, which
    /// multiplies unsigned bytes by signed ones.
    fn unpack<V: ByteVector>(
        self,
        load: impl Fn(usize) -> V,
        strip: usize,
        half: usize,
        bias: u8,
    ) -> V;

    /// The weights of one row, in plain code. It is the reference that `unpack` is tested against.
    fn row(self, block: &Self::Block, row: usize) -> [i8; BLOCK];
    /// Stores the scale and the codes of one row.
    fn set_row(self, block: &mut Self::Block, row: usize, scale: f16, codes: &[i8; BLOCK]);

    fn block_bytes(self) -> usize {
        size_of::<Self::Block>()
    }
}
