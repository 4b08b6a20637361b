//! Operations on float matrices, whose results do not depend on the number of threads.

use ndarray::{Array2, ArrayView2, Axis};
use rayon::prelude::*;

use crate::pieces::ranges;

/// `a b`, on all threads.
pub(crate) fn product(
    pool: &rayon::ThreadPool,
    a: ArrayView2<f32>,
    b: ArrayView2<f32>,
) -> Array2<f32> {
    let mut out = Array2::zeros((a.nrows(), b.ncols()));
    let band = a.nrows().div_ceil(pool.current_num_threads()).max(1);
    let bands: Vec<_> =
        out.axis_chunks_iter_mut(Axis(0), band).zip(a.axis_chunks_iter(Axis(0), band)).collect();
    pool.install(|| {
        bands
            .into_par_iter()
            .for_each(|(mut out, a)| ndarray::linalg::general_mat_mul(1.0, &a, &b, 0.0, &mut out))
    });
    out
}

/// Makes each row orthogonal to those before it, and of length 1, or 0 if nothing is left of it.
pub(crate) fn orthonormalize(pool: &rayon::ThreadPool, rows: &mut Array2<f32>) {
    for band in ranges(rows.nrows(), 64) {
        let (done, mut rest) = rows.view_mut().split_at(Axis(0), band.start);
        let mut fresh = rest.slice_axis_mut(Axis(0), (..band.len()).into());
        // In single precision, one pass leaves too much of a dominant direction behind.
        for _ in 0..2 {
            fresh -= &product(pool, product(pool, fresh.view(), done.t()).view(), done.view());
            for index in 0..band.len() {
                let (earlier, mut later) = fresh.view_mut().split_at(Axis(0), index);
                let mut row = later.row_mut(0);
                for other in earlier.rows() {
                    let overlap = row.dot(&other);
                    row.scaled_add(-overlap, &other);
                }
                let length = row.dot(&row).sqrt();
                row *= if length.is_normal() { length.recip() } else { 0.0 };
            }
        }
    }
}
