//! Guessing the next few tokens, so that one pass over the weights can yield several.
//!
//! A guess comes from the text so far, or from a small draft model. It is kept only if it is the
//! token that the model draws there anyway, so neither the guesses nor the timings that decide how
//! many to make can change an answer.

mod draft;
mod guesses;
mod lookup;
mod policy;
mod speculator;
#[cfg(test)]
mod tests;

pub(crate) use self::draft::Draft;
pub use self::draft::checked_draft;
pub(crate) use self::guesses::Guesses;
pub(crate) use self::speculator::{GuessLimits, Outcome, Speculator};
