//! Choosing each token's experts, and grouping the tokens by expert.

use std::ops::Range;

use kernels::Grid;

use crate::format::{Architecture, ExpertScore, Ffn, Mixing, rank_experts};

/// One token's visit to an expert.
#[derive(Clone, Copy, Default)]
pub(super) struct Route {
    pub token: usize,
    /// Multiplies the expert's output on its way into the residual stream.
    pub weight: f32,
    /// Its number among the step's routes.
    pub index: usize,
}

/// In fast mode a resident expert's score counts for this much more, as a share of the range of
/// the token's scores.
const BONUS: f32 = 0.24;

pub(super) struct Routes {
    by_expert: Vec<Vec<Route>>,
    chosen: Vec<ExpertScore>,
}

impl Routes {
    /// `by_expert` has room for a whole chunk in each list.
    pub fn new(by_expert: Vec<Vec<Route>>) -> Self {
        Self { chosen: Vec::with_capacity(by_expert.len()), by_expert }
    }

    /// Sends each of the first `tokens` to its best experts. Given the `residence` of each, all but
    /// the best quarter of them are chosen with an eye to that. Their weights ignore it.
    pub fn choose(
        &mut self,
        (shape, ffn): (&Architecture, &Ffn),
        scores: &Grid<f32>,
        tokens: usize,
        residence: Option<&[f32]>,
    ) {
        let Self { by_expert, chosen } = self;
        by_expert.iter_mut().for_each(Vec::clear);
        let (mixing, count) =
            (ffn.router.map_or(Mixing::Softmax, |router| router.mixing), shape.active_experts);
        for token in 0..tokens {
            let scores =
                if ffn.router.is_some() { &scores.row(token)[..ffn.experts.len()] } else { &[0.0] };
            rank_experts(scores, chosen);
            if let Some(residence) = residence {
                let bonus = BONUS * (chosen[0].score - chosen[chosen.len() - 1].score);
                let appeal = |&ExpertScore { expert, score }: &ExpertScore| {
                    score + bonus * residence[expert]
                };
                chosen[count.div_ceil(4)..].sort_unstable_by(|a, b| {
                    appeal(b).total_cmp(&appeal(a)).then(a.expert.cmp(&b.expert))
                });
            }
            mixing.weigh(chosen, count);
            for (&ExpertScore { expert, score: weight }, index) in
                chosen.iter().zip(token * count..)
            {
                let weight = weight * shape.residual_scale;
                by_expert[expert].push(Route { token, weight, index });
            }
        }
    }

    /// The `count` experts that these scores would choose, the best first.
    pub fn favourites(&mut self, scores: &[f32], count: usize) -> impl Iterator<Item = usize> {
        rank_experts(scores, &mut self.chosen);
        self.chosen[..count.min(scores.len())].iter().map(|choice| choice.expert)
    }

    pub fn to(&self, expert: usize) -> &[Route] {
        &self.by_expert[expert]
    }

    /// Those of some tokens.
    pub fn within(&self, expert: usize, tokens: Range<usize>) -> &[Route] {
        let before = |token| self.to(expert).partition_point(|route| route.token < token);
        &self.to(expert)[before(tokens.start)..before(tokens.end)]
    }

    pub fn experts_used(&self) -> usize {
        self.by_expert.iter().filter(|routes| !routes.is_empty()).count()
    }
}
