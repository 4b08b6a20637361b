//! The FFN for one token. A cluster is one task, with no barrier between gate, up and down, and
//! resident clusters compute while the missing ones load.

use kernels::{Activation, BLOCK, Kernels, LANES, Matrix};
use platform::lock;

use super::scratch::Worker;
use super::{Scratch, Step, activate, add_weighted};
use crate::Result;
use crate::pipeline::Pipeline;

fn gemv(kernels: Kernels, weights: Matrix, input: &[Activation], out: &mut [f32]) {
    kernels.multiply(weights, &[input], |_, row, sums| out[row..][..LANES].copy_from_slice(sums));
}

pub(super) fn feed_forward(step: Step, pipeline: &Pipeline, scratch: &mut Scratch) -> Result<()> {
    let Step { team, kernels, header, .. } = step;
    let Scratch { residual, input, routes, wanted, partials, workers, .. } = scratch;
    let threads = team.threads();
    team.share(0..wanted.len(), |_, worker| {
        let Some(cluster) = pipeline.claim(None, threads) else { return };
        let [gate, up, down] = cluster.matrices();
        let neurons = down.columns();
        let Worker { row, blocks } = &mut *lock(&workers[worker]);
        let ((gates, ups), fired) =
            (row[..2 * neurons].split_at_mut(neurons), &mut blocks[..neurons / BLOCK]);
        gemv(kernels, gate, input.row(0), gates);
        gemv(kernels, up, input.row(0), ups);
        activate(kernels, header, gates, ups);
        kernels.quantize(gates, fired);

        let (weight, output) = &mut *lock(&partials[wanted.partition_point(|&id| id < cluster.id)]);
        *weight = routes.to(cluster.expert())[0].weight;
        gemv(kernels, down, fired, output);
    });
    if let Some(error) = pipeline.take_failure() {
        return Err(error);
    }

    // The clusters finished in any order. Adding in the stored order makes that invisible.
    for residual in residual.rows_mut(0..1) {
        for partial in &partials[..wanted.len()] {
            let (weight, output) = &*lock(partial);
            add_weighted(residual, *weight, output);
        }
    }
    Ok(())
}
