//! What a model remembers of a sequence.
//!
//! A [`State`] is one sequence's memory of the tokens so far. It lives in frames of a [`KvPool`],
//! which states with a common prefix share, and whose pages are borrowed from the cached weights.

mod pool;
mod sequence_state;
mod shape;

pub(crate) use self::pool::{FrameId, KvPool};
pub(crate) use self::sequence_state::State;
pub(crate) use self::shape::{FRAME_POSITIONS, KvShape};
