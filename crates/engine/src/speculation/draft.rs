//! A small model that guesses for a large one.

use crate::error::{Error, Interrupt, Result};
use crate::format::Header;
use crate::ops::Shortcuts;
use crate::sampling::{Draw, Finish, Sampler};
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
    /// A fork of `state` from the start of the reply, unless `state` can rewind to there by itself.
    /// The next turn of a conversation goes on from it.
    before_reply: State,
    context: usize,
    /// The most rows in one pass.
    chunk: usize,
}

/// Two places in the tokens of an answer, each as the number of tokens before it.
#[derive(Clone, Copy)]
pub(super) struct Marks {
    /// Where the next turn is likely to part from them.
    pub reply_start: usize,
    /// Where the guesses start.
    pub certain: usize,
}

pub(super) struct DraftGuess {
    pub finish: Finish,
    /// How many tokens the draft had to compute for it.
    pub computed: usize,
}

impl Draft {
    pub fn new(transformer: Transformer, context: usize, chunk: usize) -> Self {
        let [state, before_reply] = [context; 2].map(State::new);
        Self { transformer, state, before_reply, context, chunk }
    }

    /// The token that the draft draws after `tokens`. `None` if it cannot take them.
    pub(super) fn guess(
        &mut self,
        tokens: &[u32],
        Marks { reply_start, certain }: Marks,
        draw: &Draw,
        threads: &mut Threads,
        sampler: &mut Sampler,
        interrupt: &mut Interrupt,
    ) -> Result<Option<DraftGuess>> {
        self.go_back_to(&tokens[..tokens.len() - 1]);
        let Self { transformer, state, before_reply, .. } = self;
        state.await_checkpoint(certain, &mut transformer.pool);
        let (new, vocabulary) = (&tokens[state.length()..], transformer.weights.shape.vocabulary);
        if tokens.len() > self.context || new.iter().any(|&id| id as usize >= vocabulary) {
            return Ok(None);
        }
        let mut finish = None;
        let sink = &mut |_, _, logits: &[f32]| finish = sampler.run(logits, tokens, draw, |_| {});
        let fork_at = Some(reply_start).filter(|_| !transformer.pool.shape.rewinds_freely());
        while state.length() < tokens.len() {
            let start = state.length();
            if fork_at == Some(start) {
                before_reply.fork_from(state, &mut transformer.pool);
                while before_reply.forget_checkpoint(&mut transformer.pool) {}
            }
            let stop = fork_at.filter(|&fork_at| fork_at > start).unwrap_or(tokens.len());
            let rows = &tokens[start..stop.min(start + self.chunk)];
            let (scored_rows, exact) =
                (usize::from(start + rows.len() == tokens.len()), Shortcuts::default());
            transformer.extend(threads, state, rows, scored_rows, exact, sink, interrupt)?;
        }
        Ok(finish.map(|finish| DraftGuess { finish, computed: new.len() }))
    }

    /// Leaves the state with as many of the first `tokens` as it or its fork can give.
    fn go_back_to(&mut self, tokens: &[u32]) {
        let Self { transformer: Transformer { pool, .. }, state, before_reply, .. } = self;
        let known = state.common_prefix(tokens.iter().copied(), pool);
        if known < before_reply.length() {
            before_reply.clear(pool);
        }
        state.rewind(known, pool);
        if state.length() < before_reply.length() {
            state.fork_from(before_reply, pool);
        }
    }
}
