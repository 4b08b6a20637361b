//! Multiplying a batch by matrices of the fixed segment, on all threads.

use kernels::{Activation, BLOCK, Grid, Kernels, LANES, MAX_INPUTS, Matrix};

use super::{Pass, Step, add_weighted};
use crate::format::Projection;

/// The rows in one task: enough tasks to even out unequal cores, each a long sequential read.
pub(super) fn stripe_width(rows: usize, threads: usize, tokens: usize) -> usize {
    // A batch sweeps its rows once per tile of tokens, so they have to stay in the L2 cache.
    let most = if tokens == 1 { 512 } else { 64 };
    rows.div_ceil(4 * threads).next_multiple_of(LANES).min(most)
}

/// [`Kernels::multiply`] for any number of inputs, in tiles of nearly equal size.
#[inline(always)]
pub(super) fn multiply<'a>(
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

impl Step<'_> {
    /// Sets each output to `combine(output, product)`.
    pub(super) fn project<const N: usize>(
        self,
        projection: &Projection<N>,
        inputs: &Grid<Activation>,
        outputs: &mut Grid<f32>,
        combine: impl Fn(f32, f32) -> f32 + Sync,
    ) {
        let Pass { kernels, tokens, .. } = self.pass;
        let matrices = projection.matrices.map(|m| self.fixed.matrix(m, inputs.width() * BLOCK));
        let biases = self.fixed.scales(projection.biases);
        let width = stripe_width(outputs.width(), self.team.threads(), tokens);
        self.team.share(outputs.stripes(outputs.width(), width), |mut stripe, _| {
            let (columns, mut top) = (stripe.columns(), 0);
            for matrix in matrices {
                let bottom = top + matrix.height();
                let (from, to) = (columns.start.max(top), columns.end.min(bottom));
                if from < to {
                    let (weights, offset) =
                        (matrix.rows(from - top..to - top), from - columns.start);
                    multiply(
                        kernels,
                        weights,
                        tokens,
                        |token| inputs.row(token),
                        #[inline(always)]
                        |token, row, sums| {
                            let mut sums = *sums;
                            if let Some(biases) = biases {
                                add_weighted(&mut sums, 1.0, &biases[from + row..][..LANES]);
                            }
                            let outputs = &mut stripe.row(token)[offset + row..][..LANES];
                            outputs.iter_mut().zip(sums).for_each(|(x, sum)| *x = combine(*x, sum));
                        },
                    );
                }
                top = bottom;
            }
        });
    }
}
