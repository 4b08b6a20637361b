//! One sequence's state, and the few things that can happen to it.
//!
//! A pass is tentative: [`State::prepare`] makes room for its tokens, the pass writes beyond the
//! state's length, and only [`State::commit`] moves that length. So a rejected guess, Ctrl-C or a
//! failed read at any layer leaves the state as it was. No caller assumes that
//! [`State::rewind`] is exact, because a recurrence or a ring buffer cannot go back to everywhere.

use platform::Buffer;

use super::pool::{FrameId, KvPool};
use super::shape::FRAME_POSITIONS;
use crate::error::Result;

/// A state must be cleared before it is dropped, or the pool loses its frames.
pub(crate) struct State {
    /// The frames in the order of their positions. A pass may have prepared some beyond `length`.
    frames: Vec<FrameId>,
    length: usize,
    /// How many of the first tokens were computed with no shortcut, as a prompt is.
    exact_length: usize,
}

impl State {
    /// An empty state, which can grow to `most_tokens` without allocating.
    pub fn new(most_tokens: usize) -> Self {
        let frames = Vec::with_capacity(most_tokens.div_ceil(FRAME_POSITIONS));
        Self { frames, length: 0, exact_length: 0 }
    }

    /// The number of tokens that have been committed.
    pub fn length(&self) -> usize {
        self.length
    }

    /// How many of the first tokens any model with these weights would have computed alike.
    pub fn exact_length(&self) -> usize {
        self.exact_length
    }

    pub fn frames(&self) -> &[FrameId] {
        &self.frames
    }

    pub fn tokens(&self, pool: &KvPool) -> impl Iterator<Item = u32> {
        self.frames.iter().flat_map(|&frame| pool.tokens(frame)).copied().take(self.length)
    }

    /// How many of the first `tokens` the state has.
    pub fn common_prefix(&self, tokens: impl IntoIterator<Item = u32>, pool: &KvPool) -> usize {
        self.tokens(pool).zip(tokens).take_while(|(ours, theirs)| ours == theirs).count()
    }

    /// Becomes a copy of `source`. The two share their frames until one of them writes.
    pub fn fork_from(&mut self, source: &Self, pool: &mut KvPool) {
        self.clear(pool);
        self.frames.extend(&source.frames[..source.length.div_ceil(FRAME_POSITIONS)]);
        self.frames.iter().for_each(|&frame| pool.share(frame));
        (self.length, self.exact_length) = (source.length, source.exact_length);
    }

    /// Goes back to at most `length` tokens. [`Self::length`] then says where it has landed.
    pub fn rewind(&mut self, length: usize, pool: &mut KvPool) {
        self.length = self.length.min(length);
        self.exact_length = self.exact_length.min(length);
        let kept = self.length.div_ceil(FRAME_POSITIONS);
        self.frames.drain(kept..).for_each(|frame| pool.release(frame));
    }

    pub fn clear(&mut self, pool: &mut KvPool) {
        self.rewind(0, pool);
    }

    /// The free frames that [`Self::prepare`] needs for `count` more tokens.
    pub fn frames_wanted(&self, count: usize, pool: &KvPool) -> usize {
        let all = (self.length + count).div_ceil(FRAME_POSITIONS);
        all.saturating_sub(self.frames.len()) + usize::from(self.shared_tail(pool).is_some())
    }

    /// Makes room for a pass over `tokens`, in pages from `borrow`. It can be called again.
    pub fn prepare(
        &mut self,
        tokens: &[u32],
        pool: &mut KvPool,
        borrow: &mut dyn FnMut() -> Result<Buffer>,
    ) -> Result<()> {
        if let Some(shared) = self.shared_tail(pool) {
            let copy = pool.take(borrow)?;
            pool.copy(shared, copy);
            pool.release(shared);
            self.frames[self.length / FRAME_POSITIONS] = copy;
        }
        while self.frames.len() * FRAME_POSITIONS < self.length + tokens.len() {
            self.frames.push(pool.take(borrow)?);
        }
        for (position, &token) in (self.length..).zip(tokens) {
            let frame = self.frames[position / FRAME_POSITIONS];
            pool.tokens_mut(frame)[position % FRAME_POSITIONS] = token;
        }
        Ok(())
    }

    /// Keeps the first `count` tokens of the pass that has just ended, and drops the rest.
    pub fn commit(&mut self, count: usize, is_exact: bool, pool: &mut KvPool) {
        if is_exact && self.exact_length == self.length {
            self.exact_length += count;
        }
        self.length += count;
        self.rewind(self.length, pool);
    }

    /// The bytes of the `index`-th frame, in pieces. The frame must be full.
    pub fn save<'a>(&self, index: usize, pool: &'a KvPool) -> impl Iterator<Item = &'a [u8]> {
        assert!((index + 1) * FRAME_POSITIONS <= self.length);
        let frame = self.frames[index];
        (0..pool.shape.tiles_per_frame)
            .map(move |tile| bytemuck::cast_slice(pool.tile(frame, tile)))
    }

    /// Where the pieces from [`Self::save`] go, in place of a pass over a frame that was prepared.
    pub fn load<'a>(&self, pool: &'a mut KvPool) -> impl Iterator<Item = &'a mut [u8]> {
        assert!(self.length.is_multiple_of(FRAME_POSITIONS));
        let (frame, tiles) =
            (self.frames[self.length / FRAME_POSITIONS], pool.shape.tiles_per_frame);
        pool.tiles_mut(frame, 0..tiles).map(bytemuck::cast_slice_mut)
    }

    /// The frame that the next token goes into, if another state holds it too.
    fn shared_tail(&self, pool: &KvPool) -> Option<FrameId> {
        let tail = self.frames.get(self.length / FRAME_POSITIONS).copied();
        tail.filter(|&frame| pool.is_shared(frame))
    }
}

#[cfg(test)]
mod tests {
    use kernels::{KvTile, f16};
    use platform::Arena;
    use proptest::prelude::*;

    use super::*;
    use crate::error::Error;
    use crate::state::KvShape;

    /// Three tiles to a frame and two to a page, so that frames share pages.
    const SHAPE: KvShape = KvShape { tile: KvTile { head_dim: 16 }, tiles_per_frame: 3 };
    const PAGES: usize = 30;
    const CONTEXT: usize = 5 * FRAME_POSITIONS;

    /// Stands in for a pass: it writes each token into every tile, at the token's position.
    fn write(state: &State, tokens: &[u32], pool: &mut KvPool) {
        for (position, &token) in (state.length()..).zip(tokens) {
            for tile in pool.tiles_mut(state.frames()[position / FRAME_POSITIONS], 0..3) {
                tile[position % FRAME_POSITIONS] = f16::from_bits(token as u16);
            }
        }
    }

    fn read(state: &State, tile: usize, pool: &KvPool) -> Vec<u32> {
        let values = state.frames().iter().flat_map(|&id| &pool.tile(id, tile)[..FRAME_POSITIONS]);
        values.take(state.length()).map(|value| value.to_bits().into()).collect()
    }

    proptest! {
        #![proptest_config(crate::property_config())]

        #[test]
        fn states_that_share_frames_behave_as_separate_lists(
            events in prop::collection::vec((0..6u8, 0..4usize, 0..4usize, 0..150usize), 0..40),
        ) {
            let page_bytes = 2 * SHAPE.tile_bytes();
            let mut arena = Arena::new(PAGES * page_bytes, 64).unwrap();
            let mut free: Vec<_> = (0..PAGES).map(|_| arena.take(page_bytes)).collect();
            let pool = &mut KvPool::new(SHAPE, PAGES, page_bytes);
            let mut states = [(); 4].map(|()| State::new(CONTEXT));
            let mut lists = [const { Vec::<u32>::new() }; 4];
            for (serial, (event, this, other, count)) in (0..).zip(events) {
                match (event, states.get_disjoint_mut([this, other])) {
                    (0, Ok([state, source])) => {
                        state.fork_from(source, pool);
                        lists[this] = lists[other].clone();
                    }
                    (1, _) => {
                        states[this].rewind(count, pool);
                        lists[this].truncate(count);
                    }
                    _ => {
                        let state = &mut states[this];
                        let tokens = Vec::from_iter((200 * serial..).take(count.min(CONTEXT - state.length())));
                        let (used, wanted) = (pool.used_frames(), state.frames_wanted(tokens.len(), pool));
                        let mut pages_left = if event == 2 { other } else { PAGES };
                        let mut borrow = || {
                            pages_left = pages_left.checked_sub(1).ok_or(Error::Interrupted)?;
                            Ok(free.pop().unwrap())
                        };
                        if state.prepare(&tokens, pool, &mut borrow).is_ok() {
                            prop_assert_eq!(pool.used_frames(), used + wanted);
                            write(state, &tokens, pool);
                            // Event 3 is a pass that failed, and event 4 one with wrong guesses.
                            if event != 3 {
                                let kept = if event == 4 { tokens.len() / 2 } else { tokens.len() };
                                state.commit(kept, true, pool);
                                lists[this].extend(&tokens[..kept]);
                            }
                        }
                    }
                }
                pool.return_unused_pages(|page| free.push(page));
                for (state, list) in states.iter().zip(&lists) {
                    prop_assert_eq!(&Vec::from_iter(state.tokens(pool)), list);
                    prop_assert!((0..3).all(|tile| read(state, tile, pool) == *list));
                }
            }
            states.iter_mut().for_each(|state| state.clear(pool));
            pool.return_unused_pages(|page| free.push(page));
            prop_assert_eq!((pool.used_frames(), free.len()), (0, PAGES));
        }
    }
}
