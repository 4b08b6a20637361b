//! Disjoint column ranges of one row-major buffer, so that threads can fill it side by side.

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::NonNull;

/// Exclusive access to the same range of columns in every row of a buffer.
pub struct Columns<'a> {
    base: NonNull<f32>,
    rows: usize,
    stride: usize,
    range: Range<usize>,
    buffer: PhantomData<&'a mut [f32]>,
}

// SAFETY: a `Columns` is a set of `&mut [f32]` that nothing else can reach.
unsafe impl Send for Columns<'_> {}

impl<'a> Columns<'a> {
    /// Cuts `buffer`, whose rows are `stride` long, into stripes of at most `width` columns.
    pub fn split(
        buffer: &'a mut [f32],
        stride: usize,
        width: usize,
    ) -> impl ExactSizeIterator<Item = Self> + Send {
        assert!(buffer.len().is_multiple_of(stride));
        let rows = buffer.len() / stride;
        let base = NonNull::from(buffer).cast();
        let whole = Self { base, rows, stride, range: 0..stride, buffer: PhantomData };
        (0..stride).step_by(width).map(move |start| {
            let whole = &whole;
            Self { range: start..stride.min(start + width), ..*whole }
        })
    }

    /// The columns of the buffer that this stripe covers.
    pub fn range(&self) -> Range<usize> {
        self.range.clone()
    }

    /// The stripe's part of one row.
    #[inline]
    pub fn row(&mut self, row: usize) -> &mut [f32] {
        assert!(row < self.rows);
        // SAFETY: the row exists and `range` lies within `stride`, so the slice is inside the
        // buffer, which is borrowed for 'a. `split` gives no column to two stripes.
        unsafe {
            let start = self.base.add(row * self.stride + self.range.start);
            std::slice::from_raw_parts_mut(start.as_ptr(), self.range.len())
        }
    }
}
