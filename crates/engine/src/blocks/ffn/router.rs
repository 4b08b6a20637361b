//! An MoE layer's router: scoring the experts for a token, and ranking them.

use kernels::{Grid, LANES, Stripe, f16};
use platform::Team;

use crate::format::{self, ExpertScore, Mixing, rank_experts, sigmoid};
use crate::ops::{FixedSegment, Norm, Pass, Values, add_weighted};

/// Each task normalizes every row again, so fewer tasks are better while their weights fit the L2 cache.
const MOST_EXPERTS_IN_TASK: usize = 64;

/// [`format::Router`] explains the fields.
pub(super) struct Router {
    weights: Values<f16>,
    pub is_early: bool,
    mixing: Mixing,
    norm: Option<Norm>,
    biases: Values<f32>,
    choice_biases: Values<f32>,
    scales: Values<f32>,
}

impl Router {
    pub fn new(stored: format::Router, fixed: &FixedSegment) -> Self {
        Self {
            weights: fixed.values(stored.weights),
            is_early: stored.early,
            mixing: stored.mixing,
            norm: stored.norm.map(|norm| Norm::new(norm, fixed)),
            biases: fixed.values(stored.biases),
            choice_biases: fixed.values(stored.choice_biases),
            scales: fixed.values(stored.scales),
        }
    }

    /// Fills the start of each of the pass's rows of `scores` with the logits of the routed experts.
    /// `ffn_norm` is the norm of the router's FFN.
    ///
    /// A task is a few experts, whose weights stay in the L2 cache while all the rows pass. A router
    /// that is too small for that is shared out by rows.
    pub fn score(
        &self,
        team: &Team,
        pass: Pass,
        ffn_norm: &Norm,
        residual: &Grid<f32>,
        scores: &mut Grid<f32>,
    ) {
        let width = residual.width();
        let experts = self.weights.len() / width;
        let task = |mut part: Stripe<f32>, worker| {
            let normalized = &mut pass.worker(worker).floats[..width];
            let first = part.columns().start;
            for row in part.rows().take_while(|&row| row < pass.rows) {
                let mut input = residual.row(row);
                if !self.is_early {
                    self.norm.as_ref().unwrap_or(ffn_norm).apply(pass, input, normalized);
                    input = normalized;
                }
                let (scores, weights) = (part.row(row), &self.weights[first * width..]);
                for (score, weights) in scores.iter_mut().zip(weights.chunks_exact(width)) {
                    *score = pass.kernels.dot_f16(weights, input);
                }
                add_weighted(scores, 1.0, self.biases.get(first..).unwrap_or_default());
            }
        };
        if experts < LANES * team.threads().max(4) && pass.rows >= team.threads() {
            team.share(scores.bands(pass.rows, 1), task);
        } else {
            let each = experts.div_ceil(2 * team.threads()).next_multiple_of(LANES);
            team.share(scores.stripes(experts, each.min(MOST_EXPERTS_IN_TASK)), task);
        }
    }

    /// Fills `ranked` with every expert and the score that it is chosen by, the best first.
    pub fn rank(&self, logits: &[f32], ranked: &mut Vec<ExpertScore>) {
        if self.choice_biases.is_empty() {
            return rank_experts(logits.iter().copied(), ranked);
        }
        let biased = logits.iter().zip(&*self.choice_biases);
        rank_experts(biased.map(|(&logit, bias)| sigmoid(logit) + bias), ranked);
    }

    /// Keeps the first `top_k` of the `ranked` experts, and gives each the weight of its output.
    pub fn weigh(&self, logits: &[f32], ranked: &mut Vec<ExpertScore>, top_k: usize) {
        ranked.iter_mut().for_each(|choice| choice.score = logits[choice.expert]);
        self.mixing.weigh(ranked, top_k);
        for choice in ranked {
            choice.score *= self.scales.get(choice.expert).unwrap_or(&1.0);
        }
    }
}
