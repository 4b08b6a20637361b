//! AVX-512 with VNNI. One register spans a panel, and `vpdpbusd` does four columns of it.

use std::arch::x86_64::*;
use std::marker::PhantomData;

use bytemuck::cast;
use half::f16;

use super::avx2::Avx2;
use super::interface::{Factors, Isa, Panel, SpanSums, Sums, Terms};
use crate::activation::{Activation, Operand};
use crate::blocks::{BLOCK, LANES};
use crate::formats::{ByteVector, Format, NARROW_LIMIT, Scales, WeightRange};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512(Avx2);

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vnni");
        Avx2::detect().filter(|_| present).map(Self)
    }
}

macro_rules! lanewise {
    ($($method:ident($($operand:ident),+) = $intrinsic:ident;)+) => {$(
        #[inline(always)]
        fn $method(self, $($operand: __m512),+) -> __m512 {
            detected!($intrinsic($($operand),+))
        }
    )+};
}

impl Isa for Avx512 {
    type Vector = __m512;
    const ACCUMULATORS: usize = 16;

    fn name(self) -> &'static str {
        "avx512-vnni"
    }

    #[inline(always)]
    fn enabled<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
        fn run<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        detected!(run(body))
    }

    /// A block of codes is 256 bits, so wider registers would gain nothing.
    #[inline(always)]
    fn quantize(self, values: &[f32; BLOCK]) -> Activation {
        self.0.quantize(values)
    }

    #[inline(always)]
    fn quantize_lanes(self, rows: &[[[f32; LANES]; 4]]) -> Factors {
        self.0.quantize_lanes(rows)
    }

    #[inline(always)]
    fn gemv<F: Format, const N: usize>(
        self,
        format: F,
        panel: Panel<F::Block>,
        input: &[Operand<N>],
    ) -> Sums {
        detected!(gemv(self, format, panel, input))
    }

    #[inline(always)]
    fn gemm<F: Format, const N: usize>(
        self,
        format: F,
        panel: Panel<F::Block>,
        inputs: &[&[Operand<N>]],
        sums: &mut [Sums],
    ) {
        detected!(gemm(self, format, panel, inputs, sums));
    }

    /// Most of an axpy is shuffles, which many CPUs run half as often at this width.
    #[inline(always)]
    fn axpy<F: Format>(
        self,
        format: F,
        terms: &Terms<F::Block>,
        strip: usize,
        sums: &mut SpanSums,
    ) {
        self.0.axpy(format, terms, strip, sums);
    }

    #[inline(always)]
    fn prefetch<B>(self, block: &B, distance: isize) {
        self.0.prefetch(block, distance);
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m512 {
        detected!(_mm512_set1_ps(value))
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> __m512 {
        cast(*values)
    }

    #[inline(always)]
    fn load_f16(self, values: &[f16; LANES]) -> __m512 {
        detected!(_mm512_cvtph_ps(cast(*values)))
    }

    #[inline(always)]
    fn unload(self, vector: __m512) -> [f32; LANES] {
        cast(vector)
    }

    #[inline(always)]
    fn low_bits_to_exponent(self, a: __m512) -> __m512 {
        cast(detected!(_mm512_slli_epi32::<23>(cast(a))))
    }

    lanewise! {
        add(a, b) = _mm512_add_ps;
        sub(a, b) = _mm512_sub_ps;
        mul(a, b) = _mm512_mul_ps;
        div(a, b) = _mm512_div_ps;
        max(a, b) = _mm512_max_ps;
        min(a, b) = _mm512_min_ps;
        fma(a, b, c) = _mm512_fmadd_ps;
    }
}

/// Only [`Unpacked::new`] makes one, so a value proves that the CPU has AVX-512.
#[derive(Clone, Copy)]
struct Bytes(__m512i);

impl ByteVector for Bytes {
    #[inline(always)]
    fn low_nibbles(self) -> Self {
        Self(detected!(_mm512_and_si512(self.0, _mm512_set1_epi8(15))))
    }

    #[inline(always)]
    fn high_nibbles(self) -> Self {
        Self(detected!(_mm512_srli_epi16::<4>(self.0))).low_nibbles()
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

/// A word of an operand for each lane: the one word, or all sixteen.
#[inline]
#[target_feature(enable = "avx512f")]
fn spread<T: bytemuck::Pod, const N: usize>(words: &[T; N]) -> __m512i {
    if N == 1 { _mm512_set1_epi32(cast(words[0])) } else { cast(words.as_chunks::<LANES>().0[0]) }
}

/// A block in registers.
struct Unpacked<F> {
    /// Four columns to a register, plus [`Self::BIAS`].
    weights: [__m512i; 8],
    scales: __m512,
    format: PhantomData<F>,
}

impl<F: Format> Unpacked<F> {
    /// What makes every weight unsigned, as `vpdpbusd` needs.
    const BIAS: u8 = match F::RANGE {
        WeightRange::Narrow => NARROW_LIMIT.cast_unsigned(),
        WeightRange::Full => 128,
    };

    #[inline]
    #[target_feature(enable = "avx512f,avx512bw")]
    fn new(format: F, block: &F::Block) -> Self {
        let load = |plane: usize| Bytes(cast(F::planes(block)[plane]));
        let unpack = |strip, half| format.unpack(load, strip, half, Self::BIAS).0;
        let mut weights = [_mm512_setzero_si512(); 8];
        for (strip, halves) in weights.as_chunks_mut().0.iter_mut().enumerate() {
            *halves = [unpack(strip, 0), unpack(strip, 1)];
        }
        let Scales::PerRow(scales) = F::scales(block);
        Self { weights, scales: _mm512_cvtph_ps(cast(*scales)), format: PhantomData }
    }

    /// Minus what the bias adds to each row's dot product with `input`.
    #[inline]
    #[target_feature(enable = "avx512f")]
    fn offsets<const N: usize>(input: &Operand<N>) -> __m512i {
        let multiple = i32::from(Self::BIAS) / i32::from(NARROW_LIMIT);
        _mm512_mullo_epi32(spread(&input.offsets), _mm512_set1_epi32(multiple))
    }

    /// `sum` plus the block's products with `input`.
    #[inline]
    #[target_feature(enable = "avx512f,avx512vnni")]
    fn accumulate<const N: usize>(&self, input: &Operand<N>, sum: __m512) -> __m512 {
        // Two chains, because `vpdpbusd` takes four or five cycles to deliver.
        let mut dots = [Self::offsets(input), _mm512_setzero_si512()];
        for (j, &weights) in self.weights.iter().enumerate() {
            let quad = spread(&input.quads[j]);
            dots[j % 2] = _mm512_dpbusd_epi32(dots[j % 2], weights, quad);
        }
        self.add_scaled(_mm512_add_epi32(dots[0], dots[1]), input, sum)
    }

    /// `accumulate` for `T` inputs, each of which is one chain. Eight keep both multipliers busy.
    #[inline]
    #[target_feature(enable = "avx512f,avx512vnni")]
    fn accumulate_tile<const N: usize, const T: usize>(
        &self,
        inputs: [&Operand<N>; T],
        sums: &mut [Sums; T],
    ) {
        let mut dots = [_mm512_setzero_si512(); T];
        for t in 0..T {
            dots[t] = Self::offsets(inputs[t]);
        }
        for (j, &weights) in self.weights.iter().enumerate() {
            for t in 0..T {
                dots[t] = _mm512_dpbusd_epi32(dots[t], weights, spread(&inputs[t].quads[j]));
            }
        }
        for t in 0..T {
            sums[t].0 = cast(self.add_scaled(dots[t], inputs[t], cast(sums[t].0)));
        }
    }

    #[inline]
    #[target_feature(enable = "avx512f")]
    fn add_scaled<const N: usize>(&self, dot: __m512i, input: &Operand<N>, sum: __m512) -> __m512 {
        let scales = _mm512_mul_ps(self.scales, cast(spread(&input.scales)));
        _mm512_fmadd_ps(_mm512_cvtepi32_ps(dot), scales, sum)
    }
}

#[inline]
#[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
fn gemv<F: Format, const N: usize>(
    isa: Avx512,
    format: F,
    panel: Panel<F::Block>,
    input: &[Operand<N>],
) -> Sums {
    let mut sum = _mm512_setzero_ps();
    for (block, input) in panel.blocks.iter().zip(input) {
        isa.prefetch(block, panel.ahead);
        sum = Unpacked::new(format, block).accumulate(input, sum);
    }
    Sums(cast(sum))
}

/// Unpacks each block into registers once, and streams the inputs past it.
#[inline(never)]
#[target_feature(enable = "avx512f,avx512bw,avx512vnni")]
fn gemm<F: Format, const N: usize>(
    isa: Avx512,
    format: F,
    panel: Panel<F::Block>,
    inputs: &[&[Operand<N>]],
    sums: &mut [Sums],
) {
    let ((tiles, rest), (tile_sums, rest_sums)) = (inputs.as_chunks::<8>(), sums.as_chunks_mut());
    for (index, block) in panel.blocks.iter().enumerate() {
        isa.prefetch(block, panel.ahead);
        let weights = Unpacked::new(format, block);
        for (tile, sums) in tiles.iter().zip(&mut *tile_sums) {
            // SAFETY: `dispatch.rs` checked that each input is as long as the panel.
            weights.accumulate_tile(tile.map(|input| unsafe { input.get_unchecked(index) }), sums);
        }
        for (input, sums) in rest.iter().zip(&mut *rest_sums) {
            sums.0 = cast(weights.accumulate(&input[index], cast(sums.0)));
        }
    }
}
