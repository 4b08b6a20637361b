//! Continuous batching: deciding which sequences go into each pass, and drawing their tokens.
//!
//! A *job* is one call's work: the answers to some requests, or some scores. It has a [`Sequence`]
//! for each, and one [`Outbox`] through which its caller gets the results.

mod admission;
mod answer;
mod checkpoints;
mod outbox;
mod pace;
mod pass_plan;
mod restoring;
mod sequence;
mod stats;
mod step;

pub(crate) use self::admission::Queue;
pub(crate) use self::answer::{Answer, Rules};
pub(crate) use self::outbox::Outbox;
pub use self::outbox::{Cancellation, FinishReason, Step};
pub(crate) use self::pass_plan::PassPlan;
pub(crate) use self::sequence::{Goal, Origin, Sequence};
pub use self::stats::Stats;
pub(crate) use self::step::Scheduler;
pub use pace::{Pace, PaceMeter};
