//! The norm through which a block reads the residual stream, or adds to it.

use platform::Team;

use super::matmul::{add_weighted, quantize_input};
use super::pass::Pass;
use super::stream::Stream;
use super::tensors::{FixedSegment, Values};
use crate::format::Extent;

/// An RMS norm or a layer norm, as the architecture says.
pub(crate) struct Norm {
    /// The gains, and then a layer norm's biases.
    values: Values<f32>,
}

impl Norm {
    pub fn new(extent: Extent, fixed: &FixedSegment) -> Self {
        Self { values: fixed.values(extent) }
    }

    pub fn apply(&self, pass: Pass, row: &[f32], normalized: &mut [f32]) {
        pass.shape.normalize(pass.kernels, row, &self.values, normalized);
    }

    /// Normalizes each of the pass's rows of `stream.branch`, and adds it to the residual.
    pub fn add_branch(
        &self,
        team: &Team,
        pass: Pass,
        Stream { residual, branch, .. }: &mut Stream,
    ) {
        team.share(residual.rows_mut(0..pass.rows).enumerate(), |(row, sums), worker| {
            let normalized = &mut pass.worker(worker).floats[..sums.len()];
            self.apply(pass, branch.row(row), normalized);
            add_weighted(sums, 1.0, normalized);
        });
    }

    /// Fills the pass's rows of `stream.input` from the residual's `rows`, which each come with an
    /// item. `see` gets a row's index and item, and its normalized values before they are scaled.
    pub fn fill_input<T>(
        &self,
        team: &Team,
        pass: Pass,
        Stream { residual, input, .. }: &mut Stream,
        rows: impl ExactSizeIterator<Item = (usize, T)> + Send,
        column_scales: &[f32],
        see: impl Fn(usize, T, &[f32]) + Sync,
    ) {
        team.share(rows.zip(input.rows_mut(0..pass.rows)), |((row, item), input), worker| {
            let normalized = &mut pass.worker(worker).floats[..residual.width()];
            self.apply(pass, residual.row(row), normalized);
            see(row, item, normalized);
            quantize_input(pass.kernels, normalized, column_scales, input);
        });
    }
}
