//! Row-major scratch that threads can fill side by side, by rows or by stripes of columns.

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;

/// One row per token. Rows are a little longer than their width, because at a power-of-two
/// stride the same column of every row would compete for one cache set.
pub struct Grid<T> {
    cells: Vec<T>,
    width: usize,
    stride: usize,
}

impl<T: Copy + Default + Send> Grid<T> {
    /// A grid of zeros.
    pub fn new(rows: usize, width: usize) -> Self {
        let stride = Self::stride(width);
        Self { cells: vec![T::default(); rows * stride], width, stride }
    }

    /// The memory that such a grid takes.
    pub fn bytes(rows: usize, width: usize) -> usize {
        rows * Self::stride(width) * size_of::<T>()
    }

    fn stride(width: usize) -> usize {
        let per_cache_line = (64 / size_of::<T>()).max(1);
        (width.div_ceil(per_cache_line) | 1) * per_cache_line
    }

    /// The number of columns.
    pub fn width(&self) -> usize {
        self.width
    }

    /// One row.
    pub fn row(&self, row: usize) -> &[T] {
        &self.cells[row * self.stride..][..self.width]
    }

    /// The rows in `range`.
    pub fn rows_mut(&mut self, range: Range<usize>) -> impl ExactSizeIterator<Item = &mut [T]> {
        let cells = &mut self.cells[range.start * self.stride..range.end * self.stride];
        cells.chunks_exact_mut(self.stride).map(|row| &mut row[..self.width])
    }

    /// Overwrites row `to` with row `from`.
    pub fn copy_row(&mut self, from: usize, to: usize) {
        self.cells.copy_within(from * self.stride..(from + 1) * self.stride, to * self.stride);
    }

    /// Cuts the first `columns` columns into stripes of at most `width`.
    pub fn stripes(
        &mut self,
        columns: usize,
        width: usize,
    ) -> impl ExactSizeIterator<Item = Stripe<'_, T>> + Send {
        assert!(columns <= self.width);
        let whole = self.whole();
        (0..columns)
            .step_by(width)
            .map(move |start| whole.part(whole.rows(), start..columns.min(start + width)))
    }

    /// Cuts the first `rows` rows into bands of at most `height`.
    pub fn bands(
        &mut self,
        rows: usize,
        height: usize,
    ) -> impl ExactSizeIterator<Item = Stripe<'_, T>> + Send {
        let whole = self.whole();
        assert!(rows <= whole.rows.end);
        (0..rows)
            .step_by(height)
            .map(move |start| whole.part(start..rows.min(start + height), whole.columns()))
    }

    fn whole(&mut self) -> Stripe<'_, T> {
        let (rows, columns, stride) =
            (0..self.cells.len() / self.stride, 0..self.width, self.stride);
        let base = NonNull::from(self.cells.as_mut_slice()).cast();
        Stripe { base, rows, stride, columns, grid: PhantomData }
    }
}

/// Exclusive access to a rectangle of a [`Grid`].
pub struct Stripe<'a, T> {
    base: NonNull<T>,
    rows: Range<usize>,
    stride: usize,
    columns: Range<usize>,
    grid: PhantomData<&'a mut [T]>,
}

// SAFETY: a stripe is a set of `&mut [T]` that nothing else can reach.
unsafe impl<T: Send> Send for Stripe<'_, T> {}

impl<T> Stripe<'_, T> {
    fn part(&self, rows: Range<usize>, columns: Range<usize>) -> Self {
        Self { rows, columns, ..*self }
    }

    /// The rows of the grid that it covers.
    pub fn rows(&self) -> Range<usize> {
        self.rows.clone()
    }

    /// The columns of the grid that it covers.
    pub fn columns(&self) -> Range<usize> {
        self.columns.clone()
    }

    /// The stripe's part of one row.
    #[inline]
    pub fn row(&mut self, row: usize) -> &mut [T] {
        assert!(self.rows.contains(&row));
        // SAFETY: the row exists and `columns` lies within it, so the slice is inside the grid,
        // which is borrowed exclusively. `stripes` and `bands` give no cell to two of their parts.
        unsafe {
            let start = self.base.add(row * self.stride + self.columns.start);
            std::slice::from_raw_parts_mut(start.as_ptr(), self.columns.len())
        }
    }
}
