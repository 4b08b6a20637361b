//! An MoE layer's router: scoring the experts for a token, and ranking them.

use kernels::f16;

use crate::format::{self, ExpertScore, Mixing, rank_experts, sigmoid};
use crate::ops::{FixedSegment, Norm, Pass, Values, add_weighted};

/// [`format::Router`] explains the fields.
pub(super) struct Router {
    weights: Values<f16>,
    pub is_early: bool,
    mixing: Mixing,
    pub norm: Option<Norm>,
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

    /// Fills the first of `scores` with the logit of each routed expert.
    pub fn score(&self, pass: Pass, input: &[f32], scores: &mut [f32]) {
        for (score, weights) in scores.iter_mut().zip(self.weights.chunks_exact(input.len())) {
            *score = pass.kernels.dot_f16(weights, input);
        }
        add_weighted(scores, 1.0, &self.biases);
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
