//! Widening stored scales, which all three Arm sets do alike.

use std::arch::aarch64::*;

use bytemuck::cast;
use half::f16;

use super::instructions::{widen_high, widen_low};
use crate::blocks::LANES;
use crate::formats::Lanes;

/// One register for each quarter of a panel.
pub(super) type Vector = [float32x4_t; 4];

/// Plain NEON, which every target of this module has.
#[derive(Clone, Copy)]
pub(super) struct Quarters;

impl Lanes for Quarters {
    type Vector = Vector;

    #[inline(always)]
    fn splat(self, value: f32) -> Vector {
        [baseline!(vdupq_n_f32(value)); 4]
    }

    #[inline(always)]
    fn load_f16(self, values: &[f16; LANES]) -> Vector {
        let [low, high] = cast(*values);
        [widen_low(low), widen_high(low), widen_low(high), widen_high(high)]
    }

    #[inline(always)]
    fn load_i8(self, values: &[i8; LANES]) -> Vector {
        baseline!({
            let bytes: int8x16_t = cast(*values);
            let sides = [vmovl_s8(vget_low_s8(bytes)), vmovl_high_s8(bytes)];
            let quarters = two!(|s| [vmovl_s16(vget_low_s16(sides[s])), vmovl_high_s16(sides[s])]);
            four!(|quarter| vcvtq_f32_s32(quarters[quarter / 2][quarter % 2]))
        })
    }

    #[inline(always)]
    fn mul(self, a: Vector, b: Vector) -> Vector {
        baseline!(four!(|quarter| vmulq_f32(a[quarter], b[quarter])))
    }
}
