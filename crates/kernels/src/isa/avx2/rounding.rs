//! Rounding floats to int8.

use std::arch::x86_64::*;

use bytemuck::cast;

use crate::activation::{Activation, Rounding, SMALLEST_PEAK};
use crate::blocks::{BLOCK, LANES};
use crate::formats::NARROW_LIMIT;
use crate::isa::interface::Factors;

#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn quantize(values: &[f32; BLOCK]) -> Activation {
    let values: [__m256; 4] = cast(*values);
    let mut peak = _mm256_setzero_si256();
    for values in values {
        let magnitudes = _mm256_andnot_ps(_mm256_set1_ps(-0.0), values);
        peak = _mm256_max_epi32(peak, _mm256_castps_si256(magnitudes));
    }
    let peak = cast::<_, [u32; 8]>(peak).into_iter().fold(0, u32::max);
    let Rounding { scale, factor } = Rounding::for_peak(f32::from_bits(peak));

    let round = |i: usize| _mm256_cvtps_epi32(_mm256_mul_ps(values[i], _mm256_set1_ps(factor)));
    let words = [_mm256_packs_epi32(round(0), round(1)), _mm256_packs_epi32(round(2), round(3))];
    // Packing works within 128-bit halves, which shuffles the groups of four.
    let order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    let codes = _mm256_permutevar8x32_epi32(_mm256_packs_epi16(words[0], words[1]), order);
    let codes = _mm256_max_epi8(codes, _mm256_set1_epi8(-127));

    let pairs = _mm256_maddubs_epi16(_mm256_set1_epi8(NARROW_LIMIT), codes);
    let pairs = _mm256_add_epi16(pairs, _mm256_shuffle_epi32::<0b01_00_11_10>(pairs));
    let pairs = _mm256_add_epi16(pairs, _mm256_shuffle_epi32::<0b10_11_00_01>(pairs));
    let pairs: [[i16; 2]; 8] = cast(_mm256_sub_epi16(_mm256_setzero_si256(), pairs));
    Activation::new(cast(codes), scale, [pairs[0], pairs[4]])
}

#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn quantize_lanes(rows: &[[[f32; LANES]; 4]]) -> Factors {
    let mut factors = Factors::default();
    for side in 0..2 {
        let load = |row: &[f32; LANES]| -> __m256 { cast(row.as_chunks::<8>().0[side]) };
        let mut peaks = _mm256_setzero_si256();
        for row in rows.as_flattened() {
            peaks =
                _mm256_max_epi32(peaks, cast(_mm256_andnot_ps(_mm256_set1_ps(-0.0), load(row))));
        }
        let (peaks, top) = (cast(peaks), _mm256_set1_ps(127.0));
        factors.scales.as_chunks_mut::<8>().0[side] = cast(_mm256_div_ps(peaks, top));
        let counts = _mm256_cmp_ps::<_CMP_GT_OQ>(peaks, _mm256_set1_ps(SMALLEST_PEAK));
        let inverses = _mm256_and_ps(counts, _mm256_div_ps(top, peaks));
        for (codes, four) in factors.codes.iter_mut().zip(rows) {
            let round = |r: usize| _mm256_cvtps_epi32(_mm256_mul_ps(load(&four[r]), inverses));
            let by_row = _mm256_packs_epi16(
                _mm256_packs_epi32(round(0), round(1)),
                _mm256_packs_epi32(round(2), round(3)),
            );
            const BY_LANE: [i8; 16] = [0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15];
            codes.as_chunks_mut::<8>().0[side] =
                cast(_mm256_shuffle_epi8(by_row, cast([BY_LANE; 2])));
        }
    }
    factors
}
