//! Feeds one expert to the engine, a piece at a time, and notes how strongly each neuron fired.

use engine::calibration::{NeuronBiases, Neurons, OpenLayer};
use engine::format::Architecture;
use half::bf16;
use kernels::{Encoding, Matrix, padded};

use super::firing::Firings;
use super::text::Visit;
use super::weights::rounded;
use crate::Result;
use crate::blueprint::Expert;
use crate::columns::{Columns, Squares};
use crate::pieces::{PIECE_WEIGHTS, ranges};
use crate::sections::Workshop;

/// Sums over tokens are taken in groups of this many, which keeps their rounding errors small.
const GROUP_TOKENS: usize = 32;

/// What the experts of one layer have in common.
pub(super) struct ExpertFeeder<'a, 'm> {
    pub workshop: Workshop<'a, 'm>,
    pub shape: Architecture,
    /// One for each token of the text.
    pub visits: &'a [Visit],
    /// How much an error counts in each token of the text.
    pub emphasis: &'a [f32],
    /// Whether the weights will be rounded to under 8 bits.
    pub is_narrow: bool,
    /// The squares of the columns of every gate and up that has been fed.
    pub weight_squares: Squares,
}

/// For each neuron of a piece, sums over some tokens.
struct NeuronSums {
    /// The sum of the magnitudes of the up row's outputs.
    ups: Vec<f32>,
    /// The sum of the squares of the neuron's outputs, each times its token's emphasis.
    outputs: Squares,
}

impl NeuronSums {
    fn zeros(neurons: usize) -> Self {
        Self { ups: vec![0.0; neurons], outputs: Squares::zeros(neurons) }
    }

    /// Moves the sums of `group` into these.
    fn absorb(&mut self, group: &mut Self) {
        self.ups.iter_mut().zip(&group.ups).for_each(|(sum, added)| *sum += added);
        self.outputs.add(&group.outputs);
        *group = Self::zeros(self.ups.len());
    }
}

impl ExpertFeeder<'_, '_> {
    /// Takes the tokens that chose it through `expert`, which is the layer's `index`-th.
    pub fn feed(
        &mut self,
        layer: &mut OpenLayer,
        index: usize,
        expert: &Expert,
    ) -> Result<Firings> {
        let Self { workshop, shape, .. } = *self;
        let (width, neurons) = (shape.width(), padded(expert.gate.rows.len()));
        let mut open = layer.begin_expert(index);
        let choices = open.choices.clone();
        let (mut strengths, mut gains) = (vec![bf16::ZERO; choices.len() * neurons], Vec::new());
        let (inputs, weights) = (Squares::zeros(0), Squares::zeros(0));
        let mut down_columns =
            Columns { inputs, weights, tokens: choices.len(), directions: Vec::new() };
        let gate_biases = workshop.checkpoint.vectors(&expert.biases)?;
        let up_biases = workshop.checkpoint.vectors(&expert.up_biases)?;

        for piece in ranges(neurons, padded(PIECE_WEIGHTS / 2 / width)) {
            let mut rows =
                |view| rounded(workshop, view, piece.clone(), 0..width, &mut self.weight_squares);
            let gate = rows(&expert.gate)?;
            let up = expert.up.as_ref().map(rows).transpose()?.unwrap_or_default();
            let mut down_squares = Squares::zeros(piece.len());
            let down = rounded(workshop, &expert.down, 0..width, piece.clone(), &mut down_squares)?;
            let matrices = Neurons {
                gate: Matrix::new(Encoding::Q8, width, &gate),
                up: Matrix::new(Encoding::Q8, width, &up),
                down: Matrix::new(Encoding::Q8, piece.len(), &down),
                biases: NeuronBiases { gates: &gate_biases, ups: &up_biases }
                    .starting_at(piece.start),
            };

            let [mut sums, mut group] = [piece.len(); 2].map(NeuronSums::zeros);
            let mut outputs = vec![0.0; piece.len()];
            layer.add_neurons(&mut open, matrices, &mut |visit, gates, ups| {
                outputs.copy_from_slice(gates);
                shape.activation.combine(&mut outputs, ups);
                let strengths = &mut strengths[visit * neurons..][piece.clone()];
                for ((strength, gate), &output) in strengths.iter_mut().zip(gates).zip(&outputs) {
                    *strength = bf16::from_f32(if output == 0.0 { 0.0 } else { gate.abs() });
                }
                let choice = choices[visit];
                let emphasis = self.emphasis[choice.token] * choice.weight * choice.weight;
                group.outputs.add_row(&outputs, emphasis);
                group.ups.iter_mut().zip(ups).for_each(|(sum, up)| *sum += up.abs());
                if (visit + 1).is_multiple_of(GROUP_TOKENS) {
                    sums.absorb(&mut group);
                }
            });
            sums.absorb(&mut group);

            let gain = |(down, ups): (&f32, f32)| down.sqrt() * ups / choices.len().max(1) as f32;
            gains.extend(down_squares.0.iter().zip(sums.ups).map(gain));
            down_columns.inputs.0.extend(sums.outputs.0);
            down_columns.weights.0.extend(down_squares.0);
            workshop.meter.poll()?;
        }
        layer.end_expert(open);
        let visits = choices.iter().map(|choice| self.visits[choice.token]).collect();
        let down =
            if self.is_narrow { down_columns.neuron_scaling() } else { down_columns.scaling() };
        Ok(Firings { visits, strengths, gains, thresholds: None, down })
    }
}
