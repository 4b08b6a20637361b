//! What a model remembers of a sequence.
//!
//! A [`State`] is one sequence's memory of the tokens so far. It lives in frames of a [`StatePool`],
//! which states with a common prefix share, and whose pages are borrowed from the cached weights.

mod pool;
mod ring;
mod sequence_state;
mod shape;
#[cfg(test)]
mod tests;

pub(crate) use self::pool::{FrameId, StatePool};
pub(crate) use self::sequence_state::{Checkpoint, MAX_CHECKPOINTS, Piece, State};
pub(crate) use self::shape::{CONVOLUTION_STRIP, FRAME_POSITIONS, FrameKind, StateShape, Tiles};
