//! GEMV and GEMM.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::unpack::{load_side, signed_dots, unpack};
use crate::activation::Operand;
use crate::formats::{Format, Scales, WeightRange};
use crate::isa::interface::{Panel, Sums};

#[inline]
#[target_feature(enable = "sse")]
pub(super) fn prefetch<B>(block: &B, distance: isize) {
    let ahead = std::ptr::from_ref(block).cast::<i8>().wrapping_offset(distance);
    for line in 0..size_of::<B>().div_ceil(64) {
        _mm_prefetch::<_MM_HINT_T0>(ahead.wrapping_add(64 * line));
    }
}

/// A word of an operand for each lane of a side: the one word, or the side's eight of sixteen.
#[inline]
#[target_feature(enable = "avx2")]
fn spread<T: bytemuck::Pod, const N: usize>(words: &[T; N], side: usize) -> __m256i {
    if N == 1 { _mm256_set1_epi32(cast(words[0])) } else { cast(words.as_chunks::<8>().0[side]) }
}

/// The weights of 16 columns of one side, four columns to a register.
type HalfBlock = [__m256i; 4];

/// Columns `16 * half..16 * half + 16` of one side of a block.
#[inline]
#[target_feature(enable = "avx2")]
fn unpack_half<F: Format>(format: F, block: &F::Block, side: usize, half: usize) -> HalfBlock {
    let load = |plane| load_side::<F>(block, plane, side);
    let [first, second] = [2 * half, 2 * half + 1];
    [
        unpack(format, load, first, 0),
        unpack(format, load, first, 1),
        unpack(format, load, second, 0),
        unpack(format, load, second, 1),
    ]
}

/// For each row of a side, the dot product of `weights` with their 16 columns of `input`.
#[inline]
#[target_feature(enable = "avx2")]
fn half_dots<F: Format, const N: usize>(
    weights: HalfBlock,
    input: &Operand<N>,
    side: usize,
    half: usize,
) -> __m256i {
    let columns = weights.into_iter().zip(&input.quads.as_chunks::<4>().0[half]);
    match F::RANGE {
        // The 16-bit sums may wrap on the way, but the input's offset takes the weights' bias out
        // again, and what is left fits.
        WeightRange::Narrow => {
            let mut pairs = spread(&input.pair_offsets[half], side);
            for (weights, quads) in columns {
                pairs = _mm256_add_epi16(pairs, _mm256_maddubs_epi16(weights, spread(quads, side)));
            }
            _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))
        }
        WeightRange::Full => {
            let mut dots = _mm256_setzero_si256();
            for (weights, quads) in columns {
                dots = _mm256_add_epi32(dots, signed_dots(weights, spread(quads, side)));
            }
            dots
        }
    }
}

#[inline]
#[target_feature(enable = "avx2,f16c")]
fn side_scales<F: Format>(block: &F::Block, side: usize) -> __m256 {
    let Scales::PerRow(scales) = F::scales(block);
    _mm256_cvtph_ps(cast(scales.as_chunks::<8>().0[side]))
}

/// `sum` plus `dots` times the scales of the weights and of `input`.
#[inline]
#[target_feature(enable = "avx2,fma")]
fn add_scaled<const N: usize>(
    dots: __m256i,
    scales: __m256,
    input: &Operand<N>,
    side: usize,
    sum: __m256,
) -> __m256 {
    let scales = _mm256_mul_ps(scales, _mm256_castsi256_ps(spread(&input.scales, side)));
    _mm256_fmadd_ps(_mm256_cvtepi32_ps(dots), scales, sum)
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn gemv<F: Format, const N: usize>(
    format: F,
    panel: Panel<F::Block>,
    input: &[Operand<N>],
) -> Sums {
    let mut sums = [_mm256_setzero_ps(); 2];
    for (block, input) in panel.blocks.iter().zip(input) {
        prefetch(block, panel.ahead);
        // Both sides use half of the input before the other half is loaded. All of it at once
        // would not fit the 16 registers.
        let mut dots = [_mm256_setzero_si256(); 2];
        for half in 0..2 {
            for (side, dots) in dots.iter_mut().enumerate() {
                let weights = unpack_half(format, block, side, half);
                *dots = _mm256_add_epi32(*dots, half_dots::<F, N>(weights, input, side, half));
            }
        }
        for (side, sum) in sums.iter_mut().enumerate() {
            *sum = add_scaled(dots[side], side_scales::<F>(block, side), input, side, *sum);
        }
    }
    Sums(cast(sums))
}

/// Unpacks each side of a block into registers once, and streams the inputs past it.
#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn gemm<F: Format, const N: usize>(
    format: F,
    panel: Panel<F::Block>,
    inputs: &[&[Operand<N>]],
    sums: &mut [Sums],
) {
    for (index, block) in panel.blocks.iter().enumerate() {
        prefetch(block, panel.ahead);
        for side in 0..2 {
            let front = unpack_half(format, block, side, 0);
            let back = unpack_half(format, block, side, 1);
            let scales = side_scales::<F>(block, side);
            for (input, sums) in inputs.iter().zip(&mut *sums) {
                // SAFETY: `dispatch.rs` checked that each input is as long as the panel.
                let input = unsafe { input.get_unchecked(index) };
                let sum = &mut sums.0.as_chunks_mut::<8>().0[side];
                let dots = _mm256_add_epi32(
                    half_dots::<F, N>(front, input, side, 0),
                    half_dots::<F, N>(back, input, side, 1),
                );
                *sum = cast(add_scaled(dots, scales, input, side, cast(*sum)));
            }
        }
    }
}
