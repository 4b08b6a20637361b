//! Predicting which cold neurons a token will fire.
//!
//! The narrow half runs once for each chosen expert. The wide half runs cluster by cluster, as
//! the pipeline's first stage, so that the first reads start before the last scores exist.

use std::sync::Mutex;

use kernels::{Activation, BLOCK, LANES, MAX_ROWS};
use platform::lock;

use super::neurons::nonzero;
use super::projection::{multiply, stripe_width};
use super::{Pass, Scratch, Step};
use crate::format::{Ffn, Predictor};
use crate::pipeline::{Entry, Mask};

/// The part that predictors play in a step.
#[derive(Clone, Copy, Default)]
pub(crate) enum Predictors<'a> {
    #[default]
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

/// Fills `scratch.middles` with the middle layer of the predictor at the end of each route.
pub(super) fn narrow(step: Step, ffn: &Ffn, scratch: &mut Scratch) {
    let Step { team, pass: Pass { kernels, fixed, tokens, .. } } = step;
    let Scratch { residual, input, raw_input, routes, middle, middles, .. } = scratch;
    let _span = step.span("predict", 0);
    for (token, blocks) in raw_input.rows_mut(0..tokens).enumerate() {
        kernels.quantize(residual.row(token), blocks);
    }
    for (index, expert) in ffn.experts.iter().enumerate() {
        let (predictor, routes) = (expert.predictor(), routes.to(index));
        let Some(&Predictor { shipped, rank, narrow, .. }) = predictor else { continue };
        if routes.is_empty() {
            continue;
        }
        let (inputs, floor) = if shipped { (&*raw_input, 0.0) } else { (&*input, f32::MIN) };
        let weights = fixed.matrix(narrow, inputs.width() * BLOCK);
        let width = stripe_width(rank, team.threads(), routes.len());
        team.share(middle.stripes(rank, width), |mut stripe, _| {
            let (weights, input) =
                (weights.rows(stripe.columns()), |i: usize| inputs.row(routes[i].token));
            multiply(kernels, weights, routes.len(), input, |i, row, sums| {
                stripe.row(i)[row..][..LANES].copy_from_slice(&sums.map(|sum| sum.max(floor)));
            });
        });
        for (i, route) in routes.iter().enumerate() {
            for blocks in middles.rows_mut(route.index..route.index + 1) {
                kernels.quantize(&middle.row(i)[..rank], &mut blocks[..rank / BLOCK]);
            }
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
