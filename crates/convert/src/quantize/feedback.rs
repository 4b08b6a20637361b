//! Error feedback: the later blocks of a row make up for the errors of the earlier ones.
//!
//! Inputs are correlated, so an error in one column can be offset in others. GPTQ does that with
//! the inputs' whole covariance, which a few thousand tokens cannot estimate. Here the covariance
//! is a diagonal `D` plus `U U'`, where `U` has the few directions in which the inputs are largest.
//! A row whose errors are `e` then costs `e' D e + |U' e|^2`, and all that its finished blocks pass
//! on is their *drift*, `U' e`.
//!
//! If the columns from some block on were free, the least cost of a drift `s` would be `s' M s`,
//! where `M` is the inverse of `I + sum(u u' / d)` over those columns. They reach it by each moving
//! `-u' M s / d`. A block is moved so, and then rounded.

use kernels::BLOCK;

/// How many directions are followed. With more, a short text fits its own noise.
pub(crate) const DIRECTIONS: usize = 32;

/// The error that a row has so far, along each direction.
pub(super) type Drift = [f32; DIRECTIONS];

/// For matrices that share an input.
pub(crate) struct Feedback {
    pub(super) blocks: Vec<BlockFeedback>,
}

pub(super) struct BlockFeedback {
    /// For each direction, how far each column moves for a drift of 1.
    moves: [[f32; BLOCK]; DIRECTIONS],
    /// For each column, the drift that an error of 1 adds.
    loadings: [Drift; BLOCK],
    /// What each column's error costs, once the later blocks have made up for what they can.
    pub importance: [f32; BLOCK],
}

impl Feedback {
    /// `loadings` has each column's row of `U`, and `mean_squares` its entry on the diagonal of
    /// the whole covariance, which must exceed that row's squared length.
    pub fn new(loadings: &[Drift], mean_squares: &[f32]) -> Self {
        let (mut cost, mut blocks) = (DriftCost::identity(), Vec::new());
        let columns = loadings.as_chunks::<BLOCK>().0.iter().zip(mean_squares.chunks(BLOCK));
        for (&loadings, mean_squares) in columns.rev() {
            let wide = loadings.map(|row| row.map(f64::from));
            let diagonal: [f64; BLOCK] = std::array::from_fn(|column| {
                f64::from(mean_squares[column]) - dot(&wide[column], &wide[column])
            });
            let importance = std::array::from_fn(|column| {
                (diagonal[column] + dot(&wide[column], &cost.times(&wide[column]))) as f32
            });
            wide.iter().zip(diagonal).for_each(|(loading, own)| cost.free(loading, own));
            let pulls = wide.map(|loading| cost.times(&loading));
            let moves = std::array::from_fn(|direction| {
                std::array::from_fn(|column| (-pulls[column][direction] / diagonal[column]) as f32)
            });
            blocks.push(BlockFeedback { moves, loadings, importance });
        }
        blocks.reverse();
        Self { blocks }
    }
}

impl BlockFeedback {
    /// What to round in place of `block`, in a row that has this `drift`.
    pub fn target(&self, block: &[f32; BLOCK], drift: &Drift) -> [f32; BLOCK] {
        plus_combination(*block, drift, &self.moves)
    }

    /// The drift after `block` was stored as `rounded`.
    pub fn drift_after(&self, block: &[f32; BLOCK], rounded: &[f32; BLOCK], drift: Drift) -> Drift {
        let mut errors = *rounded;
        errors.iter_mut().zip(block).for_each(|(error, weight)| *error -= weight);
        plus_combination(drift, &errors, &self.loadings)
    }
}

/// `sums` plus each of `rows` times its factor.
#[inline]
fn plus_combination<const ROWS: usize, const WIDTH: usize>(
    mut sums: [f32; WIDTH],
    factors: &[f32; ROWS],
    rows: &[[f32; WIDTH]; ROWS],
) -> [f32; WIDTH] {
    for (row, factor) in rows.iter().zip(factors) {
        for index in 0..WIDTH {
            sums[index] += factor * row[index];
        }
    }
    sums
}

/// The matrix `M`, for the columns that are free so far.
struct DriftCost([[f64; DIRECTIONS]; DIRECTIONS]);

impl DriftCost {
    fn identity() -> Self {
        Self(std::array::from_fn(|row| std::array::from_fn(|column| f64::from(row == column))))
    }

    fn times(&self, vector: &[f64; DIRECTIONS]) -> [f64; DIRECTIONS] {
        self.0.each_ref().map(|row| dot(row, vector))
    }

    /// Frees one more column, by the Sherman-Morrison formula.
    fn free(&mut self, loading: &[f64; DIRECTIONS], diagonal: f64) {
        let pull = self.times(loading);
        let share = (diagonal + dot(loading, &pull)).recip();
        for (row, factor) in self.0.iter_mut().zip(pull) {
            row.iter_mut().zip(pull).for_each(|(entry, other)| *entry -= share * factor * other);
        }
    }
}

fn dot(a: &[f64; DIRECTIONS], b: &[f64; DIRECTIONS]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}
