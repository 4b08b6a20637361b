//! Drawing one answer's tokens, and turning them into text.

use std::sync::Arc;

use super::outbox::FinishReason;
use crate::error::Result;
use crate::sampling::{Draw, Likelihood, Sampler};
use crate::text::{CompiledSchema, Constraint, TextStream, Vocabulary};

/// What all the answers to one request share.
pub(crate) struct Rules {
    /// Tokens that end an answer.
    pub end_tokens: Vec<u32>,
    pub stop_strings: Arc<[String]>,
    /// Control tokens that divide a reply. The text before one is released with it.
    pub dividers: Vec<u32>,
    /// Whether the first token's leading space only marks the start of a word.
    pub drops_first_space: bool,
    pub schema: Option<Arc<CompiledSchema>>,
    /// How many of the likeliest tokens to report, if any likelihoods are wanted.
    pub logprobs: Option<usize>,
}

pub(crate) struct Answer {
    pub(super) rules: Arc<Rules>,
    pub(super) draw: Draw,
    /// Made for the first token, so that an answer that waits takes none of its schema's room.
    constraint: Option<Constraint>,
    pub(super) text: TextStream,
}

/// One token of an answer.
pub(super) struct Drawn {
    pub token: u32,
    /// Whether the token only ends the answer, and is no part of it.
    pub is_end_token: bool,
    pub likelihood: Option<Likelihood>,
    pub finish: Option<FinishReason>,
}

impl Answer {
    pub fn new(rules: &Arc<Rules>, draw: Draw) -> Result<Self> {
        let text = TextStream::new(Arc::clone(&rules.stop_strings), rules.drops_first_space)?;
        Ok(Self { rules: Arc::clone(rules), draw, constraint: None, text })
    }

    /// Draws the token after `seen`, and releases the text that it makes certain. A token that
    /// `fills_limit` ends the answer. `None` if the logits are not finite.
    pub(super) fn draw(
        &mut self,
        sampler: &mut Sampler,
        vocabulary: &Vocabulary,
        logits: &[f32],
        seen: &[u32],
        fills_limit: bool,
    ) -> Result<Option<Drawn>> {
        let Self { rules, draw, constraint, text } = self;
        if let (None, Some(schema)) = (&constraint, &rules.schema) {
            *constraint = Some(schema.start()?);
        }
        let mut sample =
            |restrict: &dyn Fn(&mut [f32])| sampler.sample_among(logits, seen, draw, restrict);
        let token = match constraint {
            Some(constraint) => constraint.draw(vocabulary, &rules.end_tokens, &mut sample)?,
            None => sample(&|_| {}),
        };
        let Some(token) = token else {
            let stuck =
                constraint.as_ref().filter(|_| logits.iter().all(|logit| logit.is_finite()));
            return stuck.map_or(Ok(None), |constraint| Err(constraint.dead_end()));
        };
        let is_end_token = rules.end_tokens.contains(&token);
        let mut completes_schema = false;
        if let Some(constraint) = constraint.as_mut().filter(|_| !is_end_token) {
            completes_schema = constraint.consume(token, vocabulary)?;
            text.one_line =
                constraint.is_one_line().then(|| text.one_line.take().unwrap_or_default());
            text.ignores_stops = !rules.stop_strings.is_empty() && !constraint.is_in_prose()?;
        }
        if !is_end_token && !vocabulary.is_control(token) {
            text.push(vocabulary.bytes(token));
        } else if rules.dividers.contains(&token) {
            text.close();
        }
        let stops = is_end_token || completes_schema || text.has_stopped();
        let finish =
            stops.then_some(FinishReason::Stop).or(fills_limit.then_some(FinishReason::Length));
        if finish.is_some() && !text.has_stopped() {
            text.close();
        }
        let alternatives = rules.logprobs.filter(|_| !is_end_token);
        let likelihood = alternatives.map(|count| sampler.likelihood(logits, token, count));
        Ok(Some(Drawn { token, is_end_token, likelihood, finish }))
    }
}

impl Drop for Answer {
    fn drop(&mut self) {
        if let Some(constraint) = self.constraint.take() {
            constraint.discard();
        }
    }
}
