//! Column scales and importances: how to round a matrix so that its outputs change least.
//!
//! A weight's error reaches the output multiplied by its input. So the columns whose inputs are
//! large are enlarged, which gives them finer steps, and the search for a block's scale counts
//! their errors for more.

/// A scale is at most this far from 1, so that a column which calibration missed is not lost.
const REACH: f32 = 16.0;
/// Each sum of squares is raised by this share of their mean, for the same reason.
const FLOOR: f32 = 0.01;

/// A sum of squares for each column.
#[derive(Clone)]
pub(crate) struct Squares(pub Vec<f32>);

impl Squares {
    pub fn zeros(columns: usize) -> Self {
        Self(vec![0.0; columns])
    }

    /// The squares of a matrix's columns.
    pub fn of(values: &[f32], columns: usize) -> Self {
        let mut sums = Self::zeros(columns);
        for row in values.chunks_exact(columns) {
            sums.add_row(row, 1.0);
        }
        sums
    }

    pub fn add_row(&mut self, row: &[f32], weight: f32) {
        self.0.iter_mut().zip(row).for_each(|(sum, value)| *sum += weight * value * value);
    }

    pub fn add(&mut self, other: &Self) {
        self.0.iter_mut().zip(&other.0).for_each(|(sum, other)| *sum += other);
    }

    /// Scaled to a mean of 1, and then raised by `floor`. They are all alike if nothing was seen.
    pub fn relative(&self, floor: f32) -> Self {
        let mean = self.0.iter().sum::<f32>() / self.0.len() as f32;
        let share = |sum: &f32| if mean.is_normal() { sum / mean + floor } else { 1.0 };
        Self(self.0.iter().map(share).collect())
    }
}

/// What is known of the columns of matrices that share an input.
pub(crate) struct Columns {
    pub inputs: Squares,
    pub weights: Squares,
    /// How many tokens `inputs` covers.
    pub tokens: usize,
}

impl Columns {
    /// With no calibration, the preceding norm's gains are the best guess at the inputs. They are
    /// a rough one, so they count as the squares and not as the magnitudes.
    pub fn guessed(gains: &[f32]) -> Self {
        let inputs = Squares(gains.iter().map(|gain| gain.abs()).collect());
        Self { inputs, weights: Squares::zeros(gains.len()), tokens: usize::MAX }
    }

    /// Each column's scale is the root of its weights' RMS over its inputs'.
    pub fn scaling(&self) -> Scaling {
        // An expert that few tokens chose is treated as if some ordinary ones had too.
        let inputs = self.inputs.relative(FLOOR + 8.0 / (self.tokens as f32 + 1.0)).0;
        let weights = self.weights.relative(FLOOR).0;
        let scale = |(input, weight): (&f32, f32)| (weight / input).sqrt().sqrt();
        let scales: Vec<_> =
            inputs.iter().zip(weights).map(|pair| scale(pair).clamp(1.0 / REACH, REACH)).collect();
        let importance = inputs.iter().zip(&scales).map(|(input, s)| input * s * s).collect();
        Scaling { scales, importance }
    }
}

/// How to round a matrix's columns.
#[derive(Clone)]
pub(crate) struct Scaling {
    /// The input is multiplied by these, and the weights are divided by them.
    pub scales: Vec<f32>,
    /// The mean square of the input once it is scaled, in any unit.
    pub importance: Vec<f32>,
}

impl Scaling {
    /// Leaves the weights as they are, and counts all columns alike.
    pub fn neutral(columns: usize) -> Self {
        Self { scales: vec![1.0; columns], importance: vec![1.0; columns] }
    }

    /// A scaling with equivalent importances and no scales, for weights that cannot be scaled.
    pub fn unscaled(&self) -> Self {
        let importance = self.importance.iter().zip(&self.scales).map(|(share, s)| share / (s * s));
        Self { scales: vec![1.0; self.scales.len()], importance: importance.collect() }
    }

    /// The scaling of the columns that `ids` name.
    pub fn gather(&self, ids: &[usize]) -> Self {
        let pick = |all: &[f32]| ids.iter().map(|&id| all[id]).collect();
        Self { scales: pick(&self.scales), importance: pick(&self.importance) }
    }

    /// Divides the columns of whole rows.
    pub fn divide(&self, values: &mut [f32]) {
        for row in values.chunks_exact_mut(self.scales.len()) {
            row.iter_mut().zip(&self.scales).for_each(|(weight, scale)| *weight /= scale);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scales_stay_usable_whatever_calibration_saw() {
        for odd in [0.0, 1e-44, 1e30, f32::INFINITY, f32::NAN] {
            for others in [0.0, 1.0] {
                let squares = Squares(vec![odd, others, others, others]);
                let even = Squares(vec![1.0; 4]);
                for (inputs, weights) in [(squares.clone(), even.clone()), (even, squares)] {
                    let scaling = Columns { inputs, weights, tokens: 1000 }.scaling();
                    assert!(scaling.scales.iter().all(|s| (1.0 / REACH..=REACH).contains(s)));
                    assert!(scaling.importance.iter().all(|share| share.is_normal()));
                }
            }
        }
    }
}
