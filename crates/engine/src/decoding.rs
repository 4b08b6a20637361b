//! The three kinds of step that draw tokens: a prompt, one answer with guesses, and several answers.
//!
//! None needs the model to be in any particular state, so generations can take turns on one.

use std::time::Instant;

use crate::error::{Interrupt, Result};
use crate::forward::Logits;
use crate::limits::MAX_DECODE_ROWS;
use crate::model::Model;
use crate::runner::Fork;
use crate::sequence::{Rules, Sequence};

/// The guesses that a step checked, and those that were right.
#[derive(Clone, Copy, Default)]
pub(crate) struct Guesses {
    pub checked: usize,
    pub right: usize,
}

impl Model {
    /// Runs their prompt, and gives each sequence its first token. Returns how many were computed.
    pub(crate) fn begin(
        &mut self,
        sequences: &mut [Sequence],
        rules: &Rules,
        interrupt: &mut Interrupt,
    ) -> Result<usize> {
        let new = self.runner.rewind(&sequences[0].tokens[..rules.prompt_tokens]);
        let computed = new.len();
        self.runner.prefill(&mut self.pools, new, interrupt)?;
        for sequence in sequences.iter_mut().filter(|own| own.tokens.len() == rules.prompt_tokens) {
            self.draw(sequence, 0, rules)?;
        }
        Ok(computed)
    }

    fn draw(&mut self, sequence: &mut Sequence, row: usize, rules: &Rules) -> Result<u32> {
        let not_finite = || self.runner.file.damaged("its logits are not finite");
        let (logits, vocabulary) =
            (self.runner.transformer.logits(row), self.tokenizer.vocabulary());
        sequence.extend((&mut self.sampler, logits), vocabulary, rules, not_finite)
    }

    /// Caches all of `tokens` but the last, if another sequence has displaced some. Each goes the
    /// way that it first went: a prompt takes no shortcuts.
    fn catch_up(&mut self, tokens: &[u32], rules: &Rules, interrupt: &mut Interrupt) -> Result<()> {
        let (shortcuts, last) = (self.shortcuts(), tokens.len() - 1);
        let cached = tokens.len() - self.runner.rewind(tokens).len();
        let plain =
            if self.runner.budget.predicts { rules.prompt_tokens.max(cached) } else { last };
        if cached < plain {
            self.runner.prefill(&mut self.pools, &tokens[cached..plain], interrupt)?;
        }
        for few in tokens[plain..last].chunks(self.most_rows()) {
            self.runner.extend(&mut self.pools, few, shortcuts, Logits::All, interrupt)?;
        }
        Ok(())
    }

    fn most_rows(&self) -> usize {
        MAX_DECODE_ROWS.min(self.runner.budget.chunk)
    }

    /// Runs the last token with some guesses after it. Each position gets the token that it would
    /// have got alone, so a guess only saves the time of a step.
    pub(crate) fn decode(
        &mut self,
        sequence: &mut Sequence,
        rules: &Rules,
        interrupt: &mut Interrupt,
    ) -> Result<Guesses> {
        self.catch_up(&sequence.tokens, rules, interrupt)?;
        let (known, shortcuts, began) = (sequence.tokens.len(), self.shortcuts(), Instant::now());
        let (most, mut batch) =
            ((rules.limit - known).min(self.most_rows()) - 1, [0; MAX_DECODE_ROWS]);
        let guessed = self.speculator.as_mut().map_or(Ok(()), |speculator| {
            let tools = (&mut self.pools, &mut self.sampler);
            speculator.guess(&mut sequence.tokens, most, &sequence.draw, tools, interrupt)
        });
        let batch = &mut batch[..sequence.tokens.len() + 1 - known];
        batch.copy_from_slice(&sequence.tokens[known - 1..]);
        sequence.tokens.truncate(known);
        guessed?;

        let checking = Instant::now();
        self.runner.extend(&mut self.pools, batch, shortcuts, Logits::All, interrupt)?;
        let (pass, mut guesses) =
            (checking.elapsed(), Guesses { checked: batch.len() - 1, right: 0 });
        let mut drawn = self.draw(sequence, 0, rules)?;
        // A later draw that fails will fail again, unless a stop string ends the answer before it.
        while sequence.end.is_none()
            && batch.get(guesses.right + 1) == Some(&drawn)
            && let Ok(next) = self.draw(sequence, guesses.right + 1, rules)
        {
            (drawn, guesses.right) = (next, guesses.right + 1);
        }
        self.runner.truncate(sequence.tokens.len() - 1);
        if let Some(speculator) = &mut self.speculator {
            speculator.learn(&sequence.tokens[known..], (guesses.checked, pass), began.elapsed());
        }
        Ok(guesses)
    }

    /// Gives as many of `sequences` as there is room for a branch each, if that is at least two.
    /// Each must have only its first token.
    pub(crate) fn fork(
        &mut self,
        sequences: &[Sequence],
        rules: &Rules,
        interrupt: &mut Interrupt,
    ) -> Result<Option<Fork>> {
        // Most answers end long before their limit. Any that outgrow the room go on one by one.
        const LIKELY_LENGTH: usize = 64;
        let likely = (rules.limit - 1).min(rules.prompt_tokens + LIKELY_LENGTH);
        let has_room = |&count: &usize| self.runner.has_room(rules.prompt_tokens, count, likely);
        let Some(count) = (2..=sequences.len().min(self.most_rows())).rfind(has_room) else {
            return Ok(None);
        };
        self.catch_up(&sequences[0].tokens, rules, interrupt)?;
        self.runner.fork(count, interrupt).map(Some)
    }

    /// Gives each of the fork's `sequences` that goes on one more token, in one pass over the
    /// weights. It does nothing, and returns false, if the fork is gone or full.
    pub(crate) fn decode_together(
        &mut self,
        fork: Fork,
        sequences: &mut [Sequence],
        rules: &Rules,
        interrupt: &mut Interrupt,
    ) -> Result<bool> {
        let (mut tokens, mut branches, mut rows) = ([0; MAX_DECODE_ROWS], [0; MAX_DECODE_ROWS], 0);
        for (branch, sequence) in sequences.iter().enumerate().filter(|(_, own)| own.end.is_none())
        {
            (tokens[rows], branches[rows]) = (sequence.tokens[sequence.tokens.len() - 1], branch);
            rows += 1;
        }
        let position = sequences[branches[0]].tokens.len() - 1;
        if !self.runner.can_extend(fork, position) {
            return Ok(false);
        }
        let (batch, shortcuts) = ((&tokens[..rows], &branches[..rows]), self.shortcuts());
        self.runner.extend_branches(&mut self.pools, batch, shortcuts, interrupt)?;
        for (row, &branch) in branches[..rows].iter().enumerate() {
            self.draw(&mut sequences[branch], row, rules)?;
        }
        Ok(true)
    }
}
