//! The batched axpy. Each 128-bit half of a register holds four lanes of a block.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::unpack::{load_side, signed_dots, unpack};
use crate::blocks::STRIP;
use crate::formats::{Format, NARROW_LIMIT, RowFormat, WeightRange};
use crate::isa::interface::{SpanSums, Terms};

/// For each of a half's four lanes: the sums of a strip's first four columns, and of its last.
type Dots = [[__m256i; 2]; 4];

/// One side of a plane of four rows. Register `k` gets lane `k` of each half, and each of its words
/// is one byte of the four rows.
#[inline]
#[target_feature(enable = "avx2")]
fn load_transposed<F: Format>(rows: [&F::Block; 4], plane: usize, side: usize) -> [__m256i; 4] {
    let load = |row: usize| load_side::<F>(rows[row], plane, side);
    let [a, b, c, d] = [load(0), load(1), load(2), load(3)];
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

/// As in a matrix product, the sums stay in 16-bit lanes and start at minus the weights' bias.
#[inline]
#[target_feature(enable = "avx2")]
fn narrow_dots<F: Format>(format: F, terms: &Terms<F::Block>, strip: usize, side: usize) -> Dots {
    let mut offsets = _mm256_setzero_si256();
    for factors in &terms.factors.codes {
        let factors = cast(factors.as_chunks::<8>().0[side]);
        let bias = _mm256_maddubs_epi16(_mm256_set1_epi8(NARROW_LIMIT), factors);
        offsets = _mm256_sub_epi16(offsets, bias);
    }
    let [a, b, c, d] = spread(offsets);
    let mut dots: Dots = [[a; 2], [b; 2], [c; 2], [d; 2]];
    for (&rows, factors) in terms.blocks.iter().zip(&terms.factors.codes) {
        let factors = spread(cast(factors.as_chunks::<8>().0[side]));
        let mut weights = [[_mm256_setzero_si256(); 2]; 4];
        for (k, weights) in weights.iter_mut().enumerate() {
            let load = |plane| load_transposed::<F>(rows, plane, side)[k];
            // SAFETY: this function has AVX2.
            *weights = two!(|half| unsafe { unpack(format, load, 2 * strip + half) });
        }
        for k in 0..4 {
            for (pairs, weights) in dots[k].iter_mut().zip(weights[k]) {
                *pairs = _mm256_add_epi16(*pairs, _mm256_maddubs_epi16(weights, factors[k]));
            }
        }
    }
    for pairs in dots.as_flattened_mut() {
        *pairs = _mm256_madd_epi16(*pairs, _mm256_set1_epi16(1));
    }
    dots
}

#[inline]
#[target_feature(enable = "avx2")]
fn full_dots<F: Format>(format: F, terms: &Terms<F::Block>, strip: usize, side: usize) -> Dots {
    let mut dots: Dots = [[_mm256_setzero_si256(); 2]; 4];
    for (&rows, factors) in terms.blocks.iter().zip(&terms.factors.codes) {
        let factors = spread(cast(factors.as_chunks::<8>().0[side]));
        for half in 0..2 {
            for (k, dots) in dots.iter_mut().enumerate() {
                let load = |plane| load_transposed::<F>(rows, plane, side)[k];
                // SAFETY: this function has AVX2.
                let weights = unsafe { unpack(format, load, 2 * strip + half) };
                dots[half] = _mm256_add_epi32(dots[half], signed_dots(weights, factors[k]));
            }
        }
    }
    dots
}

#[inline]
#[target_feature(enable = "avx2,fma")]
pub(super) fn add_strip<F: RowFormat>(
    format: F,
    terms: &Terms<F::Block>,
    strip: usize,
    sums: &mut SpanSums,
) {
    for side in 0..2 {
        let dots = match F::RANGE {
            WeightRange::Narrow => narrow_dots(format, terms, strip, side),
            WeightRange::Unsigned | WeightRange::Full => full_dots(format, terms, strip, side),
        };
        store(dots, terms, side, strip, sums);
    }
}
