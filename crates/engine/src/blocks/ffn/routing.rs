//! Choosing each row's top-k experts, and grouping the rows by expert.

use std::ops::Range;

use kernels::Grid;

use super::router::Router;
use super::weights::Ffn;
use crate::format::{ExpertScore, rank_experts, sigmoid};
use crate::ops::{Pass, ScratchAllocator};

/// One row's visit to an expert.
#[derive(Clone, Copy, Default)]
pub(super) struct Route {
    pub row: usize,
    /// The router's weight for the expert.
    pub share: f32,
    /// Multiplies the expert's output on its way into the residual stream.
    pub weight: f32,
    /// The route's number among all those of the batch to routed experts.
    index: u32,
    /// What the row of the expert's input, and the row that its output is added to, lie beyond `row`.
    input_shift: u16,
    sum_shift: u16,
}

impl Route {
    /// A visit whose output goes to `row`, unweighted.
    pub fn to_row(row: usize) -> Self {
        Self { row, weight: 1.0, ..Self::default() }
    }

    pub fn index(self) -> usize {
        self.index as usize
    }

    /// The row of the stream's input that the expert reads.
    pub fn input_row(self) -> usize {
        self.row + usize::from(self.input_shift)
    }

    /// The row that the expert's output is added to.
    pub fn sum_row(self) -> usize {
        self.row + usize::from(self.sum_shift)
    }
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
        let (top_k, routed) = (pass.shape.active_experts, ffn.routed());
        let route = |row, share: f32, index: usize| Route {
            share,
            weight: share * pass.shape.residual_scale,
            index: index as u32,
            ..Route::to_row(row)
        };
        for row in 0..pass.rows {
            let Some(router) = &ffn.router else {
                let only = [ExpertScore { expert: 0, score: 0.0 }];
                pass.choices.inspect(|choices| choices.add(ffn.layer, pass.rows, &only));
                by_expert[0].push(route(row, 1.0, row * top_k));
                continue;
            };
            let logits = &scores.row(row)[..routed];
            router.rank(logits, ranked);
            // Counting fast mode's choices instead would have the cache only confirm itself.
            if let Some(choices) = pass.choices {
                choices.add(ffn.layer, pass.rows, &ranked[..top_k.min(ranked.len())]);
            }
            if let Some(residence) = residence {
                let bonus = RESIDENCE_BONUS * (ranked[0].score - ranked[ranked.len() - 1].score);
                let appeal = |rank: &ExpertScore| rank.score + bonus * residence[rank.expert];
                ranked[top_k.div_ceil(4).min(routed)..].sort_unstable_by(|a, b| {
                    appeal(b).total_cmp(&appeal(a)).then(a.expert.cmp(&b.expert))
                });
            }
            router.weigh(logits, ranked, top_k);
            for (&ExpertScore { expert, score }, index) in ranked.iter().zip(row * top_k..) {
                by_expert[expert].push(route(row, score, index));
            }
            if let Some(shared) = &ffn.shared {
                let share =
                    if shared.gate.is_empty() { 1.0 } else { sigmoid(scores.row(row)[routed]) };
                let input_shift = pass.rows as u16;
                let sum_shift = if shared.post_norms.is_some() { input_shift } else { 0 };
                by_expert[routed].push(Route { input_shift, sum_shift, ..route(row, share, 0) });
            }
        }
    }

    /// The `count` experts that `router` would choose from these logits, the best first.
    pub fn likeliest(
        &mut self,
        router: &Router,
        logits: &[f32],
        count: usize,
    ) -> impl Iterator<Item = usize> + use<'_> {
        router.rank(logits, &mut self.ranked);
        self.ranked.iter().take(count).map(|rank| rank.expert)
    }

    /// The `count` experts with the highest `scores`, the best first.
    pub fn favourites(&mut self, scores: &[f32], count: usize) -> impl Iterator<Item = usize> {
        rank_experts(scores.iter().copied(), &mut self.ranked);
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
