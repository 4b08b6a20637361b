//! GEMV and GEMM.

use std::arch::x86_64::*;

use bytemuck::cast;

use super::set::Avx2;
use super::unpack::{load_side, signed_dots, unpack};
use crate::activation::Operand;
use crate::formats::{BlockProducts, BlockScales, FloatVector, Format, Superblock, WeightRange};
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

/// Columns `16 * HALF..16 * HALF + 16` of one side of a block.
#[inline]
#[target_feature(enable = "avx2")]
fn unpack_half<F: Format, const HALF: usize>(
    format: F,
    block: &F::Block,
    side: usize,
) -> HalfBlock {
    let load = |plane| load_side::<F>(block, plane, side);
    // SAFETY: this function has AVX2.
    four!(|quad| unsafe { unpack(format, load, 4 * HALF + quad) })
}

/// For each row of a side, the dot product of `weights` with their 16 columns of `input`: as one
/// 32-bit sum for full weights, and else as two 16-bit sums.
#[inline]
#[target_feature(enable = "avx2")]
fn half_sums<F: Format, const N: usize>(
    weights: HalfBlock,
    input: &Operand<N>,
    side: usize,
    half: usize,
) -> __m256i {
    // With a bias the 16-bit sums may wrap on the way, but the input's offset takes the bias out
    // again, and what is left fits.
    let mut sums = match F::RANGE {
        WeightRange::Narrow => spread(&input.pair_offsets[half], side),
        WeightRange::Unsigned | WeightRange::Full => _mm256_setzero_si256(),
    };
    for (weights, quads) in weights.into_iter().zip(&input.quads.as_chunks::<4>().0[half]) {
        let quads = spread(quads, side);
        sums = match F::RANGE {
            WeightRange::Full => _mm256_add_epi32(sums, signed_dots(weights, quads)),
            _ => _mm256_add_epi16(sums, _mm256_maddubs_epi16(weights, quads)),
        };
    }
    sums
}

/// Adds each two 16-bit sums into a 32-bit one.
#[inline]
#[target_feature(enable = "avx2")]
fn join(pairs: __m256i) -> __m256i {
    _mm256_madd_epi16(pairs, _mm256_set1_epi16(1))
}

/// Only this file's kernels make one, so a value proves that the CPU has AVX2 and FMA.
#[derive(Clone, Copy)]
struct Floats(__m256);

impl FloatVector for Floats {
    #[inline(always)]
    fn times(self, factor: Self) -> Self {
        Self(detected!(_mm256_mul_ps(self.0, factor.0)))
    }

    #[inline(always)]
    fn times_plus(self, factor: Self, sum: Self) -> Self {
        Self(detected!(_mm256_fmadd_ps(self.0, factor.0, sum.0)))
    }
}

/// `sum` plus one side of a block times `input`, from the [`half_sums`] of both halves.
#[inline]
#[target_feature(enable = "avx2,fma")]
fn add_scaled<F: Format, const N: usize>(
    halves: [__m256i; 2],
    scales: &BlockScales<Floats>,
    input: &Operand<N>,
    side: usize,
    sum: __m256,
) -> __m256 {
    let widen = |sums| if let WeightRange::Full = F::RANGE { sums } else { join(sums) };
    let (dots, offsets) = if F::SCALES.has_halves() {
        let offsets = two!(|half| join(spread(&input.pair_offsets[half], side)));
        (two!(|half| widen(halves[half])), offsets)
    } else {
        let dot = match F::RANGE {
            // Sixteen products of a nibble with an int8 still fit 16 bits.
            WeightRange::Unsigned if F::BITS <= 4 => join(_mm256_add_epi16(halves[0], halves[1])),
            _ => _mm256_add_epi32(widen(halves[0]), widen(halves[1])),
        };
        ([dot; 2], [spread(&input.offsets, side); 2])
    };
    let products = BlockProducts {
        dots: two!(|half| Floats(_mm256_cvtepi32_ps(dots[half]))),
        offsets: two!(|half| Floats(_mm256_cvtepi32_ps(offsets[half]))),
        input_scale: Floats(_mm256_castsi256_ps(spread(&input.scales, side))),
    };
    scales.add(F::SCALES, products, Floats(sum)).0
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn gemv<F: Format, const N: usize>(
    isa: Avx2,
    format: F,
    panel: Panel,
    input: &[Operand<N>],
) -> Sums {
    let mut sums = [_mm256_setzero_ps(); 2];
    for Superblock { first, units, blocks } in F::superblocks(panel.bytes, panel.blocks) {
        prefetch(units, panel.ahead);
        for (block, input) in blocks.iter().zip(&input[first..]) {
            prefetch(block, panel.ahead);
            // Both sides use half of the input before the other half is loaded. All of it at once
            // would not fit the 16 registers.
            let fronts = two!(|side| {
                half_sums::<F, N>(unpack_half::<F, 0>(format, block, side), input, side, 0)
            });
            let backs = two!(|side| {
                half_sums::<F, N>(unpack_half::<F, 1>(format, block, side), input, side, 1)
            });
            let scales = F::scales(isa, units, block);
            sums = two!(|side| {
                let scales = scales.select(|both| Floats(both[side]));
                add_scaled::<F, N>([fronts[side], backs[side]], &scales, input, side, sums[side])
            });
        }
    }
    Sums(cast(sums))
}

/// Unpacks each side of a block into registers once, and streams the inputs past it.
#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn gemm<F: Format, const N: usize>(
    isa: Avx2,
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
                let front = unpack_half::<F, 0>(format, block, side);
                let back = unpack_half::<F, 1>(format, block, side);
                let scales = F::scales(isa, units, block).select(|both| Floats(both[side]));
                for (input, sums) in inputs.iter().zip(&mut *sums) {
                    // SAFETY: `dispatch.rs` checked that each input is as long as the panel.
                    let input = unsafe { input.get_unchecked(index) };
                    let sum = &mut sums.0.as_chunks_mut::<8>().0[side];
                    let halves = [
                        half_sums::<F, N>(front, input, side, 0),
                        half_sums::<F, N>(back, input, side, 1),
                    ];
                    *sum = cast(add_scaled::<F, N>(halves, &scales, input, side, cast(*sum)));
                }
            });
        }
    }
}
