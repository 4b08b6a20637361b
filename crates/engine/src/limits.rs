//! Limits that several parts of the engine share, and the check of an argument against its own.

use crate::error::{Error, Result};

/// The most tokens that decode takes together, and whose logits come from one sweep of the head.
pub const MAX_DECODE_ROWS: usize = 8;

/// The most sequences in one pass. Any more wait for their turn.
pub const MAX_RUNNING_SEQUENCES: usize = 32;

/// Refuses the argument called `name` unless its `value` is from `least` to `most`.
pub fn within(name: &str, value: usize, least: usize, most: usize) -> Result<()> {
    let complaint = || format!("`{name}` is {value}, but must be from {least} to {most}");
    (least..=most).contains(&value).then_some(()).ok_or_else(|| Error::Argument(complaint()))
}
