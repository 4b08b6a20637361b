//! A layer's FFN: routing its tokens, asking for its clusters, and choosing prefill or decode.

use kernels::interleave;
use platform::lock;

use super::{
    Pass, Predictors, Scratch, Step, add_weighted, decode, predictor, prefill, score_experts,
};
use crate::error::{Interrupt, Result};
use crate::format::Layer;
use crate::limits::MAX_DECODE_ROWS;
use crate::pipeline::{FfnStore, LayerDemand, ReadAhead};

impl Step<'_> {
    /// Where the router reads the layer's input, starts the experts' reads before attention.
    pub(super) fn route_early(self, index: usize, sources: &FfnStore, scratch: &mut Scratch) {
        let Pass { kernels, fixed, header, tokens, .. } = self.pass;
        let Some(router) = header.layers[index].ffn.router.filter(|router| router.early) else {
            return;
        };
        let (residual, router) = (&scratch.residual, fixed.values(router.weights));
        self.team.share(
            scratch.expert_scores.rows_mut(0..tokens).enumerate(),
            |(token, scores), _| {
                score_experts(kernels, router, residual.row(token), scores);
            },
        );
        self.route(index, sources, scratch);
    }

    fn route(self, index: usize, sources: &FfnStore, scratch: &mut Scratch) {
        let (Pass { header, tokens, .. }, predicting) = (self.pass, self.predicts());
        let Scratch { routes, expert_scores, needs, residence, .. } = scratch;
        let ffn = &header.layers[index].ffn;
        let residence = (self.shortcuts.favours_residents && ffn.router.is_some())
            .then(|| sources.clusters.residence(index, &mut residence[..ffn.experts.len()]));
        routes.choose((&header.architecture, ffn), expert_scores, tokens, residence);

        let is_read_whole =
            |layer: &Layer| matches!(&layer.ffn.experts[..], [one] if one.predictor().is_none());
        // Reading far ahead from a dense layer would fetch every expert of the mixtures after it.
        let wary = predicting
            || ffn.router.is_none() && header.layers.iter().any(|layer| layer.ffn.router.is_some());
        let read_ahead = match ffn.experts.len() {
            _ if wary && header.layers.get(index + 1).is_some_and(is_read_whole) => {
                ReadAhead::NextLayer
            }
            _ if wary => ReadAhead::Nothing,
            1 => ReadAhead::Onwards,
            // The next layer's experts are unknown, but a batch that used most here will there too.
            experts if 4 * routes.experts_used() >= 3 * experts => ReadAhead::ThisStep,
            _ => ReadAhead::Nothing,
        };
        let uses = |expert| routes.to(expert).len();
        let demand = LayerDemand { layer: index, tokens, predicting, read_ahead };
        sources.clusters.begin(demand, uses, needs);
        sources.clusters.pump();
    }

    /// Has the next layer's router choose from this layer's residual, which differs little from
    /// its own. The pipeline reads those experts if the disk falls idle.
    fn guess(self, next: usize, sources: &FfnStore, scratch: &mut Scratch) {
        let Pass { kernels, fixed, header, .. } = self.pass;
        let Some(Layer { ffn, ffn_norm, .. }) = header.layers.get(next) else { return };
        let Some(router) = ffn.router else { return };
        let Scratch { residual, workers, guessed_scores, routes, .. } = scratch;
        let (shape, mut input) = (&header.architecture, residual.row(0));
        let normed = &mut lock(&workers[0]).row[..shape.width()];
        if !router.early {
            shape.normalize(kernels, input, fixed.values(*ffn_norm), normed);
            input = normed;
        }
        let scores = &mut guessed_scores[..ffn.experts.len()];
        score_experts(kernels, fixed.values(router.weights), input, scores);
        sources.clusters.guess(next, routes.favourites(scores, shape.active_experts));
    }

    pub(super) fn feed_forward(
        self,
        index: usize,
        sources: &FfnStore,
        scratch: &mut Scratch,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        let Layer { ffn, ffn_norm, .. } = &self.header.layers[index];
        let late_router = ffn.router.filter(|router| !router.early);
        self.normalize(scratch, 0..self.tokens, *ffn_norm, ffn.column_scales, late_router);
        if ffn.router.is_none_or(|router| !router.early) {
            self.route(index, sources, scratch);
        }
        if ffn.experts.iter().any(|expert| expert.cold.is_some()) {
            let (input, spans) = (&scratch.input, scratch.interleaved.rows_mut(0..self.tokens));
            self.team
                .share(spans.enumerate(), |(token, spans), _| interleave(input.row(token), spans));
        }
        // With predictors, an expert's reads are not known until they have run.
        if self.tokens == 1 && !self.predicts() && sources.clusters.streams() {
            self.guess(index + 1, sources, scratch);
        }
        if !matches!(self.shortcuts.predictors, Predictors::Unused) {
            predictor::begin(self, index, scratch)?;
        }
        let started = self.start_gpu(index, &sources.clusters, scratch)?;
        if self.tokens <= MAX_DECODE_ROWS {
            decode::feed_forward(self, ffn, sources, scratch, interrupt)?;
        } else {
            prefill::feed_forward(self, ffn, &sources.clusters, scratch, interrupt)?;
        }
        sources.clusters.pump();
        if let Some(started) = started {
            self.merge_gpu(started, scratch)?;
        }
        if let Some(biases) = self.fixed.scales(ffn.output_biases) {
            let scale = self.header.architecture.residual_scale;
            scratch
                .residual
                .rows_mut(0..self.tokens)
                .for_each(|row| add_weighted(row, scale, biases));
        }
        Ok(())
    }
}
