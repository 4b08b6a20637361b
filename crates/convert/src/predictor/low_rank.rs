//! Fits a low-rank copy of a gate to the inputs that it really gets.
//!
//! With `G` the gate and `C` the inputs' covariance, the rank-`r` map closest to `G` on those inputs
//! projects onto the leading eigenvectors `U` of `G C G'`. So the predictor is `U (U' G)`. Orthogonal
//! iteration finds them in order, and a smaller predictor is simply a prefix of a larger one.

use engine::Interrupt;
use ndarray::{Array1, Array2, ArrayView2, Axis};
use rayon::prelude::*;

use crate::Result;
use crate::pieces::{PIECE_WEIGHTS, ranges};

const ITERATIONS: usize = 3;

pub(super) struct LowRank {
    /// One row for each component, the strongest first: over the inputs, and over the neurons.
    pub narrow: Array2<f32>,
    pub widen: Array2<f32>,
    /// The mean input.
    pub mean: Array1<f32>,
    /// Each gate's mean, and a measure of its spread.
    pub offsets: Vec<f32>,
    pub spreads: Vec<f32>,
}

/// `a b`, on all threads.
fn product(pool: &rayon::ThreadPool, a: ArrayView2<f32>, b: ArrayView2<f32>) -> Array2<f32> {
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
fn orthonormalize(pool: &rayon::ThreadPool, rows: &mut Array2<f32>) {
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

/// `gate(neurons)` reads those rows of `G`, which is never held whole.
pub(super) fn fit(
    pool: &rayon::ThreadPool,
    mut inputs: Array2<f32>,
    gate: &dyn Fn(std::ops::Range<usize>) -> Result<Array2<f32>>,
    (neurons, rank): (usize, usize),
    interrupt: &mut Interrupt,
) -> Result<LowRank> {
    let (tokens, width) = inputs.dim();
    let mean = inputs.sum_axis(Axis(0)) / tokens as f32;
    inputs -= &mean;
    inputs /= (tokens as f32).sqrt();
    let variances = inputs.map_axis(Axis(0), |column| column.dot(&column));
    // A few thousand tokens leave directions unseen, so the covariance leans on its diagonal.
    let ridge = &variances * (4.0 * width as f32 / tokens as f32);
    let slabs = || ranges(neurons, PIECE_WEIGHTS.div_ceil(width));

    let mut state = 1u32;
    let mut basis = Array2::from_shape_simple_fn((rank, width), || {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        state.cast_signed() as f32 / i32::MAX as f32
    });
    for _ in 0..ITERATIONS {
        let mut next = Array2::zeros((rank, width));
        for slab in slabs() {
            let gate = gate(slab)?;
            next += &product(pool, product(pool, basis.view(), gate.t()).view(), gate.view());
            interrupt()?;
        }
        basis = product(pool, product(pool, next.view(), inputs.t()).view(), inputs.view())
            + next * &ridge;
        orthonormalize(pool, &mut basis);
    }

    let (mut widen, mut offsets, mut spreads) =
        (Array2::zeros((rank, neurons)), Vec::new(), Vec::new());
    for slab in slabs() {
        let gate = gate(slab.clone())?;
        widen.slice_axis_mut(Axis(1), slab.into()).assign(&product(pool, basis.view(), gate.t()));
        offsets.extend(gate.dot(&mean));
        spreads.extend(gate.pow2().dot(&variances).sqrt());
        interrupt()?;
    }
    orthonormalize(pool, &mut widen);
    let mut narrow = Array2::zeros((rank, width));
    for slab in slabs() {
        narrow +=
            &product(pool, widen.slice_axis(Axis(1), slab.clone().into()), gate(slab)?.view());
        interrupt()?;
    }
    Ok(LowRank { narrow, widen, mean, offsets, spreads })
}
