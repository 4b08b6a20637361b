//! A small model that guesses for a large one.

use crate::error::{Error, Interrupt, Result};
use crate::format::Header;
use crate::ops::Shortcuts;
use crate::sampling::{Draw, Sampler};
use crate::state::State;
use crate::threads::Threads;
use crate::transformer::Transformer;

/// Returns a draft's `header` if it can guess for the model that has `target`.
pub fn checked_draft(header: Header, target: &Header) -> Result<Header> {
    if header.text.vocabulary_crc != target.text.vocabulary_crc {
        let (draft, model) = (&header.source.name, &target.source.name);
        return Err(Error::Argument(format!(
            "the draft {draft} has other tokens than {model}; use a small model of the same family"
        )));
    }
    Ok(header)
}

/// A small model that guesses tokens. It has one state, which follows whichever answer it is asked about.
pub(crate) struct Draft {
    transformer: Transformer,
    state: State,
    context: usize,
    /// The most rows in one pass.
    chunk: usize,
}

pub(super) struct DraftGuess {
    pub token: u32,
    /// The draft's probability of the token.
    pub confidence: f32,
    /// How many tokens the draft had to compute for it.
    pub computed: usize,
}

impl Draft {
    pub fn new(transformer: Transformer, context: usize, chunk: usize) -> Self {
        Self { transformer, state: State::new(context), context, chunk }
    }

    /// The token that the draft draws after `tokens`, of which the first `certain` are no guesses.
    /// `None` if it cannot take them.
    pub(super) fn guess(
        &mut self,
        tokens: &[u32],
        certain: usize,
        draw: &Draw,
        threads: &mut Threads,
        sampler: &mut Sampler,
        interrupt: &mut Interrupt,
    ) -> Result<Option<DraftGuess>> {
        let Self { transformer, state, .. } = self;
        let known =
            state.common_prefix(tokens[..tokens.len() - 1].iter().copied(), &transformer.pool);
        state.rewind(known, &mut transformer.pool);
        state.await_checkpoint(certain, &mut transformer.pool);
        let (new, vocabulary) = (&tokens[state.length()..], transformer.weights.shape.vocabulary);
        if tokens.len() > self.context || new.iter().any(|&id| id as usize >= vocabulary) {
            return Ok(None);
        }
        let mut token = None;
        let sink = &mut |_, _, logits: &[f32]| token = sampler.sample(logits, tokens, draw);
        for chunk in new.chunks(self.chunk) {
            let scored_rows = usize::from(state.length() + chunk.len() == tokens.len());
            transformer.extend(
                threads,
                state,
                chunk,
                scored_rows,
                Shortcuts::default(),
                sink,
                interrupt,
            )?;
        }
        Ok(token.map(|token| {
            let confidence = sampler.confidence(token, &draw.sampling);
            DraftGuess { token, confidence, computed: new.len() }
        }))
    }
}
