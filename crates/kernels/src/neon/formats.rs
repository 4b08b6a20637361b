//! Unpacking weights. A register holds a quarter of a panel: four columns of four rows.

use std::arch::aarch64::*;

use bytemuck::cast;
use half::f16;

use super::instructions::{widen_high, widen_low};
use crate::blocks::{Block4, Block8, LANES, Table};

/// The part of a kernel that depends on how the weights are stored.
pub(super) trait Format: Copy {
    type Block;

    fn scales(block: &Self::Block) -> &[f16; LANES];
    /// Columns `8 * strip..8 * strip + 4` of a quarter, and the next four.
    fn strip(self, block: &Self::Block, strip: usize, quarter: usize) -> [int8x16_t; 2];
    /// The same of four blocks, for each of the quarter's lanes. A word is a column of the four.
    fn transposed(
        self,
        blocks: [&Self::Block; 4],
        strip: usize,
        quarter: usize,
    ) -> [[int8x16_t; 2]; 4];

    /// The scales of quarters `2 * side` and `2 * side + 1`.
    #[inline(always)]
    fn side_scales(block: &Self::Block, side: usize) -> [float32x4_t; 2] {
        let halves = cast(Self::scales(block).as_chunks::<8>().0[side]);
        [widen_low(halves), widen_high(halves)]
    }
}

#[inline(always)]
pub(super) fn quarter_of<T: bytemuck::Pod>(bytes: &[T], quarter: usize) -> int8x16_t {
    bytemuck::pod_read_unaligned(&bytemuck::cast_slice(bytes)[16 * quarter..][..16])
}

/// Register `k` gets lane `k`. Each of its words is one column of the four rows.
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

/// The table. Arm multiplies signed bytes by signed ones, so it needs no bias.
#[derive(Clone, Copy)]
pub(super) struct Q4(int8x16_t);

impl Q4 {
    #[inline(always)]
    pub fn new(table: Table) -> Self {
        Self(cast(table.values()))
    }

    #[inline(always)]
    fn look_up(self, codes: int8x16_t) -> [int8x16_t; 2] {
        baseline!([
            vqtbl1q_s8(self.0, vandq_u8(cast(codes), vdupq_n_u8(15))),
            vqtbl1q_s8(self.0, vshrq_n_u8::<4>(cast(codes))),
        ])
    }
}

impl Format for Q4 {
    type Block = Block4;

    #[inline(always)]
    fn scales(block: &Block4) -> &[f16; LANES] {
        &block.scales
    }

    #[inline(always)]
    fn strip(self, block: &Block4, strip: usize, quarter: usize) -> [int8x16_t; 2] {
        self.look_up(quarter_of(&block.codes[strip], quarter))
    }

    /// Transposing the codes, before they are unpacked, takes half the shuffles.
    #[inline(always)]
    fn transposed(self, blocks: [&Block4; 4], strip: usize, quarter: usize) -> [[int8x16_t; 2]; 4] {
        let codes = transpose(four!(|r| quarter_of(&blocks[r].codes[strip], quarter)));
        four!(|lane| self.look_up(codes[lane]))
    }
}

#[derive(Clone, Copy)]
pub(super) struct Q8;

impl Format for Q8 {
    type Block = Block8;

    #[inline(always)]
    fn scales(block: &Block8) -> &[f16; LANES] {
        &block.scales
    }

    #[inline(always)]
    fn strip(self, block: &Block8, strip: usize, quarter: usize) -> [int8x16_t; 2] {
        let [first, last] = &block.codes.as_chunks().0[strip];
        [quarter_of(first, quarter), quarter_of(last, quarter)]
    }

    #[inline(always)]
    fn transposed(self, blocks: [&Block8; 4], strip: usize, quarter: usize) -> [[int8x16_t; 2]; 4] {
        let strips = four!(|r| self.strip(blocks[r], strip, quarter));
        let (first, last) =
            (transpose(four!(|r| strips[r][0])), transpose(four!(|r| strips[r][1])));
        four!(|lane| [first[lane], last[lane]])
    }
}
