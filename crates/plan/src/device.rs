//! A device's profile: what its cores, memory, disk and GPU can do. All rates are per second.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::error::{Result, require};
use crate::record::Record;

const MOST_CORES: usize = 1024;
/// Each set is an option for the number of threads, and a choice has at most 64 options.
const MOST_SETS: usize = 32;

/// What a device can do.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Device {
    /// A plan is loaded only on a device of this name.
    pub name: String,
    /// `measured`, or where else the figures are from.
    pub origin: String,
    /// The bytes that a model could have had when the device was measured.
    pub memory: usize,
    /// The instruction set that was measured.
    pub kernels: String,
    /// The way of reading that was measured.
    pub reader: String,
    /// The kinds of core, the fastest first.
    pub classes: Vec<CoreClass>,
    /// Teams of growing size, from one thread up.
    pub sets: Vec<CoreSet>,
    /// The share of its speed that the disk loses while every core computes.
    pub contention: f64,
    /// A GPU is measured only for a plan that may use it.
    pub gpu: Option<Gpu>,
}

/// A kind of core.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ClassName {
    /// The fastest cores, or all if they are alike.
    Big,
    /// Neither the fastest nor the slowest.
    Middle,
    /// The slowest cores.
    Little,
    /// The second hardware thread of a core (SMT).
    Sibling,
}

/// One core of a kind, working alone.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CoreClass {
    /// The kind.
    pub name: ClassName,
    /// The ids of the cores of this kind.
    pub cores: Vec<usize>,
    /// Multiply-adds of weights in the cache, with one input.
    pub gemv: f64,
    /// Multiply-adds of weights in the cache, with many inputs.
    pub gemm: f64,
    /// Multiply-adds in attention.
    pub attention: f64,
    /// Bytes of matrices from memory.
    pub stream: f64,
    /// Bytes of scattered rows from memory.
    pub rows: f64,
    /// Bytes in the cache that are checksummed.
    pub checksum: f64,
    /// Reads of growing sizes, with this core issuing them.
    pub reads: Vec<Reads>,
}

/// Random reads of one size.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Reads {
    /// The size of each read.
    pub bytes: usize,
    /// Bytes a second, with a full queue.
    pub bandwidth: f64,
    /// The compute that the issuing core loses to each read.
    pub cpu_seconds: f64,
    /// What one read takes on an idle disk.
    pub latency_seconds: f64,
}

/// The best few cores, working together in phases as long as the engine's.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CoreSet {
    /// The number of cores.
    pub threads: usize,
    /// Multiply-adds with many inputs.
    pub gemm: f64,
    /// Bytes of matrices from memory.
    pub stream: f64,
    /// What a parallel phase adds: starting its streams, and waiting for its last task.
    pub phase_seconds: f64,
}

/// What a GPU can do. The rates leave out the synchronization.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Gpu {
    /// The adapter's name.
    pub name: String,
    /// Whether it has memory of its own, and is a real GPU.
    pub kind: gpu::Kind,
    /// Bytes of dense clusters, for one token.
    pub stream: f64,
    /// Bytes of bundles, of which a quarter are picked.
    pub rows: f64,
    /// Multiply-adds in a batch.
    pub gemm: f64,
    /// Submitting next to no work, and reading its result.
    pub sync_seconds: f64,
}

/// What some cores do together. The fields are those of [`CoreClass`] and [`CoreSet`].
pub(crate) struct Rates {
    pub threads: usize,
    pub gemv: f64,
    pub gemm: f64,
    pub attention: f64,
    pub stream: f64,
    pub rows: f64,
    pub checksum: f64,
    pub phase_seconds: f64,
}

impl ClassName {
    /// The name as a profile spells it.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Big => "big",
            Self::Middle => "middle",
            Self::Little => "little",
            Self::Sibling => "sibling",
        }
    }
}

impl Reads {
    /// The disk's time for each read, with a full queue.
    pub(crate) fn seconds(&self) -> f64 {
        self.bytes as f64 / self.bandwidth
    }
}

impl CoreClass {
    /// Reads of any `size`. Between the measured sizes, and beyond them, times are linear.
    pub(crate) fn read(&self, size: f64) -> Reads {
        let smaller = self.reads.partition_point(|reads| (reads.bytes as f64) < size);
        let (below, bytes) = (&self.reads[smaller.saturating_sub(1)], size.round_ties_even());
        let Some(above) = self.reads.get(smaller) else {
            let scale = size / below.bytes as f64;
            return Reads {
                bytes: bytes as usize,
                bandwidth: below.bandwidth,
                cpu_seconds: scale * below.cpu_seconds,
                latency_seconds: below.latency_seconds + (scale - 1.0) * below.seconds(),
            };
        };
        let along = (size - below.bytes as f64) / (above.bytes - below.bytes).max(1) as f64;
        let between = |time: fn(&Reads) -> f64| (1.0 - along) * time(below) + along * time(above);
        Reads {
            bytes: bytes as usize,
            bandwidth: bytes / between(Reads::seconds),
            cpu_seconds: between(|reads| reads.cpu_seconds),
            latency_seconds: between(|reads| reads.latency_seconds),
        }
    }

    fn validate(&self) -> Result<()> {
        let name = self.name.as_str();
        require(!self.cores.is_empty(), format!("the {name} class has no cores"))?;
        let rates = [self.gemv, self.gemm, self.attention, self.stream, self.rows, self.checksum];
        let mut rates = rates.into_iter().chain(self.reads.iter().map(|reads| reads.bandwidth));
        require(
            rates.all(|rate| rate >= 1.0),
            format!("the {name} class has a rate under 1 a second"),
        )?;
        require(
            self.reads.first().is_some_and(|reads| reads.bytes > 0)
                && self.reads.is_sorted_by(|a, b| a.bytes < b.bytes),
            format!("the {name} class needs `reads` of increasing sizes"),
        )
    }
}

impl Device {
    /// The ids of all cores, the fastest first.
    pub fn cores(&self) -> Vec<usize> {
        self.classes.iter().flat_map(|class| &class.cores).copied().collect()
    }

    /// The size of the largest team that was measured.
    pub fn most_threads(&self) -> usize {
        self.sets[self.sets.len() - 1].threads
    }

    /// The class of a core. One that the profile lacks counts among the slowest.
    pub fn class_of(&self, core: usize) -> &CoreClass {
        let class = self.classes.iter().find(|class| class.cores.contains(&core));
        class.unwrap_or(&self.classes[self.classes.len() - 1])
    }

    /// Any team of `cores` keeps the share of its cores' sum that the best team of its size does.
    pub(crate) fn rates(&self, cores: &[usize]) -> Rates {
        let sum = |cores: &[usize], rate: fn(&CoreClass) -> f64| -> f64 {
            cores.iter().map(|&core| rate(self.class_of(core))).sum()
        };
        let measured = self.sets.iter().rfind(|set| set.threads <= cores.len());
        let measured = measured.expect("a team has a core, and the first set has one thread");
        let efficiency = measured.gemm / sum(&self.cores()[..measured.threads], |core| core.gemm);
        let team = &cores[..cores.len().min(self.most_threads())];
        let stream = measured.stream * (sum(team, |core| core.stream) / measured.stream).min(1.0);
        Rates {
            threads: team.len(),
            gemv: efficiency * sum(team, |core| core.gemv),
            gemm: efficiency * sum(team, |core| core.gemm),
            attention: efficiency * sum(team, |core| core.attention),
            stream,
            rows: (efficiency * sum(team, |core| core.rows)).min(stream),
            checksum: efficiency * sum(team, |core| core.checksum),
            phase_seconds: measured.phase_seconds,
        }
    }
}

impl Record for Device {
    fn validate(&self) -> Result<()> {
        self.classes.iter().try_for_each(CoreClass::validate)?;
        self.gpu.iter().try_for_each(Gpu::validate)?;
        require((1..=4).contains(&self.classes.len()), "it needs from 1 to 4 `classes`")?;
        let cores = self.cores();
        require(
            cores.len() <= MOST_CORES && BTreeSet::from_iter(&cores).len() == cores.len(),
            format!("`classes` name a core twice, or over {MOST_CORES} cores"),
        )?;
        require(
            self.sets.first().is_some_and(|set| set.threads == 1)
                && self.sets.is_sorted_by(|a, b| a.threads < b.threads)
                && self.most_threads() <= cores.len(),
            "`sets` must start at 1 thread, and grow to at most one for each core",
        )?;
        require(self.sets.len() <= MOST_SETS, format!("it has over {MOST_SETS} `sets`"))?;
        require(self.contention <= 1.0, "`contention` is a share, and cannot exceed 1")?;
        require(
            self.sets.iter().all(|set| set.gemm.min(set.stream) >= 1.0),
            "a set has a rate under 1 a second",
        )
    }
}

impl Record for Gpu {
    fn validate(&self) -> Result<()> {
        let slowest = self.stream.min(self.rows).min(self.gemm);
        require(slowest >= 1.0, "the GPU has a rate under 1 a second")
    }
}
