//! Detecting AVX2, and its float operations.

use std::arch::x86_64::*;

use bytemuck::cast;
use half::f16;

use super::{axpy, products, rounding};
use crate::activation::{Activation, Operand};
use crate::blocks::{BLOCK, LANES};
use crate::formats::{Format, Lanes, RowFormat};
use crate::isa::interface::{Factors, Isa, MAX_STREAMS, Panel, SpanSums, Sums, Terms};
use crate::isa::peak;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx2(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }
}

macro_rules! lanewise {
    ($($method:ident($($operand:ident),+) = $intrinsic:ident;)+) => {$(
        #[inline(always)]
        fn $method(self, $($operand: Vector),+) -> Vector {
            detected!([$intrinsic($($operand[0]),+), $intrinsic($($operand[1]),+)])
        }
    )+};
}

type Vector = [__m256; 2];

impl Lanes for Avx2 {
    type Vector = Vector;

    #[inline(always)]
    fn splat(self, value: f32) -> Vector {
        [detected!(_mm256_set1_ps(value)); 2]
    }

    #[inline(always)]
    fn load_f16(self, values: &[f16; LANES]) -> Vector {
        let [low, high]: [__m128i; 2] = cast(*values);
        detected!([_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)])
    }

    #[inline(always)]
    fn load_i8(self, values: &[i8; LANES]) -> Vector {
        let sides: [i64; 2] = cast(*values);
        detected!(two!(|side| {
            _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(sides[side])))
        }))
    }

    lanewise! {
        mul(a, b) = _mm256_mul_ps;
    }
}

impl Isa for Avx2 {
    const STREAMS: usize = MAX_STREAMS;
    const ACCUMULATORS: usize = 4;

    fn bare_products(self, rounds: usize) -> usize {
        detected!(peak::avx2(rounds))
    }

    fn name(self) -> &'static str {
        "avx2"
    }

    #[inline(always)]
    fn enabled<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        fn run<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        detected!(run(body))
    }

    #[inline(always)]
    fn quantize(self, values: &[f32; BLOCK]) -> Activation {
        detected!(rounding::quantize(values))
    }

    #[inline(always)]
    fn quantize_lanes(self, rows: &[[[f32; LANES]; 4]]) -> Factors {
        detected!(rounding::quantize_lanes(rows))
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
            1 => detected!(products::gemv::<F, N, 1>(self, format, panels, input, sums)),
            _ => detected!(products::gemv::<F, N, 2>(self, format, panels, input, sums)),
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
        detected!(products::gemm(self, format, panel, inputs, sums));
    }

    #[inline(always)]
    fn axpy<F: RowFormat>(
        self,
        format: F,
        terms: &Terms<F::Block>,
        strip: usize,
        sums: &mut SpanSums,
    ) {
        detected!(axpy::add_strip(format, terms, strip, sums));
    }

    #[inline(always)]
    fn prefetch<B>(self, block: &B, distance: isize) {
        detected!(products::prefetch(block, distance));
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Vector {
        cast(*values)
    }

    #[inline(always)]
    fn unload(self, vector: Vector) -> [f32; LANES] {
        cast(vector)
    }

    lanewise! {
        add(a, b) = _mm256_add_ps;
        sub(a, b) = _mm256_sub_ps;
        div(a, b) = _mm256_div_ps;
        max(a, b) = _mm256_max_ps;
        min(a, b) = _mm256_min_ps;
        fma(a, b, c) = _mm256_fmadd_ps;
        low_bits_to_exponent(a) = low_bits_to_exponent;
    }
}

#[inline]
#[target_feature(enable = "avx2")]
fn low_bits_to_exponent(a: __m256) -> __m256 {
    _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(a)))
}
