//! Where a job's results wait for its caller, who need not be the thread that computes them.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use platform::lock;

use super::stats::Stats;
use crate::error::{Error, Result};
use crate::limits::{MAX_DECODE_ROWS, MAX_RUNNING_SEQUENCES};
use crate::sampling::Likelihood;

/// A job pauses once each of its running answers is this many tokens ahead of its reader.
const MOST_TOKENS_AHEAD: usize = 8;
/// Room for the text of the tokens that wait, so that ordinary ones allocate nothing.
const TEXT_BYTES: usize = 16 << 10;

/// Lets any thread end some work, even in the middle of a prompt.
#[derive(Clone, Debug, Default)]
pub struct Cancellation(Arc<AtomicBool>);

impl Cancellation {
    /// Ends all the work that was given this, now or later.
    pub fn cancel(&self) {
        self.0.store(true, Relaxed);
    }

    /// Whether [`Self::cancel`] has been called.
    pub fn is_cancelled(&self) -> bool {
        self.0.load(Relaxed)
    }
}

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinishReason {
    /// An end-of-sequence token, a stop string, or the end of a schema.
    Stop,
    /// `max_tokens`, or a full context.
    Length,
}

/// What one answer has gained.
pub struct Step<'a> {
    /// Which answer it is. They are numbered through the requests in order.
    pub index: usize,
    /// The text that is now certain.
    pub text: &'a str,
    /// The new token, unless that ends the sequence.
    pub token: Option<u32>,
    /// The token's likelihood, if that was asked for.
    pub likelihood: Option<Likelihood>,
    /// Why the answer ended, if it has.
    pub finish: Option<FinishReason>,
    /// The index of the stop string that ended it, if one did.
    pub stop_string: Option<usize>,
    /// The request's cost so far.
    pub stats: Stats,
}

/// A [`Step`] that waits. Its text is in [`Results::text`].
pub(super) struct Event {
    pub request: usize,
    pub index: usize,
    pub text_bytes: usize,
    pub token: Option<u32>,
    pub likelihood: Option<Likelihood>,
    pub finish: Option<FinishReason>,
    pub stop_string: Option<usize>,
    pub generated_tokens: usize,
}

pub(crate) struct Results {
    pub(super) events: VecDeque<Event>,
    pub(super) text: String,
    /// The cost of each request so far.
    pub(super) stats: Vec<Stats>,
    /// For each sequence of a job that scores: its log-probability so far.
    pub scores: Vec<f64>,
    /// The sequences that have not ended.
    pub(super) unfinished: usize,
    /// What ended the job early. It is raised after the events.
    pub(super) error: Option<Error>,
    /// Why the job's last pass failed. The job is paused, and its caller can try again.
    pass_error: Option<Error>,
    /// How many of the events the caller may take. A pass's are held back until the stats cover it.
    published_events: usize,
    /// Whether the caller may see that the job has ended, or failed.
    has_published_end: bool,
}

pub(crate) struct Outbox {
    results: Mutex<Results>,
    most_events: usize,
    cancellation: Cancellation,
    /// Set once nobody wants the rest of the job.
    is_abandoned: AtomicBool,
    /// Whether the caller has asked for results, and has had no error since.
    is_wanted: AtomicBool,
}

impl Outbox {
    /// For a job with so many `sequences`, and a request for each of `prompt_lengths`.
    pub fn new(
        prompt_lengths: impl Iterator<Item = usize>,
        sequences: usize,
        cancellation: Cancellation,
    ) -> Arc<Self> {
        let most_events = MOST_TOKENS_AHEAD * sequences.min(MAX_RUNNING_SEQUENCES);
        let stats = prompt_lengths.map(|prompt_tokens| Stats { prompt_tokens, ..Stats::default() });
        let results = Results {
            events: VecDeque::with_capacity(most_events + MAX_DECODE_ROWS + sequences.min(128)),
            text: String::with_capacity(TEXT_BYTES),
            stats: stats.collect(),
            scores: vec![0.0; sequences],
            unfinished: sequences,
            error: None,
            pass_error: None,
            published_events: 0,
            has_published_end: false,
        };
        Arc::new(Self {
            results: Mutex::new(results),
            most_events,
            cancellation,
            is_abandoned: false.into(),
            is_wanted: false.into(),
        })
    }

    pub fn results(&self) -> MutexGuard<'_, Results> {
        lock(&self.results)
    }

    /// Lets the job run. A pass that failed while its caller was not waiting is tried again.
    pub fn resume(&self) {
        let results = &mut *self.results();
        results.pass_error = None;
        self.is_wanted.store(true, Relaxed);
    }

    /// Keeps the job out of the passes until [`Self::resume`].
    pub fn pause(&self) {
        self.is_wanted.store(false, Relaxed);
    }

    /// Pauses the job, and gives its caller the `error` of a pass that had no other job.
    pub(super) fn fail_pass(&self, error: Error) {
        let results = &mut *self.results();
        results.pass_error = Some(error);
        self.pause();
    }

    pub fn abandon(&self) {
        self.is_abandoned.store(true, Relaxed);
    }

    /// Whether the job was cancelled or abandoned.
    pub fn is_dropped(&self) -> bool {
        self.is_abandoned.load(Relaxed) || self.cancellation.is_cancelled()
    }

    /// Whether the job's sequences should stay out of the passes for now.
    pub(super) fn is_paused(&self) -> bool {
        !self.is_wanted.load(Relaxed) || self.results().events.len() >= self.most_events
    }

    /// Lets the caller take all the results so far.
    pub fn publish(&self) {
        let results = &mut *self.results();
        results.published_events = results.events.len();
        results.has_published_end = results.is_complete() || results.error.is_some();
    }

    /// Whether [`Self::take`] has a step, or the end of the job, to give.
    pub fn has_news(&self) -> bool {
        let results = self.results();
        let has_result = results.published_events > 0 || results.has_published_end;
        has_result || results.pass_error.is_some() || self.is_dropped()
    }

    /// The next step, with its text in `text`. `None` at the end. There must be news.
    pub fn take<'a>(&self, text: &'a mut String) -> Result<Option<Step<'a>>> {
        let mut results = self.results();
        let event = results.events.pop_front().filter(|_| !self.is_dropped());
        let Some(event) = event else {
            let error = results.error.take().inspect(|_| self.abandon());
            return error.or(results.pass_error.take()).map_or(Ok(None), Err);
        };
        let Event { request, index, text_bytes, token, likelihood, finish, stop_string, .. } =
            event;
        results.published_events -= 1;
        text.clear();
        text.push_str(results.text.drain(..text_bytes).as_str());
        let stats = Stats { generated_tokens: event.generated_tokens, ..results.stats[request] };
        Ok(Some(Step { index, text, token, likelihood, finish, stop_string, stats }))
    }
}

impl Results {
    /// Whether every sequence has reached its end.
    pub fn is_complete(&self) -> bool {
        self.unfinished == 0
    }
}
