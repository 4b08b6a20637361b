//! Fits a low-rank copy of a gate to the inputs that it really gets.
//!
//! With `G` the gate and `C` the inputs' covariance, the rank-`r` map closest to `G` on those inputs
//! projects onto the leading eigenvectors `U` of `G C G'`. So the predictor is `U (U' G)`. Orthogonal
//! iteration finds them in order, and a smaller predictor is simply a prefix of a larger one.

use engine::Interrupt;
use ndarray::{Array1, Array2, Axis};

use crate::Result;
use crate::linear_algebra::{orthonormalize, product};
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
