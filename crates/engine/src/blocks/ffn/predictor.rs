//! Predicting which cold neurons a row will fire.
//!
//! The narrow half runs once for each chosen expert. The wide half runs cluster by cluster, as
//! the pipeline's first stage, so that the first reads start before the last scores exist. On the
//! GPU, both halves are one submission.

use gpu::Visit;
use kernels::{Activation, BLOCK, Grid, LANES, MAX_ROWS};
use platform::Team;

use super::neurons::nonzero;
use super::routing::{Route, Routes};
use super::scratch::Prediction;
use super::weights::Ffn;
use crate::error::Result;
use crate::offload::{Gpu, GpuPredictor, LayerOnGpu, NeuronTable};
use crate::ops::{Pass, Stream, multiply, stripe_width};
use crate::pipeline::{ClusterInfo, Mask};

/// Does the part of the prediction that has to come before a layer's clusters.
pub(super) fn begin(
    ffn: &Ffn,
    team: &Team,
    pass: Pass,
    Stream { residual, input, .. }: &Stream,
    routes: &Routes,
    prediction: &mut Prediction,
) -> Result<()> {
    let _span = pass.span("predict", 0);
    for (row, blocks) in prediction.raw_input.rows_mut(0..pass.rows).enumerate() {
        pass.kernels.quantize(residual.row(row), blocks);
    }
    let offloaded = ffn.on_gpu().filter(|(_, share)| !share.predictors.is_empty());
    prediction.has_all_picks = offloaded.is_some();
    if let Some((gpu, share)) = offloaded {
        return pick_on_gpu(ffn, pass, gpu, share, input, routes, prediction);
    }
    narrow(ffn, team, pass, input, routes, prediction);
    if let Some((_, share)) = ffn.on_gpu() {
        pick_for_gpu(ffn, team, pass, &share.tables, routes, prediction);
    }
    Ok(())
}

/// The bundles of a predicted cluster that are worth computing for one route.
pub(super) fn pick(
    ffn: &Ffn,
    pass: Pass,
    prediction: &Prediction,
    info: &ClusterInfo,
    route: Route,
) -> Mask {
    if prediction.has_all_picks {
        return prediction.picks.row(route.index())[info.index];
    }
    widen(ffn, pass, info, prediction.middles.row(route.index()))
}

/// Fills `prediction.middles` with the middle layer of the predictor at the end of each route.
fn narrow(
    ffn: &Ffn,
    team: &Team,
    Pass { kernels, .. }: Pass,
    input: &Grid<Activation>,
    routes: &Routes,
    Prediction { raw_input, middle, middles, .. }: &mut Prediction,
) {
    for (index, expert) in ffn.experts.iter().enumerate() {
        let routes = routes.to(index);
        let Some(predictor) = expert.predictor.as_ref().filter(|_| !routes.is_empty()) else {
            continue;
        };
        let (inputs, floor) =
            if predictor.is_shipped { (&*raw_input, 0.0) } else { (input, f32::MIN) };
        let (weights, rank) = (predictor.matrices().narrow.view(), predictor.rank);
        let width = stripe_width(rank, team.threads(), routes.len());
        team.share(middle.stripes(rank, width), |mut stripe, _| {
            let input = |visit: usize| inputs.row(routes[visit].row);
            let weights = weights.rows(stripe.columns());
            multiply(kernels, weights, routes.len(), input, |visit, first, sums| {
                stripe.row(visit)[first..][..LANES]
                    .copy_from_slice(&sums.map(|sum| sum.max(floor)));
            });
        });
        for (visit, route) in routes.iter().enumerate() {
            for blocks in middles.rows_mut(route.index()..route.index() + 1) {
                kernels.quantize(&middle.row(visit)[..rank], &mut blocks[..rank / BLOCK]);
            }
        }
    }
}

/// Scores a cluster's bundles from one route's `middle`, and returns those above their thresholds.
fn widen(ffn: &Ffn, pass: Pass, info: &ClusterInfo, middle: &[Activation]) -> Mask {
    let predictor = ffn.experts[info.expert].predictor.as_ref().expect("the cluster is predicted");
    let first_bundle = info.first_bundle.unwrap_or(0);
    let bundles = first_bundle..first_bundle + info.cluster.neurons;
    let weights = predictor.matrices().widen.view().rows(bundles.clone());
    let (thresholds, mut picked) = (&predictor.thresholds[bundles], [0.0; MAX_ROWS]);
    pass.kernels.multiply(weights, &[&middle[..predictor.rank / BLOCK]], |_, first, scores| {
        for lane in 0..LANES {
            picked[first + lane] = f32::from(scores[lane] > thresholds[first + lane]);
        }
    });
    nonzero(&picked)
}

/// Picks for the clusters on the GPU, which takes its masks with its work and cannot wait for them.
fn pick_for_gpu(
    ffn: &Ffn,
    team: &Team,
    pass: Pass,
    tables: &[NeuronTable],
    routes: &Routes,
    Prediction { picks, middles, .. }: &mut Prediction,
) {
    let needed = tables.iter().filter(|table| !routes.to(table.expert).is_empty());
    let clusters = needed.flat_map(|table| &table.entries).filter(|info| info.predicted);
    let Some(last) = clusters.clone().map(|info| info.index).max() else { return };
    team.share(picks.stripes(last + 1, 4), |mut stripe, _| {
        let columns = stripe.columns();
        for info in clusters.clone().filter(|info| columns.contains(&info.index)) {
            for route in routes.to(info.expert) {
                let picked = widen(ffn, pass, info, middles.row(route.index()));
                stripe.row(route.index())[info.index - columns.start] = picked;
            }
        }
    });
}

/// Runs the predictors on the GPU, and fills all of `prediction.picks` from their scores.
fn pick_on_gpu(
    ffn: &Ffn,
    pass: Pass,
    gpu: &Gpu,
    share: &LayerOnGpu,
    input: &Grid<Activation>,
    routes: &Routes,
    Prediction { raw_input, picks, .. }: &mut Prediction,
) -> Result<()> {
    let predictors = share.predictors.iter().filter_map(|GpuPredictor { expert, slab }| {
        Some((*expert, ffn.experts[*expert].predictor.as_ref()?, slab))
    });
    gpu.start([pass.rows * pass.shape.active_experts], |program, all_routes| {
        // Each row is given twice: normalized for trained predictors, and raw for shipped ones.
        let inputs = (0..pass.rows).flat_map(|row| [input.row(row), raw_input.row(row)]);
        program.begin(inputs, all_routes, share.scores);
        for (expert, predictor, slab) in predictors.clone() {
            let routes = routes.to(expert);
            let visit = |visit: usize| Visit {
                input: 2 * routes[visit].row + usize::from(predictor.is_shipped),
                output: routes[visit].index(),
                weight: 1.0,
            };
            program.visit(slab, routes.len(), visit, |_, _| 0);
        }
    })?;
    gpu.finish(|all_scores| {
        for (index, predictor, _) in predictors {
            let expert = &ffn.experts[index];
            for route in routes.to(index) {
                let scores = all_scores[route.index() * share.scores..].iter();
                let mut verdicts =
                    scores.zip(&*predictor.thresholds).map(|(score, bar)| score > bar);
                let masks = picks.rows_mut(route.index()..route.index() + 1).flatten();
                for (mask, &count) in masks.skip(expert.dense_clusters).zip(&expert.bundle_counts) {
                    let bits = verdicts.by_ref().take(count).map(Mask::from).enumerate();
                    *mask = bits.fold(0, |mask, (bundle, bit)| mask | bit << bundle);
                }
            }
        }
    })?;
    Ok(())
}
