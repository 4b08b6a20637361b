//! How a blueprint points at the weights of a checkpoint.

use std::ops::Range;

use crate::source::mxfp4;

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
    /// The columns that a transposed view has, if not all of the tensor's.
    column_range: Option<Range<usize>>,
    /// The shape that the file states, if it groups the same values differently.
    pub stated_shape: Option<Vec<usize>>,
    pub values: Values,
}

/// What the model makes of each value that the file has. Only floats can have any but the first.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Values {
    #[default]
    AsStored,
    PlusOne,
    Times(f32),
    /// `-exp(value)`, as for a rate of decay that is stored as a logarithm.
    NegatedExp,
}

impl Values {
    pub fn of(self, stored: f32) -> f32 {
        match self {
            Self::AsStored => stored,
            Self::PlusOne => stored + 1.0,
            Self::Times(factor) => stored * factor,
            Self::NegatedExp => -stored.exp(),
        }
    }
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

    /// Some columns of a transposed view.
    pub fn with_columns(&self, columns: Range<usize>) -> Self {
        assert!(self.is_transposed);
        Self { column_range: Some(columns), ..self.clone() }
    }

    /// This view, for a file that states the tensor's shape so.
    pub fn stated_as(self, shape: &[usize]) -> Self {
        Self { stated_shape: Some(shape.into()), ..self }
    }

    pub fn with_values(self, values: Values) -> Self {
        Self { values, ..self }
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

    /// Cuts a view of consecutive rows into `groups` equal parts, and takes `rows` of each.
    pub fn of_each(&self, groups: usize, rows: Range<usize>) -> Self {
        let (run_rows, run_stride) = (rows.len(), self.rows.len() / groups);
        let start = self.rows.start + rows.start;
        let rows = start..start + groups * run_rows;
        Self { rows, run_rows, run_stride, ..self.clone() }
    }

    /// Where the view's `index`-th row is in the tensor.
    pub fn row(&self, index: usize) -> usize {
        let index = self.interleaved_head.map_or(index, |head| {
            let (within, half) = (index % head, head / 2);
            index - within + within % half * 2 + within / half
        });
        self.rows.start + index / self.run_rows * self.run_stride + index % self.run_rows
    }

    /// The columns of the whole tensor.
    pub fn all_columns(&self) -> usize {
        if let [_, .., columns] = self.shape[..] { columns } else { 1 }
    }

    /// Where the view's columns are among the tensor's.
    pub fn column_range(&self) -> Range<usize> {
        self.column_range.clone().unwrap_or(0..self.all_columns())
    }

    pub fn columns(&self) -> usize {
        self.column_range().len()
    }

    /// The names of the tensors that the view reads.
    pub fn tensors(&self) -> impl Iterator<Item = String> + use<> {
        [self.tensor.clone()].into_iter().chain(mxfp4::scales_of(&self.tensor))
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

impl From<View> for Affine {
    fn from(weights: View) -> Self {
        Self { weights, biases: None }
    }
}

impl Affine {
    /// Cuts the module's rows into `groups` equal parts, and takes `rows` of each.
    pub fn of_each(&self, groups: usize, rows: Range<usize>) -> Self {
        let own = |view: &View| view.of_each(groups, rows.clone());
        Self { weights: own(&self.weights), biases: self.biases.as_ref().map(own) }
    }

    /// The module's rows in consecutive parts of these `heights`.
    pub fn split<const N: usize>(&self, heights: [usize; N]) -> [Self; N] {
        let mut end = 0;
        heights.map(|height| {
            end += height;
            self.of_each(1, end - height..end)
        })
    }

    /// The tensors of a PyTorch module.
    pub fn module(name: &str, shape: &[usize], biased: bool) -> Self {
        let biases = biased.then(|| View::whole(format!("{name}.bias"), &shape[..1]));
        Self { weights: View::whole(format!("{name}.weight"), shape), biases }
    }

    pub fn views(&self) -> impl Iterator<Item = &View> {
        [&self.weights].into_iter().chain(&self.biases)
    }
}
