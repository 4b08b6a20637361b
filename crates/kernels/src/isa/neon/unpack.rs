//! Unpacking weights. A register holds a quarter of a panel: four columns of four rows.

use std::arch::aarch64::*;

use bytemuck::cast;

use crate::formats::{ByteVector, Format};

impl ByteVector for int8x16_t {
    #[inline(always)]
    fn bits(self, shift: u8, mask: u8) -> Self {
        let shifted = baseline!(vshlq_u8(cast(self), vdupq_n_s8(-shift.cast_signed())));
        // A mask that keeps all that the shift has left would be an instruction for nothing.
        cast(if mask == 255 >> shift {
            shifted
        } else {
            baseline!(vandq_u8(shifted, vdupq_n_u8(mask)))
        })
    }

    #[inline(always)]
    fn or(self, other: Self) -> Self {
        baseline!(vorrq_s8(self, other))
    }

    #[inline(always)]
    fn look_up(self, table: [i8; 16], bias: u8) -> Self {
        baseline!(vqtbl1q_s8(cast::<_, Self>(table).plus(bias), cast(self)))
    }

    #[inline(always)]
    fn plus(self, bias: u8) -> Self {
        baseline!(vaddq_s8(self, vdupq_n_s8(bias.cast_signed())))
    }
}

#[inline(always)]
pub(super) fn quarter_of<T: bytemuck::Pod>(bytes: &[T], quarter: usize) -> int8x16_t {
    bytemuck::pod_read_unaligned(&bytemuck::cast_slice(bytes)[16 * quarter..][..16])
}

/// Register `k` gets lane `k`. Each of its words is one byte of the four rows.
#[inline(always)]
fn transpose([a, b, c, d]: [int8x16_t; 4]) -> [int8x16_t; 4] {
    baseline!({
        let [ab, cd]: [int16x8_t; 2] = cast([vzip1q_s8(a, b), vzip1q_s8(c, d)]);
        let [high_ab, high_cd]: [int16x8_t; 2] = cast([vzip2q_s8(a, b), vzip2q_s8(c, d)]);
        cast([
            vzip1q_s16(ab, cd),
            vzip2q_s16(ab, cd),
            vzip1q_s16(high_ab, high_cd),
            vzip2q_s16(high_ab, high_cd),
        ])
    })
}

/// Both halves of a strip. Arm multiplies signed bytes by signed ones, so it needs no bias.
#[inline(always)]
fn unpack<F: Format>(
    format: F,
    load: impl Fn(usize) -> int8x16_t + Copy,
    strip: usize,
) -> [int8x16_t; 2] {
    two!(|half| format.unpack(load, 2 * strip + half, 0))
}

/// Columns `8 * strip..8 * strip + 4` of a quarter, and the next four.
#[inline(always)]
pub(super) fn unpack_strip<F: Format>(
    format: F,
    block: &F::Block,
    strip: usize,
    quarter: usize,
) -> [int8x16_t; 2] {
    unpack(
        format,
        #[inline(always)]
        |plane| quarter_of(&F::planes(block)[plane], quarter),
        strip,
    )
}

/// A strip of four single rows, for each of a quarter's lanes. A word is one column of the rows.
///
/// Transposing the planes, before they are unpacked, takes fewer shuffles.
#[inline(always)]
pub(super) fn unpack_transposed<F: Format>(
    format: F,
    rows: [&F::Block; 4],
    strip: usize,
    quarter: usize,
) -> [[int8x16_t; 2]; 4] {
    four!(|lane| unpack(
        format,
        #[inline(always)]
        |plane| transpose(four!(|row| quarter_of(&F::planes(rows[row])[plane], quarter)))[lane],
        strip,
    ))
}
