//! What a finished predictor picks on the calibration text: the reads that decoding will make.

use engine::Recall;
use kernels::{Activation, MAX_INPUTS};
use rayon::prelude::*;

use super::Candidate;
use crate::calibration::{Firings, Visit};
use crate::sections::Layout;

pub(crate) struct Picks {
    /// How often each cold neuron was picked: in the windows that rank it, and in the held-out ones.
    pub counts: Vec<[u32; 2]>,
    /// On the unseen tokens.
    pub recall: Recall,
    /// The picks whose token has another before it, and those that were picked for both.
    successors: u64,
    repeats: u64,
}

impl Picks {
    pub(super) fn count(
        weights: &Candidate,
        thresholds: &[f32],
        inputs: &[&[Activation]],
        firings: &Firings,
        layout: &Layout,
    ) -> Self {
        let none = || Self {
            counts: vec![[0; 2]; thresholds.len()],
            recall: Recall::default(),
            successors: 0,
            repeats: 0,
        };
        let tile = |mut picks: Self, (tile, tokens): (usize, &[Visit])| {
            let inputs: Vec<_> = tokens.iter().map(|visit| inputs[visit.token]).collect();
            let beaten = weights.scores(&inputs).into_iter().zip(thresholds.iter().cycle());
            let picked: Vec<_> = beaten.map(|(score, &threshold)| score > threshold).collect();
            let rows = || picked.chunks(thresholds.len());
            for ((index, visit), picked) in (tile * MAX_INPUTS..).zip(tokens).zip(rows()) {
                for (counts, &picked) in picks.counts.iter_mut().zip(picked) {
                    counts[usize::from(visit.held_out)] += u32::from(picked);
                }
                let all = std::iter::repeat_n(&true, layout.hot).chain(picked);
                for (&picked, &neuron) in all.zip(&layout.order).filter(|_| visit.unseen) {
                    let (picked, fired) = (u64::from(picked), firings.fired(index, neuron).into());
                    picks.recall =
                        picks.recall + Recall { neurons: 1, picked, fired, caught: picked & fired };
                }
            }
            for (&before, &now) in picked.iter().zip(&picked[thresholds.len()..]) {
                picks.successors += u64::from(now);
                picks.repeats += u64::from(before & now);
            }
            picks
        };
        firings.visits.par_chunks(MAX_INPUTS).enumerate().fold(none, tile).reduce(none, Self::merge)
    }

    fn merge(mut self, other: Self) -> Self {
        for (counts, other) in self.counts.iter_mut().zip(other.counts) {
            *counts = [counts[0] + other[0], counts[1] + other[1]];
        }
        Self {
            recall: self.recall + other.recall,
            successors: self.successors + other.successors,
            repeats: self.repeats + other.repeats,
            ..self
        }
    }

    /// The share of the expert's `tokens` for which each cold neuron was picked.
    pub fn rates(&self, tokens: usize) -> impl Iterator<Item = f32> {
        self.counts.iter().map(move |[a, b]| (a + b) as f32 / tokens.max(1) as f32)
    }

    /// The repeats beyond what independent tokens would give, as a share of the most possible.
    pub fn persistence(&self, tokens: usize) -> f32 {
        let (sum, squares) =
            self.rates(tokens).fold((0.0, 0.0), |sums, rate| (sums.0 + rate, sums.1 + rate * rate));
        let (seen, by_chance) = (self.repeats as f32 / self.successors as f32, squares / sum);
        let excess = (seen - by_chance) / (1.0 - by_chance);
        if excess > 0.0 { excess.min(1.0) } else { 0.0 }
    }
}
