//! A batched axpy over single rows, in integers.
//!
//! Rows go in groups. In each lane, the group's factors times their block scales are rounded to
//! int8, as activations are. Transposing the bytes of four rows then turns the axpy into the
//! four-way dot product that every instruction set has, and leaves the columns in their own order.

use std::array::from_fn;

use crate::blocks::{LANES, STRIPS};
use crate::formats::RowFormat;
use crate::isa::{GROUP, Isa, SpanSums, Terms};

#[inline(always)]
pub(crate) fn add<F: RowFormat>(
    isa: impl Isa,
    format: F,
    rows: &[&[u8]],
    factors: &[f32],
    sums: &mut [f32],
) {
    let sums: &mut [SpanSums] = bytemuck::cast_slice_mut(sums);
    let spans = sums.len();
    // Past the last row, the first stands in: with a factor of zero, or as a harmless prefetch.
    let group = |first: usize| -> [&[F::Block]; GROUP] {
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
                let scales = F::row_scales(blocks[r]);
                products[r] = isa.unload(isa.mul(isa.load_f16(scales), isa.splat(factor)));
            }
            let factors = isa.quantize_lanes(&products.as_chunks().0[..fours]);
            let terms = Terms { blocks: &blocks.as_chunks().0[..fours], factors: &factors };
            // The next blocks are asked for a few at a time, so that loads never queue up.
            let (ahead, at) = if span + 1 < spans { (&rows, span + 1) } else { (&next, 0) };
            for strip in 0..STRIPS {
                for four in &ahead.as_chunks::<STRIPS>().0[..fours] {
                    isa.prefetch(&four[strip][0], (at * size_of::<F::Block>()).cast_signed());
                }
                isa.axpy(format, &terms, strip, sums);
            }
        }
    }
}
