//! A loaded model: what it is, and its logits.

use std::sync::Arc;

use kernels::Kernels;

use crate::error::{Error, Interrupt, Result};
use crate::format::Header;
use crate::forward::{Audit, Logits, Predictors, Recall, Shortcuts, Transformer};
use crate::loading::Mode;
use crate::offload::Gpu;
use crate::pipeline::Traffic;
use crate::planning::Budget;
use crate::runner::{Pools, Runner};
use crate::sampling::Sampler;
use crate::speculation::Speculator;
use crate::text::{Constraint, Schemas, Tokenizer};
use crate::trace::Trace;

/// A model that is ready to run.
pub struct Model {
    pub(crate) runner: Runner,
    pub(crate) pools: Pools,
    pub(crate) speculator: Option<Speculator>,
    pub(crate) tokenizer: Arc<Tokenizer>,
    pub(crate) sampler: Sampler,
    pub(crate) schemas: Option<Schemas>,
    pub(crate) mode: Mode,
    pub(crate) reader: &'static str,
    pub(crate) has_reported_clamping: bool,
}

impl Model {
    /// The file's header.
    pub fn header(&self) -> &Header {
        &self.runner.transformer.header
    }

    /// The tokenizer, which can be used while the model is busy.
    pub fn tokenizer(&self) -> &Arc<Tokenizer> {
        &self.tokenizer
    }

    /// Where the memory goes.
    pub fn budget(&self) -> &Budget {
        &self.runner.budget
    }

    /// The instruction set in use.
    pub fn kernels(&self) -> Kernels {
        self.runner.transformer.kernels
    }

    /// The name of the device that reads the weights.
    pub fn reader(&self) -> &'static str {
        self.reader
    }

    /// Whether reads bypass the page cache.
    pub fn reads_directly(&self) -> bool {
        self.runner.file.flash.is_direct()
    }

    /// A Chrome trace of the work since the last call, if the model was loaded to record one.
    pub fn take_trace(&self) -> Option<String> {
        self.runner.transformer.trace.as_ref().map(Trace::take)
    }

    /// What the user should know about the work so far. Each notice comes once.
    pub fn take_notice(&mut self) -> Option<&'static str> {
        let has_clamped = self.runner.transformer.kv.has_clamped;
        (has_clamped && !std::mem::replace(&mut self.has_reported_clamping, true)).then_some(
            "this model's attention has keys or values beyond 65504, which its f16 KV cache cannot \
             hold; they were clamped, so its answers may be wrong",
        )
    }

    /// Forgets the reusable prefix.
    pub fn reset(&mut self) {
        self.runner.truncate(0);
    }

    /// Passes each token's logits to `sink`, from an empty context.
    pub fn logits(
        &mut self,
        tokens: &[u32],
        stepwise: bool,
        sink: &mut dyn FnMut(&[f32]),
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        self.check(tokens)?;
        self.reset();
        let shortcuts = if stepwise { self.shortcuts() } else { Shortcuts::default() };
        for chunk in tokens.chunks(if stepwise { 1 } else { self.runner.budget.chunk }) {
            self.runner.extend(&mut self.pools, chunk, shortcuts, Logits::Each(sink), interrupt)?;
        }
        Ok(())
    }

    /// The negative log-likelihood, in nats, of all of `tokens` but the first.
    pub fn surprisal(
        &mut self,
        tokens: &[u32],
        stepwise: bool,
        interrupt: &mut Interrupt,
    ) -> Result<f64> {
        let (mut total, mut targets) = (0.0, tokens.iter().skip(1));
        let mut score = |logits: &[f32]| {
            let Some(&target) = targets.next() else { return };
            let peak = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            let odds: f64 = logits.iter().map(|logit| f64::from((logit - peak).exp())).sum();
            total += odds.ln() - f64::from(logits[target as usize] - peak);
        };
        self.logits(tokens, stepwise, &mut score, interrupt)?;
        Ok(total)
    }

    /// Runs `tokens` singly from an empty context, and checks the predictors against what fires.
    pub fn audit(&mut self, tokens: &[u32], interrupt: &mut Interrupt) -> Result<Recall> {
        if !self.runner.budget.predicts {
            let complaint = "this model has no predictors, or was loaded with `mode=\"exact\"`";
            return Err(Error::Argument(format!("{complaint}, so there is no recall to measure")));
        }
        if self.runner.transformer.gpu.is_some() {
            let complaint = "the GPU does not report which neurons fired";
            return Err(Error::Argument(format!(
                "{complaint}; load the model without `gpu_memory`"
            )));
        }
        self.check(tokens)?;
        self.reset();
        let audit = Audit::default();
        let shortcuts = Shortcuts { predictors: Predictors::Audited(&audit), ..Default::default() };
        for token in tokens.chunks(1) {
            self.runner.extend(&mut self.pools, token, shortcuts, Logits::Last, interrupt)?;
        }
        Ok(audit.total())
    }

    /// Checks that `tokens` exist and fit the context.
    pub fn check(&self, tokens: &[u32]) -> Result<()> {
        let (context, vocabulary) =
            (self.runner.budget.context, self.header().architecture.vocabulary);
        if tokens.len() > context {
            return Err(Error::ContextOverflow { tokens: tokens.len(), exact: true, context });
        }
        match tokens.iter().find(|&&id| id as usize >= vocabulary) {
            Some(id) => {
                Err(Error::Argument(format!("there is no token {id}: the model has {vocabulary}")))
            }
            None => Ok(()),
        }
    }

    pub(crate) fn shortcuts(&self) -> Shortcuts<'static> {
        let predicts = self.runner.budget.predicts;
        Shortcuts {
            predictors: if predicts { Predictors::Obeyed } else { Predictors::Unused },
            favours_residents: self.mode == Mode::Fast && self.runner.budget.staging_pages > 0,
        }
    }

    /// The first call indexes the vocabulary, unless loading has done that.
    pub(crate) fn constraint(&mut self, schema: &str) -> Result<Constraint> {
        let index = || Schemas::new(self.tokenizer.vocabulary(), self.runner.budget.request_room);
        let schemas = self.schemas.take().map_or_else(index, Ok)?;
        self.schemas.insert(schemas).compile(schema)
    }

    pub(crate) fn traffic(&self) -> Traffic {
        let Transformer { sources, gpu, embedder, .. } = &self.runner.transformer;
        let embeddings = Traffic { flash_bytes: embedder.flash_bytes, ..Traffic::default() };
        sources.traffic() + embeddings + gpu.as_ref().map(Gpu::traffic).unwrap_or_default()
    }
}
