//! All that a planner needs to know of a model. It reads no weights.

use std::path::PathBuf;
use std::sync::Arc;

use kernels::TILE_POSITIONS;
use platform::flash::QUEUE_DEPTH;
use serde::Serialize;

use super::workload::{Side, Workload};
use crate::error::{Error, Result};
use crate::format::{Header, ModelFile};
use crate::limits::within;
use crate::memory::{
    BUNDLE_REQUESTS, CHUNKS, MAX_THREADS, MemoryNeeds, ModelOutline, NeedsOptions,
    automatic_ceiling,
};
use crate::offload::Offload;
use crate::pipeline::MIN_STAGING;
use crate::state::KvShape;

/// The arguments of a load that its memory depends on.
#[derive(Clone, Debug)]
pub struct SurveyOptions {
    /// The ceiling, or `None` for what the system can spare.
    pub memory: Option<usize>,
    /// Bytes of the ceiling to leave to the caller, as far as the model can do without them.
    pub reserve: usize,
    /// The context, or `None` for a default that shrinks to fit.
    pub context: Option<usize>,
    /// The most compute threads that a plan may choose.
    pub threads: usize,
    /// Leave the predictors unused.
    pub exact: bool,
    /// Leave room for a trace.
    pub trace: bool,
    /// Leave room for this draft.
    pub draft: Option<PathBuf>,
    /// What the GPU takes over.
    pub offload: Offload,
}

/// Sizes are in bytes.
#[derive(Serialize)]
pub struct Survey {
    name: String,
    weights: String,
    /// Identifies the converted weights. A projection has none.
    checksum: Option<u32>,
    /// The draft's name and weights.
    draft: Option<String>,
    parameters: u64,
    file_bytes: u64,
    /// The model's share of the memory.
    ceiling: usize,
    /// The caller's share.
    reserved: usize,
    context: usize,
    /// The context that was asked for, or the default before it shrank.
    wanted_context: usize,
    memory: Memory,
    work: Workload,
    /// What is left out of those two, because it is on the GPU.
    gpu_bytes: usize,
    gpu_work: Workload,
}

#[derive(Serialize)]
struct Memory {
    /// The least that loads, with this context.
    minimum: usize,
    weights: usize,
    runtime: usize,
    /// The part of that which is the draft's.
    draft: usize,
    embedding: usize,
    /// For each prefill chunk.
    scratch: Vec<(usize, usize)>,
    /// For each limit on a read of bundles. It is empty without predictors.
    cold_overhead: Vec<(usize, usize)>,
    page: usize,
    /// These count pages.
    clusters: usize,
    context_pages: usize,
    working_pages: usize,
    staging_pages: (usize, usize),
    most_cold_pages: usize,
    /// The KV cache grows by this much, for this many positions, at a time.
    kv_step: (usize, usize),
}

impl Survey {
    /// Of a converted model.
    pub fn of(file: &ModelFile, options: SurveyOptions) -> Result<Self> {
        let spare = options.memory.map_or_else(automatic_ceiling, Ok)?;
        let outline = ModelOutline::read(file)?;
        let file_bytes = file.flash.metadata().map_err(|error| file.unreadable(error))?.len();
        let survey = Self::new(&outline, options, spare)?;
        let mut header = Arc::unwrap_or_clone(outline.header);
        // The rest of the header has the checksum of every weight.
        (header.source.name, header.source.fingerprint) = Default::default();
        let checksum = serde_json::to_vec(&header).ok().map(|json| crc32fast::hash(&json));
        Ok(Self { checksum, file_bytes, ..survey })
    }

    /// Of a model that has only the header that conversion is expected to give it.
    pub fn projected(header: &Header, file_bytes: u64, options: SurveyOptions) -> Result<Self> {
        let spare = options.memory.map_or_else(automatic_ceiling, Ok)?;
        let outline = ModelOutline::projected(header.clone());
        Ok(Self { file_bytes, ..Self::new(&outline, options, spare)? })
    }

    fn new(outline: &ModelOutline, options: SurveyOptions, spare: usize) -> Result<Self> {
        let SurveyOptions { threads, exact, trace, ref offload, .. } = options;
        within("threads", threads, 1, MAX_THREADS)?;
        let header = &*outline.header;
        let draft = options.draft.as_deref().map(ModelFile::open).transpose()?;
        let draft = draft.map(|own| outline.of_draft(&own, own.header()?)).transpose()?;
        let draft = draft.as_ref();
        let demands =
            MemoryNeeds::new(outline, NeedsOptions { threads, exact, trace, offload, draft })?;
        let ceiling = options.memory.unwrap_or(demands.beside_gpu(spare));
        let predicts = demands.predicts();
        let contexts = demands.context_range(options.context)?;
        let least = demands.minimum(contexts.least);
        let reserved = options.reserve.min(ceiling.saturating_sub(least));
        let ceiling = ceiling - reserved;
        let context = demands.longest_context(contexts, ceiling);
        let minimum = demands.minimum(context);
        if ceiling < minimum {
            let given = options.memory.is_some();
            return Err(Error::Budget { budget: ceiling, minimum, context, given });
        }
        let chunks = CHUNKS.into_iter().filter(|&chunk| chunk == CHUNKS[0] || chunk / 2 < context);
        let requests = BUNDLE_REQUESTS.into_iter().filter(|_| demands.cold.is_some());
        let kv_step = KvShape::of(header).bytes(TILE_POSITIONS);
        Ok(Self {
            name: header.source.name.clone(),
            weights: header.source.weights.clone(),
            checksum: None,
            draft: draft
                .map(|own| format!("{} in {}", own.header.source.name, own.header.source.weights)),
            parameters: header.source.parameters,
            file_bytes: 0,
            ceiling,
            reserved,
            context,
            wanted_context: contexts.wanted,
            memory: Memory {
                minimum,
                weights: demands.fixed_weights,
                runtime: demands.runtime(context) + demands.draft_bytes(context),
                draft: demands.draft_bytes(context),
                embedding: demands.embedding,
                scratch: chunks.map(|c| (c.min(context), demands.scratch(context, c))).collect(),
                cold_overhead: requests.map(|size| (size, demands.cold_overhead(size))).collect(),
                page: demands.page_bytes,
                clusters: demands.cluster_pages,
                context_pages: demands.kv_pages(context),
                working_pages: demands.working_pages(),
                staging_pages: (MIN_STAGING, QUEUE_DEPTH),
                most_cold_pages: *demands.cold_pages().end(),
                kv_step: (kv_step, TILE_POSITIONS),
            },
            work: Workload::of(header, predicts, offload, Side::Cpu),
            gpu_bytes: demands.split.bytes(),
            gpu_work: Workload::of(header, predicts, offload, Side::Gpu),
        })
    }
}
