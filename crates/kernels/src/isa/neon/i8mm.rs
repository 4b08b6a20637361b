//! GEMM with `smmla`, which multiplies two rows by two inputs over eight columns.
//!
//! It helps only where two inputs share their weights and the rows share their input. So GEMV and
//! single rows keep `sdot`.

use std::arch::aarch64::*;

use bytemuck::cast;

use super::instructions::{prefetch, smmla};
use super::lanes::Quarters;
use super::unpack::{quarter_of, unpack_strip};
use super::{entries, products};
use crate::activation::Operand;
use crate::formats::{BlockProducts, BlockScales, Format, Superblock};
use crate::isa::interface::{Panel, Sums};

/// The low halves of `a` and `b`, and the high ones.
#[inline(always)]
fn zip<T: bytemuck::Pod>(a: T, b: T) -> [T; 2] {
    baseline!([cast(vzip1q_u64(cast(a), cast(b))), cast(vzip2q_u64(cast(a), cast(b)))])
}

/// Eight rows of a block in registers, by pair of rows.
struct Side {
    /// By strip: the first row's eight weights, and then the second's.
    weights: [[int8x16_t; 4]; 4],
    /// The factors of both rows, twice over.
    scales: [BlockScales<float32x4_t>; 4],
}

impl Side {
    #[inline(always)]
    fn new<F: Format>(format: F, units: &F::Units, block: &F::Block, side: usize) -> Self {
        let weights = four!(|rows| four!(|strip| {
            let [first, last] = cast(unpack_strip(format, block, strip, 2 * side + rows / 2));
            cast(baseline!([vzip1q_u32(first, last), vzip2q_u32(first, last)])[rows % 2])
        }));
        let scales = F::scales(Quarters, units, block);
        let scales = four!(|rows| scales.select(|all| {
            let quarter = all[2 * side + rows / 2];
            zip(quarter, quarter)[rows % 2]
        }));
        Self { weights, scales }
    }

    /// `sums` plus the products with two inputs.
    ///
    /// # Safety
    /// The CPU must have i8mm.
    #[inline(always)]
    unsafe fn accumulate<F: Format, const N: usize>(
        &self,
        [a, b]: [&Operand<N>; 2],
        sums: [float32x4_t; 4],
    ) -> [float32x4_t; 4] {
        let (first, second) = (a.quads.as_flattened(), b.quads.as_flattened());
        let strips: [int8x16_t; 4] =
            cast(two!(|half| zip(quarter_of(first, half), quarter_of(second, half))));
        let offsets = [products::offsets::<F, N>(a, 0), products::offsets::<F, N>(b, 0)];
        let offsets = two!(|half| zip(offsets[0][half], offsets[1][half])[0]);
        // SAFETY: NEON is part of the target, and the caller vouches for i8mm.
        unsafe {
            let input_scale = vcombine_f32(vdup_n_f32(a.scales[0]), vdup_n_f32(b.scales[0]));
            four!(|rows| {
                let mut dots = [vdupq_n_s32(0); 2];
                four!(|strip| {
                    let part = if F::SCALES.has_halves() { strip / 2 } else { 0 };
                    dots[part] = smmla(dots[part], strips[strip], self.weights[rows][strip]);
                });
                let dots = two!(|half| vcvtq_f32_s32(dots[half]));
                let products = BlockProducts { dots, offsets, input_scale };
                self.scales[rows].add(F::SCALES, products, sums[rows])
            })
        }
    }
}

#[inline(never)]
#[target_feature(enable = "dotprod,i8mm")]
pub(super) fn gemm<F: Format, const N: usize>(
    format: F,
    panel: Panel,
    inputs: &[&[Operand<N>]],
    sums: &mut [Sums],
) {
    let ((pairs, odd), (pair_sums, odd_sums)) =
        (inputs.as_chunks::<2>(), sums.as_chunks_mut::<2>());
    // Until the end, a pair's sums are by side, and then in the order that `smmla` gives.
    for Superblock { first, units, blocks } in F::superblocks(panel.bytes, panel.blocks) {
        prefetch(units, panel.ahead);
        for (index, block) in (first..).zip(blocks) {
            prefetch(block, panel.ahead);
            two!(|side| {
                let weights = Side::new(format, units, block, side);
                for ([a, b], sums) in pairs.iter().zip(&mut *pair_sums) {
                    // SAFETY: `dispatch.rs` checked that each input is as long as the panel, and
                    // this function has i8mm.
                    sums[side].0 = cast(unsafe {
                        let pair = [a.get_unchecked(index), b.get_unchecked(index)];
                        weights.accumulate::<F, N>(pair, cast(sums[side].0))
                    });
                }
            });
        }
    }
    for sums in pair_sums {
        let tiles: [[float32x4_t; 2]; 4] = cast([sums[0].0, sums[1].0]);
        let quarters = four!(|quarter| zip(tiles[quarter][0], tiles[quarter][1]));
        *sums = [Sums(cast(four!(|q| quarters[q][0]))), Sums(cast(four!(|q| quarters[q][1])))];
    }
    for (input, sums) in odd.iter().zip(odd_sums) {
        *sums = entries::dotprod::gemv(format, panel, input);
    }
}
