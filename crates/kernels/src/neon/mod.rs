//! 64-bit Arm: baseline NEON, with dotprod, and with i8mm as well. They share all but the multiply.

/// Runs instructions of plain NEON.
macro_rules! baseline {
    ($instructions:expr) => {
        // SAFETY: NEON is part of every target that this module is built for.
        unsafe { $instructions }
    };
}

/// An array of four. Unlike a closure, it is sure to be inlined and unrolled.
macro_rules! four {
    (|$index:ident| $value:expr) => {
        [
            {
                let $index = 0;
                $value
            },
            {
                let $index = 1;
                $value
            },
            {
                let $index = 2;
                $value
            },
            {
                let $index = 3;
                $value
            },
        ]
    };
}

mod dots;
mod formats;
mod i8mm;
mod instructions;
mod products;
mod rounding;

use std::arch::aarch64::*;
use std::arch::is_aarch64_feature_detected;

use bytemuck::cast;
use half::f16;

use self::dots::{Dots, Long, Sdot, Short};
use self::formats::{Format, Q4, Q8};
use self::instructions::{widen_high, widen_low};
pub(crate) use self::rounding::to_f16;
use crate::axpy::{Factors, SpanSums, Terms};
use crate::blocks::{Activation, BLOCK, Block4, Block8, LANES, Operand, Table};
use crate::isa::{Isa, Panel, Sums};

const BASELINE: u8 = 0;
const DOTPROD: u8 = 1;
const I8MM: u8 = 2;

/// A level includes those below it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Arm<const LEVEL: u8>(());

pub(crate) type Neon = Arm<BASELINE>;
pub(crate) type Dotprod = Arm<DOTPROD>;
pub(crate) type I8mm = Arm<I8MM>;

/// Calls a function of `products` with the best way of multiplying. `$plain` is that of plain NEON.
macro_rules! multiplying {
    ($function:ident::<$plain:ty $(, $generic:tt)+>($($argument:expr),+)) => {
        // SAFETY: the method's `self` comes only from `detect`, which found its level's features.
        unsafe {
            if LEVEL >= DOTPROD {
                products::$function::<Sdot $(, $generic)+>($($argument),+)
            } else {
                products::$function::<$plain $(, $generic)+>($($argument),+)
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

    #[inline(always)]
    fn gemm<Plain: Dots, F: Format, const N: usize>(
        self,
        format: F,
        panel: Panel<F::Block>,
        inputs: &[&[Operand<N>]],
        sums: &mut [Sums],
    ) {
        if LEVEL == I8MM && N == 1 {
            // SAFETY: `self` comes only from `detect`, which found dotprod and i8mm.
            return unsafe { i8mm::gemm(format, panel, inputs, sums) };
        }
        multiplying!(gemm::<Plain, F, N>(format, panel, inputs, sums));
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

type Vector = [float32x4_t; 4];

impl<const LEVEL: u8> Isa for Arm<LEVEL> {
    type Vector = Vector;
    const ACCUMULATORS: usize = 4;

    fn name(self) -> &'static str {
        ["neon", "neon-dotprod", "neon-i8mm"][usize::from(LEVEL)]
    }

    #[inline(always)]
    fn enabled<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod")]
        fn run<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `self` comes only from `detect`, which found its level's features.
        if LEVEL >= DOTPROD { unsafe { run(body) } } else { body() }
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
    fn gemv_q4<const N: usize>(
        self,
        table: Table,
        panel: Panel<Block4>,
        input: &[Operand<N>],
    ) -> Sums {
        multiplying!(gemv::<Short, Q4, N>(Q4::new(table), panel, input))
    }

    #[inline(always)]
    fn gemv_q8<const N: usize>(self, panel: Panel<Block8>, input: &[Operand<N>]) -> Sums {
        multiplying!(gemv::<Long, Q8, N>(Q8, panel, input))
    }

    #[inline(always)]
    fn gemm_q4<const N: usize>(
        self,
        table: Table,
        panel: Panel<Block4>,
        inputs: &[&[Operand<N>]],
        sums: &mut [Sums],
    ) {
        self.gemm::<Short, Q4, N>(Q4::new(table), panel, inputs, sums);
    }

    #[inline(always)]
    fn gemm_q8<const N: usize>(
        self,
        panel: Panel<Block8>,
        inputs: &[&[Operand<N>]],
        sums: &mut [Sums],
    ) {
        self.gemm::<Long, Q8, N>(Q8, panel, inputs, sums);
    }

    #[inline(always)]
    fn axpy_q4(self, table: Table, terms: &Terms<Block4>, strip: usize, sums: &mut SpanSums) {
        multiplying!(axpy::<Short, Q4>(Q4::new(table), terms, strip, sums));
    }

    #[inline(always)]
    fn axpy_q8(self, terms: &Terms<Block8>, strip: usize, sums: &mut SpanSums) {
        multiplying!(axpy::<Long, Q8>(Q8, terms, strip, sums));
    }

    #[inline(always)]
    fn prefetch<B>(self, block: &B, distance: isize) {
        instructions::prefetch(block, distance);
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Vector {
        [baseline!(vdupq_n_f32(value)); 4]
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Vector {
        cast(*values)
    }

    #[inline(always)]
    fn load_f16(self, values: &[f16; LANES]) -> Vector {
        let [low, high] = cast(*values);
        [widen_low(low), widen_high(low), widen_low(high), widen_high(high)]
    }

    #[inline(always)]
    fn unload(self, vector: Vector) -> [f32; LANES] {
        cast(vector)
    }

    lanewise! {
        add(a, b) = vaddq_f32(a, b);
        sub(a, b) = vsubq_f32(a, b);
        mul(a, b) = vmulq_f32(a, b);
        div(a, b) = vdivq_f32(a, b);
        // `fmax` and `fmin` treat NaN otherwise than x86 does.
        max(a, b) = vbslq_f32(vcgtq_f32(a, b), a, b);
        min(a, b) = vbslq_f32(vcltq_f32(a, b), a, b);
        fma(a, b, c) = vfmaq_f32(c, a, b);
        low_bits_to_exponent(a) = cast(vshlq_n_u32::<23>(cast(a)));
    }
}
