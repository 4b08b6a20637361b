//! Predicting which cold neurons a token will fire.
//!
//! The narrow half runs once for each chosen expert. The wide half runs cluster by cluster, as
//! the pipeline's first stage, so that the first reads start before the last scores exist.

use std::sync::Mutex;

use kernels::{Activation, BLOCK, LANES, MAX_ROWS};
use platform::lock;

use super::neurons::nonzero;
use super::projection::{gemv, stripe_width};
use super::{Pass, Scratch, Step};
use crate::format::{Ffn, Predictor};
use crate::pipeline::{Entry, Mask};

/// The part that predictors play in a step.
#[derive(Clone, Copy)]
pub(crate) enum Predictors<'a> {
    Unused,
    /// They choose the cold neurons.
    Obeyed,
    /// Every gate is computed, and their choices are checked against what fired.
    Audited(&'a Audit),
}

/// How predictors did, in neurons of the chosen experts. Hot neurons count as picked.
#[derive(Clone, Copy, Debug, Default)]
pub struct Recall {
    /// All of them.
    pub neurons: u64,
    /// Those that decoding would compute.
    pub picked: u64,
    /// Those whose output was not zero.
    pub fired: u64,
    /// Those that were picked and fired.
    pub caught: u64,
}

impl Recall {
    /// The share of the firings that were picked.
    pub fn recall(self) -> f32 {
        if self.fired == 0 { 1.0 } else { self.caught as f32 / self.fired as f32 }
    }

    /// The share of the neurons that were picked.
    pub fn density(self) -> f32 {
        if self.neurons == 0 { 1.0 } else { self.picked as f32 / self.neurons as f32 }
    }
}

impl std::ops::Add for Recall {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            neurons: self.neurons + other.neurons,
            picked: self.picked + other.picked,
            fired: self.fired + other.fired,
            caught: self.caught + other.caught,
        }
    }
}

#[derive(Default)]
pub(crate) struct Audit(Mutex<Recall>);

impl Audit {
    pub(super) fn count(&self, entry: Entry, picked: u32, fired: u32, caught: u32) {
        let [picked, fired, caught] = [picked, fired, caught].map(u64::from);
        let total = &mut *lock(&self.0);
        *total = *total + Recall { neurons: entry.cluster.neurons as u64, picked, fired, caught };
    }

    pub fn total(&self) -> Recall {
        *lock(&self.0)
    }
}

/// Fills `scratch.middles` with the middle layer of each chosen expert's predictor.
pub(super) fn narrow(step: Step, ffn: &Ffn, scratch: &mut Scratch) {
    let Step { team, pass: Pass { kernels, fixed, .. } } = step;
    let Scratch { residual, input, raw_input, routes, middle, middles, .. } = scratch;
    let _span = step.span("predict", 0);
    let chosen =
        ffn.experts.iter().enumerate().filter(|(expert, _)| !routes.to(*expert).is_empty());
    for (index, expert) in chosen {
        let Some(&Predictor { shipped, rank, narrow, .. }) = expert.predictor() else { continue };
        if shipped {
            kernels.quantize(residual.row(0), raw_input);
        }
        let (input, middle) =
            (if shipped { &raw_input[..] } else { input.row(0) }, &mut middle[..rank]);
        let (weights, width) =
            (fixed.matrix(narrow, input.len() * BLOCK), stripe_width(rank, team.threads(), 1));
        team.share(middle.chunks_mut(width).enumerate(), |(stripe, out), _| {
            gemv(kernels, weights.rows(stripe * width..stripe * width + out.len()), input, out);
            out.iter_mut().filter(|_| shipped).for_each(|value| *value = value.max(0.0));
        });
        for blocks in middles.rows_mut(index..index + 1) {
            kernels.quantize(middle, &mut blocks[..rank / BLOCK]);
        }
    }
}

/// The bundles of a predicted cluster that are worth computing.
pub(super) fn pick(pass: Pass, ffn: &Ffn, entry: Entry, middle: &[Activation]) -> Mask {
    let predictor = ffn.experts[entry.expert].predictor().expect("the cluster is predicted");
    let first = entry.first_bundle.unwrap_or(0);
    let weights = pass
        .fixed
        .matrix(predictor.widen, predictor.rank)
        .rows(first..first + entry.cluster.neurons);
    let thresholds = &pass.fixed.values::<f32>(predictor.thresholds)[first..];
    let mut picked = [0.0; MAX_ROWS];
    pass.kernels.multiply(weights, &[&middle[..predictor.rank / BLOCK]], |_, row, scores| {
        for lane in 0..LANES {
            picked[row + lane] = f32::from(scores[lane] > thresholds[row + lane]);
        }
    });
    nonzero(&picked)
}
