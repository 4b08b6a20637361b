//! Row-major scratch that threads can fill side by side, by rows or by stripes of columns.

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;

const CACHE_LINE: usize = 64;

/// One row per token. Rows are a little longer than their width, because at a power-of-two
/// stride the same column of every row would compete for one cache set.
pub struct Grid<T> {
    cells: Vec<T>,
    /// The index in `cells` of the first row. For floats it starts a cache line, so that no vector
    /// lies in two lines, and no two stripes share one.
    first: usize,
    width: usize,
    stride: usize,
}

impl<T: Copy + Default + Send> Grid<T> {
    const PER_CACHE_LINE: usize =
        if size_of::<T>() < CACHE_LINE { CACHE_LINE / size_of::<T>() } else { 1 };

    /// A grid of zeros.
    pub fn new(rows: usize, width: usize) -> Self {
        let stride = Self::stride(width);
        let spare = Self::PER_CACHE_LINE - 1;
        let mut cells = vec![T::default(); rows * stride + spare];
        let first = cells.as_ptr().align_offset(CACHE_LINE).min(spare);
        cells.truncate(first + rows * stride);
        Self { cells, first, width, stride }
    }

    /// The memory that such a grid takes.
    pub fn bytes(rows: usize, width: usize) -> usize {
        rows * Self::stride(width) * size_of::<T>()
    }

    fn stride(width: usize) -> usize {
        (width.div_ceil(Self::PER_CACHE_LINE) | 1) * Self::PER_CACHE_LINE
    }

    /// The number of columns.
    pub fn width(&self) -> usize {
        self.width
    }

    /// One row.
    pub fn row(&self, row: usize) -> &[T] {
        &self.cells[self.first + row * self.stride..][..self.width]
    }

    /// The rows in `range`.
    pub fn rows_mut(&mut self, range: Range<usize>) -> impl ExactSizeIterator<Item = &mut [T]> {
        let cells =
            &mut self.cells[self.first..][range.start * self.stride..range.end * self.stride];
        cells.chunks_exact_mut(self.stride).map(|row| &mut row[..self.width])
    }

    /// Overwrites row `to` with row `from`.
    pub fn copy_row(&mut self, from: usize, to: usize) {
        self.cells[self.first..]
            .copy_within(from * self.stride..(from + 1) * self.stride, to * self.stride);
    }

    /// Cuts the first `columns` columns into stripes of at most `width`.
    pub fn stripes(
        &mut self,
        columns: usize,
        width: usize,
    ) -> impl ExactSizeIterator<Item = Stripe<'_, T>> + Send {
        self.stripes_within(0..columns, width)
    }

    /// Cuts some `columns` into stripes, at every multiple of `width`.
    pub fn stripes_within(
        &mut self,
        Range { start, end }: Range<usize>,
        width: usize,
    ) -> impl ExactSizeIterator<Item = Stripe<'_, T>> + Send {
        assert!(start <= end && end <= self.width);
        let whole = self.whole();
        (start / width * width..end)
            .step_by(width)
            .map(move |cut| whole.part(whole.rows(), start.max(cut)..end.min(cut + width)))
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
            (0..(self.cells.len() - self.first) / self.stride, 0..self.width, self.stride);
        let base = NonNull::from(&mut self.cells[self.first..]).cast();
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

/// Starts to load the cache line of `value`, for a loop that is about to add to it.
#[inline(always)]
#[cfg_attr(not(target_arch = "x86_64"), expect(unused_variables))]
pub fn prefetch<T>(value: &T) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has SSE, and a prefetch changes nothing.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(value).cast());
    }
}
