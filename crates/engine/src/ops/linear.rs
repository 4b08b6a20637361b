//! A linear map that knows where its weights live: with the CPU, or on the GPU.

use std::ops::Range;
use std::sync::Arc;

use kernels::{Activation, BLOCK, Grid, LANES};
use platform::Team;

use super::matmul::{add_weighted, multiply, stripe_width};
use super::matrices::Matrices;
use super::pass::Pass;
use super::tensors::{FixedSegment, Values};
use crate::error::{Interrupt, Result};
use crate::format::{Projection, Tensor};
use crate::offload::{Gpu, PROGRAM_TOKENS, Split};

/// Matrices that read the same input, and whose outputs follow one another.
pub(crate) struct Linear {
    /// Multiplies the input before it is quantized.
    pub column_scales: Values<f32>,
    biases: Values<f32>,
    /// The width of an input.
    pub columns: usize,
    /// The width of an output.
    pub height: usize,
    residence: Residence,
}

enum Residence {
    Cpu(Matrices),
    Gpu { gpu: Arc<Gpu>, matrices: Vec<gpu::Matrix> },
}

/// What becomes of the products, after each is multiplied by `scale`.
#[derive(Clone, Copy)]
pub(crate) enum Output {
    Replace { scale: f32 },
    Add { scale: f32 },
}

impl Output {
    #[inline(always)]
    fn store(self, outputs: &mut [f32], mut products: [f32; LANES], biases: &[f32]) {
        if !biases.is_empty() {
            add_weighted(&mut products, 1.0, &biases[..LANES]);
        }
        let outputs = &mut outputs[..LANES];
        match self {
            Self::Replace { scale } => outputs.copy_from_slice(&products.map(|sum| scale * sum)),
            Self::Add { scale } => add_weighted(outputs, scale, &products),
        }
    }
}

/// The rows of each of the GPU's programs, for a batch of `rows`.
pub(crate) fn program_rows(rows: usize) -> impl Iterator<Item = Range<usize>> {
    (0..rows).step_by(PROGRAM_TOKENS).map(move |first| first..rows.min(first + PROGRAM_TOKENS))
}

impl Linear {
    /// For matrices that no plan puts on the GPU.
    pub fn on_cpu(
        projection: &Projection<impl AsRef<[Tensor]>>,
        columns: usize,
        fixed: &FixedSegment,
    ) -> Self {
        Self::new(projection, columns, fixed, None, |_| &[])
    }

    /// `on_gpu` finds the matrices in the GPU's share of the model. It has none if they are not there.
    pub fn new(
        projection: &Projection<impl AsRef<[Tensor]>>,
        columns: usize,
        fixed: &FixedSegment,
        gpu: Option<&Arc<Gpu>>,
        on_gpu: impl Fn(&Split) -> &[gpu::Matrix],
    ) -> Self {
        let tensors = projection.matrices.as_ref();
        let panels = |own: &Tensor| own.data.bytes / own.format.0.bytes(LANES, columns);
        let residence = match gpu.filter(|gpu| !on_gpu(&gpu.split).is_empty()) {
            Some(gpu) => {
                Residence::Gpu { gpu: Arc::clone(gpu), matrices: on_gpu(&gpu.split).into() }
            }
            None => Residence::Cpu(Matrices::new(tensors, columns, fixed)),
        };
        Self {
            column_scales: fixed.values(projection.column_scales),
            biases: fixed.values(projection.biases),
            columns,
            height: LANES * tensors.iter().map(panels).sum::<usize>(),
            residence,
        }
    }

    /// Maps the pass's rows of `inputs` to the same rows of `outputs`. Either grid may be wider.
    pub fn apply(
        &self,
        team: &Team,
        pass: Pass,
        inputs: &Grid<Activation>,
        outputs: &mut Grid<f32>,
        output: Output,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        let (biases, width) = (&*self.biases, self.height);
        let input = |row: usize| &inputs.row(row)[..self.columns / BLOCK];
        let biases_from = |column: usize| biases.get(column..).unwrap_or_default();
        match &self.residence {
            Residence::Cpu(matrices) => matrices.sweep(team, pass, interrupt, |wave| {
                let width = stripe_width(wave.rows().len(), team.threads(), pass.rows);
                team.share(outputs.stripes_within(wave.rows(), width), |mut stripe, _| {
                    // A large matrix outlasts the few guessed reads that are in flight.
                    pass.pipeline.inspect(|pipeline| pipeline.pump());
                    for (top, matrix) in wave.parts(stripe.columns()) {
                        let offset = top - stripe.columns().start;
                        multiply(
                            pass.kernels,
                            matrix,
                            pass.rows,
                            input,
                            #[inline(always)]
                            |row, column, products| {
                                let outputs = &mut stripe.row(row)[offset + column..];
                                output.store(outputs, *products, biases_from(top + column));
                            },
                        );
                    }
                });
            })?,
            Residence::Gpu { gpu, matrices } => {
                gpu.start(program_rows(pass.rows), |program, rows| {
                    program.begin(rows.clone().map(input), rows.len(), width);
                    matrices.iter().fold(0, |column, matrix| {
                        program.multiply(matrix, column);
                        column + matrix.height()
                    });
                })?;
                gpu.finish(|all| {
                    let rows = outputs.rows_mut(0..pass.rows).zip(all.chunks_exact(width));
                    team.share(rows, |(outputs, products), _| {
                        let columns = (0..width).step_by(LANES);
                        for (column, products) in columns.zip(products.as_chunks().0) {
                            output.store(&mut outputs[column..], *products, biases_from(column));
                        }
                    });
                })?;
            }
        }
        Ok(())
    }
}
