//! Detecting AVX-512 with VNNI, and its float operations.

use std::arch::x86_64::*;

use bytemuck::cast;
use half::f16;

use super::products::{gemm, gemv};
use crate::activation::{Activation, Operand};
use crate::blocks::{BLOCK, LANES};
use crate::formats::{Format, Lanes, RowFormat};
use crate::isa::avx2::Avx2;
use crate::isa::interface::{Factors, Isa, MAX_STREAMS, Panel, SpanSums, Sums, Terms};
use crate::isa::peak;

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

impl Lanes for Avx512 {
    type Vector = __m512;

    #[inline(always)]
    fn splat(self, value: f32) -> __m512 {
        detected!(_mm512_set1_ps(value))
    }

    #[inline(always)]
    fn load_f16(self, values: &[f16; LANES]) -> __m512 {
        detected!(_mm512_cvtph_ps(cast(*values)))
    }

    #[inline(always)]
    fn load_i8(self, values: &[i8; LANES]) -> __m512 {
        detected!(_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(cast(*values))))
    }

    lanewise! {
        mul(a, b) = _mm512_mul_ps;
    }
}

impl Isa for Avx512 {
    const STREAMS: usize = MAX_STREAMS;
    const ACCUMULATORS: usize = 16;

    fn bare_products(self, rounds: usize) -> usize {
        detected!(peak::avx512(rounds))
    }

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
        panels: &[Panel],
        input: &[Operand<N>],
        sums: &mut [Sums],
    ) {
        match panels.len() {
            1 => detected!(gemv::<F, N, 1>(self, format, panels, input, sums)),
            _ => detected!(gemv::<F, N, 2>(self, format, panels, input, sums)),
        }
    }

    #[inline(always)]
    fn gemm<F: Format, const N: usize>(
        self,
        format: F,
        panel: Panel,
        inputs: &[&[Operand<N>]],
        sums: &mut [Sums],
    ) {
        detected!(gemm(self, format, panel, inputs, sums));
    }

    /// Most of an axpy is shuffles, which many CPUs run half as often at this width.
    #[inline(always)]
    fn axpy<F: RowFormat>(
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
    fn load(self, values: &[f32; LANES]) -> __m512 {
        cast(*values)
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
        div(a, b) = _mm512_div_ps;
        max(a, b) = _mm512_max_ps;
        min(a, b) = _mm512_min_ps;
        fma(a, b, c) = _mm512_fmadd_ps;
    }
}
