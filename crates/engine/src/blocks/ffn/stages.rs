//! The FFN's stages: routing the rows, asking for their clusters, and choosing prefill or decode.

use kernels::{Grid, interleave};
use platform::Team;

use super::hybrid::GpuWork;
use super::scratch::FfnScratch;
use super::weights::{Ffn, Shared};
use super::{decode, predictor, prefill};
use crate::error::{Interrupt, Result};
use crate::limits::MAX_DECODE_ROWS;
use crate::ops::{Pass, Predictors, Site, Stream, add_weighted, quantize_input};
use crate::pipeline::{ClusterPipeline, LayerDemand, WeightStore};

/// Only a batch's first rows guess the next layer's experts. Those already name more experts than a
/// mixer has time to read, and each row costs a second run of a router.
const MOST_GUESSING_ROWS: usize = 64;

/// If the router reads the layer's input, starts the experts' reads before the mixer runs.
pub(crate) fn route_early(
    ffn: &Ffn,
    team: &Team,
    pass: Pass,
    stream: &Stream,
    scratch: &mut FfnScratch,
) {
    let Some(router) = ffn.router.as_ref().filter(|router| router.is_early) else { return };
    router.score(team, pass, &ffn.norm, &stream.residual, &mut scratch.expert_scores);
    route(ffn, pass, scratch);
}

/// Does all that reads the residual stream: the norm, the router, and the predictors.
pub(crate) fn read_input(
    ffn: &Ffn,
    next: Option<&Ffn>,
    team: &Team,
    pass: Pass,
    stream: &mut Stream,
    scratch: &mut FfnScratch,
) -> Result<()> {
    let late_router = ffn.router.as_ref().filter(|router| !router.is_early);
    let rows = scratch.expert_scores.rows_mut(0..pass.rows).enumerate();
    ffn.norm.fill_input(team, pass, stream, rows, &ffn.column_scales, |row, scores, normalized| {
        pass.observe(Site::FfnInput, row, 0, normalized);
        if let Some(shared) = ffn.shared.as_ref().filter(|shared| !shared.gate.is_empty()) {
            scores[ffn.routed()] = pass.kernels.dot_f16(&shared.gate, normalized);
        }
    });
    if let Some(router) = late_router {
        router.score(team, pass, &ffn.norm, &stream.residual, &mut scratch.expert_scores);
    }
    if ffn.router.is_none() || late_router.is_some() {
        route(ffn, pass, scratch);
    }
    ffn.shared.iter().for_each(|shared| fill_shared_input(ffn, shared, team, pass, stream));
    let input_rows = if ffn.shared.is_some() { 2 * pass.rows } else { pass.rows };
    if ffn.post_norm.is_some() {
        stream.branch.rows_mut(0..input_rows).for_each(|row| row.fill(0.0));
    }
    if ffn.has_bundles {
        team.share(scratch.interleaved.rows_mut(0..input_rows).enumerate(), |(row, spans), _| {
            interleave(stream.input.row(row), spans);
        });
    }
    // With predictors, an expert's reads are not known until they have run.
    if let Some(next) = next
        && Ffn::guesses_experts(pass)
        && !pass.predicts()
        && let Some(pipeline) = pass.pipeline.filter(|pipeline| pipeline.streams())
    {
        guess_experts(next, team, pass, &stream.residual, scratch, pipeline);
    }
    if !matches!(pass.shortcuts.predictors, Predictors::Unused) {
        predictor::begin(ffn, team, pass, stream, &scratch.routes, &mut scratch.prediction)?;
    }
    Ok(())
}

/// Fills the rows of the stream's input that follow the batch's.
fn fill_shared_input(ffn: &Ffn, shared: &Shared, team: &Team, pass: Pass, stream: &mut Stream) {
    let Stream { residual, input, .. } = stream;
    let norm = shared.norm.as_ref().unwrap_or(&ffn.norm);
    team.share(input.rows_mut(pass.rows..2 * pass.rows).enumerate(), |(row, blocks), worker| {
        let normalized = &mut pass.worker(worker).floats[..residual.width()];
        norm.apply(pass, residual.row(row), normalized);
        pass.observe(Site::SharedInput, row, 0, normalized);
        quantize_input(pass.kernels, normalized, &shared.column_scales, blocks);
    });
}

/// Computes the clusters that the rows were routed to, and adds up their outputs.
pub(crate) fn add_clusters(
    ffn: &Ffn,
    team: &Team,
    pass: Pass,
    Stream { input, residual, branch, .. }: &mut Stream,
    scratch: &mut FfnScratch,
    store: &WeightStore,
    interrupt: &mut Interrupt,
) -> Result<()> {
    let sums = ffn.sums(residual, branch);
    let on_gpu = GpuWork::start(ffn, pass, input, scratch, &store.clusters)?;
    if pass.rows <= MAX_DECODE_ROWS {
        decode::compute_partials(ffn, team, pass, input, scratch, store, interrupt)?;
        decode::add_partials(team, scratch, sums);
    } else {
        let prefill = prefill::Prefill { ffn, team, pass, input };
        prefill.add_clusters(&store.clusters, scratch, sums, interrupt)?;
    }
    store.clusters.pump();
    on_gpu.map(|work| work.add_to(pass, sums)).transpose()?;
    Ok(())
}

/// Adds the biases to the clusters' sum, and takes that through any norms into the residual stream.
pub(crate) fn finish(
    ffn: &Ffn,
    team: &Team,
    pass: Pass,
    stream: &mut Stream,
    scratch: &FfnScratch,
) {
    let sums = ffn.sums(&mut stream.residual, &mut stream.branch);
    for row in sums.rows_mut(0..pass.rows) {
        add_weighted(row, pass.shape.residual_scale, &ffn.output_biases);
    }
    for (index, expert) in ffn.experts.iter().enumerate().filter(|_| ffn.has_expert_biases) {
        for route in scratch.routes.to(index) {
            for row in sums.rows_mut(route.sum_row()..route.sum_row() + 1) {
                add_weighted(row, route.weight, &expert.output_biases);
            }
        }
    }
    let Some(post_norm) = &ffn.post_norm else { return };
    let Some([routed_norm, shared_norm]) =
        ffn.shared.as_ref().and_then(|own| own.post_norms.as_ref())
    else {
        return post_norm.add_branch(team, pass, stream);
    };
    let Stream { residual, branch, .. } = stream;
    team.share(residual.rows_mut(0..pass.rows).enumerate(), |(row, residual), worker| {
        let floats = &mut pass.worker(worker).floats[..2 * residual.len()];
        let (both, other) = floats.split_at_mut(residual.len());
        routed_norm.apply(pass, branch.row(row), both);
        shared_norm.apply(pass, branch.row(pass.rows + row), other);
        add_weighted(both, 1.0, other);
        post_norm.apply(pass, both, other);
        add_weighted(residual, 1.0, other);
    });
}

/// Chooses the experts from `scratch.expert_scores`, and tells the pipeline what they need.
fn route(ffn: &Ffn, pass: Pass, scratch: &mut FfnScratch) {
    let FfnScratch { routes, expert_scores, needed, residence, .. } = scratch;
    let residence = (pass.pipeline)
        .filter(|_| pass.shortcuts.favours_residents && ffn.router.is_some())
        .map(|pipeline| pipeline.residence(ffn.layer, &mut residence[..ffn.experts.len()]));
    routes.choose(ffn, pass, expert_scores, residence);
    let Some(pipeline) = pass.pipeline else { return };
    let demand = LayerDemand {
        layer: ffn.layer,
        tokens: pass.rows,
        predicting: pass.predicts(),
        is_early: ffn.router.as_ref().is_some_and(|router| router.is_early),
        read_ahead: ffn.read_ahead(routes.experts_used(), pass),
    };
    pipeline.begin(demand, |expert| routes.to(expert).len(), needed);
    pipeline.pump();
}

/// Has the `next` layer's router choose from this layer's `residual`, which differs little from
/// what it will get. The pipeline reads those experts after this layer's own.
fn guess_experts(
    next: &Ffn,
    team: &Team,
    pass: Pass,
    residual: &Grid<f32>,
    FfnScratch { expert_scores, guess_votes, routes, .. }: &mut FfnScratch,
    pipeline: &ClusterPipeline,
) {
    let Some(router) = &next.router else { return };
    let pass = Pass { rows: pass.rows.min(MOST_GUESSING_ROWS), ..pass };
    // The last eighth of the top-k is left out. It nearly ties with the experts that miss the cut.
    let (experts, top_k) =
        (next.routed(), pass.shape.active_experts - pass.shape.active_experts / 8);
    router.score(team, pass, &next.norm, residual, expert_scores);
    let votes = &mut guess_votes[..experts];
    votes.fill(0.0);
    for scores in (0..pass.rows).map(|row| &expert_scores.row(row)[..experts]) {
        for (rank, expert) in routes.likeliest(router, scores, top_k).enumerate() {
            votes[expert] += (top_k - rank) as f32;
        }
    }
    let guessed = votes.iter().filter(|&&votes| votes > 0.0).count();
    pipeline.guess(next.layer, routes.favourites(votes, guessed));
}
