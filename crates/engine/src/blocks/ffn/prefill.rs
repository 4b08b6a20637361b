//! The FFN for many rows. Clusters go by in waves, in their stored order, while the reads for the
//! following waves and the next layer are in flight. Each weight is read once for the batch.

use kernels::{Activation, BLOCK, Grid, LANES, MAX_INPUTS, MAX_ROWS, prefetch};
use platform::Team;

use super::neurons::{Neurons, all_of, count_nonzero};
use super::routing::{Route, Routes};
use super::scratch::{FfnScratch, WAVE, WaveActivations};
use super::weights::{Ffn, NeuronBiases};
use crate::error::{Interrupt, Result};
use crate::ops::{Pass, Site, add_weighted, multiply, stripe_width};
use crate::pipeline::{ClusterMatrices, ClusterPipeline, Lease};

/// A dense cluster in memory, and the rows that go through it.
pub(super) struct DenseCluster<'a> {
    pub matrices: ClusterMatrices<'a>,
    pub biases: NeuronBiases<'a>,
    pub routes: &'a [Route],
}

#[derive(Clone, Copy)]
pub(super) struct Prefill<'a> {
    pub ffn: &'a Ffn,
    pub team: &'a Team<'a>,
    pub pass: Pass<'a>,
    pub input: &'a Grid<Activation>,
}

impl Prefill<'_> {
    /// Adds the output of every cluster that is needed to `sums`.
    pub fn add_clusters(
        self,
        pipeline: &ClusterPipeline,
        scratch: &mut FfnScratch,
        sums: &mut Grid<f32>,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        let FfnScratch { needed, routes, activations, interleaved, .. } = scratch;
        let mut remaining = &needed.whole[..];
        while let Some(&first) = remaining.first() {
            let mut wave = claim_wave(pipeline, remaining);
            let size = wave.iter().flatten().count();
            if size > 0 {
                let _span = self.pass.span("wave", 0);
                if pipeline.entry(first).first_bundle.is_none() {
                    let clusters =
                        wave.each_ref().map(|lease| Some(self.dense(lease.as_ref()?, routes)));
                    self.activate(&clusters[..size], activations);
                    pipeline.pump();
                    self.project_down(&clusters[..size], activations, sums);
                } else {
                    self.sweep_bundles(&wave[..size], routes, interleaved, sums);
                }
            }
            // Ending a lease can take a checksum and a copy, so the threads share that too.
            if wave.iter().flatten().any(|lease| !lease.is_resident) {
                self.team.share(wave[..size].iter_mut(), |lease, _| *lease = None);
            }
            if let Some(error) = pipeline.take_failure() {
                return Err(error);
            }
            remaining = &remaining[size..];
            interrupt()?;
        }
        Ok(())
    }

    fn dense<'a>(&'a self, lease: &'a Lease, routes: &'a Routes) -> DenseCluster<'a> {
        let info = lease.entry();
        let (biases, routes) = (self.ffn.biases(&info), routes.to(info.expert));
        DenseCluster { matrices: lease.matrices(), biases, routes }
    }

    /// Gate, up and the activation. A task is one block of neurons, for all of its expert's rows.
    pub fn activate(self, wave: &[Option<DenseCluster>], activations: &mut WaveActivations) {
        let Self { ffn, team, pass: pass @ Pass { kernels, shape, .. }, input } = self;
        let WaveActivations { ref mut grid, blocks_per_cluster } = *activations;
        team.share(grid.stripes(wave.len() * blocks_per_cluster, 1), |mut stripe, _| {
            let block = stripe.columns().start;
            let Some(cluster) = &wave[block / blocks_per_cluster] else { return };
            let ClusterMatrices { gate, up, down } = cluster.matrices;
            let first = block % blocks_per_cluster * BLOCK;
            if first >= down.columns() {
                return;
            }
            let biases = cluster.biases.starting_at(first);
            let matrices = 1 + usize::from(shape.activation.has_up());
            let mut outputs = [[[0.0; BLOCK]; MAX_INPUTS]; 2];
            for (tile, routes) in cluster.routes.chunks(MAX_INPUTS).enumerate() {
                for (weights, outputs) in [gate, up].into_iter().zip(&mut outputs[..matrices]) {
                    let input = |visit: usize| input.row(routes[visit].input_row());
                    let weights = weights.rows(first..first + BLOCK);
                    multiply(kernels, weights, routes.len(), input, |visit, neuron, sums| {
                        outputs[visit][neuron..][..LANES].copy_from_slice(sums);
                    });
                }
                let [gates, ups] = outputs.each_mut().map(|outputs| &mut outputs[..routes.len()]);
                gates.iter_mut().for_each(|gates| add_weighted(gates, 1.0, biases.gates));
                ups.iter_mut().for_each(|ups| add_weighted(ups, 1.0, biases.ups));
                shape.activation.open(kernels, gates.as_flattened_mut());
                for ((gates, ups), visit) in gates.iter().zip(&*ups).zip(tile * MAX_INPUTS..) {
                    pass.observe(Site::Gates, visit, first, gates);
                    pass.observe(Site::Ups, visit, first, ups);
                }
                shape.activation.combine(gates.as_flattened_mut(), ups.as_flattened());
                ffn.count_firings(|| count_nonzero(gates.as_flattened()));
                for (activations, visit) in gates.iter().zip(tile * MAX_INPUTS..) {
                    kernels.quantize(activations, stripe.row(visit));
                }
            }
        });
    }

    /// A task is a stripe of `sums`, to which it adds the wave's clusters in order.
    pub fn project_down(
        self,
        wave: &[Option<DenseCluster>],
        &WaveActivations { ref grid, blocks_per_cluster }: &WaveActivations,
        sums: &mut Grid<f32>,
    ) {
        let Self { team, pass: Pass { kernels, rows, .. }, .. } = self;
        let width = stripe_width(sums.width(), team.threads(), rows);
        team.share(sums.stripes(sums.width(), width), |mut stripe, _| {
            for (slot, DenseCluster { matrices, routes, .. }) in wave.iter().flatten().enumerate() {
                let blocks = matrices.down.columns() / BLOCK;
                multiply(
                    kernels,
                    matrices.down.rows(stripe.columns()),
                    routes.len(),
                    |visit| &grid.row(visit)[slot * blocks_per_cluster..][..blocks],
                    #[inline(always)]
                    |visit, column, &outputs| {
                        // `outputs` is a copy, which cannot alias the stripe, so this vectorizes.
                        let (row, weight) = (routes[visit].sum_row(), routes[visit].weight);
                        let (sums, later) = stripe.row(row)[column..].split_at_mut(LANES);
                        // The next panel's sums arrive while its products are computed.
                        later.first().into_iter().for_each(prefetch);
                        add_weighted(sums, weight, &outputs);
                    },
                );
            }
        });
    }

    /// Every gate as GEMM, then up and down where they opened. A task is a few rows, which it takes
    /// through the wave's clusters in order.
    fn sweep_bundles(
        self,
        wave: &[Option<Lease>],
        routes: &Routes,
        interleaved: &Grid<kernels::Interleaved>,
        sums: &mut Grid<f32>,
    ) {
        // Each lane reads other activations, so more rows than this would overflow the L1 cache.
        const TILE: usize = 4;
        let Self { ffn, team, pass, .. } = self;
        let fine_height = pass.rows.div_ceil(4 * team.threads()).next_multiple_of(TILE);
        let height = fine_height.min(pass.rows.div_ceil(team.threads()));
        team.share(sums.bands(pass.rows, height), |mut band, worker| {
            let output = &mut pass.worker(worker).floats;
            for lease in wave.iter().flatten() {
                let info = lease.entry();
                let neurons = Neurons::new(ffn, pass, info, lease.bundles());
                for routes in routes.within(info.expert, band.rows()).chunks(TILE) {
                    let inputs: [_; TILE] = std::array::from_fn(|visit| {
                        interleaved.row(routes[visit % routes.len()].input_row())
                    });
                    let gates = &mut [[0.0; MAX_ROWS]; TILE][..routes.len()];
                    neurons.gates(all_of(&info), &inputs[..routes.len()], gates);
                    for ((route, &gates), input) in routes.iter().zip(&*gates).zip(inputs) {
                        if neurons.finish(gates, input, output) != 0 {
                            add_weighted(band.row(route.row), route.weight, output);
                        }
                    }
                }
            }
        });
    }
}

/// Waits a while for the first of the clusters `ids`, and takes as many more of its kind as have
/// arrived. The wave is empty if the first has not come.
fn claim_wave<'a>(pipeline: &'a ClusterPipeline, ids: &[usize]) -> [Option<Lease<'a>>; WAVE] {
    let is_dense = |id| pipeline.entry(id).first_bundle.is_none();
    let alike = ids.iter().take(WAVE).take_while(|&&id| is_dense(id) == is_dense(ids[0]));
    let mut wave = [const { None }; WAVE];
    for (slot, &id) in alike.enumerate() {
        wave[slot] = match slot {
            0 => pipeline.claim(Some(id), 1),
            _ => pipeline.claim_beside(id, &wave),
        };
        if wave[slot].is_none() {
            break;
        }
    }
    wave
}
