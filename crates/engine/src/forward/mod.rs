//! The transformer. One pass serves every family, because the architecture is data.
//!
//! The FFN is polymorphic: `decode` computes each cluster whole, in whatever order they arrive,
//! and `prefill` sweeps waves of clusters with GEMM. Both add the clusters' outputs in the same
//! order, so a token's logits do not depend on the batch, the threads or the budget. `hybrid` runs
//! the GPU's share meanwhile.

mod attention;
mod decode;
mod embedding;
mod feed_forward;
mod hybrid;
mod neurons;
mod predictor;
mod prefill;
mod projection;
mod routing;
mod scratch;

use std::ops::{Deref, Range};
use std::sync::atomic::Ordering::Relaxed;

use kernels::{Activation, Kernels, f16};
use platform::{Team, lock};

pub(crate) use self::embedding::Embedder;
pub use self::predictor::Recall;
pub(crate) use self::predictor::{Audit, Predictors};
pub(crate) use self::scratch::Scratch;
use crate::error::{Interrupt, Result};
use crate::format::{Extent, Ffn, Header, Router};
use crate::kv::KvCache;
use crate::limits::MAX_DECODE_ROWS;
use crate::offload::Gpu;
use crate::pipeline::{ClusterInfo, FfnStore};
use crate::trace::{Span, Trace};
use crate::weights::Fixed;

/// Where a step's tokens stand.
#[derive(Clone, Copy)]
pub(crate) struct Place<'a> {
    pub start: usize,
    /// Each token's branch, if they are all at `start`. Without these they follow one another.
    pub branches: &'a [usize],
}

impl Place<'_> {
    pub fn position(self, token: usize) -> usize {
        self.start + if self.branches.is_empty() { token } else { 0 }
    }

    fn branch(self, token: usize) -> usize {
        self.branches.get(token).copied().unwrap_or(0)
    }
}

/// What a step may do that can change its logits. Only a step of up to [`MAX_DECODE_ROWS`] tokens may do any of it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Shortcuts<'a> {
    pub predictors: Predictors<'a>,
    /// Whether routing prefers the experts that are in memory.
    pub favours_residents: bool,
}

/// Which tokens of a step get logits.
pub(crate) enum Logits<'a> {
    /// The last, for [`Transformer::logits`].
    Last,
    /// All of up to [`MAX_DECODE_ROWS`], for the same.
    All,
    /// Each in turn.
    Each(&'a mut dyn FnMut(&[f32])),
}

pub(crate) struct Transformer {
    pub header: Header,
    pub kernels: Kernels,
    pub fixed: Fixed,
    pub embedder: Embedder,
    pub sources: FfnStore,
    pub gpu: Option<Gpu>,
    pub kv: KvCache,
    pub scratch: Scratch,
    pub trace: Option<Trace>,
}

/// What every task of one step may read.
#[derive(Clone, Copy)]
struct Pass<'a> {
    kernels: Kernels,
    header: &'a Header,
    fixed: &'a Fixed,
    gpu: Option<&'a Gpu>,
    trace: Option<&'a Trace>,
    threads: usize,
    may_spin: bool,
    place: Place<'a>,
    tokens: usize,
    shortcuts: Shortcuts<'a>,
}

impl<'a> Pass<'a> {
    /// Whether predictors choose the cold neurons.
    fn predicts(self) -> bool {
        matches!(self.shortcuts.predictors, Predictors::Obeyed)
    }

    /// Those of a cluster's gates, and of the gates after it. It is empty if there are none.
    fn biases(self, ffn: &Ffn, entry: ClusterInfo) -> &'a [f32] {
        let biases = ffn.experts[entry.expert].biases;
        biases.map_or(&[], |all| &self.fixed.values(all)[entry.first_neuron..])
    }

    /// Counts neurons that fired on the CPU, if there is a GPU to compare them with.
    fn count_firings(self, count: impl FnOnce() -> u32) {
        if let Some(gpu) = self.gpu {
            gpu.cpu_firings.fetch_add(count().into(), Relaxed);
        }
    }

    fn span(self, name: &'static str, worker: usize) -> Option<Span<'a>> {
        self.trace.map(|trace| trace.span(name, worker))
    }
}

/// The leader's view of a step: the pass, and the team to share it with.
#[derive(Clone, Copy)]
struct Step<'a> {
    team: &'a Team<'a>,
    pass: Pass<'a>,
}

impl<'a> Deref for Step<'a> {
    type Target = Pass<'a>;

    fn deref(&self) -> &Pass<'a> {
        &self.pass
    }
}

impl Transformer {
    /// Runs at most a chunk of `tokens`. The KV cache must have room.
    pub fn step(
        &mut self,
        team: &Team,
        tokens: &[u32],
        (place, shortcuts): (Place, Shortcuts),
        mut logits: Logits,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        let Self { header, kernels, fixed, embedder, sources, gpu, kv, scratch, trace } = self;
        let gpu = gpu.as_ref();
        embedder.embed(header, (fixed, gpu), (tokens, place), scratch, interrupt)?;
        let (kernels, trace, threads, tokens) =
            (*kernels, trace.as_ref(), team.threads(), tokens.len());
        let pass = Pass {
            kernels,
            header,
            fixed,
            gpu,
            trace,
            threads,
            may_spin: team.may_spin(),
            place,
            tokens,
            shortcuts,
        };
        let mut step = Step { team, pass };
        attention::prepare_rope(step, scratch);

        for (index, layer) in header.layers.iter().enumerate() {
            interrupt()?;
            // Nothing reads what a batch's other tokens would compute after the last layer's keys.
            let narrows =
                index + 1 == header.layers.len() && matches!(logits, Logits::Last) && tokens > 1;
            if !narrows {
                step.route_early(index, sources, scratch);
            }
            let mut span = pass.span("attention", 0);
            let column_scales = layer.qkv.column_scales;
            step.normalize(scratch, 0..tokens, layer.attention_norm, column_scales, None);
            let qkv = step.placed(&layer.qkv, |split| &split.layers[index].qkv);
            step.project(qkv, &scratch.input, &mut scratch.qkv, |_, product| product)?;
            attention::normalize(step, index, scratch);
            attention::store(step, index, kv, scratch);
            if narrows {
                scratch.keep_only(tokens - 1);
                let place = Place { start: place.position(tokens - 1), ..place };
                step.pass = Pass { place, tokens: 1, ..pass };
                step.route_early(index, sources, scratch);
            }
            sources.clusters.pump();
            attention::attend(step, index, kv, scratch);
            if layer.parallel {
                drop(span.take());
                step.feed_forward(index, sources, scratch, interrupt)?;
            }
            let scale = header.architecture.residual_scale;
            let output = step.placed(&layer.output, |split| &split.layers[index].output);
            step.project(output, &scratch.mixed, &mut scratch.residual, |x, p| x + scale * p)?;
            drop(span);
            if !layer.parallel {
                step.feed_forward(index, sources, scratch, interrupt)?;
            }
        }

        let _span = pass.span("head", 0);
        let (scale, head) =
            (header.architecture.logit_scale, step.placed(&header.head, |split| &split.head));
        for first in (0..step.tokens).step_by(MAX_DECODE_ROWS) {
            interrupt()?;
            let rows = Step {
                team,
                pass: Pass { tokens: MAX_DECODE_ROWS.min(step.tokens - first), ..pass },
            };
            let range = first..first + rows.tokens;
            rows.normalize(scratch, range, header.head_norm, header.head.column_scales, None);
            rows.project(head, &scratch.input, &mut scratch.logits, |_, p| scale * p)?;
            if let Logits::Each(sink) = &mut logits {
                let vocabulary = header.architecture.vocabulary;
                (0..rows.tokens).for_each(|row| sink(&scratch.logits.row(row)[..vocabulary]));
            }
        }
        Ok(())
    }

    /// The logits of one of the last step's tokens. With [`Logits::Last`], row 0 has them.
    pub fn logits(&self, row: usize) -> &[f32] {
        &self.scratch.logits.row(row)[..self.header.architecture.vocabulary]
    }
}

impl Step<'_> {
    /// Normalizes `rows` of the residual stream and quantizes them into the first rows of
    /// `scratch.input`. With a router, also scores the experts.
    fn normalize(
        self,
        scratch: &mut Scratch,
        rows: Range<usize>,
        norm: Extent,
        column_scales: Option<Extent>,
        router: Option<Router>,
    ) {
        let Pass { kernels, fixed, header, .. } = self.pass;
        let Scratch { residual, input, expert_scores, workers, .. } = scratch;
        let shape = &header.architecture;
        let (norm, column_scales) = (fixed.values(norm), fixed.scales(column_scales));
        let router = router.map_or(&[][..], |router| fixed.values(router.weights));
        let outputs = input.rows_mut(0..rows.len()).zip(expert_scores.rows_mut(0..rows.len()));
        self.team.share(rows.zip(outputs), |(row, (input, scores)), worker| {
            let normed = &mut lock(&workers[worker]).row[..shape.width()];
            shape.normalize(kernels, residual.row(row), norm, normed);
            score_experts(kernels, router, normed, scores);
            quantize_input(kernels, normed, column_scales, input);
        });
    }
}

fn score_experts(kernels: Kernels, router: &[f16], input: &[f32], scores: &mut [f32]) {
    for (score, weights) in scores.iter_mut().zip(router.chunks_exact(input.len())) {
        *score = kernels.dot_f16(weights, input);
    }
}

fn quantize_input(
    kernels: Kernels,
    values: &mut [f32],
    column_scales: Option<&[f32]>,
    blocks: &mut [Activation],
) {
    for (value, scale) in values.iter_mut().zip(column_scales.unwrap_or_default()) {
        *value *= scale;
    }
    kernels.quantize(values, blocks);
}

/// Adds a cluster's output to the residual stream. Prefill and decode must round alike here.
#[inline(always)]
fn add_weighted(residual: &mut [f32], weight: f32, output: &[f32]) {
    for (x, output) in residual.iter_mut().zip(output) {
        *x += weight * output;
    }
}
