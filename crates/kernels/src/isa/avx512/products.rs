//! GEMV and GEMM.

use std::arch::asm;
use std::arch::x86_64::*;
use std::marker::PhantomData;

use bytemuck::cast;

use super::set::Avx512;
use crate::activation::Operand;
use crate::blocks::{LANES, QUADS};
use crate::formats::{
    BlockProducts, BlockScales, ByteVector, FloatVector, Format, NARROW_LIMIT, Superblock,
    WeightRange,
};
use crate::isa::interface::{Isa, Panel, Sums};
use crate::isa::streams::interleave_blocks;

/// Only [`Unpacked`] makes one, so a value proves that the CPU has AVX-512.
#[derive(Clone, Copy)]
struct Bytes(__m512i);

impl ByteVector for Bytes {
    #[inline(always)]
    fn bits(self, shift: u8, mask: u8) -> Self {
        let shifted = detected!(_mm512_srl_epi16(self.0, _mm_cvtsi32_si128(shift.into())));
        Self(detected!(_mm512_and_si512(shifted, _mm512_set1_epi8(mask.cast_signed()))))
    }

    #[inline(always)]
    fn or(self, other: Self) -> Self {
        Self(detected!(_mm512_or_si512(self.0, other.0)))
    }

    #[inline(always)]
    fn look_up(self, table: [i8; 16], bias: u8) -> Self {
        let table = Self(detected!(_mm512_broadcast_i32x4(cast(table)))).plus(bias);
        Self(detected!(_mm512_shuffle_epi8(table.0, self.0)))
    }

    #[inline(always)]
    fn plus(self, bias: u8) -> Self {
        Self(detected!(_mm512_add_epi8(self.0, _mm512_set1_epi8(bias.cast_signed()))))
    }
}

/// Only [`Unpacked`] makes one, so a value proves that the CPU has AVX-512.
#[derive(Clone, Copy)]
struct Floats(__m512);

impl FloatVector for Floats {
    #[inline(always)]
    fn times(self, factor: Self) -> Self {
        Self(detected!(_mm512_mul_ps(self.0, factor.0)))
    }

    #[inline(always)]
    fn times_plus(self, factor: Self, sum: Self) -> Self {
        Self(detected!(_mm512_fmadd_ps(self.0, factor.0, sum.0)))
    }
}

/// A word of an operand for each lane: the one word, or all sixteen.
#[inline]
#[target_feature(enable = "avx512f")]
fn spread<T: bytemuck::Pod, const N: usize>(words: &[T; N]) -> __m512i {
    if N == 1 { _mm512_set1_epi32(cast(words[0])) } else { cast(words.as_chunks::<LANES>().0[0]) }
}

/// Makes the compiler compute `value` here. Left alone, it finishes one input's chain of `vpdpbusd`
/// before it starts the next, and prefill is a tenth slower.
#[inline]
#[target_feature(enable = "avx512f")]
fn in_order(mut value: __m512i) -> __m512i {
    // SAFETY: the assembly is only a comment.
    unsafe { asm!("/* {0} */", inout(zmm_reg) value, options(nomem, nostack, preserves_flags)) };
    value
}

/// A block in registers.
struct Unpacked<F> {
    /// Four columns to a register, plus [`Self::BIAS`].
    weights: [__m512i; QUADS],
    scales: BlockScales<Floats>,
    format: PhantomData<F>,
}

impl<F: Format> Unpacked<F> {
    /// What makes every weight unsigned, as `vpdpbusd` needs.
    const BIAS: u8 = match F::RANGE {
        WeightRange::Unsigned => 0,
        WeightRange::Narrow => NARROW_LIMIT.cast_unsigned(),
        WeightRange::Full => 128,
    };

    #[inline]
    #[target_feature(enable = "avx512f,avx512bw")]
    fn new(isa: Avx512, format: F, units: &F::Units, block: &F::Block) -> Self {
        let load = |plane: usize| Bytes(cast(F::planes(block)[plane]));
        let weights = eight!(|quad| format.unpack(load, quad, Self::BIAS).0);
        Self { weights, scales: F::scales(isa, units, block).select(Floats), format: PhantomData }
    }

    /// The input's offsets times `multiple`: for each half if the halves have scales of their own,
    /// and else all in the first.
    #[inline]
    #[target_feature(enable = "avx512f,avx512bw")]
    fn offsets<const N: usize>(input: &Operand<N>, multiple: u8) -> [__m512i; 2] {
        if multiple == 0 {
            [_mm512_setzero_si512(); 2]
        } else if F::SCALES.has_halves() {
            let multiple = _mm512_set1_epi16(multiple.into());
            two!(|half| _mm512_madd_epi16(spread(&input.pair_offsets[half]), multiple))
        } else {
            let multiple = _mm512_set1_epi32(multiple.into());
            [_mm512_mullo_epi32(spread(&input.offsets), multiple), _mm512_setzero_si512()]
        }
    }

    /// Minus what the bias adds to each row's dot products with `input`.
    #[inline]
    #[target_feature(enable = "avx512f,avx512bw")]
    fn unbiased<const N: usize>(input: &Operand<N>) -> [__m512i; 2] {
        Self::offsets(input, Self::BIAS / NARROW_LIMIT.cast_unsigned())
    }

    /// `sum` plus the block's products with `input`.
    #[inline]
    #[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
    fn accumulate<const N: usize>(&self, input: &Operand<N>, sum: __m512) -> __m512 {
        // Each half is a chain of its own, because `vpdpbusd` takes four or five cycles to deliver.
        let mut dots = Self::unbiased(input);
        for quad in 0..QUADS / 2 {
            dots = two!(|half| {
                let quad = QUADS / 2 * half + quad;
                _mm512_dpbusd_epi32(dots[half], self.weights[quad], spread(&input.quads[quad]))
            });
        }
        if !F::SCALES.has_halves() {
            dots[0] = _mm512_add_epi32(dots[0], dots[1]);
        }
        self.add_scaled(dots, input, sum)
    }

    /// `accumulate` for eight inputs, whose chains together keep both multipliers busy.
    #[inline]
    #[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
    fn accumulate_tile<const N: usize>(&self, inputs: [&Operand<N>; 8], sums: &mut [Sums; 8]) {
        let mut dots = eight!(|t| Self::unbiased(inputs[t]));
        eight!(|quad| {
            let part = if F::SCALES.has_halves() { quad / (QUADS / 2) } else { 0 };
            for (dots, input) in dots.iter_mut().zip(inputs) {
                let quads = spread(&input.quads[quad]);
                dots[part] = in_order(_mm512_dpbusd_epi32(dots[part], self.weights[quad], quads));
            }
        });
        for t in 0..8 {
            sums[t].0 = cast(self.add_scaled(dots[t], inputs[t], cast(sums[t].0)));
        }
    }

    #[inline]
    #[target_feature(enable = "avx512f,avx512bw")]
    fn add_scaled<const N: usize>(
        &self,
        dots: [__m512i; 2],
        input: &Operand<N>,
        sum: __m512,
    ) -> __m512 {
        let offsets = Self::offsets(input, 1);
        let products = BlockProducts {
            dots: two!(|half| Floats(_mm512_cvtepi32_ps(dots[half]))),
            offsets: two!(|half| Floats(_mm512_cvtepi32_ps(offsets[half]))),
            input_scale: Floats(cast(spread(&input.scales))),
        };
        self.scales.add(F::SCALES, products, Floats(sum)).0
    }
}

#[inline]
#[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
pub(super) fn gemv<F: Format, const N: usize, const STREAMS: usize>(
    isa: Avx512,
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
        |units, block, operand, sums| {
            sums.0 =
                cast(Unpacked::new(isa, format, units, block).accumulate(operand, cast(sums.0)));
        },
    );
}

/// Unpacks each block into registers once, and streams the inputs past it.
#[inline(never)]
#[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
pub(super) fn gemm<F: Format, const N: usize>(
    isa: Avx512,
    format: F,
    panel: Panel,
    inputs: &[&[Operand<N>]],
    sums: &mut [Sums],
) {
    let ((tiles, rest), (tile_sums, rest_sums)) = (inputs.as_chunks::<8>(), sums.as_chunks_mut());
    for Superblock { first, units, blocks } in F::superblocks(panel.bytes, panel.blocks) {
        isa.prefetch(units, panel.ahead);
        for (index, block) in (first..).zip(blocks) {
            isa.prefetch(block, panel.ahead);
            let weights = Unpacked::new(isa, format, units, block);
            for (tile, sums) in tiles.iter().zip(&mut *tile_sums) {
                // SAFETY: `dispatch.rs` checked that each input is as long as the panel.
                weights.accumulate_tile(eight!(|t| unsafe { tile[t].get_unchecked(index) }), sums);
            }
            for (input, sums) in rest.iter().zip(&mut *rest_sums) {
                sums.0 = cast(weights.accumulate(&input[index], cast(sums.0)));
            }
        }
    }
}
