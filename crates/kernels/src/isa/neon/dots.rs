//! Sums of four-way dot products: one instruction with dotprod, and two or four without.

use std::arch::aarch64::*;

use bytemuck::cast;

use super::instructions::{sdot, sdot_lane, smlal2, smull2};

/// For each 32-bit lane, the exact sum of products of its four bytes.
///
/// # Safety
/// The methods need the CPU features that the type names.
pub(crate) trait Dots: Copy {
    fn zero() -> Self;
    unsafe fn add(self, weights: int8x16_t, quads: int8x16_t) -> Self;
    fn total(self) -> int32x4_t;

    /// Every lane uses lane `LANE` of `quads`.
    #[inline(always)]
    unsafe fn add_lane<const LANE: i32>(self, weights: int8x16_t, quads: int8x16_t) -> Self {
        // SAFETY: NEON is part of the target, and the caller vouches for the rest.
        unsafe { self.add(weights, cast(vdupq_laneq_s32::<LANE>(cast(quads)))) }
    }
}

/// A 32-bit sum for each four bytes. It needs dotprod.
#[derive(Clone, Copy)]
pub(crate) struct Sdot(int32x4_t);

impl Dots for Sdot {
    #[inline(always)]
    fn zero() -> Self {
        Self(cast([0; 4]))
    }

    #[inline(always)]
    unsafe fn add(self, weights: int8x16_t, quads: int8x16_t) -> Self {
        // SAFETY: the caller vouches for dotprod.
        Self(unsafe { sdot(self.0, weights, quads) })
    }

    #[inline(always)]
    unsafe fn add_lane<const LANE: i32>(self, weights: int8x16_t, quads: int8x16_t) -> Self {
        // SAFETY: the caller vouches for dotprod.
        Self(unsafe { sdot_lane::<LANE>(self.0, weights, quads) })
    }

    #[inline(always)]
    fn total(self) -> int32x4_t {
        self.0
    }
}

/// A 16-bit sum for each byte. It holds eight products with narrow weights, which is a block.
#[derive(Clone, Copy)]
pub(crate) struct Short([int16x8_t; 2]);

impl Dots for Short {
    #[inline(always)]
    fn zero() -> Self {
        Self(cast([0; 8]))
    }

    #[inline(always)]
    unsafe fn add(self, weights: int8x16_t, quads: int8x16_t) -> Self {
        Self(baseline!([
            vmlal_s8(self.0[0], vget_low_s8(weights), vget_low_s8(quads)),
            smlal2(self.0[1], weights, quads),
        ]))
    }

    #[inline(always)]
    fn total(self) -> int32x4_t {
        baseline!(vpaddq_s32(vpaddlq_s16(self.0[0]), vpaddlq_s16(self.0[1])))
    }
}

/// A 32-bit sum for each two bytes, for weights of any size.
#[derive(Clone, Copy)]
pub(crate) struct Long([int32x4_t; 2]);

impl Dots for Long {
    #[inline(always)]
    fn zero() -> Self {
        Self(cast([0; 8]))
    }

    #[inline(always)]
    unsafe fn add(self, weights: int8x16_t, quads: int8x16_t) -> Self {
        Self(baseline!([
            vpadalq_s16(self.0[0], vmull_s8(vget_low_s8(weights), vget_low_s8(quads))),
            vpadalq_s16(self.0[1], smull2(weights, quads)),
        ]))
    }

    #[inline(always)]
    fn total(self) -> int32x4_t {
        baseline!(vpaddq_s32(self.0[0], self.0[1]))
    }
}
