//! How a blueprint points at the weights of a checkpoint.

use std::ops::Range;

/// Some rows of a tensor, whose leading dimensions are taken together as one.
#[derive(Clone, Default)]
pub(crate) struct View {
    pub tensor: String,
    /// The shape of the whole tensor, as the model sees it.
    pub shape: Vec<usize>,
    /// The view's first row in the tensor, and its height.
    pub rows: Range<usize>,
    /// Whether the file has the last two dimensions swapped. Such a view lies within one matrix.
    pub is_transposed: bool,
    /// The height of a head, if the file alternates between the rows of each head's two halves.
    pub interleaved_head: Option<usize>,
    /// The view is made of runs of `run_rows` rows, which start `run_stride` rows apart.
    run_rows: usize,
    run_stride: usize,
}

impl View {
    /// A vector has a row for each value.
    pub fn whole(tensor: impl Into<String>, shape: &[usize]) -> Self {
        let rows = 0..shape[..(shape.len() - 1).max(1)].iter().product();
        let (tensor, shape) = (tensor.into(), shape.into());
        Self { tensor, shape, rows, run_rows: 1, run_stride: 1, ..Self::default() }
    }

    /// This view, for a file that has each matrix transposed.
    pub fn transposed(self) -> Self {
        Self { is_transposed: true, ..self }
    }

    /// The shape that the file must give the whole tensor.
    pub fn stored_shape(&self) -> Vec<usize> {
        let mut shape = self.shape.clone();
        if let (true, [.., rows, columns]) = (self.is_transposed, &mut shape[..]) {
            std::mem::swap(rows, columns);
        }
        shape
    }

    /// The `index`-th of `count` equal ranges of the view's rows.
    pub fn part(&self, index: usize, count: usize) -> Self {
        let height = self.rows.len() / count;
        let start = self.rows.start + index * height;
        Self { rows: start..start + height, ..self.clone() }
    }

    /// Cuts a whole tensor into `groups` equal parts, and takes `rows` of each.
    pub fn of_each(&self, groups: usize, rows: Range<usize>) -> Self {
        let (run_rows, run_stride) = (rows.len(), self.rows.len() / groups);
        let rows = rows.start..rows.start + groups * run_rows;
        Self { rows, run_rows, run_stride, ..self.clone() }
    }

    /// Where the view's `index`-th row is in the tensor.
    pub fn row(&self, index: usize) -> usize {
        let row = self.rows.start + index / self.run_rows * self.run_stride + index % self.run_rows;
        let Some(head) = self.interleaved_head else { return row };
        let (within, half) = (row % head, head / 2);
        row - within + within % half * 2 + within / half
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
