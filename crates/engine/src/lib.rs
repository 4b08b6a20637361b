//! Runs a `.pi2` model within a memory ceiling, reading from flash whatever does not fit.
//!
//! From the bottom up, and no file imports one above it:
//!
//! - [`format`] describes the file. `cache` decides which clusters stay in memory, `pipeline`
//!   fetches the rest, and `offload` holds what is on a GPU. `usage` learns which experts are chosen.
//! - `state` is what each sequence remembers. `ops` and `blocks` are the parts of a model, `weights`
//!   is a whole one, and `transformer` is the forward pass over a ragged batch. [`calibration`] runs
//!   the same layers for the converter.
//! - `scheduler` chooses each batch and draws from its logits, helped by `speculation` and `reuse`.
//! - [`memory`] sizes every part and divides the ceiling, and `loading` then allocates them.
//!   `resizing` moves the ceiling later. [`work`] tells the planner what a token costs.
//! - [`Model`] lets any number of threads share all that, and [`Generation`] hands out text.

#![forbid(unsafe_code)]

mod blocks;
mod cache;
pub mod calibration;
mod error;
pub mod format;
mod generation;
pub mod limits;
mod loading;
pub mod memory;
mod model;
mod nudges;
mod offload;
mod ops;
mod parsing;
mod pipeline;
mod readers;
mod resizing;
mod reuse;
mod sampling;
mod scheduler;
mod scratch;
mod speculation;
mod state;
pub mod text;
mod threads;
mod trace;
mod transformer;
mod turns;
mod usage;
mod waiting;
mod weights;
pub mod work;

pub use error::{Error, Interrupt, Result};
pub use generation::{Generation, Request};
pub use kernels::KvPrecision;
pub use loading::{LoadOptions, Mode};
pub use model::Model;
pub use nudges::{Bias, Nudges};
pub use offload::Offload;
pub use ops::Recall;
pub use pipeline::BundleReads;
pub use resizing::Automatic;
pub use reuse::PromptCacheOptions;
pub use sampling::{Likelihood, Sampling};
pub use scheduler::{Cancellation, FinishReason, Pace, PaceMeter, Stats, Step};
pub use text::{Form, Guide, ValueForm};
pub use usage::ExpertUsage;
pub use waiting::patiently;

/// Seeded, so that a failure can be repeated.
#[cfg(test)]
fn property_config() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
