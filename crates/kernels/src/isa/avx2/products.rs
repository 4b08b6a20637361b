//! GEMV and GEMM.

use std::arch::asm;
use std::arch::x86_64::*;
use std::array::{from_fn, from_mut};
use std::marker::PhantomData;
use std::ptr::{read_volatile, write_volatile};

use bytemuck::cast;

use super::set::Avx2;
use super::unpack::{load_side, signed_dots, unpack};
use crate::activation::Operand;
use crate::blocks::QUADS;
use crate::formats::{BlockProducts, BlockScales, FloatVector, Format, Superblock, WeightRange};
use crate::isa::interface::{Panel, Sums};
use crate::isa::streams::interleave_blocks;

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

/// Makes the compiler compute `value` here. Left alone, it regroups a block's additions into trees,
/// whose branches do not fit the registers, and GEMM loses a quarter of its speed.
#[inline]
#[target_feature(enable = "avx2")]
fn in_order(mut value: __m256i) -> __m256i {
    // SAFETY: the assembly is only a comment.
    unsafe { asm!("/* {0} */", inout(ymm_reg) value, options(nomem, nostack, preserves_flags)) };
    value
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
/// With full weights each row has one 32-bit sum. Otherwise it has two 16-bit sums until their last
/// quad. They may wrap on the way: the input's offset takes the weights' bias out again, and what is
/// left fits.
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
    fn new() -> Self {
        Self { halves: [_mm256_setzero_si256(); 2], format: PhantomData }
    }

    /// Adds the products of the four columns from `4 * quad`. The quads must come in order.
    #[inline]
    #[target_feature(enable = "avx2")]
    fn add<const N: usize>(
        &mut self,
        quad: usize,
        weights: __m256i,
        input: &Operand<N>,
        side: usize,
    ) {
        let length = if Self::BY_HALF { QUADS / 2 } else { QUADS };
        let (half, place) = (quad / length, quad % length);
        let (codes, before) = (spread(&input.quads[quad], side), self.halves[half]);
        let sums = match F::RANGE {
            WeightRange::Full => _mm256_add_epi32(before, signed_dots(weights, codes)),
            WeightRange::Narrow if place == 0 => {
                let offsets = spread(&input.pair_offsets[half], side);
                _mm256_add_epi16(offsets, _mm256_maddubs_epi16(weights, codes))
            }
            _ => _mm256_add_epi16(before, _mm256_maddubs_epi16(weights, codes)),
        };
        let needs_join = place + 1 == length && !matches!(F::RANGE, WeightRange::Full);
        self.halves[half] = if needs_join { join(in_order(sums)) } else { in_order(sums) };
    }

    #[inline]
    #[target_feature(enable = "avx2")]
    fn finish<const N: usize>(self, input: &Operand<N>, side: usize) -> BlockProducts<Floats> {
        let mut dots = self.halves;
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
    mut weights: impl FnMut(usize) -> [__m256i; 2],
    scales: &BlockScales<[__m256; 2]>,
    inputs: [&Operand<N>; T],
    sums: &mut [Sums; T],
) {
    // SAFETY: the caller vouches for the features.
    unsafe {
        let mut dots = [[PartialDots::<F>::new(); 2]; T];
        eight!(|quad| {
            let weights = weights(quad);
            for t in 0..T {
                two!(|side| dots[t][side].add(quad, weights[side], inputs[t], side));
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
pub(super) fn gemv<F: Format, const N: usize, const STREAMS: usize>(
    isa: Avx2,
    format: F,
    panels: &[Panel],
    input: &[Operand<N>],
    sums: &mut [Sums],
) {
    interleave_blocks::<F, N, STREAMS>(
        isa,
        panels,
        input,
        sums,
        #[inline(always)]
        // SAFETY: this function has AVX2 and FMA.
        |units, block, operand, sums| unsafe {
            accumulate::<F, N, 1>(
                #[inline(always)]
                |quad| unpack_sides(format, block, quad),
                &F::scales(isa, units, block),
                [operand],
                from_mut(sums),
            );
        },
    );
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
            let mut dots = PartialDots::<F>::new();
            eight!(|quad| dots.add(quad, weights[quad], input, side));
            let sum = &mut sums.0.as_chunks_mut::<8>().0[side];
            *sum = cast(scales.add(F::SCALES, dots.finish(input, side), Floats(cast(*sum))).0);
        }
    });
}

/// [`accumulate`] straight from a stored block. It leaves the block's weights in `unpacked`.
///
/// # Safety
/// The CPU must have AVX2 and FMA.
#[inline(always)]
unsafe fn unpack_and_accumulate<F: Format, const N: usize, const T: usize>(
    format: F,
    block: &F::Block,
    unpacked: &mut [[__m256i; 2]; QUADS],
    scales: &BlockScales<[__m256; 2]>,
    inputs: [&Operand<N>; T],
    sums: &mut [Sums; T],
) {
    // SAFETY: the caller vouches for the features, and the volatile stores are through references.
    unsafe {
        accumulate::<F, N, T>(
            #[inline(always)]
            |quad| {
                let weights = unpack_sides(format, block, quad);
                two!(|side| write_volatile(&mut unpacked[quad][side], weights[side]));
                weights
            },
            scales,
            inputs,
            sums,
        );
    }
}

/// The inputs that GEMM takes past a block at a time. The sums of more would not fit the registers.
const TILE: usize = 4;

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
    // The first inputs, which make the rest whole tiles, are multiplied as the block is unpacked.
    // An expert often has no more than those, and so never waits for the stored copy.
    let leading = inputs.len() - inputs.len().saturating_sub(1) / TILE * TILE;
    let tiles = inputs[leading..].as_chunks::<TILE>().0;
    let mut unpacked = [[_mm256_setzero_si256(); 2]; QUADS];
    for Superblock { first, units, blocks } in F::superblocks(panel.bytes, panel.blocks) {
        prefetch(units, panel.ahead);
        for (index, block) in (first..).zip(blocks) {
            prefetch(block, panel.ahead);
            let scales = F::scales(isa, units, block);
            // SAFETY: this function has AVX2 and FMA, `dispatch.rs` checked that each input is as
            // long as the panel, and the volatile accesses are through references.
            unsafe {
                if N > 1 {
                    accumulate_by_side(format, block, &scales, inputs, index, sums);
                    continue;
                }
                let (leading_sums, tile_sums) = sums.split_at_mut(leading);
                macro_rules! lead_with {
                    ($count:literal) => {{
                        let tile = from_fn(|t| inputs[t].get_unchecked(index));
                        let sums = leading_sums.first_chunk_mut().expect("there are so many");
                        unpack_and_accumulate::<F, N, $count>(
                            format,
                            block,
                            &mut unpacked,
                            &scales,
                            tile,
                            sums,
                        )
                    }};
                }
                const { assert!(TILE == 4, "each size up to a tile needs an arm") };
                match leading {
                    1 => lead_with!(1),
                    2 => lead_with!(2),
                    3 => lead_with!(3),
                    4 => lead_with!(4),
                    _ => {}
                }
                // Volatile accesses stay in their order. Left alone, the compiler tries to keep the
                // weights in registers, and spills the sums instead.
                let weights = |quad: usize| two!(|side| read_volatile(&unpacked[quad][side]));
                for (tile, sums) in tiles.iter().zip(tile_sums.as_chunks_mut().0) {
                    let tile = from_fn(|t| tile[t].get_unchecked(index));
                    accumulate::<F, N, TILE>(weights, &scales, tile, sums);
                }
            }
        }
    }
}
