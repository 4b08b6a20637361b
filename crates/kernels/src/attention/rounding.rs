//! Rounding a key or a value for the cache. Both precisions saturate at f16's range.

use std::ops::Range;

use half::f16;

use super::hadamard::{self, MAX_BLOCK};
use crate::activation::Rounding;
use crate::blocks::LANES;
use crate::isa::Isa;
#[cfg(target_arch = "aarch64")]
use crate::isa::to_f16;
use crate::vector::reduce;

/// Whether every value is within f16's range.
pub(super) fn fits_halves(values: &[f32]) -> bool {
    values.iter().fold(true, |all, x| all & (x.abs() <= f16::MAX.to_f32_const()))
}

/// Up to a vector of `values`, saturating at f16's range, and padded with zeros.
pub(super) fn to_halves(values: &[f32]) -> [f16; LANES] {
    let mut clamped = [0.0; LANES];
    for (clamped, value) in clamped.iter_mut().zip(values) {
        *clamped = value.clamp(f16::MIN.to_f32_const(), f16::MAX.to_f32_const());
    }
    to_f16(clamped)
}

#[cfg(not(target_arch = "aarch64"))]
fn to_f16(values: [f32; LANES]) -> [f16; LANES] {
    let mut halves = [f16::ZERO; LANES];
    half::slice::HalfFloatSliceExt::convert_from_f32_slice(&mut halves[..], &values);
    halves
}

/// Rotates `values`, padded with zeros to `width`, and rounds them to codes within ±127. Code `i`
/// goes to `codes[i * stride]`. Returns the codes' scale, which is NaN if any value is.
#[inline(always)]
pub(crate) fn round_to_codes(
    isa: impl Isa,
    values: &[f32],
    width: usize,
    codes: &mut [i8],
    stride: usize,
) -> f32 {
    // Adding this rounds to an integer, and leaves it in the low bits in two's complement.
    const ROUND: f32 = 12_582_912.0;
    let mut buffer = [0.0; MAX_BLOCK];
    let mut peaks = isa.splat(0.0);
    for block in hadamard::blocks(width) {
        for vector in rotated_block(isa, values, block, &mut buffer) {
            let vector = isa.load(vector);
            peaks = isa.max(peaks, isa.max(vector, isa.sub(isa.splat(0.0), vector)));
        }
    }
    let Rounding { scale, factor } = Rounding::for_peak(reduce(isa.unload(peaks), f32::max));

    // A head can be wider than the buffer, so each block is rotated again.
    let mut index = 0;
    for block in hadamard::blocks(width) {
        for vector in rotated_block(isa, values, block, &mut buffer) {
            let rounded = isa.fma(isa.load(vector), isa.splat(factor), isa.splat(ROUND));
            for lane in isa.unload(rounded) {
                codes[index] = lane.to_bits() as i8;
                index += stride;
            }
        }
    }
    if values.iter().fold(false, |any, x| any | x.is_nan()) { f32::NAN } else { scale }
}

/// One `block` of the padded `values`, saturated and then rotated. A NaN counts as f16's minimum.
#[inline(always)]
fn rotated_block<'a>(
    isa: impl Isa,
    values: &[f32],
    block: Range<usize>,
    buffer: &'a mut [f32; MAX_BLOCK],
) -> &'a [[f32; LANES]] {
    let buffer = &mut buffer[..block.len()];
    let values = &values[block.start..block.end.min(values.len())];
    buffer[..values.len()].copy_from_slice(values);
    let (lowest, highest) =
        (isa.splat(f16::MIN.to_f32_const()), isa.splat(f16::MAX.to_f32_const()));
    for vector in buffer.as_chunks_mut().0 {
        *vector = isa.unload(isa.min(isa.max(isa.load(vector), lowest), highest));
    }
    hadamard::rotate(isa, buffer, values.len());
    buffer.as_chunks().0
}
