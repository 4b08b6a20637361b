//! One sequence's state, and the few things that can happen to it.
//!
//! A pass is tentative: [`State::prepare`] makes room for its tokens, the pass writes beyond the
//! state's length and into new snapshots, and only [`State::commit`] moves that length. So a rejected
//! guess, Ctrl-C or a failed read at any layer leaves the state as it was.
//!
//! A recurrence or a ring cannot go back to everywhere. Such a state keeps a few *checkpoints*, and
//! [`State::rewind`] may land on one that is earlier than was asked.

use platform::Buffer;

use super::pool::{FrameId, StatePool};
use super::ring::{self, Ring};
use super::shape::{FRAME_POSITIONS, FrameKind};
use crate::error::Result;

/// The most checkpoints that a state has, and the most that it awaits.
pub(crate) const MAX_CHECKPOINTS: usize = 4;

/// A length that a state can go on from. The state's ring keeps that length's window.
#[derive(Clone, Copy)]
pub(crate) struct Checkpoint {
    pub length: usize,
    /// `None` in a model without a recurrence.
    pub snapshot: Option<FrameId>,
}

/// A part of a state that is saved as one file.
#[derive(Clone, Copy)]
pub(crate) enum Piece {
    /// The lasting frame with this index.
    Frame(usize),
    /// The snapshot and the window of the checkpoint at this length, which is whole frames.
    Checkpoint(usize),
}

/// A state must be cleared before it is dropped, or the pool loses its frames.
pub(crate) struct State {
    /// The lasting frames in the order of their positions. A pass may have some beyond `length`.
    frames: Vec<FrameId>,
    ring: Ring,
    /// The recurrences after `length` tokens. `None` if there are no recurrences, or no tokens.
    snapshot: Option<FrameId>,
    /// In rising order.
    checkpoints: Vec<Checkpoint>,
    /// The lengths beyond `length` that are to get a checkpoint, in rising order.
    awaited: Vec<usize>,
    /// Where the prepared pass stops to write a snapshot: at awaited lengths, and at its end.
    stops: Vec<Checkpoint>,
    length: usize,
    /// How many of the first tokens were computed with no shortcut, as a prompt is.
    exact_length: usize,
}

impl State {
    /// An empty state, which can grow to `most_tokens` without allocating.
    pub fn new(most_tokens: usize) -> Self {
        let frames = most_tokens.div_ceil(FRAME_POSITIONS);
        Self {
            frames: Vec::with_capacity(frames),
            ring: Ring(Vec::with_capacity(frames)),
            snapshot: None,
            checkpoints: Vec::with_capacity(MAX_CHECKPOINTS),
            awaited: Vec::with_capacity(MAX_CHECKPOINTS),
            stops: Vec::with_capacity(MAX_CHECKPOINTS + 1),
            length: 0,
            exact_length: 0,
        }
    }

    /// The number of tokens that have been committed.
    pub fn length(&self) -> usize {
        self.length
    }

    /// How many of the first tokens any model with these weights would have computed alike.
    pub fn exact_length(&self) -> usize {
        self.exact_length
    }

    /// The lasting frames.
    pub fn frames(&self) -> &[FrameId] {
        &self.frames
    }

    /// The frames of the ring, by their place in the sequence.
    pub fn ring_frames(&self) -> &[Option<FrameId>] {
        &self.ring.0
    }

    /// The snapshot that the prepared pass starts from.
    pub fn snapshot(&self) -> Option<FrameId> {
        self.snapshot
    }

    /// Where the prepared pass writes snapshots, in rising order. The last is at its end.
    pub fn stops(&self) -> &[Checkpoint] {
        &self.stops
    }

    /// The lengths of the checkpoints, in rising order.
    pub fn checkpoints(&self) -> impl DoubleEndedIterator<Item = usize> + Clone {
        self.checkpoints.iter().map(|checkpoint| checkpoint.length)
    }

    /// The cells that it holds between passes, whether or not another state holds them too.
    pub fn cells(&self, pool: &StatePool) -> usize {
        let earlier = self.checkpoints().filter(|&length| length < self.length).count();
        self.frames.len() * pool.shape.frame_cells(FrameKind::Lasting)
            + self.ring.0.iter().flatten().count() * pool.shape.frame_cells(FrameKind::Ring)
            + (earlier + 1) * pool.shape.frame_cells(FrameKind::Snapshot)
    }

    pub fn tokens(&self, pool: &StatePool) -> impl Iterator<Item = u32> {
        self.frames.iter().flat_map(|&frame| pool.tokens(frame)).copied().take(self.length)
    }

    /// How many of the first `tokens` the state has.
    pub fn common_prefix(&self, tokens: impl IntoIterator<Item = u32>, pool: &StatePool) -> usize {
        self.tokens(pool).zip(tokens).take_while(|(ours, theirs)| ours == theirs).count()
    }

    /// Becomes a copy of `source`. The two share their frames until one of them writes.
    pub fn fork_from(&mut self, source: &Self, pool: &mut StatePool) {
        self.clear(pool);
        let frames = source.length.div_ceil(FRAME_POSITIONS);
        self.frames.extend(source.frames[..frames].iter().map(|&frame| pool.share(frame)));
        let mut share = |frame: Option<FrameId>| frame.map(|frame| pool.share(frame));
        self.ring.0.extend(source.ring.0.iter().take(frames).map(|&frame| share(frame)));
        self.snapshot = share(source.snapshot);
        let copy = |own: &Checkpoint| Checkpoint { snapshot: share(own.snapshot), ..*own };
        self.checkpoints.extend(source.checkpoints.iter().map(copy));
        (self.length, self.exact_length) = (source.length, source.exact_length);
    }

    /// The length that [`Self::rewind`] to `length` would land on.
    pub fn landing(&self, length: usize, pool: &StatePool) -> usize {
        let has_window = self.ring.missing(ring::span(length, length, pool)) == 0;
        match () {
            () if length >= self.length => self.length,
            () if has_window && !pool.shape.is_recurrent() => length,
            () => self.checkpoints().rfind(|&kept| kept <= length).unwrap_or(0),
        }
    }

    /// Goes back to at most `length` tokens. [`Self::length`] then says where it has landed.
    pub fn rewind(&mut self, length: usize, pool: &mut StatePool) {
        let landing = self.landing(length, pool);
        while let Some(later) = self.checkpoints.pop_if(|last| last.length > landing) {
            release(later.snapshot, pool);
        }
        if landing < self.length {
            let snapshot = self.checkpoints.last().and_then(|last| last.snapshot);
            let snapshot = snapshot.map(|snapshot| pool.share(snapshot));
            release(std::mem::replace(&mut self.snapshot, snapshot), pool);
        }
        (self.length, self.exact_length) = (landing, self.exact_length.min(landing));
        self.awaited.clear();
        self.release_unneeded(pool);
    }

    pub fn clear(&mut self, pool: &mut StatePool) {
        self.rewind(0, pool);
    }

    /// Asks for a checkpoint at `length`, unless the state is beyond that or awaits too many already.
    pub fn await_checkpoint(&mut self, length: usize, pool: &mut StatePool) {
        if pool.shape.rewinds_freely() || length < self.length.max(1) {
            return;
        }
        if length == self.length {
            self.add_checkpoint(Checkpoint { length, snapshot: self.snapshot }, pool);
        } else if let Err(place) = self.awaited.binary_search(&length)
            && self.awaited.len() < MAX_CHECKPOINTS
        {
            self.awaited.insert(place, length);
        }
    }

    /// Gives up the earliest checkpoint that it has or awaits. Returns false if there is none.
    pub fn forget_checkpoint(&mut self, pool: &mut StatePool) -> bool {
        match (self.checkpoints.is_empty(), self.awaited.is_empty()) {
            (true, true) => return false,
            (true, false) => _ = self.awaited.remove(0),
            (false, _) => release(self.checkpoints.remove(0).snapshot, pool),
        }
        self.release_unneeded(pool);
        true
    }

    /// The free cells that [`Self::prepare`] needs for `count` more tokens.
    pub fn cells_wanted(&self, count: usize, pool: &StatePool) -> usize {
        let (end, tail) = (self.length + count, self.length / FRAME_POSITIONS);
        let copies = |frame: Option<FrameId>| usize::from(frame.is_some_and(|f| pool.is_shared(f)));
        let lasting = end.div_ceil(FRAME_POSITIONS).saturating_sub(self.frames.len())
            + copies(self.frames.get(tail).copied());
        let ring =
            self.ring.missing(ring::span(self.length, end, pool)) + copies(self.ring.get(tail));
        let stops = 1 + self.awaited.partition_point(|&awaited| awaited < end);
        lasting * pool.shape.frame_cells(FrameKind::Lasting)
            + ring * pool.shape.frame_cells(FrameKind::Ring)
            + stops.saturating_sub(self.stops.len()) * pool.shape.frame_cells(FrameKind::Snapshot)
    }

    /// Makes room for a pass over `tokens`, in pages from `borrow`. It can be called again.
    pub fn prepare(
        &mut self,
        tokens: &[u32],
        pool: &mut StatePool,
        borrow: &mut dyn FnMut() -> Result<Buffer>,
    ) -> Result<()> {
        self.prepare_from(self.length, tokens, pool, borrow)
    }

    /// Makes room in an empty state for the pieces of `tokens`, which are loaded in place of a pass.
    pub fn prepare_to_load(
        &mut self,
        tokens: &[u32],
        pool: &mut StatePool,
        borrow: &mut dyn FnMut() -> Result<Buffer>,
    ) -> Result<()> {
        assert_eq!(self.length, 0);
        self.await_checkpoint(tokens.len(), pool);
        self.prepare_from(tokens.len(), tokens, pool, borrow)
    }

    /// `first_computed` is the first position that needs its window in the ring.
    fn prepare_from(
        &mut self,
        first_computed: usize,
        tokens: &[u32],
        pool: &mut StatePool,
        borrow: &mut dyn FnMut() -> Result<Buffer>,
    ) -> Result<()> {
        let (end, tail) = (self.length + tokens.len(), self.length / FRAME_POSITIONS);
        self.stops.drain(..).for_each(|stop| release(stop.snapshot, pool));
        let tails =
            self.ring.0.get_mut(tail).into_iter().flatten().chain(self.frames.get_mut(tail));
        tails.into_iter().try_for_each(|frame| pool.unshare(frame, borrow))?;
        while self.frames.len() * FRAME_POSITIONS < end {
            self.frames.push(pool.take(FrameKind::Lasting, borrow)?);
        }
        self.ring.fill(ring::span(first_computed, end, pool), pool, borrow)?;
        for &length in self.awaited.iter().take_while(|&&awaited| awaited < end).chain([&end]) {
            let snapshot =
                pool.shape.is_recurrent().then(|| pool.take(FrameKind::Snapshot, borrow));
            self.stops.push(Checkpoint { length, snapshot: snapshot.transpose()? });
        }
        for (position, &token) in (self.length..).zip(tokens) {
            let frame = self.frames[position / FRAME_POSITIONS];
            pool.tokens_mut(frame)[position % FRAME_POSITIONS] = token;
        }
        Ok(())
    }

    /// Keeps the first `count` tokens of the pass that has just ended, and drops the rest. If any are
    /// dropped, the pass must have had one stop, whose snapshot has been written again without them.
    pub fn commit(&mut self, count: usize, is_exact: bool, pool: &mut StatePool) {
        if is_exact && self.exact_length == self.length {
            self.exact_length += count;
        }
        self.length += count;
        let last = self.stops.last_mut().expect("a pass was prepared");
        last.length = self.length;
        let snapshot = last.snapshot.map(|snapshot| pool.share(snapshot));
        release(std::mem::replace(&mut self.snapshot, snapshot), pool);
        for index in 0..self.stops.len() {
            if self.awaited.contains(&self.stops[index].length) {
                self.add_checkpoint(self.stops[index], pool);
            }
        }
        self.awaited.retain(|&awaited| awaited > self.length);
        self.release_unneeded(pool);
    }

    /// The frames that make up a `piece`, in the order in which they are saved. While the state is
    /// prepared to load, they are the frames to fill.
    pub fn frames_of(&self, piece: Piece, pool: &StatePool) -> Vec<FrameId> {
        match piece {
            Piece::Frame(index) => vec![self.frames[index]],
            Piece::Checkpoint(length) => {
                let mut kept = self.checkpoints.iter().chain(&self.stops);
                let snapshot = kept.find(|own| own.length == length).and_then(|own| own.snapshot);
                let window = ring::span(length, length, pool).map(|index| self.ring.get(index));
                window.chain([snapshot]).flatten().collect()
            }
        }
    }

    /// Adds a checkpoint after the others. To make room, the one that saves the fewest tokens goes.
    /// One from the same pass stays, because the prompt cache has not seen it yet.
    fn add_checkpoint(&mut self, checkpoint: Checkpoint, pool: &mut StatePool) {
        if self.checkpoints().next_back() == Some(checkpoint.length) {
            return;
        }
        if self.checkpoints.len() == MAX_CHECKPOINTS {
            let before =
                |index: usize| self.checkpoints[..index].last().map_or(0, |own| own.length);
            let saving = |&index: &usize| self.checkpoints[index].length - before(index);
            let is_old = |&index: &usize| !self.awaited.contains(&self.checkpoints[index].length);
            let least = (0..MAX_CHECKPOINTS).filter(is_old).min_by_key(saving).unwrap_or(0);
            release(self.checkpoints.remove(least).snapshot, pool);
        }
        checkpoint.snapshot.inspect(|&snapshot| _ = pool.share(snapshot));
        self.checkpoints.push(checkpoint);
    }

    /// Releases what a pass was prepared with beyond the length, and the ring's frames before it.
    fn release_unneeded(&mut self, pool: &mut StatePool) {
        self.stops.drain(..).for_each(|stop| release(stop.snapshot, pool));
        let kept = self.length.div_ceil(FRAME_POSITIONS);
        self.frames.drain(kept..).for_each(|frame| pool.release(frame));
        let checkpoints = self.checkpoints.iter().map(|checkpoint| checkpoint.length);
        self.ring.keep_for(checkpoints.chain([self.length]), pool);
    }
}

impl Piece {
    /// The size of the piece's frames.
    pub fn bytes(self, pool: &StatePool) -> usize {
        let cells = |kind| pool.shape.frame_cells(kind);
        pool.shape.cell_bytes
            * match self {
                Self::Frame(_) => cells(FrameKind::Lasting),
                Self::Checkpoint(length) => {
                    let window = ring::span(length, length, pool).len();
                    window * cells(FrameKind::Ring) + cells(FrameKind::Snapshot)
                }
            }
    }
}

fn release(snapshot: Option<FrameId>, pool: &mut StatePool) {
    snapshot.inspect(|&snapshot| pool.release(snapshot));
}
