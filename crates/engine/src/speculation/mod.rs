//! Guessing the next few tokens, so that one pass over the weights can yield several.
//!
//! A guess comes from the text so far, or from a small draft model. It is kept only if it is the
//! token that the model draws there anyway, so neither the guesses nor the timings that decide how
//! many to make can change an answer.

mod lookup;
mod payoff;

use std::time::{Duration, Instant};

use self::payoff::{Kind, Payoff};
use crate::error::{Error, Interrupt, Result};
use crate::format::Header;
use crate::limits::MAX_DECODE_ROWS;
use crate::runner::{Pools, Runner};
use crate::sampling::{Draw, Sampler};

/// Returns a draft's `header` if it can guess for the model that has `target`.
pub(crate) fn checked_draft(header: Header, target: &Header) -> Result<Header> {
    if header.text.vocabulary_crc != target.text.vocabulary_crc {
        let (draft, model) = (&header.source.name, &target.source.name);
        return Err(Error::Argument(format!(
            "the draft {draft} has other tokens than {model}; use a small model of the same family"
        )));
    }
    Ok(header)
}

pub(crate) struct Speculator {
    draft: Option<Runner>,
    payoff: Payoff,
    /// This step's guesses. The last may not be checked, but its fate is often learnt all the same.
    guesses: Vec<(Kind, u32)>,
}

impl Speculator {
    pub fn new(draft: Option<Runner>) -> Self {
        Self { draft, payoff: Payoff::default(), guesses: Vec::with_capacity(MAX_DECODE_ROWS) }
    }

    /// Adds up to `most` guesses to `tokens`, for as long as the next is likely to repay its time.
    pub fn guess(
        &mut self,
        tokens: &mut Vec<u32>,
        most: usize,
        draw: &Draw,
        (pools, sampler): (&mut Pools, &mut Sampler),
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        self.guesses.clear();
        // The chance that all the guesses so far are right.
        let mut reach = 1.0;
        for _ in 0..most {
            let mut guess = lookup::next(tokens).map(|(matched, id)| (Kind::lookup(matched), id));
            if self.payoff.should_draft(reach, guess.map(|(kind, _)| kind)) {
                guess = self.ask_draft(tokens, draw, (pools, sampler), interrupt)?.or(guess);
            }
            let Some((kind, token)) = guess else { break };
            self.guesses.push((kind, token));
            reach *= self.payoff.chance(kind);
            if !self.payoff.should_check(reach) {
                break;
            }
            tokens.push(token);
        }
        Ok(())
    }

    /// `None` if there is no draft, or if it cannot take these tokens.
    fn ask_draft(
        &mut self,
        tokens: &[u32],
        draw: &Draw,
        (pools, sampler): (&mut Pools, &mut Sampler),
        interrupt: &mut Interrupt,
    ) -> Result<Option<(Kind, u32)>> {
        let Some(draft) = &mut self.draft else { return Ok(None) };
        let (start, new) = (Instant::now(), draft.rewind(tokens));
        let vocabulary = draft.transformer.header.architecture.vocabulary;
        if tokens.len() > draft.budget.context || new.iter().any(|&id| id as usize >= vocabulary) {
            return Ok(None);
        }
        let token = sampler.sample(draft.prefill(pools, new, interrupt)?, tokens, draw);
        let guess = token.map(|id| (Kind::draft(sampler.confidence(id, &draw.sampling)), id));
        // More than the last guess and the token after it is catching up, which is done once.
        if new.len() <= 2 {
            self.payoff.time_draft(start.elapsed());
        }
        Ok(guess)
    }

    /// Takes in a step that drew `drawn`, the time of its pass with `checked` guesses, and its own.
    pub fn learn(&mut self, drawn: &[u32], (checked, pass): (usize, Duration), step: Duration) {
        self.payoff.time_step((checked, pass), (drawn.len(), step));
        for (&(kind, guess), &token) in self.guesses.iter().zip(drawn) {
            self.payoff.count(kind, guess == token);
        }
    }
}
