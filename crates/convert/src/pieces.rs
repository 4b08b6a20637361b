//! Work is cut into pieces of a bounded size, so that its memory does not grow with the model.

use std::ops::Range;

/// The most weights of one matrix that are handled at a time.
pub(crate) const PIECE_WEIGHTS: usize = 1 << 21;

/// `0..length` in parts of at most `step`.
pub(crate) fn ranges(length: usize, step: usize) -> impl Iterator<Item = Range<usize>> {
    (0..length).step_by(step).map(move |start| start..length.min(start + step))
}
