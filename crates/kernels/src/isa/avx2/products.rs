//! GEMV and GEMM.

use std::arch::x86_64::*;
use std::array::{from_fn, from_mut};
use std::marker::PhantomData;
use std::ptr::read_volatile;

use bytemuck::cast;

use super::set::Avx2;
use super::unpack::{load_side, signed_dots, unpack};
use crate::activation::Operand;
use crate::blocks::QUADS;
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

/// The integer sums of one side of a block times one input, while they are being added up.
///
/// With full weights each row has one 32-bit sum. Otherwise it has two 16-bit sums, which may wrap
/// on the way: the input's offset takes the weights' bias out again, and what is left fits.
#[derive(Clone, Copy)]
struct PartialDots<F> {
    halves: [__m256i; 2],
    format: PhantomData<F>,
}

impl<F: Format> PartialDots<F> {
    /// Whether the second half of the block needs sums of its own: for its own scale, or because
    /// 16 bits hold sixteen products only if the weights are nibbles.
    const BY_HALF: bool = F::SCALES.has_halves()
        || match F::RANGE {
            WeightRange::Unsigned => F::BITS > 4,
            WeightRange::Narrow => true,
            WeightRange::Full => false,
        };

    #[inline]
    #[target_feature(enable = "avx2")]
    fn new<const N: usize>(input: &Operand<N>, side: usize) -> Self {
        let halves = two!(|half| match F::RANGE {
            WeightRange::Narrow => spread(&input.pair_offsets[half], side),
            WeightRange::Unsigned | WeightRange::Full => _mm256_setzero_si256(),
        });
        Self { halves, format: PhantomData }
    }

    /// Adds the products of the four columns from `4 * quad`.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn add(&mut self, quad: usize, weights: __m256i, inputs: __m256i) {
        let sums = &mut self.halves[if Self::BY_HALF { quad / (QUADS / 2) } else { 0 }];
        *sums = match F::RANGE {
            WeightRange::Full => _mm256_add_epi32(*sums, signed_dots(weights, inputs)),
            _ => _mm256_add_epi16(*sums, _mm256_maddubs_epi16(weights, inputs)),
        };
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn finish<const N: usize>(self, input: &Operand<N>, side: usize) -> BlockProducts<Floats> {
        let is_full = matches!(F::RANGE, WeightRange::Full);
        let mut dots = two!(|h| if is_full { self.halves[h] } else { join(self.halves[h]) });
        let mut offsets = two!(|half| join(spread(&input.pair_offsets[half], side)));
        if !F::SCALES.has_halves() {
            dots[0] = if Self::BY_HALF { _mm256_add_epi32(dots[0], dots[1]) } else { dots[0] };
            offsets[0] = spread(&input.offsets, side);
        }
        BlockProducts {
            dots: two!(|half| Floats(_mm256_cvtepi32_ps(dots[half]))),
            offsets: two!(|half| Floats(_mm256_cvtepi32_ps(offsets[half]))),
            input_scale: Floats(_mm256_castsi256_ps(spread(&input.scales, side))),
        }
    }
}

/// Adds a block's products with `T` inputs to their sums. `weights(quad)` gives both sides.
///
/// Loads limit these kernels as much as arithmetic does. So each four columns of an input are
/// loaded once for both sides, and each register of weights once for all the inputs.
///
/// # Safety
/// The CPU must have AVX2 and FMA. With `target_feature`, the function could not be inlined always.
#[inline(always)]
unsafe fn accumulate<F: Format, const N: usize, const T: usize>(
    weights: impl Fn(usize) -> [__m256i; 2],
    scales: &BlockScales<[__m256; 2]>,
    inputs: [&Operand<N>; T],
    sums: &mut [Sums; T],
) {
    // SAFETY: the caller vouches for the features.
    unsafe {
        let mut dots = [two!(|side| PartialDots::<F>::new(inputs[0], side)); T];
        for t in 1..T {
            dots[t] = two!(|side| PartialDots::new(inputs[t], side));
        }
        eight!(|quad| {
            let weights = weights(quad);
            for t in 0..T {
                let inputs = &inputs[t].quads[quad];
                two!(|side| dots[t][side].add(quad, weights[side], spread(inputs, side)));
            }
        });
        for t in 0..T {
            let before: [__m256; 2] = cast(sums[t].0);
            sums[t].0 = cast(two!(|side| {
                let products = dots[t][side].finish(inputs[t], side);
                let scales = scales.select(|both| Floats(both[side]));
                scales.add(F::SCALES, products, Floats(before[side])).0
            }));
        }
    }
}

/// Both sides of the four columns from `4 * quad`.
///
/// # Safety
/// The CPU must have AVX2.
#[inline(always)]
unsafe fn unpack_sides<F: Format>(format: F, block: &F::Block, quad: usize) -> [__m256i; 2] {
    // SAFETY: the caller vouches for AVX2.
    two!(|side| unsafe { unpack(format, |plane| load_side::<F>(block, plane, side), quad) })
}

#[inline]
#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn gemv<F: Format, const N: usize>(
    isa: Avx2,
    format: F,
    panel: Panel,
    input: &[Operand<N>],
) -> Sums {
    let mut sums = [Sums::default()];
    for Superblock { first, units, blocks } in F::superblocks(panel.bytes, panel.blocks) {
        prefetch(units, panel.ahead);
        for (block, input) in blocks.iter().zip(&input[first..]) {
            prefetch(block, panel.ahead);
            // SAFETY: this function has AVX2 and FMA.
            unsafe {
                accumulate::<F, N, 1>(
                    #[inline(always)]
                    |quad| unpack_sides(format, block, quad),
                    &F::scales(isa, units, block),
                    [input],
                    &mut sums,
                );
            }
        }
    }
    sums[0]
}

/// Adds a block's products with inputs to rows, which have other words for each side. The sides
/// share no loads, so each in turn keeps its weights in registers while all the inputs pass.
///
/// # Safety
/// The CPU must have AVX2 and FMA, and each input must have an operand at `index`.
#[inline(always)]
unsafe fn accumulate_by_side<F: Format, const N: usize>(
    format: F,
    block: &F::Block,
    scales: &BlockScales<[__m256; 2]>,
    inputs: &[&[Operand<N>]],
    index: usize,
    sums: &mut [Sums],
) {
    // SAFETY: the caller vouches for the features and for the index.
    two!(|side| unsafe {
        let load = |plane| load_side::<F>(block, plane, side);
        let weights = eight!(|quad| unpack(format, load, quad));
        let scales = scales.select(|both| Floats(both[side]));
        for (input, sums) in inputs.iter().zip(&mut *sums) {
            let input = input.get_unchecked(index);
            let mut dots = PartialDots::<F>::new(input, side);
            eight!(|quad| dots.add(quad, weights[quad], spread(&input.quads[quad], side)));
            let sum = &mut sums.0.as_chunks_mut::<8>().0[side];
            *sum = cast(scales.add(F::SCALES, dots.finish(input, side), Floats(cast(*sum))).0);
        }
    });
}

/// The inputs that GEMM takes past a block at a time. The sums of more would not fit the registers.
const TILE: usize = 2;

/// Unpacks each block once, and streams the inputs past it.
#[inline(never)]
#[target_feature(enable = "avx2,fma,f16c")]
pub(super) fn gemm<F: Format, const N: usize>(
    isa: Avx2,
    format: F,
    panel: Panel,
    inputs: &[&[Operand<N>]],
    sums: &mut [Sums],
) {
    let (tiles, rest) = inputs.as_chunks::<TILE>();
    for Superblock { first, units, blocks } in F::superblocks(panel.bytes, panel.blocks) {
        prefetch(units, panel.ahead);
        for (index, block) in (first..).zip(blocks) {
            prefetch(block, panel.ahead);
            let scales = F::scales(isa, units, block);
            // SAFETY: this function has AVX2 and FMA, `dispatch.rs` checked that each input is as
            // long as the panel, and the volatile loads are through references.
            unsafe {
                if N > 1 {
                    accumulate_by_side(format, block, &scales, inputs, index, sums);
                    continue;
                }
                let (tile_sums, rest_sums) = sums.as_chunks_mut();
                let unpacked = eight!(|quad| unpack_sides(format, block, quad));
                // Volatile loads stay in their order. Left alone, the compiler gathers them and
                // then spills the sums, which costs a few percent.
                let weights = |quad: usize| two!(|side| read_volatile(&unpacked[quad][side]));
                for (tile, sums) in tiles.iter().zip(tile_sums) {
                    let tile = from_fn(|t| tile[t].get_unchecked(index));
                    accumulate::<F, N, TILE>(weights, &scales, tile, sums);
                }
                for (input, sums) in rest.iter().zip(rest_sums) {
                    let input = [input.get_unchecked(index)];
                    accumulate::<F, N, 1>(weights, &scales, input, from_mut(sums));
                }
            }
        }
    }
}
