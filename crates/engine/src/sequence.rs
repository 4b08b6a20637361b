//! One answer's tokens as they are drawn, which can be a few ahead of those handed out.

use std::collections::VecDeque;

use crate::error::{Error, Result};
use crate::generation::FinishReason;
use crate::limits::MAX_DECODE_ROWS;
use crate::sampling::{Draw, Likelihood, Sampler};
use crate::text::{Constraint, Vocabulary};

/// What all the answers to one request share.
pub(crate) struct Rules {
    pub prompt_tokens: usize,
    /// The most tokens, with the prompt's.
    pub limit: usize,
    /// Tokens that end an answer.
    pub ends: Vec<u32>,
    /// How many of the likeliest tokens to report, if any likelihoods are wanted.
    pub logprobs: Option<usize>,
}

pub(crate) struct Sequence {
    /// The prompt, then the answer.
    pub tokens: Vec<u32>,
    pub draw: Draw,
    constraint: Option<Constraint>,
    /// Of the tokens that have not been handed out.
    pub likelihoods: VecDeque<Likelihood>,
    /// Why no more will be drawn.
    pub end: Option<FinishReason>,
}

impl Sequence {
    pub fn new(prompt: &[u32], rules: &Rules, draw: Draw, constraint: Option<Constraint>) -> Self {
        let mut tokens = Vec::with_capacity(rules.limit);
        tokens.extend(prompt);
        let end = (tokens.len() == rules.limit).then_some(FinishReason::Length);
        Self {
            tokens,
            draw,
            constraint,
            likelihoods: VecDeque::with_capacity(MAX_DECODE_ROWS),
            end,
        }
    }

    /// Draws the next token from its `logits`, and returns it. It fails with `not_finite` if they are.
    pub fn extend(
        &mut self,
        (sampler, logits): (&mut Sampler, &[f32]),
        vocabulary: &Vocabulary,
        rules: &Rules,
        not_finite: impl FnOnce() -> Error,
    ) -> Result<u32> {
        let mut sample = |restrict: &dyn Fn(&mut [f32])| {
            sampler.sample_among(logits, &self.tokens, &self.draw, restrict)
        };
        let token = match &mut self.constraint {
            Some(constraint) => constraint.draw(vocabulary, &rules.ends, sample)?,
            None => sample(&|_| {}),
        };
        let Some(token) = token else {
            let stuck = "no token of this model can go on within `json_schema`; simplify it";
            let is_sound =
                logits.iter().all(|logit| logit.is_finite()) && self.constraint.is_some();
            return Err(if is_sound { Error::Argument(stuck.into()) } else { not_finite() });
        };
        let completes = |constraint: &mut Constraint| constraint.consume(token, vocabulary);
        if rules.ends.contains(&token) || self.constraint.as_mut().map_or(Ok(false), completes)? {
            self.end = Some(FinishReason::Stop);
        }
        self.likelihoods
            .extend(rules.logprobs.map(|count| sampler.likelihood(logits, token, count)));
        self.tokens.push(token);
        if self.tokens.len() == rules.limit {
            self.end.get_or_insert(FinishReason::Length);
        }
        Ok(token)
    }
}
