//! The states of idle conversations, kept so that a later turn need not compute them again.
//!
//! Their pages could hold weights instead. So while other work runs, an idle state pays *rent*: the
//! flash reads that its pages would have saved. It is evicted once that exceeds what it is likely to
//! save, which is the rule for renting skis, and costs at most twice what foresight would.

use super::odds::ReturnOdds;
use crate::format::{Header, Part};
use crate::state::{FRAME_POSITIONS, State, StatePool};

/// The most idle states.
const CAPACITY: usize = 64;
/// Prefill computes about this many tokens while flash delivers the weights of one.
const TOKENS_PER_READ: f32 = 16.0;
/// A wait for the first token is felt more than the same time spread over other answers.
const WAIT_WEIGHT: f32 = 2.0;
/// When states are ranked, none has a lower chance than this, so that they can still be told apart.
const LEAST_CHANCE: f32 = 0.05;

/// Why a state is not running.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Idleness {
    /// The answer has ended, and a next turn may or may not come.
    Finished,
    /// The answer will go on, once its reader catches up or there is room.
    Paused,
}

struct Idle {
    state: State,
    idleness: Idleness,
    /// How many times each of the state's bytes would have saved a byte of reading.
    rent: f32,
    /// How many states have been kept since this one was.
    age: u32,
}

impl Idle {
    /// The chance that the state is wanted again, given that of a finished conversation.
    fn chance(&self, odds: &ReturnOdds) -> f32 {
        if self.idleness == Idleness::Paused { 1.0 } else { odds.chance() }
    }
}

/// The idle state that shares most with a prompt.
#[derive(Clone, Copy)]
pub(crate) struct Match {
    index: usize,
    pub length: usize,
}

pub(crate) struct Conversations {
    idle: Vec<Idle>,
    /// Empty states, to swap for those that are kept.
    spare: Vec<State>,
    odds: ReturnOdds,
    /// What computing a prompt's token again would cost, in bytes of reading.
    token_worth: f32,
}

impl Conversations {
    pub fn new(header: &Header, context: usize) -> Self {
        let attention = (0..header.layers.len()).flat_map(|i| header.matrices(Part::Attention(i)));
        let attention_bytes: f32 = attention.map(|matrix| matrix.data.bytes as f32).sum();
        let ffn_bytes = header.experts().flat_map(|expert| {
            expert.all_clusters().map(|cluster| expert.usage * cluster.data.bytes as f32)
        });
        Self {
            idle: Vec::with_capacity(CAPACITY),
            spare: (0..CAPACITY).map(|_| State::new(context)).collect(),
            odds: ReturnOdds::new(),
            token_worth: WAIT_WEIGHT * (attention_bytes + ffn_bytes.sum::<f32>()) / TOKENS_PER_READ,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.idle.is_empty()
    }

    /// Learns from a new request's prompt how often conversations go on.
    pub fn observe(&mut self, prompt: &[u32]) {
        self.odds.observe(prompt);
    }

    /// Takes over `state`, and leaves an empty one in its place.
    pub fn keep(&mut self, state: &mut State, mut idleness: Idleness, pool: &mut StatePool) {
        state.rewind(state.length(), pool);
        if state.length() == 0 {
            return;
        }
        // Of two states of which one begins the other, the longer serves for both if it can go back.
        for index in (0..self.idle.len()).rev() {
            let other = &mut self.idle[index];
            let common = other.state.common_prefix(state.tokens(pool), pool);
            let serves_both = |own: &State| own.landing(common, pool) == common;
            if common == state.length().min(other.state.length())
                && serves_both(state)
                && serves_both(&other.state)
            {
                if other.state.length() > state.length() {
                    std::mem::swap(state, &mut other.state);
                }
                idleness =
                    if other.idleness == Idleness::Paused { other.idleness } else { idleness };
                self.evict(index, pool);
            }
        }
        if self.spare.is_empty()
            && let Some(index) = self.least_worthy(pool)
        {
            self.evict(index, pool);
        }
        self.idle.iter_mut().for_each(|idle| idle.age = idle.age.saturating_add(1));
        let empty = self.spare.pop().expect("there is room");
        self.idle.push(Idle {
            state: std::mem::replace(state, empty),
            idleness,
            rent: 0.0,
            age: 0,
        });
    }

    pub fn states(&self) -> impl Iterator<Item = &State> {
        self.idle.iter().map(|idle| &idle.state)
    }

    /// The state of which a prompt can `reach` the most tokens.
    pub fn find(&self, reach: impl Fn(&State) -> usize) -> Option<Match> {
        let reached = |(index, state)| Match { index, length: reach(state) };
        self.states().enumerate().map(reached).max_by_key(|found| found.length)
    }

    /// Starts `state` from what was `found` for `tokens`. An idle state that those cover whole is not
    /// kept beside it.
    pub fn resume(
        &mut self,
        found: Match,
        tokens: &[u32],
        state: &mut State,
        pool: &mut StatePool,
    ) {
        state.fork_from(&self.idle[found.index].state, pool);
        if state.common_prefix(tokens.iter().copied(), pool) == state.length() {
            self.evict(found.index, pool);
        }
        state.rewind(found.length, pool);
    }

    /// Takes the state that is worth least back by a frame, or to a checkpoint. Returns false if none
    /// is idle.
    pub fn shrink(&mut self, pool: &mut StatePool) -> bool {
        let Some(index) = self.least_worthy(pool) else { return false };
        let state = &mut self.idle[index].state;
        let whole_frames = (state.length() - 1) / FRAME_POSITIONS * FRAME_POSITIONS;
        let checkpoint = state.checkpoints().rfind(|&length| length < state.length());
        state.rewind(whole_frames.max(checkpoint.unwrap_or(0)), pool);
        if state.length() == 0 {
            self.evict(index, pool);
        }
        true
    }

    /// Charges for a pass in which one more page of weights would have been used `uses` times.
    pub fn charge_rent(&mut self, uses: f32, pool: &mut StatePool) {
        for index in (0..self.idle.len()).rev() {
            let idle = &mut self.idle[index];
            idle.rent += uses;
            let worth = idle.chance(&self.odds) * self.token_worth * idle.state.length() as f32;
            if idle.rent * (idle.state.cells(pool) * pool.shape.cell_bytes) as f32 > worth {
                self.evict(index, pool);
            }
        }
    }

    pub fn clear(&mut self, pool: &mut StatePool) {
        (0..self.idle.len()).rev().for_each(|index| self.evict(index, pool));
    }

    /// The state that is likely to save the fewest tokens for each of its cells. A few tokens take
    /// a whole frame, and a state's chance is taken to fall with its age.
    fn least_worthy(&self, pool: &StatePool) -> Option<usize> {
        let worth = |index: usize| {
            let idle @ Idle { state, age, .. } = &self.idle[index];
            let tokens_per_cell = state.length() as f32 / state.cells(pool) as f32;
            idle.chance(&self.odds).max(LEAST_CHANCE) * tokens_per_cell / (*age as f32 + 1.0)
        };
        (0..self.idle.len()).min_by(|&a, &b| worth(a).total_cmp(&worth(b)))
    }

    fn evict(&mut self, index: usize, pool: &mut StatePool) {
        let mut state = self.idle.remove(index).state;
        state.clear(pool);
        self.spare.push(state);
    }
}
