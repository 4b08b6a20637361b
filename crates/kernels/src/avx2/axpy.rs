//! The batched axpy. Each 128-bit half of a register holds four lanes of a block.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::{look_up, side_of};
use crate::axpy::{Factors, STRIP, SpanSums, Terms};
use crate::blocks::{Block4, Block8, LANES, Table};
use crate::scalar::SMALLEST_PEAK;

/// For each of a half's four lanes: the sums of a strip's first four columns, and of its last.
type Dots = [[__m256i; 2]; 4];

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

/// Register `k` gets lane `k` of each half. Each of its words is one column of the four rows.
#[inline]
#[target_feature(enable = "avx2")]
fn transpose([a, b, c, d]: [__m256i; 4]) -> [__m256i; 4] {
    let low = [_mm256_unpacklo_epi8(a, b), _mm256_unpacklo_epi8(c, d)];
    let high = [_mm256_unpackhi_epi8(a, b), _mm256_unpackhi_epi8(c, d)];
    [
        _mm256_unpacklo_epi16(low[0], low[1]),
        _mm256_unpackhi_epi16(low[0], low[1]),
        _mm256_unpacklo_epi16(high[0], high[1]),
        _mm256_unpackhi_epi16(high[0], high[1]),
    ]
}

/// Register `k` has word `k` of each half in all of that half.
#[inline]
#[target_feature(enable = "avx2")]
fn spread(words: __m256i) -> [__m256i; 4] {
    [
        _mm256_shuffle_epi32::<0x00>(words),
        _mm256_shuffle_epi32::<0x55>(words),
        _mm256_shuffle_epi32::<0xaa>(words),
        _mm256_shuffle_epi32::<0xff>(words),
    ]
}

#[inline]
#[target_feature(enable = "avx2,fma")]
fn store<B>(dots: Dots, terms: &Terms<B>, side: usize, strip: usize, sums: &mut SpanSums) {
    for (k, [first, last]) in dots.into_iter().enumerate() {
        let low = _mm256_permute2x128_si256::<0x20>(first, last);
        let high = _mm256_permute2x128_si256::<0x31>(first, last);
        for (lane, dots) in [(8 * side + k, low), (8 * side + 4 + k, high)] {
            let sum = &mut sums[lane].as_chunks_mut::<STRIP>().0[strip];
            let scale = _mm256_set1_ps(terms.factors.scales[lane]);
            *sum = cast(_mm256_fmadd_ps(_mm256_cvtepi32_ps(dots), scale, cast(*sum)));
        }
    }
}

/// As in a matrix product, the sums stay in 16-bit lanes and start at minus the `table`'s bias.
#[inline]
#[target_feature(enable = "avx2,fma")]
pub(super) fn q4(table: __m256i, terms: &Terms<Block4>, strip: usize, sums: &mut SpanSums) {
    for side in 0..2 {
        let mut offsets = _mm256_setzero_si256();
        for factors in &terms.factors.codes {
            let factors = cast(factors.as_chunks::<8>().0[side]);
            let bias = _mm256_maddubs_epi16(_mm256_set1_epi8(Table::LIMIT), factors);
            offsets = _mm256_sub_epi16(offsets, bias);
        }
        let [a, b, c, d] = spread(offsets);
        let mut dots: Dots = [[a; 2], [b; 2], [c; 2], [d; 2]];
        for (&[a, b, c, d], factors) in terms.blocks.iter().zip(&terms.factors.codes) {
            let load = |block: &Block4| side_of(&block.codes[strip], side);
            let codes = transpose([load(a), load(b), load(c), load(d)]);
            let factors = spread(cast(factors.as_chunks::<8>().0[side]));
            for k in 0..4 {
                for (half, pairs) in dots[k].iter_mut().enumerate() {
                    let products = _mm256_maddubs_epi16(look_up(table, codes[k], half), factors[k]);
                    *pairs = _mm256_add_epi16(*pairs, products);
                }
            }
        }
        for pairs in dots.as_flattened_mut() {
            *pairs = _mm256_madd_epi16(*pairs, _mm256_set1_epi16(1));
        }
        store(dots, terms, side, strip, sums);
    }
}

#[inline]
#[target_feature(enable = "avx2,fma")]
pub(super) fn q8(terms: &Terms<Block8>, strip: usize, sums: &mut SpanSums) {
    for side in 0..2 {
        let mut dots: Dots = [[_mm256_setzero_si256(); 2]; 4];
        for (&[a, b, c, d], factors) in terms.blocks.iter().zip(&terms.factors.codes) {
            let factors = spread(cast(factors.as_chunks::<8>().0[side]));
            for half in 0..2 {
                let load = |block: &Block8| side_of(&block.codes[2 * strip + half], side);
                let weights = transpose([load(a), load(b), load(c), load(d)]);
                for ((dots, weights), factors) in dots.iter_mut().zip(weights).zip(factors) {
                    let signed = _mm256_sign_epi8(factors, weights);
                    let pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(weights), signed);
                    let products = _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
                    dots[half] = _mm256_add_epi32(dots[half], products);
                }
            }
        }
        store(dots, terms, side, strip, sums);
    }
}
