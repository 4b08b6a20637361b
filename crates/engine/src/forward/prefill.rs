//! The FFN for a batch. Clusters go by in waves, in their stored order, while the reads for the
//! following waves and the next layer are in flight. Each weight is read once per batch.

use kernels::{BLOCK, LANES, MAX_INPUTS};

use super::projection::{multiply, stripe_width};
use super::{Interrupt, Scratch, Step, activate, add_weighted};
use crate::Result;
use crate::pipeline::{Lease, Pipeline};

/// The most clusters in a wave.
pub(super) const WAVE: usize = 8;

pub(super) fn feed_forward(
    step: Step,
    pipeline: &Pipeline,
    scratch: &mut Scratch,
    interrupt: &mut Interrupt,
) -> Result<()> {
    let mut done = 0;
    while done < scratch.wanted.len() {
        // Only the first is waited for. The wave takes as many more as have already arrived.
        let mut wave = [const { None }; WAVE];
        let mut size = 0;
        for &id in scratch.wanted[done..].iter().take(WAVE) {
            wave[size] = match size {
                0 => pipeline.claim(Some(id), 1),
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
        fire(step, &wave[..size], scratch);
        pipeline.pump();
        project_down(step, &wave[..size], scratch);
        done += size;
        interrupt()?;
    }
    Ok(())
}

/// Gate, up and the activation. A task is one block of neurons, for all of its expert's tokens.
fn fire(step: Step, wave: &[Option<Lease>], scratch: &mut Scratch) {
    let Step { team, kernels, header, .. } = step;
    let Scratch { input, routes, fired, .. } = scratch;
    let per_cluster = fired.width() / WAVE;
    team.share(fired.stripes(wave.len() * per_cluster, 1), |mut stripe, _| {
        let column = stripe.columns().start;
        let Some(cluster) = &wave[column / per_cluster] else { return };
        let ([gate, up, down], first) = (cluster.matrices(), column % per_cluster * BLOCK);
        if first >= down.columns() {
            return;
        }
        let mut outputs = [[[0.0; BLOCK]; MAX_INPUTS]; 2];
        for (tile, routes) in routes.to(cluster.expert()).chunks(MAX_INPUTS).enumerate() {
            for (weights, outputs) in [gate, up].into_iter().zip(&mut outputs) {
                let (weights, input) =
                    (weights.rows(first..first + BLOCK), |i: usize| input.row(routes[i].token));
                multiply(kernels, weights, routes.len(), input, |i, row, sums| {
                    outputs[i][row..][..LANES].copy_from_slice(sums);
                });
            }
            let [gates, ups] = outputs.each_mut().map(|outputs| &mut outputs[..routes.len()]);
            activate(kernels, header, gates.as_flattened_mut(), ups.as_flattened());
            for (gates, row) in gates.iter().zip(tile * MAX_INPUTS..) {
                kernels.quantize(gates, stripe.row(row));
            }
        }
    });
}

/// A task is a stripe of the residual stream, to which it adds the wave's clusters in order.
fn project_down(step: Step, wave: &[Option<Lease>], scratch: &mut Scratch) {
    let Step { team, kernels, tokens, .. } = step;
    let Scratch { residual, routes, fired, .. } = scratch;
    let per_cluster = fired.width() / WAVE;
    let width = stripe_width(residual.width(), team.threads(), tokens);
    team.share(residual.stripes(residual.width(), width), |mut stripe, _| {
        for (slot, cluster) in wave.iter().flatten().enumerate() {
            let ([.., down], routes) = (cluster.matrices(), routes.to(cluster.expert()));
            let input = |i| &fired.row(i)[slot * per_cluster..][..down.columns() / BLOCK];
            multiply(kernels, down.rows(stripe.columns()), routes.len(), input, |i, row, sums| {
                add_weighted(
                    &mut stripe.row(routes[i].token)[row..][..LANES],
                    routes[i].weight,
                    sums,
                );
            });
        }
    });
}
