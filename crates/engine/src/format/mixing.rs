//! Top-k routing in an MoE layer: from the router's scores to the weights of the chosen experts.

use serde::{Deserialize, Serialize};

/// How scores give the chosen experts their weights.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mixing {
    /// A softmax over the scores of the chosen experts.
    Softmax,
    /// The sigmoid of each chosen score, renormalized to sum to 1.
    Sigmoid,
    /// A softmax over the scores of all experts, not renormalized after the choice.
    SoftmaxOfAll,
    /// The sigmoid of each chosen score, not renormalized.
    SigmoidOfEach,
}

/// An expert, and the router's score for it on one token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ExpertScore {
    /// The expert's index in its layer.
    pub expert: usize,
    /// The router's logit or, after [`Mixing::weigh`], the weight of the expert's output.
    pub score: f32,
}

/// The logistic function.
pub fn sigmoid(score: f32) -> f32 {
    (1.0 + (-score).exp()).recip()
}

/// Fills `ranked` with every expert and its score, the best first. A tie goes to the lower index.
pub fn rank_experts(scores: impl Iterator<Item = f32>, ranked: &mut Vec<ExpertScore>) {
    ranked.clear();
    ranked.extend(scores.enumerate().map(|(expert, score)| ExpertScore { expert, score }));
    ranked.sort_unstable_by(|a, b| b.score.total_cmp(&a.score).then(a.expert.cmp(&b.expert)));
}

impl Mixing {
    /// Keeps the first `count` (top-k) of the `ranked` experts, and turns their scores into weights.
    pub fn weigh(self, ranked: &mut Vec<ExpertScore>, count: usize) {
        let logarithm = match self {
            Self::Softmax | Self::SoftmaxOfAll => |score: f32| score,
            Self::Sigmoid => |score: f32| score.min(0.0) - (-score.abs()).exp().ln_1p(),
            Self::SigmoidOfEach => {
                ranked.truncate(count);
                return ranked.iter_mut().for_each(|choice| choice.score = sigmoid(choice.score));
            }
        };
        if !matches!(self, Self::SoftmaxOfAll) {
            ranked.truncate(count);
        }
        let best = logarithm(ranked.iter().map(|choice| choice.score).fold(f32::MIN, f32::max));
        ranked.iter_mut().for_each(|choice| choice.score = (logarithm(choice.score) - best).exp());
        let total: f32 = ranked.iter().map(|choice| choice.score).sum();
        ranked.truncate(count);
        ranked.iter_mut().for_each(|choice| choice.score /= total);
    }
}
