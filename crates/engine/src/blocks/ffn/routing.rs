//! Choosing each row's top-k experts, and grouping the rows by expert.

use std::ops::Range;

use kernels::Grid;

use super::weights::Ffn;
use crate::format::{ExpertScore, Mixing, rank_experts};
use crate::ops::{Pass, ScratchAllocator};

/// One row's visit to an expert.
#[derive(Clone, Copy, Default)]
pub(super) struct Route {
    pub row: usize,
    /// The router's weight for the expert.
    pub share: f32,
    /// Multiplies the expert's output on its way into the residual stream.
    pub weight: f32,
    /// The route's number among all those of the batch.
    pub index: usize,
}

/// In fast mode a resident expert's score counts for this much more, as a share of the range of
/// the row's scores.
const RESIDENCE_BONUS: f32 = 0.24;

pub(super) struct Routes {
    /// For each expert, the routes to it in the order of their rows.
    by_expert: Vec<Vec<Route>>,
    ranked: Vec<ExpertScore>,
}

impl Routes {
    pub fn new(experts: usize, rows: usize, memory: &mut ScratchAllocator) -> Self {
        let by_expert = memory.list(experts, |memory| memory.vec(rows));
        Self { by_expert, ranked: Vec::with_capacity(experts) }
    }

    /// Sends each row to its best experts.
    ///
    /// `residence` has the share of each expert that is in memory. Given that, all but the best
    /// quarter of a row's experts are chosen with an eye to it. Their weights ignore it.
    pub fn choose(&mut self, ffn: &Ffn, pass: Pass, scores: &Grid<f32>, residence: Option<&[f32]>) {
        let Self { by_expert, ranked } = self;
        by_expert.iter_mut().for_each(Vec::clear);
        let top_k = pass.shape.active_experts;
        for row in 0..pass.rows {
            let (scores, mixing) = match &ffn.router {
                Some(router) => (&scores.row(row)[..ffn.experts.len()], router.mixing),
                None => (&[0.0][..], Mixing::Softmax),
            };
            rank_experts(scores, ranked);
            // Counting fast mode's choices instead would have the cache only confirm itself.
            if let Some(choices) = pass.choices {
                choices.add(ffn.layer, pass.rows, &ranked[..top_k.min(ranked.len())]);
            }
            if let Some(residence) = residence {
                let bonus = RESIDENCE_BONUS * (ranked[0].score - ranked[ranked.len() - 1].score);
                let appeal = |rank: &ExpertScore| rank.score + bonus * residence[rank.expert];
                ranked[top_k.div_ceil(4)..].sort_unstable_by(|a, b| {
                    appeal(b).total_cmp(&appeal(a)).then(a.expert.cmp(&b.expert))
                });
            }
            mixing.weigh(ranked, top_k);
            for (&ExpertScore { expert, score }, index) in ranked.iter().zip(row * top_k..) {
                let weight = score * pass.shape.residual_scale;
                by_expert[expert].push(Route { row, share: score, weight, index });
            }
        }
    }

    /// The `count` experts that these scores would choose, the best first.
    pub fn favourites(&mut self, scores: &[f32], count: usize) -> impl Iterator<Item = usize> {
        rank_experts(scores, &mut self.ranked);
        self.ranked.iter().take(count).map(|rank| rank.expert)
    }

    pub fn to(&self, expert: usize) -> &[Route] {
        &self.by_expert[expert]
    }

    /// The routes to `expert` from some of the rows.
    pub fn within(&self, expert: usize, rows: Range<usize>) -> &[Route] {
        let before = |row| self.to(expert).partition_point(|route| route.row < row);
        &self.to(expert)[before(rows.start)..before(rows.end)]
    }

    pub fn experts_used(&self) -> usize {
        self.by_expert.iter().filter(|routes| !routes.is_empty()).count()
    }
}
