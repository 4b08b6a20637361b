//! A batched axpy over single rows, in integers.
//!
//! Rows go in groups. In each lane, the group's factors times their block scales are rounded to
//! int8, as activations are. Transposing the bytes of four rows then turns the axpy into the
//! four-way dot product that every instruction set has, and leaves the columns in their own order.

use std::array::from_fn;

use half::f16;

use crate::blocks::{BLOCK, Block4, Block8, Encoding, LANES};
use crate::isa::Isa;

/// The rows whose factors share a scale. With 4-bit weights their sums fit 16-bit lanes.
pub(crate) const GROUP: usize = 16;
/// The columns of each block that one call of an instruction set's kernel covers.
pub(crate) const STRIP: usize = 8;

/// One span of a group of rows, which is padded to whole fours with factors of zero.
pub(crate) struct Terms<'a, B> {
    pub blocks: &'a [[&'a B; 4]],
    pub factors: &'a Factors,
}

/// A group's factors for one span. No code is -128.
#[derive(Default)]
pub(crate) struct Factors {
    /// For each four rows and each lane.
    pub codes: [[[i8; 4]; LANES]; GROUP / 4],
    pub scales: [f32; LANES],
}

/// One span of the sum, by lane.
pub(crate) type SpanSums = [[f32; BLOCK]; LANES];

#[inline(always)]
pub(crate) fn add<I: Isa>(
    isa: I,
    encoding: Encoding,
    rows: &[&[u8]],
    factors: &[f32],
    sums: &mut [f32],
) {
    let sums: &mut [SpanSums] = bytemuck::cast_slice_mut(sums);
    match encoding {
        Encoding::Q4(table) => sweep(
            isa,
            (rows, factors, sums),
            |block: &Block4| &block.scales,
            #[inline(always)]
            |terms, strip, sums| isa.axpy_q4(table, terms, strip, sums),
        ),
        Encoding::Q8 => sweep(
            isa,
            (rows, factors, sums),
            |block: &Block8| &block.scales,
            #[inline(always)]
            |terms, strip, sums| isa.axpy_q8(terms, strip, sums),
        ),
    }
}

#[inline(always)]
fn sweep<B: bytemuck::Pod>(
    isa: impl Isa,
    (rows, factors, sums): (&[&[u8]], &[f32], &mut [SpanSums]),
    scales_of: impl Fn(&B) -> &[f16; LANES],
    add_strip: impl Fn(&Terms<B>, usize, &mut SpanSums),
) {
    const STRIPS: usize = BLOCK / STRIP;
    let spans = sums.len();
    // Past the last row, the first stands in: with a factor of zero, or as a harmless prefetch.
    let group = |first: usize| -> [&[B]; GROUP] {
        from_fn(|r| bytemuck::cast_slice(rows.get(first + r).unwrap_or(&rows[0])))
    };
    let mut next = group(0);
    next.iter().take(rows.len()).for_each(|row| isa.prefetch(&row[0], 0));
    for (index, factors) in factors.chunks(GROUP).enumerate() {
        let rows = std::mem::replace(&mut next, group((index + 1) * GROUP));
        let (fours, mut products) = (factors.len().div_ceil(4), [[0.0; LANES]; GROUP]);
        let mut blocks = [&rows[0][0]; GROUP];
        for (span, sums) in sums.iter_mut().enumerate() {
            for (r, &factor) in factors.iter().enumerate() {
                blocks[r] = &rows[r][span];
                let scales = isa.load_f16(scales_of(blocks[r]));
                products[r] = isa.unload(isa.mul(scales, isa.splat(factor)));
            }
            let factors = isa.quantize_lanes(&products.as_chunks().0[..fours]);
            let terms = Terms { blocks: &blocks.as_chunks().0[..fours], factors: &factors };
            // The next blocks are asked for a few at a time, so that loads never queue up.
            let (ahead, at) = if span + 1 < spans { (&rows, span + 1) } else { (&next, 0) };
            for strip in 0..STRIPS {
                for four in &ahead.as_chunks::<STRIPS>().0[..fours] {
                    isa.prefetch(&four[strip][0], (at * size_of::<B>()).cast_signed());
                }
                add_strip(&terms, strip, sums);
            }
        }
    }
}
