//! GEMV, GEMM and the batched axpy, for any way of multiplying bytes.
//!
//! # Safety
//! Every function here needs the CPU features that its `D` does.

use std::arch::aarch64::*;

use bytemuck::cast;

use super::dots::Dots;
use super::instructions::prefetch;
use super::lanes::Quarters;
use super::unpack::{quarter_of, unpack_strip, unpack_transposed};
use crate::activation::Operand;
use crate::blocks::STRIP;
use crate::formats::{BlockProducts, BlockScales, FloatVector, Format, RowFormat, Superblock};
use crate::isa::interface::{Panel, SpanSums, Sums, Terms};

/// A quarter of a block in registers, by strip.
type Unpacked = [[int8x16_t; 2]; 4];

impl FloatVector for float32x4_t {
    #[inline(always)]
    fn times(self, factor: Self) -> Self {
        baseline!(vmulq_f32(self, factor))
    }

    #[inline(always)]
    fn times_plus(self, factor: Self, sum: Self) -> Self {
        baseline!(vfmaq_f32(sum, self, factor))
    }
}

/// A word of an operand for each row of a quarter: the one word, or the quarter's four of sixteen.
#[inline(always)]
fn spread<T: bytemuck::Pod, const N: usize>(words: &[T; N], quarter: usize) -> int32x4_t {
    if N == 1 { baseline!(vdupq_n_s32(cast(words[0]))) } else { cast(quarter_of(words, quarter)) }
}

/// The offsets of `input` for the rows of a quarter, as [`BlockProducts`] has them.
#[inline(always)]
pub(super) fn offsets<F: Format, const N: usize>(
    input: &Operand<N>,
    quarter: usize,
) -> [float32x4_t; 2] {
    baseline!(two!(|half| vcvtq_f32_s32(match F::SCALES.has_halves() {
        true => vpaddlq_s16(cast(spread(&input.pair_offsets[half], quarter))),
        false => spread(&input.offsets, quarter),
    })))
}

/// `sum` plus one quarter of a block times an input.
#[inline(always)]
unsafe fn accumulate<D: Dots, F: Format, const N: usize>(
    weights: &Unpacked,
    scales: &BlockScales<float32x4_t>,
    input: &Operand<N>,
    quarter: usize,
    sum: float32x4_t,
) -> float32x4_t {
    let mut dots = [D::zero(); 2];
    // SAFETY: NEON is part of the target, and the caller vouches for the rest.
    unsafe {
        two!(|half| {
            let dots = &mut dots[if F::SCALES.has_halves() { half } else { 0 }];
            let [[a, b], [c, d]] = weights.as_chunks().0[half];
            if N == 1 {
                let quads = quarter_of(input.quads.as_flattened(), half);
                *dots = dots.add_lane::<0>(a, quads).add_lane::<1>(b, quads);
                *dots = dots.add_lane::<2>(c, quads).add_lane::<3>(d, quads);
            } else {
                for (weights, quads) in [a, b, c, d].into_iter().zip(&input.quads[4 * half..]) {
                    *dots = dots.add(weights, quarter_of(quads, quarter));
                }
            }
        });
        let products = BlockProducts {
            dots: two!(|half| vcvtq_f32_s32(dots[half].total())),
            offsets: offsets::<F, N>(input, quarter),
            input_scale: cast(spread(&input.scales, quarter)),
        };
        scales.add(F::SCALES, products, sum)
    }
}

#[inline(always)]
pub(super) unsafe fn gemv<D: Dots, F: Format, const N: usize>(
    format: F,
    panel: Panel,
    input: &[Operand<N>],
) -> Sums {
    let mut sums: [float32x4_t; 4] = cast([0.0f32; 16]);
    for Superblock { first, units, blocks } in F::superblocks(panel.bytes, panel.blocks) {
        prefetch(units, panel.ahead);
        for (block, input) in blocks.iter().zip(&input[first..]) {
            prefetch(block, panel.ahead);
            let scales = F::scales(Quarters, units, block);
            sums = four!(|quarter| {
                let weights = four!(|strip| unpack_strip(format, block, strip, quarter));
                let scales = scales.select(|all| all[quarter]);
                // SAFETY: the caller vouches for the features.
                unsafe { accumulate::<D, F, N>(&weights, &scales, input, quarter, sums[quarter]) }
            });
        }
    }
    Sums(cast(sums))
}

/// Unpacks each side of a block into 16 registers once, and streams the inputs past it.
#[inline(always)]
pub(super) unsafe fn gemm<D: Dots, F: Format, const N: usize>(
    format: F,
    panel: Panel,
    inputs: &[&[Operand<N>]],
    sums: &mut [Sums],
) {
    for Superblock { first, units, blocks } in F::superblocks(panel.bytes, panel.blocks) {
        prefetch(units, panel.ahead);
        for (index, block) in (first..).zip(blocks) {
            prefetch(block, panel.ahead);
            two!(|side| {
                let scales = F::scales(Quarters, units, block);
                let scales = two!(|q| scales.select(|all| all[2 * side + q]));
                let weights = two!(|q| four!(|s| unpack_strip(format, block, s, 2 * side + q)));
                for (input, sums) in inputs.iter().zip(&mut *sums) {
                    let sums = &mut sums.0.as_chunks_mut::<8>().0[side];
                    let before: [float32x4_t; 2] = cast(*sums);
                    // SAFETY: `dispatch.rs` checked that each input is as long as the panel, and the
                    // caller vouches for the features.
                    *sums = cast(unsafe {
                        let input = input.get_unchecked(index);
                        two!(|q| {
                            accumulate::<D, F, N>(
                                &weights[q],
                                &scales[q],
                                input,
                                2 * side + q,
                                before[q],
                            )
                        })
                    });
                }
            });
        }
    }
}

#[inline(always)]
pub(super) unsafe fn axpy<D: Dots, F: RowFormat>(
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
