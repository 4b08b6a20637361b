//! A plan, as it is stored and as the engine is told of it.

use engine::format::Part;
use engine::memory::{MAX_THREADS, Schedule, ThreadPlacement};
use engine::{BundleReads, KvPrecision, Offload};
use serde::{Deserialize, Serialize};

use crate::error::{Result, require};
use crate::record::Record;

/// [`GpuPlacement::expert_usage`] counts among so many tokens. Whole numbers survive JSON exactly.
pub(crate) const USAGE_TOKENS: f32 = 10_000.0;

/// How to run one model on one device. But for `kv` and a GPU's rounding, it never changes the answer.
///
/// `deserialize_with` makes a field that may be null a required one all the same.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Plan {
    /// The model's name.
    pub model: String,
    /// The precision of its weights, such as `q4`.
    pub weights: String,
    /// `None` if the plan is an estimate, made from the model's config alone.
    #[serde(deserialize_with = "Option::deserialize")]
    pub model_checksum: Option<u64>,
    /// Whether decoding uses predictors.
    pub predictors: bool,
    /// The name and weights of the draft that the plan leaves room for.
    #[serde(deserialize_with = "Option::deserialize")]
    pub draft: Option<String>,
    /// The device's name.
    pub device: String,

    /// The ceiling, in bytes.
    pub memory: usize,
    /// The most tokens in one sequence.
    pub context: usize,
    /// The precision of the KV cache. A plan of version 0.1.0 lacks this field.
    #[serde(default, with = "KvName")]
    pub kv: KvPrecision,
    /// The number of compute threads in prefill.
    pub prefill_threads: usize,
    /// The cores that prefill's threads may use.
    pub prefill_cores: Vec<usize>,
    /// The number of compute threads in decode.
    pub decode_threads: usize,
    /// The cores that decode's threads may use.
    pub decode_cores: Vec<usize>,
    /// The core that issues reads, or `None` if the compute threads do.
    #[serde(deserialize_with = "Option::deserialize")]
    pub io_core: Option<usize>,
    /// The most tokens in one prefill step.
    pub prefill_chunk: usize,
    /// The pages that reads pass through. A model that is held whole has none.
    pub staging_bytes: usize,
    /// The cache of single neurons. The hot segment has the memory that is left.
    pub cold_bytes: usize,
    /// The largest request when reading clusters, or `None` for one request each.
    #[serde(deserialize_with = "Option::deserialize")]
    pub cluster_request_bytes: Option<usize>,
    /// The largest merged read of predicted neurons, or `None` if there are no such reads.
    #[serde(deserialize_with = "Option::deserialize")]
    pub bundle_request_bytes: Option<usize>,
    /// How predicted neurons are read.
    pub bundle_reads: BundleReads,

    /// The predicted decode speed.
    pub tokens_per_second: f64,
    /// The predicted prefill speed.
    pub prefill_tokens_per_second: f64,
    /// What limits decode most.
    pub bottleneck: Bottleneck,

    /// `None` unless `gpu_memory` was given.
    pub gpu: Option<GpuPlacement>,
    /// Whether `memory` covers the room for a request. A plan of version 0.1.0 lacks this field.
    #[serde(default)]
    pub includes_request_room: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(remote = "KvPrecision", rename_all = "snake_case")]
enum KvName {
    F16,
    Q8,
}

/// The precision that users call `name`.
pub fn parse_kv(name: &str) -> engine::Result<KvPrecision> {
    KvName::deserialize(serde_json::Value::from(name))
        .map_err(|_| engine::Error::Argument(format!("`kv` is {name:?}; choose f16 or q8")))
}

/// A resource that decode can wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Bottleneck {
    /// The cores' arithmetic.
    Compute,
    /// The bandwidth of RAM.
    Memory,
    /// Reads from the disk.
    Flash,
    /// The GPU's work and its synchronizations.
    Gpu,
}

/// What lives on the GPU.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GpuPlacement {
    /// The adapter's name.
    pub adapter: String,
    /// Whether the adapter has memory of its own, and is a real GPU.
    pub kind: gpu::Kind,
    /// The `gpu_memory` that the placement has to stay within.
    pub memory: usize,
    /// For each layer: how many of its clusters, of which those that fire most go first.
    pub clusters: Vec<usize>,
    /// The layers whose attention matrices are on the GPU.
    pub attention: Vec<usize>,
    /// The layers whose predictors are on the GPU.
    pub predictors: Vec<usize>,
    /// Whether the head is on the GPU.
    pub head: bool,
    /// The share of the FFN's neurons that are on the GPU.
    pub neuron_share: f64,
    /// The share of the expected firings that are on the GPU.
    pub firing_share: f64,
    /// For each layer: how many of 10,000 tokens choose each expert, as learned from use. It ranks
    /// the clusters, so a placement keeps its rounding while learning goes on. Empty if the header's
    /// figures rank them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub expert_usage: Vec<Vec<u32>>,
}

impl Plan {
    /// The threads, the reads and the segments, for the engine.
    pub fn schedule(&self) -> Schedule {
        Schedule {
            prefill: ThreadPlacement {
                threads: self.prefill_threads,
                cores: self.prefill_cores.clone(),
            },
            decode: ThreadPlacement {
                threads: self.decode_threads,
                cores: self.decode_cores.clone(),
            },
            io_core: self.io_core,
            chunk: self.prefill_chunk,
            staging_bytes: self.staging_bytes,
            cold_bytes: self.cold_bytes,
            cluster_request: self.cluster_request_bytes,
            bundle_request: self.bundle_request_bytes.unwrap_or(Schedule::default().bundle_request),
            bundle_reads: self.bundle_reads,
        }
    }
}

impl GpuPlacement {
    /// The placement, for the engine.
    pub fn offload(&self) -> Offload {
        let attention = self.attention.iter().copied().map(Part::Attention);
        let predictors = self.predictors.iter().copied().map(Part::Predictors);
        let shares =
            |counts: &Vec<u32>| counts.iter().map(|&count| count as f32 / USAGE_TOKENS).collect();
        Offload {
            memory: self.memory,
            shares_ram: self.kind != gpu::Kind::Discrete,
            clusters: self.clusters.clone(),
            expert_usage: self.expert_usage.iter().map(shares).collect(),
            parts: attention.chain(predictors).chain(self.head.then_some(Part::Head)).collect(),
        }
    }
}

impl Record for Plan {
    fn validate(&self) -> Result<()> {
        let within = |name: &str, value: Option<usize>, least: usize, most: usize| {
            let value = value.unwrap_or(least);
            let complaint = format!("`{name}` is {value}, but must be from {least} to {most}");
            require((least..=most).contains(&value), complaint)
        };
        within("context", Some(self.context), 1, 1 << 24)?;
        within("prefill_threads", Some(self.prefill_threads), 1, MAX_THREADS)?;
        within("decode_threads", Some(self.decode_threads), 1, MAX_THREADS)?;
        within("prefill_chunk", Some(self.prefill_chunk), 1, 4096)?;
        within("cluster_request_bytes", self.cluster_request_bytes, 4096, 1 << 30)?;
        within("bundle_request_bytes", self.bundle_request_bytes, 4096, 1 << 20)?;
        require(!self.prefill_cores.is_empty(), "`prefill_cores` names no core")?;
        require(!self.decode_cores.is_empty(), "`decode_cores` names no core")
    }
}

impl Record for GpuPlacement {
    /// The engine checks a placement against its model, when it loads.
    fn validate(&self) -> Result<()> {
        Ok(())
    }
}
