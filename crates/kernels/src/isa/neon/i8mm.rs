//! GEMM with `smmla`, which multiplies two rows by two inputs over eight columns.
//!
//! It helps only where two inputs share their weights and the rows share their input. So GEMV and
//! single rows keep `sdot`.

use std::arch::aarch64::*;

use bytemuck::cast;

use super::dots::Sdot;
use super::instructions::{prefetch, smmla};
use super::products;
use super::unpack::{quarter_of, side_scales, unpack_strip};
use crate::activation::Operand;
use crate::formats::Format;
use crate::isa::interface::{Panel, Sums};

/// The low halves of `a` and `b`, and the high ones.
#[inline(always)]
fn zip<T: bytemuck::Pod>(a: T, b: T) -> [T; 2] {
    baseline!([cast(vzip1q_u64(cast(a), cast(b))), cast(vzip2q_u64(cast(a), cast(b)))])
}

#[inline(never)]
#[target_feature(enable = "dotprod,i8mm")]
pub(super) fn gemm<F: Format, const N: usize>(
    format: F,
    panel: Panel<F::Block>,
    inputs: &[&[Operand<N>]],
    sums: &mut [Sums],
) {
    let ((pairs, odd), (pair_sums, odd_sums)) =
        (inputs.as_chunks::<2>(), sums.as_chunks_mut::<2>());
    // Until the end, a pair's sums are by side, and then in the order that `smmla` gives.
    for (index, block) in panel.blocks.iter().enumerate() {
        prefetch(block, panel.ahead);
        for side in 0..2 {
            // For each two rows: their weights by strip, and their scales twice over.
            let weights = four!(|rows| four!(|strip| {
                let [first, last] = cast(unpack_strip(format, block, strip, 2 * side + rows / 2));
                cast([vzip1q_u32(first, last), vzip2q_u32(first, last)][rows % 2])
            }));
            let [low, high] = side_scales::<F>(block, side);
            let scales: [float32x4_t; 4] = cast([zip(low, low), zip(high, high)]);
            for ([a, b], sums) in pairs.iter().zip(&mut *pair_sums) {
                // SAFETY: `dispatch.rs` checked that each input is as long as the panel.
                let [a, b] = unsafe { [a.get_unchecked(index), b.get_unchecked(index)] };
                let (first, second) = (a.quads.as_flattened(), b.quads.as_flattened());
                let strips: [int8x16_t; 4] = cast([
                    zip(quarter_of(first, 0), quarter_of(second, 0)),
                    zip(quarter_of(first, 1), quarter_of(second, 1)),
                ]);
                let both = vcombine_f32(vdup_n_f32(a.scales[0]), vdup_n_f32(b.scales[0]));
                let before: [float32x4_t; 4] = cast(sums[side].0);
                sums[side].0 = cast(four!(|rows| {
                    let mut dots = vdupq_n_s32(0);
                    for (strip, weights) in strips.into_iter().zip(weights[rows]) {
                        dots = smmla(dots, strip, weights);
                    }
                    vfmaq_f32(before[rows], vcvtq_f32_s32(dots), vmulq_f32(scales[rows], both))
                }));
            }
        }
    }
    for sums in pair_sums {
        let tiles: [[float32x4_t; 2]; 4] = cast([sums[0].0, sums[1].0]);
        let quarters = four!(|quarter| zip(tiles[quarter][0], tiles[quarter][1]));
        *sums = [Sums(cast(four!(|q| quarters[q][0]))), Sums(cast(four!(|q| quarters[q][1])))];
    }
    for (input, sums) in odd.iter().zip(odd_sums) {
        // SAFETY: this function has dotprod.
        *sums = unsafe { products::gemv::<Sdot, F, N>(format, Panel { ..panel }, input) };
    }
}
