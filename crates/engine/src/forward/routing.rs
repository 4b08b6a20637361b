//! Choosing each token's experts, and grouping the tokens by expert.

use crate::format::Architecture;

/// One token's visit to an expert.
#[derive(Clone, Copy, Default)]
pub(super) struct Route {
    pub token: usize,
    /// Multiplies the expert's output on its way into the residual stream.
    pub weight: f32,
}

pub(super) struct Routes {
    by_expert: Vec<Vec<Route>>,
    chosen: Vec<(usize, f32)>,
}

impl Routes {
    /// `by_expert` has room for a whole chunk in each list.
    pub fn new(by_expert: Vec<Vec<Route>>) -> Self {
        Self { chosen: Vec::with_capacity(by_expert.len()), by_expert }
    }

    /// Sends each token to its best experts, weighted by a softmax over their scores.
    pub fn choose<'a>(
        &mut self,
        shape: &Architecture,
        experts: usize,
        scores: impl Iterator<Item = &'a mut [f32]>,
    ) {
        let Self { by_expert, chosen } = self;
        by_expert.iter_mut().for_each(Vec::clear);
        for (token, scores) in scores.enumerate() {
            if experts == 1 {
                by_expert[0].push(Route { token, weight: shape.residual_scale });
                continue;
            }
            chosen.clear();
            chosen.extend(scores[..experts].iter().copied().enumerate());
            chosen.sort_unstable_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
            chosen.truncate(shape.active_experts);
            let best = chosen[0].1;
            chosen.iter_mut().for_each(|(_, score)| *score = (*score - best).exp());
            let scale = shape.residual_scale / chosen.iter().map(|(_, odds)| odds).sum::<f32>();
            for &(expert, odds) in &*chosen {
                by_expert[expert].push(Route { token, weight: odds * scale });
            }
        }
    }

    pub fn to(&self, expert: usize) -> &[Route] {
        &self.by_expert[expert]
    }

    pub fn experts_used(&self) -> usize {
        self.by_expert.iter().filter(|routes| !routes.is_empty()).count()
    }
}
