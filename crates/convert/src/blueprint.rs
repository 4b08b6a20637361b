//! What a family's mapping produces: the architecture, and where the checkpoint keeps each part.

use std::ops::Range;

use engine::format::{Architecture, Mixing};

/// Some rows of a tensor, whose leading dimensions are taken together as one.
#[derive(Clone)]
pub(crate) struct View {
    pub tensor: String,
    /// The shape that the whole tensor must have.
    pub shape: Vec<usize>,
    /// Its first row, and its height.
    pub rows: Range<usize>,
    /// It has runs of so many rows, which start so far apart.
    runs: (usize, usize),
}

impl View {
    /// A vector has a row for each value.
    pub fn whole(tensor: impl Into<String>, shape: &[usize]) -> Self {
        let rows = 0..shape[..(shape.len() - 1).max(1)].iter().product();
        Self { tensor: tensor.into(), shape: shape.into(), rows, runs: (1, 1) }
    }

    /// The `index`-th of `count` equal ranges of its rows.
    pub fn part(&self, index: usize, count: usize) -> Self {
        let height = self.rows.len() / count;
        let start = self.rows.start + index * height;
        Self { rows: start..start + height, ..self.clone() }
    }

    /// Cuts a whole tensor into `groups` equal parts, and takes `rows` of each.
    pub fn of_each(&self, groups: usize, rows: Range<usize>) -> Self {
        let runs = (rows.len(), self.rows.len() / groups);
        Self { rows: rows.start..rows.start + groups * rows.len(), runs, ..self.clone() }
    }

    /// Where its `index`-th row is in the tensor.
    pub fn row(&self, index: usize) -> usize {
        self.rows.start + index / self.runs.0 * self.runs.1 + index % self.runs.0
    }

    pub fn columns(&self) -> usize {
        if let [_, .., columns] = self.shape[..] { columns } else { 1 }
    }

    pub fn weights(&self) -> u64 {
        self.rows.len() as u64 * self.columns() as u64
    }
}

/// A matrix or a norm's gains, and the biases that go with it.
#[derive(Clone)]
pub(crate) struct Affine {
    pub weights: View,
    pub biases: Option<View>,
}

impl Affine {
    /// The tensors of a PyTorch module.
    pub fn module(name: &str, shape: &[usize], biased: bool) -> Self {
        let biases = biased.then(|| View::whole(format!("{name}.bias"), &shape[..1]));
        Self { weights: View::whole(format!("{name}.weight"), shape), biases }
    }

    pub fn views(&self) -> impl Iterator<Item = &View> {
        [&self.weights].into_iter().chain(&self.biases)
    }
}

pub(crate) struct Expert {
    pub gate: View,
    pub up: Option<View>,
    pub down: View,
    /// For the gate.
    pub biases: Option<View>,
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
    pub output_biases: Option<View>,
}

/// [`engine::format::Layer`] explains the fields.
pub(crate) struct Layer {
    pub attention_norm: Affine,
    pub qkv: [Affine; 3],
    pub head_norms: Option<[View; 2]>,
    pub rope: bool,
    pub window: Option<usize>,
    pub output: Affine,
    pub ffn_norm: Affine,
    pub ffn: Ffn,
    pub parallel: bool,
}

pub(crate) struct Blueprint {
    pub architecture: Architecture,
    pub rope: Vec<f32>,
    /// `None` if the head serves as the embedding table.
    pub embedding: Option<View>,
    pub positions: Option<View>,
    pub layers: Vec<Layer>,
    pub head_norm: Affine,
    pub head: Affine,
    /// A shipped predictor picks the neurons whose score exceeds this.
    pub predictor_threshold: f32,
}

impl Layer {
    pub fn views(&self) -> impl Iterator<Item = &View> {
        let Self { attention_norm, qkv, head_norms, output, ffn_norm, ffn, .. } = self;
        let experts = ffn.experts.iter().flat_map(|Expert { gate, up, down, biases, .. }| {
            [gate, down].into_iter().chain(up).chain(biases)
        });
        let modules = [attention_norm, output, ffn_norm].into_iter().chain(qkv);
        let router = ffn.router.iter().map(|router| &router.weights);
        let rest = head_norms.iter().flatten().chain(router).chain(&ffn.output_biases);
        modules.flat_map(Affine::views).chain(rest).chain(experts)
    }
}

impl Blueprint {
    /// Those that belong to no layer.
    pub fn outer_views(&self) -> impl Iterator<Item = &View> {
        let tables = self.embedding.iter().chain(&self.positions);
        tables.chain(self.head_norm.views()).chain(self.head.views())
    }

    pub fn views(&self) -> impl Iterator<Item = &View> {
        self.outer_views().chain(self.layers.iter().flat_map(Layer::views))
    }

    pub fn parameters(&self) -> u64 {
        self.views().map(View::weights).sum()
    }
}
