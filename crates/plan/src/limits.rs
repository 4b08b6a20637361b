//! What the user asks of a plan.

use engine::{BundleReads, KvPrecision};

use crate::plan::GpuPlacement;

/// `None` leaves a value to the planner.
#[derive(Clone, Debug, Default)]
pub struct Limits {
    /// The ceiling in bytes. By default, what the system can spare.
    pub memory: Option<usize>,
    /// Bytes of the ceiling to leave to the caller, as far as the model can do without them.
    pub reserve: usize,
    /// The most tokens in one sequence. The default shrinks to fit.
    pub context: Option<usize>,
    /// The cores that the plan may use.
    pub cores: Option<AllowedCores>,
    /// The least decode speed, in tokens a second.
    pub min_speed: Option<f64>,
    /// The number of compute threads in both phases.
    pub threads: Option<usize>,
    /// How predicted neurons are read.
    pub bundle_reads: Option<BundleReads>,
    /// The precision of the KV cache.
    pub kv: KvPrecision,
    /// Whether the predictors are left unused.
    pub exact: bool,
    /// Whether to leave room for a trace.
    pub trace: bool,
    /// What the GPU takes over, which is decided before the rest of a plan.
    pub gpu: Option<GpuPlacement>,
}

/// Some of a device's cores.
#[derive(Clone, Debug)]
pub enum AllowedCores {
    /// So many of the fastest.
    Best(usize),
    /// The cores with these ids.
    Ids(Vec<usize>),
}

impl Limits {
    /// The most compute threads that a plan could choose, where `usable_cores` can run at once.
    pub(crate) fn most_threads(&self, usable_cores: usize) -> usize {
        let allowed = match &self.cores {
            None => usable_cores,
            Some(AllowedCores::Best(count)) => *count,
            Some(AllowedCores::Ids(ids)) => ids.len(),
        };
        self.threads.unwrap_or(usable_cores.min(allowed).min(64))
    }

    /// The allowed ones among `cores`, which are a device's with the fastest first.
    pub(crate) fn allowed(&self, mut cores: Vec<usize>) -> Vec<usize> {
        match &self.cores {
            None => {}
            Some(AllowedCores::Best(count)) => cores.truncate(*count),
            Some(AllowedCores::Ids(ids)) => cores.retain(|core| ids.contains(core)),
        }
        cores
    }
}
