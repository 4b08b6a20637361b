//! Which sequences run, and which wait. Only a running sequence has a state of its own: any other
//! has left it with the idle conversations, and takes back what is left of it when its turn comes.

use std::collections::VecDeque;

use super::sequence::Sequence;
use crate::limits::MAX_RUNNING_SEQUENCES;
use crate::reuse::{Conversations, Idleness};
use crate::state::{FRAME_POSITIONS, FrameKind, State, StatePool};

/// Most answers end long before their limit, so a sequence may start if there is room for this many
/// more tokens in each. If they outgrow the room, the youngest waits again.
const LIKELY_GROWTH: usize = 64;
/// A sequence waits for another request to compute a prefix that they share, if it is this long.
pub(super) const PREFIX_WORTH_A_WAIT: usize = 16;

pub(crate) struct Queue {
    /// The oldest comes first.
    pub(super) running: Vec<Sequence>,
    pub(super) waiting: VecDeque<Sequence>,
    pub(super) conversations: Conversations,
    most_running: usize,
    /// Idle conversations give way before the states grow beyond this many cells.
    comfortable_cells: usize,
}

impl Queue {
    /// For passes of up to `most_rows`. With more than `comfortable_cells`, reads would slow down.
    pub fn new(conversations: Conversations, most_rows: usize, comfortable_cells: usize) -> Self {
        Self {
            running: Vec::with_capacity(MAX_RUNNING_SEQUENCES),
            waiting: VecDeque::new(),
            conversations,
            most_running: MAX_RUNNING_SEQUENCES.min(most_rows),
            comfortable_cells,
        }
    }

    /// Sets new limits, and gives up states until the rest fit in `most_cells`. An answer that loses
    /// its state computes it again when its turn comes.
    pub fn resize(
        &mut self,
        most_rows: usize,
        comfortable_cells: usize,
        most_cells: usize,
        pool: &mut StatePool,
    ) {
        (self.most_running, self.comfortable_cells) =
            (MAX_RUNNING_SEQUENCES.min(most_rows), comfortable_cells);
        self.retire(pool);
        while pool.used_cells() > comfortable_cells && self.conversations.shrink(pool) {}
        while pool.used_cells() > most_cells || self.running.len() > self.most_running {
            let is_short = pool.used_cells() > most_cells;
            if !(is_short && (self.conversations.shrink(pool) || self.forget_checkpoint(pool))) {
                assert!(self.pause_youngest(pool), "only states use cells");
            }
        }
    }

    pub fn add(&mut self, sequences: &mut Vec<Sequence>) {
        // With room for the running ones too, pausing one allocates nothing.
        self.waiting.reserve(sequences.len() + self.running.len());
        self.waiting.extend(sequences.drain(..));
    }

    /// Drops the sequences that are over, and sends back those whose reader is behind.
    pub fn retire(&mut self, pool: &mut StatePool) {
        self.waiting.retain(|sequence| !sequence.is_over());
        for index in (0..self.running.len()).rev() {
            if self.running[index].is_over() {
                let state = &mut self.running.remove(index).state;
                self.conversations.keep(state, Idleness::Finished, pool);
            } else if self.running[index].origin.outbox.is_paused() {
                self.pause(index, pool);
            }
        }
    }

    /// Starts waiting sequences for as long as there is room.
    pub(super) fn admit(&mut self, pool: &mut StatePool) {
        while self.running.len() < self.most_running
            && let Some(index) = self.next_in_line()
            && let Some(mut sequence) = self.waiting.remove(index)
        {
            if !(self.running.is_empty() || self.has_room_for(&sequence, pool)) {
                // The room that is being cleared for this sequence must not go to an earlier one.
                return self.waiting.push_front(sequence);
            }
            self.resume(&mut sequence, pool);
            self.running.push(sequence);
        }
    }

    /// Frees cells until `wanted(self, pool)` of them can be taken, at the cost of idle conversations.
    /// Returns whether that was enough.
    pub(super) fn free_cells(
        &mut self,
        pool: &mut StatePool,
        wanted: impl Fn(&[Sequence], &StatePool) -> usize,
    ) -> bool {
        loop {
            // Dropping an idle state can also spare a copy of a frame that it shared.
            let wanted = wanted(&self.running, pool);
            let is_comfortable =
                wanted == 0 || pool.used_cells() + wanted <= self.comfortable_cells;
            if is_comfortable || !self.conversations.shrink(pool) {
                return wanted <= pool.free_cells();
            }
        }
    }

    /// Gives up a checkpoint of the youngest running sequence that has one. Returns false if none has.
    pub(super) fn forget_checkpoint(&mut self, pool: &mut StatePool) -> bool {
        self.running.iter_mut().rev().any(|sequence| sequence.state.forget_checkpoint(pool))
    }

    /// Sends the youngest running sequence back to wait. Returns false if none is running.
    pub(super) fn pause_youngest(&mut self, pool: &mut StatePool) -> bool {
        self.running.len().checked_sub(1).map(|index| self.pause(index, pool)).is_some()
    }

    fn pause(&mut self, index: usize, pool: &mut StatePool) {
        let mut sequence = self.running.remove(index);
        self.conversations.keep(&mut sequence.state, Idleness::Paused, pool);
        self.waiting.push_front(sequence);
    }

    /// The first that could start. A job with nothing running goes before one that has, so that a
    /// large batch does not hold up a single request.
    fn next_in_line(&self) -> Option<usize> {
        let is_ready = |sequence: &Sequence| {
            !(sequence.origin.outbox.is_paused() || self.is_computing_prefix_of(sequence))
        };
        let is_unserved = |sequence: &Sequence| {
            !self.running.iter().any(|other| other.origin.has_job_of(&sequence.origin))
        };
        let unserved = self.waiting.iter().position(|next| is_unserved(next) && is_ready(next));
        unserved.or_else(|| self.waiting.iter().position(is_ready))
    }

    /// Whether a running sequence is about to compute tokens that `sequence` could then share.
    fn is_computing_prefix_of(&self, sequence: &Sequence) -> bool {
        self.running.iter().any(|other| {
            let is_sibling = other.origin.has_request_of(&sequence.origin);
            let least = if is_sibling { 1 } else { PREFIX_WORTH_A_WAIT };
            let end = other.state.length() + least;
            let wanted = &sequence.tokens[..sequence.next_scored()];
            // A request's other answers draw their first token from the logits of its first.
            is_sibling && other.awaits_first_token()
                || end <= wanted.len() && other.inputs().get(..end) == Some(&wanted[..end])
        })
    }

    /// Whether the pool could hold the running sequences and `newcomer`, once each has grown a little.
    fn has_room_for(&self, newcomer: &Sequence, pool: &StatePool) -> bool {
        let sequences = self.running.iter().chain([newcomer]);
        let unshared_cells = |(index, sequence): (usize, &Sequence)| {
            let shared_with = |older: &Sequence| match sequence.state.frames() {
                [] => {
                    older.state.common_prefix(sequence.inputs().iter().copied(), pool)
                        / FRAME_POSITIONS
                }
                frames => {
                    let whole = &frames[..sequence.state.length() / FRAME_POSITIONS];
                    whole.iter().zip(older.state.frames()).take_while(|(a, b)| a == b).count()
                }
            };
            let shared = self.running[..index].iter().map(shared_with).max().unwrap_or(0);
            let likely_length = (sequence.tokens.len() + LIKELY_GROWTH).min(sequence.limit - 1);
            let shared_cells = shared * pool.shape.frame_cells(FrameKind::Lasting);
            pool.shape.cells(likely_length).saturating_sub(shared_cells)
        };
        let needed: usize = sequences.enumerate().map(unshared_cells).sum();
        needed <= pool.used_cells() + pool.free_cells()
    }

    /// Gives `sequence` the longest prefix that any state has of it, idle or running.
    fn resume(&mut self, sequence: &mut Sequence, pool: &mut StatePool) {
        let usable = &sequence.tokens[..sequence.next_scored()];
        let common = |state: &State| state.common_prefix(usable.iter().copied(), pool);
        let reach = |state: &State| state.landing(common(state), pool);
        let running = self.running.iter().map(|other| &other.state);
        let states = running.clone().chain(self.conversations.states());
        sequence.known_length = states.map(common).max().unwrap_or(0);
        let running = running.map(|state| (state, reach(state))).max_by_key(|&(_, length)| length);
        let idle = self.conversations.find(reach);
        let idle = idle.filter(|found| running.is_none_or(|(_, length)| found.length >= length));
        if let Some(found) = idle {
            self.conversations.resume(found, &sequence.tokens, &mut sequence.state, pool);
        } else if let Some((other, length)) = running {
            sequence.state.fork_from(other, pool);
            sequence.state.rewind(length, pool);
        }
        if sequence.origin.is_first && !sequence.has_started {
            self.conversations.observe(&sequence.tokens[..sequence.prompt_length]);
        }
        (sequence.has_started, sequence.has_restored) = (true, false);
    }
}
