//! Predicting which cold neurons a token will fire.
//!
//! The narrow half runs once for each chosen expert. The wide half runs cluster by cluster, as
//! the pipeline's first stage, so that the first reads start before the last scores exist. On the
//! GPU, both halves are one submission.

use std::sync::Mutex;

use gpu::Visit;
use kernels::{Activation, BLOCK, LANES, MAX_ROWS};
use platform::lock;

use super::neurons::nonzero;
use super::projection::{multiply, stripe_width};
use super::{Pass, Scratch, Step};
use crate::error::Result;
use crate::format::{Ffn, Predictor};
use crate::offload::{Gpu, GpuPredictor, NeuronTable};
use crate::pipeline::{ClusterInfo, Mask};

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
    pub(super) fn count(&self, entry: ClusterInfo, picked: u32, fired: u32, caught: u32) {
        let [picked, fired, caught] = [picked, fired, caught].map(u64::from);
        let total = &mut *lock(&self.0);
        *total = *total + Recall { neurons: entry.cluster.neurons as u64, picked, fired, caught };
    }

    pub fn total(&self) -> Recall {
        *lock(&self.0)
    }
}

/// Does what has to come before a layer's clusters.
pub(super) fn begin(step: Step, layer: usize, scratch: &mut Scratch) -> Result<()> {
    let (_span, ffn) = (step.span("predict", 0), &step.header.layers[layer].ffn);
    for (token, blocks) in scratch.raw_input.rows_mut(0..step.tokens).enumerate() {
        step.kernels.quantize(scratch.residual.row(token), blocks);
    }
    let offloaded = step.gpu.filter(|gpu| !gpu.split.layers[layer].predictors.is_empty());
    scratch.has_all_picks = offloaded.is_some();
    if let Some(gpu) = offloaded {
        return pick_on_gpu(step, gpu, layer, scratch);
    }
    narrow(step, ffn, scratch);
    if let Some(gpu) = step.gpu {
        pick_for_gpu(step, ffn, &gpu.split.layers[layer].tables, scratch);
    }
    Ok(())
}

/// Fills `scratch.middles` with the middle layer of the predictor at the end of each route.
fn narrow(step: Step, ffn: &Ffn, scratch: &mut Scratch) {
    let Step { team, pass: Pass { kernels, fixed, .. } } = step;
    let Scratch { input, raw_input, routes, middle, middles, .. } = scratch;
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
pub(super) fn pick(pass: Pass, ffn: &Ffn, entry: ClusterInfo, middle: &[Activation]) -> Mask {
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

/// The GPU takes its masks with its work, so these cannot wait for their turn in the pipeline.
fn pick_for_gpu(step: Step, ffn: &Ffn, tables: &[NeuronTable], scratch: &mut Scratch) {
    let (Scratch { picks, routes, middles, .. }, pass) = (scratch, step.pass);
    let needed = tables.iter().filter(|table| !routes.to(table.expert).is_empty());
    let entries = needed.flat_map(|table| &table.entries).filter(|entry| entry.predicted);
    let Some(last) = entries.clone().map(|entry| entry.index).max() else { return };
    step.team.share(picks.stripes(last + 1, 4), |mut stripe, _| {
        let columns = stripe.columns();
        for &entry in entries.clone().filter(|entry| columns.contains(&entry.index)) {
            for route in routes.to(entry.expert) {
                let picked = pick(pass, ffn, entry, middles.row(route.index));
                stripe.row(route.index)[entry.index - columns.start] = picked;
            }
        }
    });
}

/// Fills all of `scratch.picks`, from a row of scores for each route.
fn pick_on_gpu(step: Step, gpu: &Gpu, layer: usize, scratch: &mut Scratch) -> Result<()> {
    let Pass { header, fixed, tokens, .. } = step.pass;
    let Scratch { input, raw_input, routes, picks, .. } = scratch;
    let (share, experts) = (&gpu.split.layers[layer], &header.layers[layer].ffn.experts);
    let predictors = share.predictors.iter().filter_map(|GpuPredictor { expert: index, slab }| {
        let expert = &experts[*index];
        Some((expert, expert.predictor()?, slab, routes.to(*index)))
    });
    gpu.start([tokens * header.architecture.active_experts], |program, rows| {
        let inputs = (0..tokens).flat_map(|token| [input.row(token), raw_input.row(token)]);
        program.begin(inputs, rows, share.scores);
        for (_, predictor, slab, routes) in predictors.clone() {
            let input = |i: usize| 2 * routes[i].token + usize::from(predictor.shipped);
            let visit = |i| Visit { input: input(i), output: routes[i].index, weight: 1.0 };
            program.visit(slab, routes.len(), visit, |_, _| 0);
        }
    })?;
    let compare = |all: &[f32]| {
        for (expert, predictor, _, routes) in predictors {
            let sizes = expert.cold.iter().flat_map(|cold| &cold.clusters).map(|c| c.neurons);
            for route in routes {
                let scores = all[route.index * share.scores..].iter();
                let mut pairs = scores.zip(fixed.values::<f32>(predictor.thresholds));
                let row = picks.rows_mut(route.index..route.index + 1).flatten();
                for (picked, size) in row.skip(expert.clusters.len()).zip(sizes.clone()) {
                    let bits =
                        pairs.by_ref().take(size).map(|(score, bar)| Mask::from(score > bar));
                    *picked = bits.enumerate().fold(0, |mask, (i, bit)| mask | bit << i);
                }
            }
        }
    };
    gpu.finish(compare).map(drop)
}
