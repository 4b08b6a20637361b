//! One sequence in progress: its tokens, its state, and what it wants from the logits.
//!
//! The state may lag behind the tokens by any amount, after a prompt, an eviction or a failed pass.
//! Whatever it lacks goes into the next passes, so none of those is a special case.

use std::sync::Arc;

use super::answer::{Answer, Drawn};
use super::outbox::{Event, FinishReason, Outbox};
use crate::error::Error;
use crate::sampling::{Sampler, log_probability};
use crate::state::State;
use crate::text::Vocabulary;

/// Whose sequence it is.
#[derive(Clone)]
pub(crate) struct Origin {
    pub outbox: Arc<Outbox>,
    /// The request's number in the job.
    pub request: usize,
    /// The sequence's number in the job.
    pub index: usize,
    /// Whether it is its request's first, and so the one that computes the prompt.
    pub is_first: bool,
}

impl Origin {
    pub(super) fn has_job_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.outbox, &other.outbox)
    }

    pub(super) fn has_request_of(&self, other: &Self) -> bool {
        self.has_job_of(other) && self.request == other.request
    }
}

#[expect(clippy::large_enum_variant, reason = "nearly all sequences are answers")]
pub(crate) enum Goal {
    /// Draw tokens after the prompt.
    Answer(Answer),
    /// Add up the log-probabilities of the tokens after the prompt, of which `done` are in.
    Score { done: usize },
}

pub(crate) struct Sequence {
    pub(super) origin: Origin,
    /// The prompt, and then the answer so far or the continuation to score.
    pub(super) tokens: Vec<u32>,
    pub(super) prompt_length: usize,
    /// The most tokens that it can come to, with the prompt's.
    pub(super) limit: usize,
    pub(super) goal: Goal,
    /// Empty unless the sequence is running.
    pub(super) state: State,
    /// How many of its first tokens another state had when it last started to run. Its own state
    /// has fewer if the other could not go back to there.
    pub(super) known_length: usize,
    pub(super) has_ended: bool,
    /// Whether it has ever been running.
    pub(super) has_started: bool,
    /// Whether the prompt cache has been asked for its prompt since it last started to run.
    pub(super) has_restored: bool,
    /// The number of the last pass that it was in.
    pub(super) last_pass: u64,
    /// How many passes in a row have gone by without any of its job, while it was running.
    pub(super) missed_passes: u32,
    /// Whether it was in a pass with other jobs that failed, so that its job must try one alone.
    pub(super) is_suspect: bool,
}

/// What turns logits into tokens.
pub(super) struct Drawing<'a> {
    pub sampler: &'a mut Sampler,
    pub vocabulary: &'a Vocabulary,
    pub not_finite: &'a dyn Fn() -> Error,
}

impl Sequence {
    /// `tokens` are the prompt and any continuation. `context` is the model's.
    pub fn new(
        origin: Origin,
        mut tokens: Vec<u32>,
        prompt_length: usize,
        limit: usize,
        goal: Goal,
        context: usize,
    ) -> Self {
        tokens.reserve_exact(limit - tokens.len());
        let mut sequence = Self {
            origin,
            tokens,
            prompt_length,
            limit,
            goal,
            state: State::new(context),
            known_length: 0,
            has_ended: false,
            has_started: false,
            has_restored: false,
            last_pass: 0,
            missed_passes: 0,
            is_suspect: false,
        };
        if limit == prompt_length {
            sequence.end_at_once();
        }
        sequence
    }

    /// The position whose logits are needed next. No state beyond it is of use.
    pub(super) fn next_scored(&self) -> usize {
        match self.goal {
            Goal::Answer(_) => self.tokens.len() - 1,
            Goal::Score { done } => self.prompt_length - 1 + done,
        }
    }

    /// The tokens that go through the model. The last token of a score is only looked up.
    pub(super) fn inputs(&self) -> &[u32] {
        &self.tokens[..self.tokens.len() - usize::from(self.is_score())]
    }

    /// The tokens that end a turn of its conversation. A score has no turns that others go on from.
    pub(super) fn turn_ends(&self) -> &[u32] {
        match &self.goal {
            Goal::Answer(answer) => &answer.rules.end_tokens,
            Goal::Score { .. } => &[],
        }
    }

    pub(super) fn is_score(&self) -> bool {
        matches!(self.goal, Goal::Score { .. })
    }

    /// The inputs that the state lacks.
    pub(super) fn pending(&self) -> &[u32] {
        &self.inputs()[self.state.length()..]
    }

    /// Whether the next input is a token that the model drew, for which it may take shortcuts.
    pub(super) fn is_decoding(&self) -> bool {
        !self.is_score() && self.state.length() >= self.prompt_length
    }

    /// Whether it is an answer that has no token yet.
    pub(super) fn awaits_first_token(&self) -> bool {
        !self.is_score() && self.tokens.len() == self.prompt_length && !self.has_ended
    }

    /// Whether nothing more is to be computed for it.
    pub fn is_over(&self) -> bool {
        let outbox = &self.origin.outbox;
        self.has_ended || outbox.is_dropped() || outbox.results().error.is_some()
    }

    /// Uses the logits of position [`Self::next_scored`], and posts what comes of them.
    pub(super) fn advance(&mut self, logits: &[f32], drawing: &mut Drawing) {
        let Origin { outbox, request, index, .. } = &self.origin;
        let answer = match &mut self.goal {
            Goal::Answer(answer) => answer,
            Goal::Score { done } => {
                let score = log_probability(logits, self.tokens[self.prompt_length + *done]);
                *done += 1;
                self.has_ended = self.prompt_length + *done == self.limit;
                let results = &mut *outbox.results();
                results.scores[*index] += score;
                results.unfinished -= usize::from(self.has_ended);
                results.error = results.error.take().or(score.is_nan().then(drawing.not_finite));
                return;
            }
        };
        let fills_limit = self.tokens.len() + 1 == self.limit;
        let drawn =
            answer.draw(drawing.sampler, drawing.vocabulary, logits, &self.tokens, fills_limit);
        let results = &mut *outbox.results();
        let Drawn { token, is_end_token, likelihood, finish } =
            match drawn.and_then(|drawn| drawn.ok_or_else(drawing.not_finite)) {
                Ok(drawn) => drawn,
                Err(error) => {
                    self.has_ended = true;
                    return results.error = Some(error);
                }
            };
        results.stats[*request].decoded_tokens +=
            usize::from(self.tokens.len() > self.prompt_length);
        self.tokens.push(token);
        self.has_ended = finish.is_some();
        results.unfinished -= usize::from(self.has_ended);
        results.text.push_str(answer.text.released());
        results.events.push_back(Event {
            request: *request,
            index: *index,
            text_bytes: answer.text.released().len(),
            token: (!is_end_token).then_some(token),
            likelihood,
            finish,
            stop_string: answer.text.stopped_by(),
            generated_tokens: self.tokens.len() - self.prompt_length - usize::from(is_end_token),
        });
        answer.text.discard_released();
    }

    /// Ends a sequence that has no room for a token, or no token to score.
    fn end_at_once(&mut self) {
        let Origin { ref outbox, request, index, .. } = self.origin;
        let results = &mut *outbox.results();
        self.has_ended = true;
        results.unfinished -= 1;
        if !self.is_score() {
            results.events.push_back(Event {
                request,
                index,
                text_bytes: 0,
                token: None,
                likelihood: None,
                finish: Some(FinishReason::Length),
                stop_string: None,
                generated_tokens: 0,
            });
        }
    }
}
