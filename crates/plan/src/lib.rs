//! PowerInfer-2's execution planner: from a model, a device and some limits to the fastest plan.
//!
//! - The facts. A [`Device`] is what `probe` measures. [`ModelCosts`] is what a model needs and
//!   does within some [`Limits`], by the engine's own sums.
//! - The cost model. `machine` and `traffic` say what each part of the work takes, and `cost` adds
//!   the parts up into a `formula` over the `choices` that a plan makes.
//! - The `solver`s minimize that formula: by a direct search, or as a [`Program`] that is handed to
//!   an external [`Optimizer`], which is Z3.
//! - [`Planner`] joins all that into a [`Plan`]. With a GPU, [`place`] first decides what goes there.
//! - A [`RunHistory`] corrects the device by the speeds that earlier plans have reached.

#![forbid(unsafe_code)]

mod choices;
mod correction;
mod cost;
mod device;
mod error;
mod formula;
mod limits;
mod machine;
mod model_costs;
mod placement;
mod plan;
mod planner;
mod probe;
mod record;
mod solver;
mod traffic;

pub use correction::RunHistory;
pub use device::{ClassName, CoreClass, CoreSet, Device, Gpu, Reads};
pub use error::{Error, Result};
pub use limits::{AllowedCores, Limits};
pub use machine::Turn;
pub use model_costs::{ModelCosts, ModelFacts};
pub use placement::{Ladder, Packer};
pub use plan::{Bottleneck, GpuPlacement, Plan, parse_kv};
pub use planner::{Planner, Speeds};
pub use probe::{Measurement, ProbeOptions, find_gpu, is_busy, measure, measure_gpu};
pub use record::Record;
pub use solver::{Floor, LinearExpression, Optimizer, Optimum, Program};

/// Seeded, so that a failure can be repeated.
#[cfg(test)]
fn property_config() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, failure_persistence: None, ..Default::default() }
}
