//! Detecting the three Arm sets, and their float operations.

use std::arch::aarch64::*;
use std::arch::is_aarch64_feature_detected;

use bytemuck::cast;
use half::f16;

use super::dots::{Long, Short};
use super::lanes::{Quarters, Vector};
use super::{entries, i8mm, instructions, rounding};
use crate::activation::{Activation, Operand};
use crate::blocks::{BLOCK, LANES};
use crate::formats::{Format, Lanes, RowFormat, WeightRange};
use crate::isa::interface::{Factors, Isa, Panel, SpanSums, Sums, Terms};
use crate::isa::peak;

const BASELINE: u8 = 0;
const DOTPROD: u8 = 1;
const I8MM: u8 = 2;

/// A level includes those below it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Arm<const LEVEL: u8>(());

pub(crate) type Neon = Arm<BASELINE>;
pub(crate) type Dotprod = Arm<DOTPROD>;
pub(crate) type I8mm = Arm<I8MM>;

/// Calls a function of `entries` with the best way of multiplying the weights of `$format`.
macro_rules! multiplying {
    ($function:ident::<$format:ident $(, $generic:tt)*>($($argument:expr),+)) => {
        // SAFETY: the method's `self` comes only from `detect`, which found its level's features.
        unsafe {
            if const { LEVEL >= DOTPROD } {
                entries::dotprod::$function::<$format $(, $generic)*>($($argument),+)
            } else if const { matches!($format::RANGE, WeightRange::Full) } {
                entries::baseline::$function::<Long, $format $(, $generic)*>($($argument),+)
            } else {
                entries::baseline::$function::<Short, $format $(, $generic)*>($($argument),+)
            }
        }
    };
}

impl<const LEVEL: u8> Arm<LEVEL> {
    pub fn detect() -> Option<Self> {
        let present = (LEVEL < DOTPROD || is_aarch64_feature_detected!("dotprod"))
            && (LEVEL < I8MM || is_aarch64_feature_detected!("i8mm"));
        present.then_some(Self(()))
    }
}

macro_rules! lanewise {
    ($($method:ident($($operand:ident),+) = $value:expr;)+) => {$(
        #[inline(always)]
        fn $method(self, $($operand: Vector),+) -> Vector {
            baseline!(four!(|quarter| {
                $(let $operand = $operand[quarter];)+
                $value
            }))
        }
    )+};
}

impl<const LEVEL: u8> Lanes for Arm<LEVEL> {
    type Vector = Vector;

    #[inline(always)]
    fn splat(self, value: f32) -> Vector {
        Quarters.splat(value)
    }

    #[inline(always)]
    fn load_f16(self, values: &[f16; LANES]) -> Vector {
        Quarters.load_f16(values)
    }

    #[inline(always)]
    fn load_i8(self, values: &[i8; LANES]) -> Vector {
        Quarters.load_i8(values)
    }

    #[inline(always)]
    fn mul(self, a: Vector, b: Vector) -> Vector {
        Quarters.mul(a, b)
    }
}

impl<const LEVEL: u8> Isa for Arm<LEVEL> {
    const ACCUMULATORS: usize = 4;

    fn bare_products(self, rounds: usize) -> usize {
        // SAFETY: `self` comes only from `detect`, which found its level's features.
        unsafe {
            match LEVEL {
                BASELINE => peak::neon(rounds),
                DOTPROD => peak::dotprod(rounds),
                _ => peak::i8mm(rounds),
            }
        }
    }

    fn name(self) -> &'static str {
        ["neon", "neon-dotprod", "neon-i8mm"][usize::from(LEVEL)]
    }

    #[inline(always)]
    fn enabled<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod")]
        fn run<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // Inlined into the dispatch, the axpy takes a tenth more instructions.
        #[inline(never)]
        fn run_baseline<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` comes only from `detect`, which found its level's features.
        if LEVEL >= DOTPROD { unsafe { run(body) } } else { run_baseline(body) }
    }

    #[inline(always)]
    fn quantize(self, values: &[f32; BLOCK]) -> Activation {
        baseline!(rounding::quantize(values))
    }

    #[inline(always)]
    fn quantize_lanes(self, rows: &[[[f32; LANES]; 4]]) -> Factors {
        baseline!(rounding::quantize_lanes(rows))
    }

    #[inline(always)]
    fn gemv<F: Format, const N: usize>(
        self,
        format: F,
        panels: &[Panel],
        input: &[Operand<N>],
        sums: &mut [Sums],
    ) {
        sums[0] = multiplying!(gemv::<F, N>(format, panels[0], input));
    }

    #[inline(always)]
    fn gemm<F: Format, const N: usize>(
        self,
        format: F,
        panel: Panel,
        inputs: &[&[Operand<N>]],
        sums: &mut [Sums],
    ) {
        if const { LEVEL == I8MM && N == 1 } {
            // SAFETY: `self` comes only from `detect`, which found dotprod and i8mm.
            return unsafe { i8mm::gemm(format, panel, inputs, sums) };
        }
        multiplying!(gemm::<F, N>(format, panel, inputs, sums));
    }

    #[inline(always)]
    fn axpy<F: RowFormat>(
        self,
        format: F,
        terms: &Terms<F::Block>,
        strip: usize,
        sums: &mut SpanSums,
    ) {
        multiplying!(axpy::<F>(format, terms, strip, sums));
    }

    #[inline(always)]
    fn prefetch<B>(self, block: &B, distance: isize) {
        instructions::prefetch(block, distance);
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
        add(a, b) = vaddq_f32(a, b);
        sub(a, b) = vsubq_f32(a, b);
        div(a, b) = vdivq_f32(a, b);
        // `fmax` and `fmin` treat NaN otherwise than x86 does.
        max(a, b) = vbslq_f32(vcgtq_f32(a, b), a, b);
        min(a, b) = vbslq_f32(vcltq_f32(a, b), a, b);
        fma(a, b, c) = vfmaq_f32(c, a, b);
        low_bits_to_exponent(a) = cast(vshlq_n_u32::<23>(cast(a)));
    }
}
