//! A loaded model: its logits, and its next tokens.

use std::sync::Arc;
use std::time::Instant;

use kernels::Kernels;

use crate::format::Header;
use crate::forward::{Audit, FEW, Logits, Predictors, Recall, Shortcuts};
use crate::pipeline::Traffic;
use crate::runner::{Pools, Runner};
use crate::sampling::{Draw, Sampler};
use crate::speculation::Speculator;
use crate::text::Tokenizer;
use crate::trace::Trace;
use crate::{Budget, Error, Interrupt, Mode, Result};

/// A model that is ready to run.
pub struct Model {
    pub(crate) runner: Runner,
    pub(crate) pools: Pools,
    pub(crate) speculator: Option<Speculator>,
    pub(crate) tokenizer: Arc<Tokenizer>,
    pub(crate) sampler: Sampler,
    pub(crate) mode: Mode,
    pub(crate) reader: &'static str,
}

/// What one step did.
#[derive(Clone, Copy, Default)]
pub(crate) struct Advance {
    /// The tokens that were known, and had to be computed.
    pub computed: usize,
    /// The guesses that were checked, and those that were right.
    pub guessed: usize,
    pub accepted: usize,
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

    /// Adds the next token to `tokens` and, if guesses are right, more of them, up to `limit` in all.
    ///
    /// It needs no particular state, so generations can take turns on one model. `decoding` says
    /// that the last token was generated: a prompt takes no shortcuts.
    pub(crate) fn advance(
        &mut self,
        tokens: &mut Vec<u32>,
        (limit, decoding): (usize, bool),
        draw: &Draw,
        interrupt: &mut Interrupt,
    ) -> Result<Advance> {
        let (known, new) = (tokens.len(), self.runner.rewind(tokens));
        if decoding && new.len() == 1 {
            let most = (limit - known).min(FEW).min(self.runner.budget.chunk) - 1;
            return self
                .decode(tokens, most, draw, interrupt)
                .inspect_err(|_| tokens.truncate(known));
        }
        let (computed, logits) = (new.len(), self.runner.prefill(&mut self.pools, new, interrupt)?);
        let token = self.sampler.sample(logits, tokens, draw);
        tokens.push(token.ok_or_else(|| self.not_finite())?);
        Ok(Advance { computed, ..Advance::default() })
    }

    /// Runs the last token with up to `most` guesses after it. Each position gets the token that it
    /// would have got alone, so a guess only saves the time of a step.
    fn decode(
        &mut self,
        tokens: &mut Vec<u32>,
        most: usize,
        draw: &Draw,
        interrupt: &mut Interrupt,
    ) -> Result<Advance> {
        let (known, shortcuts, began) = (tokens.len(), self.shortcuts(), Instant::now());
        if let Some(speculator) = &mut self.speculator {
            let tools = (&mut self.pools, &mut self.sampler);
            speculator.guess(tokens, most, draw, tools, interrupt)?;
        }
        let (guessed, checking) = (tokens.len() - known, Instant::now());
        let batch = &tokens[known - 1..];
        self.runner.extend(&mut self.pools, batch, shortcuts, Logits::All, interrupt)?;
        let pass = checking.elapsed();

        let mut accepted = 0;
        let token = loop {
            let (logits, seen) = (self.runner.transformer.logits(accepted), known + accepted);
            let token = self.sampler.sample(logits, &tokens[..seen], draw);
            match token.ok_or_else(|| self.not_finite())? {
                token if tokens.get(seen) == Some(&token) => accepted += 1,
                token => break token,
            }
        };
        tokens.truncate(known + accepted);
        self.runner.truncate(tokens.len());
        tokens.push(token);
        if let Some(speculator) = &mut self.speculator {
            speculator.learn(&tokens[known..], (guessed, pass), began.elapsed());
        }
        Ok(Advance { computed: 1, guessed, accepted })
    }

    fn shortcuts(&self) -> Shortcuts<'static> {
        let predicts = self.runner.budget.predicts;
        Shortcuts {
            predictors: if predicts { Predictors::Obeyed } else { Predictors::Unused },
            favours_residents: self.mode == Mode::Fast && self.runner.budget.staging_pages > 0,
        }
    }

    fn not_finite(&self) -> Error {
        self.runner.file.damaged("its logits are not finite")
    }

    pub(crate) fn traffic(&self) -> Traffic {
        let mut traffic = self.runner.transformer.sources.traffic();
        traffic.flash_bytes += self.runner.transformer.embedder.flash_bytes;
        traffic
    }
}
