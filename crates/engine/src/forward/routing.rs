//! Choosing each token's experts, and grouping the tokens by expert.

use kernels::Grid;

use crate::format::{Architecture, Ffn, Mixing};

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

    /// Sends each of the first `tokens` to its best experts.
    pub fn choose(&mut self, shape: &Architecture, ffn: &Ffn, scores: &Grid<f32>, tokens: usize) {
        let Self { by_expert, chosen } = self;
        by_expert.iter_mut().for_each(Vec::clear);
        let mixing = ffn.router.map_or(Mixing::Softmax, |router| router.mixing);
        for token in 0..tokens {
            let scores =
                if ffn.router.is_some() { &scores.row(token)[..ffn.experts.len()] } else { &[0.0] };
            mixing.choose(scores, shape.active_experts, chosen);
            for &(expert, weight) in &*chosen {
                by_expert[expert].push(Route { token, weight: weight * shape.residual_scale });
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
