//! What a family's mapping produces: the architecture, and where the checkpoint keeps each part.

use std::ops::Range;

use engine::format::{Architecture, Mixing};

/// Some rows of a tensor, whose leading dimensions are taken together as one.
#[derive(Clone)]
pub(crate) struct View {
    pub tensor: String,
    /// The shape that the whole tensor must have.
    pub shape: Vec<usize>,
    pub rows: Range<usize>,
}

impl View {
    pub fn whole(tensor: impl Into<String>, shape: &[usize]) -> Self {
        let rows = 0..shape[..shape.len() - 1].iter().product();
        Self { tensor: tensor.into(), shape: shape.into(), rows }
    }

    /// The `index`-th of `count` equal ranges of its rows.
    pub fn part(&self, index: usize, count: usize) -> Self {
        let height = self.rows.len() / count;
        let start = self.rows.start + index * height;
        Self { rows: start..start + height, ..self.clone() }
    }

    pub fn columns(&self) -> usize {
        self.shape[self.shape.len() - 1]
    }

    pub fn weights(&self) -> u64 {
        self.rows.len() as u64 * self.columns() as u64
    }
}

pub(crate) struct Expert {
    pub gate: View,
    pub up: View,
    pub down: View,
    /// What the names of its predictor's tensors would start with, if it ships one.
    pub predictor: String,
}

pub(crate) struct Router {
    pub weights: View,
    pub early: bool,
    pub mixing: Mixing,
}

pub(crate) struct Ffn {
    pub router: Option<Router>,
    pub experts: Vec<Expert>,
}

pub(crate) struct Layer {
    pub attention_norm: View,
    pub qkv: [View; 3],
    pub rope: bool,
    pub window: Option<usize>,
    pub output: View,
    pub ffn_norm: View,
    pub ffn: Ffn,
}

pub(crate) struct Blueprint {
    pub architecture: Architecture,
    pub rope: Vec<f32>,
    /// `None` if the head serves as the embedding table.
    pub embedding: Option<View>,
    pub layers: Vec<Layer>,
    pub head_norm: View,
    pub head: View,
}

impl Layer {
    pub fn views(&self) -> impl Iterator<Item = &View> {
        let experts = self.ffn.experts.iter().flat_map(|e| [&e.gate, &e.up, &e.down]);
        [&self.attention_norm, &self.output, &self.ffn_norm]
            .into_iter()
            .chain(&self.qkv)
            .chain(self.ffn.router.iter().map(|router| &router.weights))
            .chain(experts)
    }
}

impl Blueprint {
    pub fn views(&self) -> impl Iterator<Item = &View> {
        let layers = self.layers.iter().flat_map(Layer::views);
        self.embedding.iter().chain(layers).chain([&self.head_norm, &self.head])
    }
}
