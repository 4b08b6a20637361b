//! GEMV, GEMM and the batched axpy, for any way of multiplying bytes.
//!
//! # Safety
//! Every function here needs the CPU features that its `D` does.

use std::arch::aarch64::*;

use bytemuck::cast;

use super::dots::Dots;
use super::instructions::prefetch;
use super::unpack::{quarter_of, side_scales, unpack_strip, unpack_transposed};
use crate::activation::Operand;
use crate::blocks::STRIP;
use crate::formats::Format;
use crate::isa::interface::{Panel, SpanSums, Sums, Terms};

/// A quarter of a block in registers, by strip.
type Unpacked = [[int8x16_t; 2]; 4];

/// `sum` plus one quarter of a block times an input.
#[inline(always)]
unsafe fn accumulate<D: Dots, const N: usize>(
    weights: &Unpacked,
    scales: float32x4_t,
    input: &Operand<N>,
    quarter: usize,
    sum: float32x4_t,
) -> float32x4_t {
    let mut dots = D::zero();
    // SAFETY: NEON is part of the target, and the caller vouches for the rest.
    unsafe {
        let scales = if N == 1 {
            for (half, [[a, b], [c, d]]) in weights.as_chunks().0.iter().copied().enumerate() {
                let quads = quarter_of(input.quads.as_flattened(), half);
                dots = dots.add_lane::<0>(a, quads).add_lane::<1>(b, quads);
                dots = dots.add_lane::<2>(c, quads).add_lane::<3>(d, quads);
            }
            vmulq_n_f32(scales, input.scales[0])
        } else {
            for (&weights, quads) in weights.as_flattened().iter().zip(&input.quads) {
                dots = dots.add(weights, quarter_of(quads, quarter));
            }
            vmulq_f32(scales, cast(quarter_of(&input.scales, quarter)))
        };
        vfmaq_f32(sum, vcvtq_f32_s32(dots.total()), scales)
    }
}

#[inline(always)]
pub(super) unsafe fn gemv<D: Dots, F: Format, const N: usize>(
    format: F,
    panel: Panel<F::Block>,
    input: &[Operand<N>],
) -> Sums {
    let mut sums: [float32x4_t; 4] = cast([0.0f32; 16]);
    for (block, input) in panel.blocks.iter().zip(input) {
        prefetch(block, panel.ahead);
        sums = four!(|quarter| {
            let weights = four!(|strip| unpack_strip(format, block, strip, quarter));
            let scales = side_scales::<F>(block, quarter / 2)[quarter % 2];
            // SAFETY: the caller vouches for the features.
            unsafe { accumulate::<D, N>(&weights, scales, input, quarter, sums[quarter]) }
        });
    }
    Sums(cast(sums))
}

/// Unpacks each side of a block into 16 registers once, and streams the inputs past it.
#[inline(always)]
pub(super) unsafe fn gemm<D: Dots, F: Format, const N: usize>(
    format: F,
    panel: Panel<F::Block>,
    inputs: &[&[Operand<N>]],
    sums: &mut [Sums],
) {
    for (index, block) in panel.blocks.iter().enumerate() {
        prefetch(block, panel.ahead);
        for side in 0..2 {
            let (left, right, scales) = (2 * side, 2 * side + 1, side_scales::<F>(block, side));
            let weights = [
                four!(|s| unpack_strip(format, block, s, left)),
                four!(|s| unpack_strip(format, block, s, right)),
            ];
            for (input, sums) in inputs.iter().zip(&mut *sums) {
                let sums = &mut sums.0.as_chunks_mut::<8>().0[side];
                let [first, last] = cast(*sums);
                // SAFETY: `dispatch.rs` checked that each input is as long as the panel, and the
                // caller vouches for the features.
                *sums = cast(unsafe {
                    let input = input.get_unchecked(index);
                    [
                        accumulate::<D, N>(&weights[0], scales[0], input, left, first),
                        accumulate::<D, N>(&weights[1], scales[1], input, right, last),
                    ]
                });
            }
        }
    }
}

#[inline(always)]
pub(super) unsafe fn axpy<D: Dots, F: Format>(
    format: F,
    terms: &Terms<F::Block>,
    strip: usize,
    sums: &mut SpanSums,
) {
    // Unrolled, so that each quarter's offset is part of its loads.
    four!(|quarter| {
        // SAFETY: the caller vouches for the features.
        unsafe { axpy_quarter::<D, F>(format, terms, strip, quarter, sums) }
    });
}

#[inline(always)]
unsafe fn axpy_quarter<D: Dots, F: Format>(
    format: F,
    terms: &Terms<F::Block>,
    strip: usize,
    quarter: usize,
    sums: &mut SpanSums,
) {
    let sums = &mut sums.as_chunks_mut::<4>().0[quarter];
    let mut dots = [[D::zero(); 2]; 4];
    for (&blocks, factors) in terms.blocks.iter().zip(&terms.factors.codes) {
        let (weights, factors) =
            (unpack_transposed(format, blocks, strip, quarter), quarter_of(factors, quarter));
        for half in 0..2 {
            // SAFETY: the caller vouches for the features.
            unsafe {
                dots[0][half] = dots[0][half].add_lane::<0>(weights[0][half], factors);
                dots[1][half] = dots[1][half].add_lane::<1>(weights[1][half], factors);
                dots[2][half] = dots[2][half].add_lane::<2>(weights[2][half], factors);
                dots[3][half] = dots[3][half].add_lane::<3>(weights[3][half], factors);
            }
        }
    }
    let scales = &terms.factors.scales.as_chunks::<4>().0[quarter];
    for (([first, last], sums), &scale) in dots.into_iter().zip(sums).zip(scales) {
        let sums = &mut sums.as_chunks_mut::<STRIP>().0[strip];
        let [low, high] = cast(*sums);
        *sums = cast(baseline!([
            vfmaq_n_f32(low, vcvtq_f32_s32(first.total()), scale),
            vfmaq_n_f32(high, vcvtq_f32_s32(last.total()), scale),
        ]));
    }
}
