//! The FFN for a batch. Clusters go by in waves, in their stored order, while the reads for the
//! following waves and the next layer are in flight. Each weight is read once per batch.

use kernels::{BLOCK, LANES, MAX_INPUTS, MAX_ROWS};
use platform::lock;

use super::neurons::{Neurons, all_of, count_nonzero};
use super::projection::{multiply, stripe_width};
use super::{Pass, Scratch, Step, add_weighted};
use crate::error::{Interrupt, Result};
use crate::format::Ffn;
use crate::pipeline::{ClusterMatrices, ClusterPipeline, Lease};

/// The most clusters in a wave.
pub(super) const WAVE: usize = 8;

pub(super) fn feed_forward(
    step: Step,
    ffn: &Ffn,
    pipeline: &ClusterPipeline,
    scratch: &mut Scratch,
    interrupt: &mut Interrupt,
) -> Result<()> {
    let mut done = 0;
    while done < scratch.needs.whole.len() {
        // Only the first is waited for. The wave takes as many more of its kind as have arrived.
        let mut wave = [const { None }; WAVE];
        let mut size = 0;
        let (next, is_dense) =
            (&scratch.needs.whole[done..], |id| pipeline.entry(id).first_bundle.is_none());
        let dense = is_dense(next[0]);
        for &id in next.iter().take(WAVE).take_while(|&&id| is_dense(id) == dense) {
            wave[size] = match size {
                0 => pipeline.claim(Some(id), 1, step.may_spin),
                _ => pipeline.claim_beside(id, &wave),
            };
            if wave[size].is_none() {
                break;
            }
            size += 1;
        }
        if let Some(error) = pipeline.take_failure() {
            return Err(error);
        }
        if size == 0 {
            interrupt()?;
            continue;
        }
        let _span = step.span("wave", 0);
        if dense {
            fire(step, ffn, &wave[..size], scratch);
            pipeline.pump();
            project_down(step, &wave[..size], scratch);
        } else {
            sweep_bundles(step, ffn, &wave[..size], scratch);
        }
        done += size;
        interrupt()?;
    }
    Ok(())
}

/// Gate, up and the activation. A task is one block of neurons, for all of its expert's tokens.
fn fire(step: Step, ffn: &Ffn, wave: &[Option<Lease>], scratch: &mut Scratch) {
    let Step { team, pass: pass @ Pass { kernels, header, .. } } = step;
    let Scratch { input, routes, fired, .. } = scratch;
    let per_cluster = fired.width() / WAVE;
    team.share(fired.stripes(wave.len() * per_cluster, 1), |mut stripe, _| {
        let column = stripe.columns().start;
        let Some(cluster) = &wave[column / per_cluster] else { return };
        let (ClusterMatrices { gate, up, down }, first) =
            (cluster.matrices(), column % per_cluster * BLOCK);
        if first >= down.columns() {
            return;
        }
        let biases = pass.biases(ffn, cluster.entry()).get(first..).unwrap_or_default();
        let matrices = 1 + usize::from(header.architecture.activation.has_up());
        let mut outputs = [[[0.0; BLOCK]; MAX_INPUTS]; 2];
        for (tile, routes) in routes.to(cluster.entry().expert).chunks(MAX_INPUTS).enumerate() {
            for (weights, outputs) in [gate, up].into_iter().zip(&mut outputs[..matrices]) {
                let (weights, input) =
                    (weights.rows(first..first + BLOCK), |i: usize| input.row(routes[i].token));
                multiply(kernels, weights, routes.len(), input, |i, row, sums| {
                    outputs[i][row..][..LANES].copy_from_slice(sums);
                });
            }
            let [gates, ups] = outputs.each_mut().map(|outputs| &mut outputs[..routes.len()]);
            gates.iter_mut().for_each(|own| add_weighted(own, 1.0, biases));
            header.architecture.activation.open(kernels, gates.as_flattened_mut());
            header.architecture.activation.combine(gates.as_flattened_mut(), ups.as_flattened());
            pass.count_firings(|| count_nonzero(gates.as_flattened()));
            for (gates, row) in gates.iter().zip(tile * MAX_INPUTS..) {
                kernels.quantize(gates, stripe.row(row));
            }
        }
    });
}

/// A task is a stripe of the residual stream, to which it adds the wave's clusters in order.
fn project_down(step: Step, wave: &[Option<Lease>], scratch: &mut Scratch) {
    let Step { team, pass: Pass { kernels, tokens, .. } } = step;
    let Scratch { residual, routes, fired, .. } = scratch;
    let per_cluster = fired.width() / WAVE;
    let width = stripe_width(residual.width(), team.threads(), tokens);
    team.share(residual.stripes(residual.width(), width), |mut stripe, _| {
        for (slot, cluster) in wave.iter().enumerate().filter_map(|(i, c)| Some((i, c.as_ref()?))) {
            let (down, routes) = (cluster.matrices().down, routes.to(cluster.entry().expert));
            let input = |i| &fired.row(i)[slot * per_cluster..][..down.columns() / BLOCK];
            multiply(
                kernels,
                down.rows(stripe.columns()),
                routes.len(),
                input,
                #[inline(always)]
                |i, row, sums| {
                    add_weighted(
                        &mut stripe.row(routes[i].token)[row..][..LANES],
                        routes[i].weight,
                        sums,
                    );
                },
            );
        }
    });
}

/// Every gate as GEMM, then up and down where they opened. A task is a few tokens, which it takes
/// through the wave's clusters in order.
fn sweep_bundles(step: Step, ffn: &Ffn, wave: &[Option<Lease>], scratch: &mut Scratch) {
    // Each lane reads its own activations, so more tokens than this would overflow the L1 cache.
    const TILE: usize = 4;
    let Step { team, pass } = step;
    let Scratch { interleaved, routes, residual, workers, .. } = scratch;
    let size = pass
        .tokens
        .div_ceil(4 * pass.threads)
        .next_multiple_of(TILE)
        .min(pass.tokens.div_ceil(pass.threads));
    team.share(residual.bands(pass.tokens, size), |mut band, worker| {
        let output = &mut lock(&workers[worker]).row;
        for cluster in wave.iter().flatten() {
            let entry = cluster.entry();
            let neurons = Neurons::new(pass, ffn, entry, cluster.bundles());
            for routes in routes.within(entry.expert, band.rows()).chunks(TILE) {
                let inputs: [_; TILE] =
                    std::array::from_fn(|i| interleaved.row(routes[i % routes.len()].token));
                let gates = &mut [[0.0; MAX_ROWS]; TILE][..routes.len()];
                neurons.gates(all_of(entry), &inputs[..routes.len()], gates);
                for ((route, &gates), input) in routes.iter().zip(&*gates).zip(inputs) {
                    if neurons.finish(gates, input, output) != 0 {
                        add_weighted(band.row(route.token), route.weight, output);
                    }
                }
            }
        }
    });
}
