//! Runs a quantized predictor on the calibration text, to see what each cut-off would give.

use engine::Recall;
use kernels::{Activation, BLOCK, Kernels, LANES, MAX_INPUTS, Matrix};
use rayon::prelude::*;

use crate::calibration::Firings;
use crate::quantize::{Guidance, predictor_encoding, quantize};
use crate::rows::Rows;
use crate::sections::Layout;

/// One half of a predictor, times each of a few `inputs`.
fn multiply(half: &[u8], inputs: &[&[Activation]]) -> Rows {
    let weights = Matrix::new(predictor_encoding(), inputs[0].len() * BLOCK, half);
    let (width, mut values) = (weights.height(), vec![0.0; inputs.len() * weights.height()]);
    Kernels::best().multiply(weights, inputs, |input, row, sums| {
        values[input * width + row..][..LANES].copy_from_slice(sums);
    });
    Rows { values, width }
}

/// A predictor as it will be stored, but for its cut-off.
pub(crate) struct Candidate {
    pub shipped: bool,
    pub rank: usize,
    pub narrow: Vec<u8>,
    pub widen: Vec<u8>,
    /// A neuron's margin is `(score - centre) / spread`. It is picked if that beats the cut-off.
    pub(super) centres: Vec<f32>,
    pub(super) spreads: Vec<f32>,
}

impl Candidate {
    pub(super) fn new(shipped: bool, narrow: &[f32], widen: &[f32], width: usize) -> Self {
        let (rank, encoding) = (narrow.len() / width, predictor_encoding());
        let (centres, spreads) = (vec![0.0; widen.len() / rank], vec![1.0; widen.len() / rank]);
        Self {
            shipped,
            rank,
            narrow: quantize(encoding, narrow, width, Guidance::NONE),
            widen: quantize(encoding, widen, rank, Guidance::NONE),
            centres,
            spreads,
        }
    }

    /// One row of scores for each of a few inputs.
    pub(super) fn scores(&self, inputs: &[&[Activation]]) -> Vec<f32> {
        let mut middle = multiply(&self.narrow, inputs);
        middle.values.iter_mut().filter(|_| self.shipped).for_each(|value| *value = value.max(0.0));
        let middle = middle.quantized();
        multiply(&self.widen, &Vec::from_iter(middle.chunks(self.rank / BLOCK))).values
    }

    /// What each score must exceed, so that a margin which equals `cut` is picked, as in a trial.
    pub(super) fn thresholds(&self, cut: Cut) -> Vec<f32> {
        let margin = cut.margin();
        self.centres
            .iter()
            .zip(&self.spreads)
            .map(|(centre, spread)| (centre + margin * spread).next_down())
            .collect()
    }
}

/// A margin, coarsened to 16 bits that order as it does.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Cut(u16);

impl Cut {
    const COUNT: usize = 1 << 16;

    pub fn of(margin: f32) -> Self {
        let bits = margin.to_bits();
        Self((if margin.is_sign_negative() { !bits } else { bits | 1 << 31 } >> 16) as u16)
    }

    fn margin(self) -> f32 {
        let bits = u32::from(self.0.max(Self::of(-1e30).0)) << 16;
        f32::from_bits(if bits >> 31 == 1 { bits ^ 1 << 31 } else { !bits })
    }
}

/// For each cut-off: the neurons that beat it, and the firings among them.
pub(super) struct Trial(Vec<[u64; 2]>);

impl Trial {
    /// Runs `candidate` on the expert's tokens that are `unseen`, or on the others.
    pub fn run(
        candidate: &Candidate,
        inputs: &[&[Activation]],
        firings: &Firings,
        layout: &Layout,
        unseen: bool,
    ) -> Self {
        let chosen: Vec<_> =
            (0..firings.visits.len()).filter(|&i| firings.visits[i].unseen == unseen).collect();
        let empty = || vec![[0u64; 2]; Cut::COUNT];
        let count = |mut bins: Vec<[u64; 2]>, tile: &[usize]| {
            let scores = candidate
                .scores(&tile.iter().map(|&i| inputs[firings.visits[i].token]).collect::<Vec<_>>());
            for (&index, scores) in tile.iter().zip(scores.chunks(layout.cold().len())) {
                let margins = scores.iter().zip(&candidate.centres).zip(&candidate.spreads);
                let cuts =
                    margins.map(|((score, centre), spread)| Cut::of((score - centre) / spread));
                for (cut, &neuron) in
                    std::iter::repeat_n(Cut(u16::MAX), layout.hot).chain(cuts).zip(&layout.order)
                {
                    let bin = &mut bins[usize::from(cut.0)];
                    *bin = [bin[0] + 1, bin[1] + u64::from(firings.fired(index, neuron))];
                }
            }
            bins
        };
        let merge = |a: Vec<[u64; 2]>, b: Vec<[u64; 2]>| {
            a.iter().zip(b).map(|(a, b)| [a[0] + b[0], a[1] + b[1]]).collect()
        };
        let mut bins =
            chosen.par_chunks(MAX_INPUTS).with_min_len(8).fold(empty, count).reduce(empty, merge);
        for cut in (1..Cut::COUNT).rev() {
            bins[cut - 1] = [0, 1].map(|i| bins[cut - 1][i] + bins[cut][i]);
        }
        Self(bins)
    }

    pub fn at(&self, cut: Cut) -> Recall {
        let ([picked, caught], [neurons, fired]) = (self.0[usize::from(cut.0)], self.0[0]);
        Recall { picked, neurons, caught, fired }
    }

    /// The strictest cut-off that is still `enough`, which a looser one must be too.
    pub fn strictest(&self, enough: impl Fn(Recall) -> bool) -> Cut {
        (0..=Cut::of(1e30).0).rev().map(Cut).find(|&cut| enough(self.at(cut))).unwrap_or(Cut(0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cut_stands_for_the_lowest_margin_in_it() {
        let margins = [-1e9, -2.5, -1e-9, 0.0, 1e-9, 0.3, 7.0];
        assert!(margins.map(Cut::of).is_sorted_by(|a, b| a < b));
        for margin in margins {
            let lowest = Cut::of(margin).margin();
            assert!(lowest <= margin && margin - lowest <= margin.abs() / 100.0);
        }
    }
}
