//! The operations on registers that formats are written in.

use half::f16;

use crate::blocks::LANES;

/// A SIMD register of any width, as separate bytes.
///
/// No operation moves data from one byte to another. So a format's one `unpack` serves every
/// register width, and also planes whose bytes the axpy has transposed.
pub(crate) trait ByteVector: Copy {
    /// `(byte >> shift) & mask` for each byte. `mask` must not reach the bits that are shifted in.
    fn bits(self, shift: u8, mask: u8) -> Self;
    fn or(self, other: Self) -> Self;
    /// `table[byte] + bias` for each byte, which must be below 16.
    fn look_up(self, table: [i8; 16], bias: u8) -> Self;
    /// `byte + bias` for each byte, wrapping.
    fn plus(self, bias: u8) -> Self;
}

/// A register of any width, with one float for each of some rows.
pub(crate) trait FloatVector: Copy {
    fn times(self, factor: Self) -> Self;
    /// `self * factor + sum`, rounded once.
    fn times_plus(self, factor: Self, sum: Self) -> Self;
}

impl FloatVector for f32 {
    #[inline(always)]
    fn times(self, factor: Self) -> Self {
        self * factor
    }

    #[inline(always)]
    fn times_plus(self, factor: Self, sum: Self) -> Self {
        self.mul_add(factor, sum)
    }
}

/// The part of an instruction set that widens stored scales, for all the rows of a panel.
pub(crate) trait Lanes: Copy {
    /// 16 floats, in however many registers that takes.
    type Vector: Copy;

    fn splat(self, value: f32) -> Self::Vector;
    fn load_f16(self, values: &[f16; LANES]) -> Self::Vector;
    fn load_i8(self, values: &[i8; LANES]) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
}
