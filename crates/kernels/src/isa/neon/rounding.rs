//! Rounding floats: to int8 for the products, and to f16 for the KV cache.

use std::arch::aarch64::*;

use bytemuck::cast;
use half::f16;

use super::instructions::narrow;
use crate::activation::{Activation, Rounding, SMALLEST_PEAK};
use crate::blocks::{BLOCK, LANES};
use crate::formats::NARROW_LIMIT;
use crate::isa::interface::Factors;

/// Magnitudes order as their bits do, and a NaN beats them all.
#[inline]
#[target_feature(enable = "neon")]
fn raise(peaks: uint32x4_t, values: float32x4_t) -> uint32x4_t {
    vmaxq_u32(peaks, cast(vabsq_f32(values)))
}

/// The products, which must lie within ±127, as bytes in order.
#[inline]
#[target_feature(enable = "neon")]
fn round(values: [float32x4_t; 4], factors: float32x4_t) -> int8x16_t {
    let [a, b, c, d] = four!(|i| cast(vcvtnq_s32_f32(vmulq_f32(values[i], factors))));
    vuzp1q_s8(cast(vuzp1q_s16(a, b)), cast(vuzp1q_s16(c, d)))
}

#[inline]
#[target_feature(enable = "neon")]
pub(super) fn quantize(values: &[f32; BLOCK]) -> Activation {
    let [first, last]: [[float32x4_t; 4]; 2] = cast(*values);
    let [a, b, c, d] = four!(|i| raise(cast(vabsq_f32(first[i])), last[i]));
    let peak = vmaxvq_u32(vmaxq_u32(vmaxq_u32(a, b), vmaxq_u32(c, d)));
    let Rounding { scale, factor } = Rounding::for_peak(f32::from_bits(peak));
    let codes = [round(first, vdupq_n_f32(factor)), round(last, vdupq_n_f32(factor))];

    // Each word holds the sums of an even and an odd pair of columns; add up each half's words.
    let [low, high]: [uint32x4_t; 2] = cast([vpaddlq_s8(codes[0]), vpaddlq_s8(codes[1])]);
    let pairs = cast(vaddq_s16(cast(vuzp1q_u32(low, high)), cast(vuzp2q_u32(low, high))));
    let pairs = vaddq_s16(cast(vuzp1q_u32(pairs, pairs)), cast(vuzp2q_u32(pairs, pairs)));
    let offsets = vmul_n_s16(vget_low_s16(pairs), -i16::from(NARROW_LIMIT));
    Activation::new(cast(codes), scale, cast(offsets))
}

#[inline]
#[target_feature(enable = "neon")]
pub(super) fn quantize_lanes(rows: &[[[f32; LANES]; 4]]) -> Factors {
    const BY_LANE: [u8; 16] = [0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15];
    let (mut factors, top) = (Factors::default(), vdupq_n_f32(127.0));
    let mut peaks = [vdupq_n_u32(0); 4];
    for &row in rows.as_flattened() {
        let row: [float32x4_t; 4] = cast(row);
        peaks = four!(|quarter| raise(peaks[quarter], row[quarter]));
    }
    let peaks: [float32x4_t; 4] = cast(peaks);
    factors.scales = cast(four!(|quarter| vdivq_f32(peaks[quarter], top)));
    let inverses = four!(|quarter| {
        let counts = vcgtq_f32(peaks[quarter], vdupq_n_f32(SMALLEST_PEAK));
        cast(vandq_u32(counts, cast(vdivq_f32(top, peaks[quarter]))))
    });
    for (codes, &rows) in factors.codes.iter_mut().zip(rows) {
        let rows: [[float32x4_t; 4]; 4] = cast(rows);
        *codes = cast(four!(|quarter| {
            vqtbl1q_s8(round(four!(|r| rows[r][quarter]), inverses[quarter]), cast(BY_LANE))
        }));
    }
    factors
}

/// The `half` crate would convert in software on cores that cannot also compute in f16.
#[inline(always)]
pub(crate) fn to_f16(values: [f32; LANES]) -> [f16; LANES] {
    let values: [float32x4_t; 4] = cast(values);
    cast(four!(|quarter| narrow(values[quarter])))
}
