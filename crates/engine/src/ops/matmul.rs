//! The steps of a matrix product that one thread takes.

use kernels::{Activation, BLOCK, Kernels, LANES, MAX_INPUTS, Matrix};

/// How many of a matrix's `height` rows one task multiplies by `inputs` vectors. There are enough
/// tasks to even out unequal cores, and each is a long sequential read.
pub(crate) fn stripe_width(height: usize, threads: usize, inputs: usize) -> usize {
    // Many inputs sweep the rows once for each tile of them, so the rows must stay in the L2 cache.
    let most = if inputs == 1 { 512 } else { 64 };
    height.div_ceil(4 * threads).next_multiple_of(LANES).min(most)
}

/// [`Kernels::multiply`] for any number of inputs, in tiles of nearly equal size.
#[inline(always)]
pub(crate) fn multiply<'a>(
    kernels: Kernels,
    weights: Matrix,
    count: usize,
    input: impl Fn(usize) -> &'a [Activation],
    mut sink: impl FnMut(usize, usize, &[f32; LANES]),
) {
    let size = count.div_ceil(count.div_ceil(MAX_INPUTS));
    let mut tile = [&[][..]; MAX_INPUTS];
    for first in (0..count).step_by(size) {
        let tile = &mut tile[..size.min(count - first)];
        tile.iter_mut().zip(first..).for_each(|(slot, index)| *slot = input(index));
        kernels.multiply(
            weights,
            tile,
            #[inline(always)]
            |index, row, sums| sink(first + index, row, sums),
        );
    }
}

/// Multiplies `values` by a matrix's column scales, if it has any, and rounds them into the
/// first of `blocks`.
pub(crate) fn quantize_input(
    kernels: Kernels,
    values: &mut [f32],
    column_scales: &[f32],
    blocks: &mut [Activation],
) {
    values.iter_mut().zip(column_scales).for_each(|(value, scale)| *value *= scale);
    kernels.quantize(values, &mut blocks[..values.len() / BLOCK]);
}

/// `sums += weight * values`. Prefill and decode both add through this, so that they round alike.
#[inline(always)]
pub(crate) fn add_weighted(sums: &mut [f32], weight: f32, values: &[f32]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += weight * value;
    }
}
