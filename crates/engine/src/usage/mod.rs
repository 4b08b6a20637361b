//! Which experts a mixture's tokens choose: counted while it runs, and remembered for the next load.
//!
//! The router adds to [`ChoiceCounts`]. Now and then a [`UsageRecorder`] moves them into the history
//! in a small file. At a load, [`ExpertUsage`] blends that history with the header's figures, for the
//! cache and the planner. No logit that the CPU computes depends on any of it.

mod counts;
mod expert_usage;
mod file;
mod history;
mod recorder;

pub(crate) use counts::ChoiceCounts;
pub use expert_usage::ExpertUsage;
pub(crate) use recorder::UsageRecorder;
