//! Multiplying a batch by matrices of the fixed segment, on all threads, or by those on the GPU.

use kernels::{Activation, BLOCK, Grid, Kernels, LANES, MAX_INPUTS, Matrix};

use super::{Pass, Step, add_weighted};
use crate::error::Result;
use crate::format::Projection;
use crate::offload::{Gpu, Split};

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

/// A projection and, if it is on the GPU, its matrices there.
pub(super) type Placed<'a, const N: usize> =
    (&'a Projection<N>, Option<(&'a Gpu, &'a [gpu::Matrix])>);

impl<'a> Step<'a> {
    pub(super) fn placed<const N: usize>(
        self,
        projection: &'a Projection<N>,
        find: impl Fn(&Split) -> &[gpu::Matrix],
    ) -> Placed<'a, N> {
        let found = self.pass.gpu.map(|gpu| (gpu, find(&gpu.split)));
        (projection, found.filter(|(_, matrices)| !matrices.is_empty()))
    }

    /// Sets each output to `combine(output, product)`.
    pub(super) fn project<const N: usize>(
        self,
        (projection, placed): Placed<N>,
        inputs: &Grid<Activation>,
        outputs: &mut Grid<f32>,
        combine: impl Fn(f32, f32) -> f32 + Sync,
    ) -> Result<()> {
        let Some((gpu, matrices)) = placed else {
            self.project_on_cpu(projection, inputs, outputs, combine);
            return Ok(());
        };
        let (biases, width) = (self.fixed.scales(projection.biases), outputs.width());
        gpu.start(self.batches(), |program, tokens| {
            program.begin(tokens.clone().map(|token| inputs.row(token)), tokens.len(), width);
            matrices.iter().fold(0, |column, matrix| {
                program.multiply(matrix, column);
                column + matrix.height()
            });
        })?;
        let store = |all: &[f32]| {
            let rows = outputs.rows_mut(0..self.tokens).zip(all.chunks_exact(width));
            self.team.share(rows, |(outputs, products), _| {
                for (column, (x, &product)) in outputs.iter_mut().zip(products).enumerate() {
                    *x = combine(*x, biases.map_or(product, |biases| product + biases[column]));
                }
            });
        };
        gpu.finish(store).map(drop)
    }

    fn project_on_cpu<const N: usize>(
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
