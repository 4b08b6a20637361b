//! The FFN for calibration, whose clusters are handed over one at a time, and come from no file.

use kernels::{Activation, BLOCK, Grid};
use platform::Team;

use super::prefill::{DenseCluster, Prefill};
use super::routing::Route;
use super::scratch::{FfnScratch, WaveActivations};
use super::weights::{Ffn, NeuronBiases};
use crate::ops::{Pass, Stream, add_weighted};
use crate::pipeline::ClusterMatrices;

/// One expert's work on one batch. Its clusters' outputs are summed before they are weighted.
pub(crate) struct FedExpert {
    routes: Vec<Route>,
    /// One row for each route.
    outputs: Grid<f32>,
}

impl FedExpert {
    /// `scratch` has the batch's routes, and `width` is that of the residual stream.
    pub fn new(expert: usize, scratch: &FfnScratch, width: usize) -> Self {
        let routes = scratch.routes.to(expert).to_vec();
        Self { outputs: Grid::new(routes.len(), width), routes }
    }

    /// Each row that chose the expert, with the router's weight for that choice.
    pub fn visits(&self) -> impl ExactSizeIterator<Item = (usize, f32)> {
        self.routes.iter().map(|route| (route.row, route.share))
    }

    /// Computes one more cluster, of any size.
    pub fn add_cluster(
        &mut self,
        ffn: &Ffn,
        team: &Team,
        pass: Pass,
        input: &Grid<Activation>,
        matrices: ClusterMatrices,
        biases: NeuronBiases,
    ) {
        let (prefill, visits) = (Prefill { ffn, team, pass, input }, self.routes.len());
        if visits == 0 {
            return;
        }
        let blocks_per_cluster = matrices.down.columns() / BLOCK;
        let mut activations =
            WaveActivations { grid: Grid::new(visits, blocks_per_cluster), blocks_per_cluster };
        let cluster = |routes| [Some(DenseCluster { matrices, biases, routes })];
        prefill.activate(&cluster(&self.routes), &mut activations);
        let to_own_rows: Vec<_> = (0..visits).map(Route::to_row).collect();
        prefill.project_down(&cluster(&to_own_rows), &activations, &mut self.outputs);
    }

    /// Adds the expert's outputs to those of the other experts of `ffn`.
    pub fn add_to(self, ffn: &Ffn, Stream { residual, branch, .. }: &mut Stream) {
        let sums = ffn.sums(residual, branch);
        for (visit, route) in self.routes.iter().enumerate() {
            for sums in sums.rows_mut(route.sum_row()..route.sum_row() + 1) {
                add_weighted(sums, route.weight, self.outputs.row(visit));
            }
        }
    }
}
