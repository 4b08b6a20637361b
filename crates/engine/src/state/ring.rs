//! One sequence's KV cache in the layers with a sliding window.
//!
//! It is a ring buffer in steps of a frame: a frame goes back to the pool once no window covers it,
//! and its cells serve for a later one.

use std::ops::Range;

use platform::Buffer;

use super::pool::{FrameId, StatePool};
use super::shape::{FRAME_POSITIONS, FrameKind};
use crate::error::Result;

/// The frames by their place in the sequence. It stays empty in a model without a ring.
pub(super) struct Ring(pub Vec<Option<FrameId>>);

/// The frames that hold the window of the token at position `start`, and the positions from there
/// to `end`. There are none in a model without a ring.
pub(super) fn span(start: usize, end: usize, pool: &StatePool) -> Range<usize> {
    pool.shape.window.map_or(0..0, |window| {
        (start + 1).saturating_sub(window) / FRAME_POSITIONS..end.div_ceil(FRAME_POSITIONS)
    })
}

impl Ring {
    pub fn get(&self, index: usize) -> Option<FrameId> {
        self.0.get(index).copied().flatten()
    }

    /// How many of the frames in `span` it lacks.
    pub fn missing(&self, span: Range<usize>) -> usize {
        span.filter(|&index| self.get(index).is_none()).count()
    }

    /// Takes the frames in `span` that it lacks.
    pub fn fill(
        &mut self,
        span: Range<usize>,
        pool: &mut StatePool,
        borrow: &mut dyn FnMut() -> Result<Buffer>,
    ) -> Result<()> {
        self.0.resize(self.0.len().max(span.end), None);
        for place in self.0[span].iter_mut().filter(|place| place.is_none()) {
            *place = Some(pool.take(FrameKind::Ring, borrow)?);
        }
        Ok(())
    }

    /// Releases every frame that the sequence would not need to go on from any of `lengths`.
    pub fn keep_for(&mut self, lengths: impl Iterator<Item = usize> + Clone, pool: &mut StatePool) {
        for (index, place) in self.0.iter_mut().enumerate() {
            let is_needed = |length| span(length, length, pool).contains(&index);
            if let Some(frame) = place.take_if(|_| !lengths.clone().any(is_needed)) {
                pool.release(frame);
            }
        }
        self.0.truncate(self.0.iter().rposition(Option::is_some).map_or(0, |last| last + 1));
    }
}
