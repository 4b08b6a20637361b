//! How a blueprint points at the weights of a checkpoint.

use std::ops::Range;

/// Some rows of a tensor, whose leading dimensions are taken together as one.
#[derive(Clone, Default)]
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
#[derive(Clone, Default)]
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
