//! Runs a `.pi2` model within a memory ceiling, reading from flash whatever does not fit.
//!
//! From the bottom up: [`format`] describes the file; `weights` holds the fixed segment; `cache`
//! decides which clusters stay in memory and `pipeline` fetches the rest; `offload` holds what is
//! on a GPU; `forward` is the transformer; `runner` adds prefix reuse, [`Model`] sampling and
//! `speculation`, and [`Generation`] text. [`planning`] measures a model and a device, and divides
//! the memory.

#![forbid(unsafe_code)]

mod cache;
mod decoding;
mod error;
pub mod format;
mod forward;
mod generation;
mod kv;
pub mod limits;
mod loading;
mod model;
mod offload;
mod pipeline;
pub mod planning;
mod runner;
mod sampling;
mod sequence;
mod speculation;
pub mod text;
mod trace;
mod waiting;
mod weights;

pub use error::{Error, Interrupt, Result};
pub use forward::Recall;
pub use generation::{FinishReason, Generation, Request, Stats, Step};
pub use loading::{LoadOptions, Mode};
pub use model::Model;
pub use offload::Offload;
pub use pipeline::BundleReads;
pub use sampling::{Likelihood, Sampling};
pub use waiting::patiently;

/// Seeded, so that a failure can be repeated.
#[cfg(test)]
fn property_config() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
