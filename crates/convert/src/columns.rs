//! Column scales and importances: how to round a matrix so that its outputs change least.
//!
//! A weight's error reaches the output multiplied by its input. So the columns whose inputs are
//! large are enlarged, which gives them finer steps, and the search for a block's scale counts
//! their errors for more.

use std::sync::Arc;

use crate::quantize::{DIRECTIONS, Feedback, Guidance};

/// A scale is at most this far from 1, so that a column which calibration missed is not lost.
const REACH: f32 = 16.0;
/// Each sum of squares is raised by this share of their mean, for the same reason.
pub(crate) const FLOOR: f32 = 0.01;
/// The share of the inputs' energy along their strongest directions that other text is trusted to
/// have too. The rest counts as uncorrelated, which damps error feedback.
const TRUST: f32 = 0.7;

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

    /// The mean, where no sum counts for more than `limit`.
    fn mean_within(&self, limit: f32) -> f32 {
        self.0.iter().map(|sum| sum.clamp(0.0, limit)).sum::<f32>() / self.0.len() as f32
    }

    fn mean(&self) -> f32 {
        self.mean_within(f32::INFINITY)
    }

    /// The mean, where a few huge sums count only as large ones.
    fn typical(&self) -> f32 {
        const LARGE: f32 = 64.0;
        let lower =
            |mean: f32, _| if mean.is_normal() { self.mean_within(LARGE * mean) } else { mean };
        (0..8).fold(self.mean(), lower)
    }

    /// Scaled to a mean of 1, and then raised by `floor`. They are all alike if nothing was seen.
    pub fn relative(&self, floor: f32) -> Self {
        self.relative_to(self.mean(), floor)
    }

    fn relative_to(&self, mean: f32, floor: f32) -> Self {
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
    /// Up to [`DIRECTIONS`] rows, whose outer products are part of the sum of the inputs' own.
    pub directions: Vec<f32>,
}

impl Columns {
    /// With no calibration, the preceding norm's gains are the best guess at the inputs. They are
    /// a rough one, so they count as the squares and not as the magnitudes.
    pub fn guessed(gains: &[f32]) -> Self {
        let inputs = Squares(gains.iter().map(|gain| gain.abs()).collect());
        let weights = Squares::zeros(gains.len());
        Self { inputs, weights, tokens: usize::MAX, directions: Vec::new() }
    }

    /// Each column's scale is the root of its weights' RMS over its inputs'.
    pub fn scaling(&self) -> Scaling {
        // An expert that few tokens chose is treated as if some ordinary ones had too.
        let inputs = self.inputs.relative(FLOOR + 8.0 / (self.tokens as f32 + 1.0));
        let scaling = self.balanced(&inputs, REACH);
        Scaling { feedback: self.feedback(&scaling).map(Arc::new), ..scaling }
    }

    /// The scaling for a down matrix of under 8 bits, whose inputs are neurons' outputs.
    ///
    /// Neurons fire in rare bursts, so a few hundred tokens say little about the next ones, and many
    /// ordinary tokens are mixed in. A neuron that gives a window's first token its huge activations
    /// keeps its importance, but must not drown the others or take all of its block's range.
    pub fn neuron_scaling(&self) -> Scaling {
        const ORDINARY_TOKENS: f32 = 256.0;
        const NEURON_REACH: f32 = 8.0;
        /// With more, the errors of the block's other columns would be lost in f32's rounding.
        const MOST_IMPORTANCE: f32 = 4096.0;
        let floor = FLOOR + ORDINARY_TOKENS / (self.tokens as f32 + 1.0);
        let mut inputs = self.inputs.relative_to(self.inputs.typical(), floor);
        inputs.0.iter_mut().for_each(|input| *input /= 1.0 + floor);
        let mut scaling = self.balanced(&inputs, NEURON_REACH);
        scaling.importance.iter_mut().for_each(|share| *share = share.min(MOST_IMPORTANCE));
        scaling
    }

    /// `inputs` are relative, and no scale is further than `reach` from 1.
    fn balanced(&self, Squares(inputs): &Squares, reach: f32) -> Scaling {
        let weights = self.weights.relative(FLOOR).0;
        let scale = |(input, weight): (&f32, f32)| (weight / input).sqrt().sqrt();
        let scales: Vec<_> =
            inputs.iter().zip(weights).map(|pair| scale(pair).clamp(1.0 / reach, reach)).collect();
        let importance = inputs.iter().zip(&scales).map(|(input, s)| input * s * s).collect();
        Scaling { scales, importance, feedback: None }
    }

    /// `None` if there are no directions, or if the inputs overflowed.
    fn feedback(&self, Scaling { scales, importance, .. }: &Scaling) -> Option<Feedback> {
        let factor = (TRUST / self.inputs.mean()).sqrt();
        let mut loadings = vec![[0.0; DIRECTIONS]; scales.len()];
        for (direction, row) in self.directions.chunks(scales.len()).enumerate() {
            for ((loading, value), scale) in loadings.iter_mut().zip(row).zip(scales) {
                loading[direction] = factor * value * scale;
            }
        }
        let is_within = |(loading, total): (&[f32; DIRECTIONS], &f32)| {
            loading.iter().map(|value| value * value).sum::<f32>() < *total
        };
        let is_usable =
            !self.directions.is_empty() && loadings.iter().zip(importance).all(is_within);
        is_usable.then(|| Feedback::new(&loadings, importance))
    }
}

/// How to round a matrix's columns.
#[derive(Clone)]
pub(crate) struct Scaling {
    /// The input is multiplied by these, and the weights are divided by them.
    pub scales: Vec<f32>,
    /// The mean square of the input once it is scaled, in any unit.
    pub importance: Vec<f32>,
    /// For the scaled columns, if their correlations are known.
    feedback: Option<Arc<Feedback>>,
}

impl Scaling {
    /// Leaves the weights as they are, and counts all columns alike.
    pub fn neutral(columns: usize) -> Self {
        Self { scales: vec![1.0; columns], importance: vec![1.0; columns], feedback: None }
    }

    /// A scaling with equivalent importances and no scales, for weights that cannot be scaled.
    pub fn unscaled(&self) -> Self {
        let importance = self.importance.iter().zip(&self.scales).map(|(share, s)| share / (s * s));
        Self { importance: importance.collect(), ..Self::neutral(self.scales.len()) }
    }

    /// The scaling of the columns that `ids` name.
    pub fn gather(&self, ids: &[usize]) -> Self {
        let pick = |all: &[f32]| ids.iter().map(|&id| all[id]).collect();
        Self { scales: pick(&self.scales), importance: pick(&self.importance), feedback: None }
    }

    /// How to round whole rows, once they are divided.
    pub fn guidance(&self) -> Guidance<'_> {
        self.feedback.as_deref().map_or(Guidance::Importance(&self.importance), Guidance::Feedback)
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
                    let columns = Columns { inputs, weights, tokens: 1000, directions: Vec::new() };
                    for scaling in [columns.scaling(), columns.neuron_scaling()] {
                        assert!(scaling.scales.iter().all(|s| (1.0 / REACH..=REACH).contains(s)));
                        assert!(scaling.importance.iter().all(|share| share.is_normal()));
                    }
                }
            }
        }
    }

    #[test]
    fn directions_that_overflowed_give_no_feedback() {
        for (value, has_feedback) in [(0.5, true), (f32::INFINITY, false), (f32::NAN, false)] {
            let ones = || Squares(vec![1.0; 32]);
            let columns = Columns {
                inputs: ones(),
                weights: ones(),
                tokens: 1000,
                directions: vec![value; 32],
            };
            assert_eq!(columns.scaling().feedback.is_some(), has_feedback);
        }
    }

    fn neuron_scaling(inputs: &[f32], tokens: usize) -> Scaling {
        let (inputs, weights) = (Squares(inputs.into()), Squares(vec![1.0; inputs.len()]));
        Columns { inputs, weights, tokens, directions: Vec::new() }.neuron_scaling()
    }

    #[test]
    fn a_huge_neuron_leaves_the_others_their_differences() {
        let mut inputs = [1.0, 16.0].repeat(512);
        inputs[2] = 1e9;
        let Scaling { scales, importance, .. } = neuron_scaling(&inputs, 100_000);
        assert!((scales[0] / scales[1] - 2.0).abs() < 0.1);
        assert!(scales[1] / scales[2] < 8.0 && importance[2] > 1000.0 * importance[1]);
    }

    #[test]
    fn the_neurons_of_a_seldom_chosen_expert_count_nearly_alike() {
        let Scaling { scales, .. } = neuron_scaling(&[1.0, 16.0].repeat(16), 20);
        assert!((1.0..1.05).contains(&(scales[0] / scales[1])));
    }
}
