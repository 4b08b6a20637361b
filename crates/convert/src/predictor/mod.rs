//! Gives an expert a predictor: the checkpoint's own, or one that is trained and sized here.

mod low_rank;
mod picks;
mod trial;

use engine::Interrupt;
use engine::format::{ActivationFunction, ClusterFormats, Profile};
use kernels::{Activation, BLOCK, padded};
use ndarray::{Array2, ArrayView2, Axis};

use self::low_rank::LowRank;
pub(crate) use self::picks::Picks;
use self::trial::{Candidate, Cut, Trial};
use crate::Result;
use crate::blueprint::{Expert, ShippedPredictor};
use crate::calibration::{Firings, Observation};
use crate::checkpoint::Checkpoint;
use crate::quantize::predictor_encoding;
use crate::rows::Rows;
use crate::sections::Layout;

/// The share of the firings that a predictor must catch.
const RECALL: f32 = 0.975;
/// The largest trained predictor, as a share of its expert's bytes.
const MOST_BYTES: f32 = 0.12;
/// With fewer tokens than this, neither a fit nor its test would mean anything.
const LEAST_TOKENS: usize = 96;

pub(crate) struct Predictor {
    pub weights: Candidate,
    pub thresholds: Vec<f32>,
    pub picks: Picks,
}

/// One expert, and what calibration saw of it.
pub(crate) struct Subject<'a> {
    pub checkpoint: &'a Checkpoint<'a>,
    pub pool: &'a rayon::ThreadPool,
    pub function: ActivationFunction,
    pub formats: ClusterFormats,
    pub expert: &'a Expert,
    pub column_scales: &'a [f32],
    pub observation: &'a Observation,
    pub firings: &'a Firings,
    pub layout: &'a Layout,
    /// The layer's firing rate and skew.
    pub profile: Profile,
    /// The cut-off of a predictor that the checkpoint ships.
    pub shipped_cut: f32,
}

impl Subject<'_> {
    /// `None` if a predictor would cost more than it saves.
    pub fn predictor(&self, interrupt: &mut Interrupt) -> Result<Option<Predictor>> {
        if self.layout.cold().is_empty() {
            return Ok(None);
        }
        let shipped =
            self.expert.shipped_predictor(self.checkpoint)?.map(|views| self.adopt(views));
        match (shipped.transpose()?.flatten(), self.function.threshold()) {
            (Some(shipped), _) => Ok(Some(shipped)),
            // A SiLU gate matters on both sides of zero, which one linear score cannot tell.
            (None, None) => Ok(None),
            (None, Some(threshold)) => self.train(threshold, interrupt),
        }
    }

    fn bytes(&self, rank: usize) -> f32 {
        predictor_encoding().bytes(rank, self.width() + self.layout.cold().len()) as f32
    }

    /// Without a predictor every gate is computed, and the rest is skipped all the same.
    fn repays(&self, rank: usize, density: f32) -> bool {
        let gates = self.layout.order.len() * self.formats.bundle(self.width()).gate.len();
        self.bytes(rank) < (1.0 - density) * gates as f32
    }

    fn width(&self) -> usize {
        self.observation.input.width
    }

    fn trial(&self, candidate: &Candidate, inputs: &[Activation], unseen: bool) -> Trial {
        let inputs: Vec<_> = inputs.chunks(self.width() / BLOCK).collect();
        self.pool.install(|| Trial::run(candidate, &inputs, self.firings, self.layout, unseen))
    }

    /// Keeps the checkpoint's cut-off, unless rounding to 4 bits has cost too much recall.
    fn adopt(
        &self,
        ShippedPredictor { narrow, widen }: ShippedPredictor,
    ) -> Result<Option<Predictor>> {
        let narrow =
            self.checkpoint.read(&narrow, 0..padded(narrow.rows.len()), 0..self.width())?;
        let weights = Candidate::new(
            true,
            &narrow,
            &self.checkpoint.gather_rows(&widen, self.layout.cold())?,
            self.width(),
        );
        let (inputs, mut cut) = (self.observation.residual.quantized(), Cut::of(self.shipped_cut));
        if self.firings.visits.len() >= LEAST_TOKENS {
            let trial = self.trial(&weights, &inputs, false);
            cut = cut.min(trial.strictest(|tally| tally.recall() >= RECALL));
            if !self.repays(weights.rank, trial.at(cut).density()) {
                return Ok(None);
            }
        }
        Ok(Some(self.finish(weights, cut, &inputs)))
    }

    /// As in PowerInfer, the size starts from the layer's sparsity and skew, and then grows or
    /// shrinks to the least that reaches the recall, here while picking twice as many as fire.
    fn train(&self, threshold: f32, interrupt: &mut Interrupt) -> Result<Option<Predictor>> {
        let (width, cold, neurons) =
            (self.width(), self.layout.cold().len(), self.layout.order.len());
        let rate = self.layout.rates.iter().sum::<f32>() / neurons as f32;
        let allowance = (2.0 * rate).max(rate + 0.05);
        let limit = MOST_BYTES * self.formats.bytes(neurons, width).iter().sum::<usize>() as f32;
        let ranks = (BLOCK..=width.min(cold)).step_by(BLOCK);
        let most = ranks
            .take_while(|&rank| self.bytes(rank) <= limit && self.repays(rank, allowance))
            .last();
        let unseen = self.firings.visits.iter().filter(|visit| visit.unseen).count();
        let enough = self.firings.visits.len() >= LEAST_TOKENS && unseen >= LEAST_TOKENS / 8;
        let Some(most) = most.filter(|_| enough) else {
            return Ok(None);
        };

        let (fit, inputs) = self.fit(most, interrupt)?;
        let mut attempt = |rank: usize| -> Result<(Candidate, Cut, f32)> {
            interrupt()?;
            let candidate = self.truncate(&fit, rank, threshold);
            let trial = self.trial(&candidate, &inputs, true);
            let cut = trial.strictest(|tally| tally.recall() >= RECALL);
            Ok((candidate, cut, trial.at(cut).density()))
        };
        // A predictor sees only the gate, so where up silences many, no size meets the allowance.
        let allowance = allowance.max(1.1 * attempt(most)?.2);
        let guess = width as f32 * (self.profile.firing_rate * self.profile.skew).sqrt();
        let mut best = attempt(padded(guess as usize).clamp(BLOCK, most))?;
        let step = |rank: usize| padded(rank / 8);
        while best.2 <= allowance
            && best.0.rank > BLOCK
            && let smaller = attempt(best.0.rank - step(best.0.rank))?
            && smaller.2 <= allowance
        {
            best = smaller;
        }
        while best.2 > allowance && best.0.rank < most {
            best = attempt(most.min(best.0.rank + step(best.0.rank)))?;
        }

        let (weights, cut, density) = best;
        let worthwhile = self.repays(weights.rank, density);
        Ok(worthwhile.then(|| self.finish(weights, cut, &inputs)))
    }

    fn finish(&self, weights: Candidate, cut: Cut, inputs: &[Activation]) -> Predictor {
        let (thresholds, inputs) =
            (weights.thresholds(cut), Vec::from_iter(inputs.chunks(self.width() / BLOCK)));
        let count = || Picks::count(&weights, &thresholds, &inputs, self.firings, self.layout);
        Predictor { picks: self.pool.install(count), weights, thresholds }
    }

    /// Works on the gate and the inputs as the engine has them, with the column scales moved over.
    fn fit(&self, rank: usize, interrupt: &mut Interrupt) -> Result<(LowRank, Vec<Activation>)> {
        let (width, cold) = (self.width(), self.layout.cold());
        let scales = self.column_scales.to_vec();
        let mut inputs = self.observation.input.clone();
        inputs
            .values
            .iter_mut()
            .zip(scales.iter().cycle())
            .for_each(|(value, scale)| *value *= scale);
        let matrix = |values: Vec<f32>| {
            Array2::from_shape_vec((values.len() / width, width), values).expect("whole rows")
        };
        let training = self.firings.visits.iter().filter(|visit| !visit.unseen);
        let training =
            matrix(training.flat_map(|visit| inputs.row(visit.token)).copied().collect());
        let (inputs, scales) = ({ inputs }.quantized(), matrix(scales));
        let gate = |slab| {
            Ok(matrix(self.checkpoint.gather_rows(&self.expert.gate, &cold[slab])?) / &scales)
        };
        let mut fit = low_rank::fit(self.pool, training, &gate, (cold.len(), rank), interrupt)?;
        let biases = self.checkpoint.vectors(&self.expert.biases)?;
        for (offset, &neuron) in fit.offsets.iter_mut().zip(cold) {
            *offset += biases.get(neuron).unwrap_or(&0.0);
        }
        Ok((fit, inputs))
    }

    fn truncate(&self, fit: &LowRank, rank: usize, threshold: f32) -> Candidate {
        let flat = |view: ArrayView2<f32>| view.iter().copied().collect::<Vec<_>>();
        let [narrow, widen] =
            [&fit.narrow, &fit.widen].map(|all| all.slice_axis(Axis(0), (..rank).into()));
        let mut candidate = Candidate::new(false, &flat(narrow), &flat(widen.t()), self.width());
        // Measuring the mean score after rounding also cancels the rounding's own bias.
        let mean = Rows { values: fit.mean.to_vec(), width: self.width() }.quantized();
        let scores = candidate.scores(&[&mean]).into_iter().zip(&fit.offsets);
        candidate.centres = scores.map(|(score, offset)| score - offset + threshold).collect();
        candidate.spreads = fit.spreads.iter().map(|spread| spread.max(1e-12)).collect();
        candidate
    }
}
