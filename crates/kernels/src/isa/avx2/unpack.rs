//! Unpacking weights. A register holds four columns of one side of a block.

use std::arch::x86_64::*;

use bytemuck::cast;

use crate::formats::{ByteVector, Format, NARROW_LIMIT, WeightRange};

/// Only [`unpack`] makes one, so a value proves that the CPU has AVX2.
#[derive(Clone, Copy)]
struct Bytes(__m256i);

impl ByteVector for Bytes {
    #[inline(always)]
    fn bits(self, shift: u8, mask: u8) -> Self {
        let shifted = detected!(_mm256_srl_epi16(self.0, _mm_cvtsi32_si128(shift.into())));
        Self(detected!(_mm256_and_si256(shifted, _mm256_set1_epi8(mask.cast_signed()))))
    }

    #[inline(always)]
    fn or(self, other: Self) -> Self {
        Self(detected!(_mm256_or_si256(self.0, other.0)))
    }

    #[inline(always)]
    fn look_up(self, table: [i8; 16], bias: u8) -> Self {
        let table = Self(detected!(_mm256_broadcastsi128_si256(cast(table)))).plus(bias);
        Self(detected!(_mm256_shuffle_epi8(table.0, self.0)))
    }

    #[inline(always)]
    fn plus(self, bias: u8) -> Self {
        Self(detected!(_mm256_add_epi8(self.0, _mm256_set1_epi8(bias.cast_signed()))))
    }
}

/// The bytes of one side of a plane.
#[inline(always)]
pub(super) fn load_side<F: Format>(block: &F::Block, plane: usize, side: usize) -> __m256i {
    cast(F::planes(block)[plane].as_chunks::<32>().0[side])
}

/// [`Format::unpack`] for `vpmaddubsw`, whose first operand is unsigned.
///
/// Narrow weights come plus [`NARROW_LIMIT`]. Biased full ones would saturate that instruction, so
/// they stay signed, for [`signed_dots`].
///
/// # Safety
/// The CPU must have AVX2. With `target_feature`, the function could not be inlined always, and
/// `quad` has to be a constant.
#[inline(always)]
pub(super) unsafe fn unpack<F: Format>(
    format: F,
    load: impl Fn(usize) -> __m256i,
    quad: usize,
) -> __m256i {
    let bias = match F::RANGE {
        WeightRange::Narrow => NARROW_LIMIT.cast_unsigned(),
        WeightRange::Unsigned | WeightRange::Full => 0,
    };
    format
        .unpack(
            #[inline(always)]
            |plane| Bytes(load(plane)),
            quad,
            bias,
        )
        .0
}

/// The dot product of each 32-bit lane's four bytes. Each weight's sign moves to its input.
#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn signed_dots(weights: __m256i, inputs: __m256i) -> __m256i {
    let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(weights), _mm256_sign_epi8(inputs, weights));
    _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))
}
