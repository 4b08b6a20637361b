//! Dividing the rows of one pass among the running sequences.

use std::cmp::Reverse;

use super::sequence::Sequence;
use crate::limits::{MAX_DECODE_ROWS, MAX_RUNNING_SEQUENCES};

/// The most rows in a pass that another job awaits a token from. A long prompt then goes by in
/// slices, between that job's tokens, which are still large enough to hide the reads.
const SHARED_PASS_ROWS: usize = 64;
/// A prompt whose job has missed this many passes goes before shorter ones.
const MOST_MISSED_PASSES: u32 = 2;

/// One sequence's part in a pass.
#[derive(Clone, Copy)]
pub(super) struct PassPart {
    /// The sequence's index among the running ones.
    pub sequence: usize,
    /// How many of its pending tokens go in.
    pub rows: usize,
    /// Whether the sequence had not drawn a token when the pass was planned.
    pub is_prefill: bool,
}

pub(crate) struct PassPlan {
    /// In the order of the batch's members.
    pub(super) parts: Vec<PassPart>,
    /// Whether the pass is over drawn tokens only, and takes the model's shortcuts.
    pub takes_shortcuts: bool,
    most_rows: usize,
    /// A model with shortcuts cannot have prompts and drawn tokens in one pass, so they alternate.
    has_shortcuts: bool,
}

impl PassPlan {
    pub fn new(most_rows: usize, has_shortcuts: bool) -> Self {
        let parts = Vec::with_capacity(MAX_RUNNING_SEQUENCES);
        Self { parts, takes_shortcuts: false, most_rows, has_shortcuts }
    }

    /// Changes the arguments of [`Self::new`] for the passes to come.
    pub fn resize(&mut self, most_rows: usize, has_shortcuts: bool) {
        (self.most_rows, self.has_shortcuts) = (most_rows, has_shortcuts);
    }

    /// The most rows that a lone sequence can check guesses in.
    pub fn most_decode_rows(&self) -> usize {
        MAX_DECODE_ROWS.min(self.most_rows)
    }

    pub fn rows(&self) -> usize {
        self.parts.iter().map(|part| part.rows).sum()
    }

    /// Plans the next pass. Sequences that need fewer rows go first, and equals take turns.
    pub(super) fn fill(&mut self, running: &[Sequence]) {
        let suspect = running.iter().find(|sequence| sequence.is_suspect);
        let candidates = running.iter().enumerate().filter(|(_, sequence)| {
            suspect.is_none_or(|suspect| suspect.origin.has_job_of(&sequence.origin))
        });
        let longest_unserved =
            candidates.clone().map(|(_, sequence)| sequence).min_by_key(|found| found.last_pass);
        self.takes_shortcuts =
            self.has_shortcuts && longest_unserved.is_some_and(Sequence::is_decoding);
        self.parts.clear();
        for (index, sequence) in candidates {
            let is_prefill = sequence.tokens.len() == sequence.prompt_length;
            let rows = match (self.has_shortcuts, sequence.is_decoding()) {
                (true, is_decoding) if is_decoding != self.takes_shortcuts => continue,
                (true, false) if !is_prefill && !sequence.is_score() => {
                    sequence.prompt_length - sequence.state.length()
                }
                _ => sequence.pending().len(),
            };
            self.parts.push(PassPart { sequence: index, rows, is_prefill });
        }
        self.parts.sort_unstable_by_key(|part| {
            let Sequence { last_pass, missed_passes, .. } = running[part.sequence];
            let overdue = if missed_passes >= MOST_MISSED_PASSES { missed_passes } else { 0 };
            (part.rows > 1, Reverse(overdue), part.rows, last_pass, part.sequence)
        });

        let most_rows = if self.takes_shortcuts { self.most_decode_rows() } else { self.most_rows };
        let mut taken = 0;
        for index in 0..self.parts.len() {
            let PassPart { sequence, rows: wanted, .. } = self.parts[index];
            let is_of_another_job =
                |other: &Sequence| !other.origin.has_job_of(&running[sequence].origin);
            let ends_in_this_pass = self.parts[..index].iter().filter_map(|earlier| {
                Some(&running[earlier.sequence]).filter(|it| earlier.rows == it.pending().len())
            });
            // With shortcuts, a sequence that is decoding waits for this pass without being in it.
            let decoding = running.iter().filter(|other| other.is_decoding());
            let delays_another_job = ends_in_this_pass.chain(decoding).any(is_of_another_job);
            let limit =
                if delays_another_job { most_rows.min(SHARED_PASS_ROWS) } else { most_rows };
            let Some(room @ 1..) = limit.checked_sub(taken) else {
                return self.parts.truncate(index);
            };
            // What does not fit goes in passes of nearly equal size, since each reads all the weights.
            self.parts[index].rows = wanted.div_ceil(wanted.div_ceil(room));
            taken += self.parts[index].rows;
        }
    }
}
