//! The transformer. One pass serves every family, because the architecture is data.
//!
//! The FFN is polymorphic: `decode` computes each cluster whole, in whatever order they arrive,
//! and `prefill` sweeps waves of clusters with GEMM. Both add the clusters' outputs in the same
//! order, so a token's logits do not depend on the batch, the threads or the budget.

mod attention;
mod decode;
mod embedding;
mod prefill;
mod projection;
mod routing;
mod scratch;

use std::ops::Range;

use kernels::{Activation, Kernels};
use platform::{Team, lock};

pub(crate) use self::embedding::Embedder;
use self::scratch::LOGIT_ROWS;
pub(crate) use self::scratch::Scratch;
use crate::Result;
use crate::format::{Extent, Header, Layer};
use crate::kv::KvCache;
use crate::pipeline::{Pipeline, ReadAhead};
use crate::weights::Fixed;

/// Called on the caller's thread every few milliseconds of work. An error ends the work.
pub type Interrupt<'a> = dyn FnMut() -> Result<()> + 'a;

/// Which tokens of a step get logits.
pub(crate) enum Logits<'a> {
    /// The last, for [`Transformer::last_logits`].
    Last,
    /// Each in turn.
    Each(&'a mut dyn FnMut(&[f32])),
}

pub(crate) struct Transformer {
    pub header: Header,
    pub kernels: Kernels,
    pub fixed: Fixed,
    pub embedder: Embedder,
    pub pipeline: Pipeline,
    pub kv: KvCache,
    pub scratch: Scratch,
}

/// What every part of one step shares.
#[derive(Clone, Copy)]
struct Step<'a> {
    team: &'a Team<'a>,
    kernels: Kernels,
    header: &'a Header,
    fixed: &'a Fixed,
    /// The position of the first token.
    start: usize,
    tokens: usize,
}

impl Transformer {
    /// Runs at most a chunk of `tokens`, from position `start`. The KV cache must have room.
    pub fn step(
        &mut self,
        team: &Team,
        tokens: &[u32],
        start: usize,
        mut logits: Logits,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        let Self { header, kernels, fixed, embedder, pipeline, kv, scratch } = self;
        let mut step = Step { team, kernels: *kernels, header, fixed, start, tokens: tokens.len() };
        embedder.embed(header, fixed, tokens, &mut scratch.residual)?;
        attention::prepare_rope(step, scratch);

        for (index, layer) in header.layers.iter().enumerate() {
            interrupt()?;
            step.normalize(
                scratch,
                0..step.tokens,
                layer.attention_norm,
                layer.qkv.column_scales,
                None,
            );
            step.project(&layer.qkv, &scratch.input, &mut scratch.qkv, |_, product| product);
            attention::store(step, index, kv, scratch);
            if index + 1 == header.layers.len() && matches!(logits, Logits::Last) {
                // Nothing reads what the other tokens would compute from here on.
                scratch.keep_only(step.tokens - 1);
                step = Step { start: start + step.tokens - 1, tokens: 1, ..step };
            }
            attention::attend(step, index, kv, scratch);
            let scale = header.architecture.residual_scale;
            step.project(&layer.output, &scratch.mixed, &mut scratch.residual, |x, p| {
                x + scale * p
            });
            step.feed_forward(index, layer, pipeline, scratch, interrupt)?;
        }

        let scale = header.architecture.logit_scale;
        for first in (0..step.tokens).step_by(LOGIT_ROWS) {
            interrupt()?;
            let rows = Step { tokens: LOGIT_ROWS.min(step.tokens - first), ..step };
            let range = first..first + rows.tokens;
            rows.normalize(scratch, range, header.head_norm, header.head.column_scales, None);
            rows.project(&header.head, &scratch.input, &mut scratch.logits, |_, p| scale * p);
            if let Logits::Each(sink) = &mut logits {
                let vocabulary = header.architecture.vocabulary;
                (0..rows.tokens).for_each(|row| sink(&scratch.logits.row(row)[..vocabulary]));
            }
        }
        Ok(())
    }

    pub fn last_logits(&self) -> &[f32] {
        &self.scratch.logits.row(0)[..self.header.architecture.vocabulary]
    }
}

impl Step<'_> {
    /// Normalizes `rows` of the residual stream and quantizes them into the first rows of
    /// `scratch.input`. With a router, also scores the experts.
    fn normalize(
        self,
        scratch: &mut Scratch,
        rows: Range<usize>,
        gains: Extent,
        column_scales: Option<Extent>,
        router: Option<Extent>,
    ) {
        let Self { kernels, fixed, header, .. } = self;
        let Scratch { residual, input, expert_scores, workers, .. } = scratch;
        let shape = &header.architecture;
        let (gains, column_scales) = (fixed.values(gains), fixed.scales(column_scales));
        let router = router.map_or(&[][..], |router| fixed.values(router));
        let outputs = input.rows_mut(0..rows.len()).zip(expert_scores.rows_mut(0..rows.len()));
        self.team.share(rows.zip(outputs), |(row, (input, scores)), worker| {
            let normed = &mut lock(&workers[worker]).row[..shape.width()];
            kernels.rms_norm(residual.row(row), gains, shape.hidden, shape.norm_epsilon, normed);
            for (score, weights) in scores.iter_mut().zip(router.chunks_exact(normed.len())) {
                *score = kernels.dot_f16(weights, normed);
            }
            quantize_input(kernels, normed, column_scales, input);
        });
    }

    fn feed_forward(
        self,
        index: usize,
        layer: &Layer,
        pipeline: &Pipeline,
        scratch: &mut Scratch,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        let (ffn, shape) = (&layer.ffn, &self.header.architecture);
        self.normalize(scratch, 0..self.tokens, layer.ffn_norm, ffn.column_scales, ffn.router);
        let Scratch { routes, expert_scores, wanted, .. } = scratch;
        routes.choose(shape, ffn.experts.len(), expert_scores.rows_mut(0..self.tokens));

        // The next layer's experts are unknown, but a batch that used most here will use most there.
        let read_ahead = match ffn.experts.len() {
            1 => ReadAhead::Onwards,
            experts if 4 * routes.experts_used() >= 3 * experts => ReadAhead::ThisStep,
            _ => ReadAhead::Nothing,
        };
        pipeline.begin(index, self.tokens, |expert| routes.to(expert).len(), read_ahead, wanted);
        if self.tokens == 1 {
            decode::feed_forward(self, pipeline, scratch)?;
        } else {
            prefill::feed_forward(self, pipeline, scratch, interrupt)?;
        }
        pipeline.pump();
        Ok(())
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

/// Replaces `gate` by the neurons' outputs.
fn activate(kernels: Kernels, header: &Header, gate: &mut [f32], up: &[f32]) {
    match header.architecture.activation {
        crate::format::Activation::Swiglu => kernels.swiglu(gate, up),
    }
}

/// Adds a cluster's output to the residual stream. Prefill and decode must round alike here.
#[inline(always)]
fn add_weighted(residual: &mut [f32], weight: f32, output: &[f32]) {
    for (x, output) in residual.iter_mut().zip(output) {
        *x += weight * output;
    }
}
