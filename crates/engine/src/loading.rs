//! Loading: dividing the memory, and reading all that stays in it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use kernels::Kernels;
use platform::flash::{Device, Reader, ReaderKind, ReaderOptions};

use crate::blocks::PanelReader;
use crate::error::{Interrupt, Result};
use crate::format::{Header, ModelFile};
use crate::memory::{
    Budget, Ceiling, MemoryNeeds, ModelOutline, NeedsOptions, Schedule, automatic_ceiling,
};
use crate::offload::{Gpu, Offload};
use crate::ops::{Batch, FixedSegment, Predictors, Shortcuts};
use crate::pipeline::{BundleOptions, BundlePipeline, ClusterPipeline, FfnStore};
use crate::reuse::{Conversations, PromptCache, PromptCacheOptions};
use crate::sampling::Sampler;
use crate::scheduler::{PassPlan, Queue, Scheduler};
use crate::scratch::ScratchSizes;
use crate::speculation::{Draft, Speculator};
use crate::state::{StatePool, StateShape};
use crate::text::{Footprint, SchemaCache, Tokenizer};
use crate::threads::Threads;
use crate::trace::Trace;
use crate::transformer::Transformer;
use crate::usage::{ExpertUsage, UsageRecorder};
use crate::weights::Weights;

/// What decoding may skip.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Mode {
    /// Nothing.
    Exact,
    /// The neurons that predictors do not pick.
    #[default]
    Auto,
    /// Also a lesser expert that is on flash, for one that is nearly as good and in memory.
    Fast,
}

/// How to load a model. Only `mode` can change its logits, and `offload` their rounding.
#[derive(Clone, Default)]
pub struct LoadOptions {
    /// A ceiling on all that the model and its draft add to the process.
    pub memory: Option<usize>,
    /// Whether `memory` and `schedule` are from a plan of version 0.1.0, with no room for a request.
    pub lacks_request_room: bool,
    /// Bytes beyond `memory` that are free, and that large schemas and further conversations may take.
    pub headroom: usize,
    /// The most tokens in one sequence.
    pub context: Option<usize>,
    /// The threads, the reads and the segments.
    pub schedule: Schedule,
    /// What goes to the GPU.
    pub offload: Offload,
    /// How to read from flash.
    pub reader: ReaderKind,
    /// The instruction set.
    pub kernels: Option<Kernels>,
    /// What decoding may skip.
    pub mode: Mode,
    /// Whether a decode step may also check guesses at the following tokens.
    pub speculate: bool,
    /// A small model to guess with. It is held whole.
    pub draft: Option<ModelFile>,
    /// Where to keep computed prompts for later processes.
    pub prompt_cache: Option<PromptCacheOptions>,
    /// The file that remembers which experts are chosen, so that a later load starts with those.
    pub usage_file: Option<PathBuf>,
    /// Record reads and compute, as a Chrome trace.
    pub trace: bool,
    /// Replaces the time after which storage that finishes nothing is an error.
    pub stall_limit: Option<Duration>,
}

/// The parts of a loaded model.
pub(crate) struct Loaded {
    pub header: Arc<Header>,
    pub budget: Budget,
    pub schemas: SchemaCache,
    /// The name of the device that reads the weights.
    pub reader: &'static str,
    pub scheduler: Scheduler,
}

/// Puts a device before the real one, as a test that injects faults does.
pub(crate) type WrapDevice<'a> = dyn Fn(Box<dyn Device>) -> Box<dyn Device> + 'a;

pub(crate) fn load(
    file: ModelFile,
    options: &LoadOptions,
    wrap: &WrapDevice,
    interrupt: &mut Interrupt,
) -> Result<Loaded> {
    let (schedule, threads) = (&options.schedule, options.schedule.threads());
    schedule.validate()?;
    let spare = automatic_ceiling();
    let system_spare = if options.memory.is_some() { spare.unwrap_or(usize::MAX) } else { spare? };
    let header = file.patiently(interrupt, ModelFile::header)?;
    let json = file.section(header.text.tokenizer, interrupt)?;
    let footprint = Footprint::of(json.filled(), header.architecture.vocabulary);
    let outline = ModelOutline::new(&file, header, footprint);
    let draft_outline = (options.draft.as_ref())
        .map(|draft| outline.of_draft(draft, draft.patiently(interrupt, ModelFile::header)?))
        .transpose()?;
    let (offload, exact, trace) = (&options.offload, options.mode == Mode::Exact, options.trace);
    let draft = draft_outline.as_ref();
    let needs = MemoryNeeds::new(&outline, NeedsOptions { threads, exact, trace, offload, draft })?;
    let system_spare = needs.beside_gpu(system_spare);
    let ceiling = Ceiling {
        bytes: options.memory.unwrap_or(system_spare),
        is_given: options.memory.is_some(),
        lacks_request_room: options.lacks_request_room,
        headroom: options.headroom,
        system_spare,
    };
    let context = needs.context_range(options.context)?.wanted;
    let budget = Budget::divide(&needs, schedule, context, ceiling)?;
    let (draft_budget, cold, split) = (budget.for_draft(&needs), needs.cold, needs.split);
    let header = outline.header;
    let draft = options.draft.as_ref().zip(draft_outline.map(|outline| outline.header));
    let tokenizer =
        Tokenizer::parse(json.filled(), header.text.bos).map_err(|why| file.damaged(why))?;
    drop(json);
    platform::trim_heap();
    let mut schemas = SchemaCache::new(budget.request_room);
    // If the weights will leave no room to index the vocabulary for schemas, it is done now.
    if budget.request_room < footprint.indexing {
        schemas.index(tokenizer.vocabulary())?;
    }
    let prompt_cache = options.prompt_cache.as_ref().map(|cache| {
        // A GPU rounds differently from the CPU, and one GPU from another.
        let adapter = if split.is_empty() { String::new() } else { gpu::Adapter::find()?.name() };
        let device = format!("{adapter} {:?} {:?}", offload.clusters, offload.parts);
        let ring = StateShape::of(&header, context).window;
        let is_long = header.has_long_rope(context);
        let conditions = format!("{device} {:?} {ring:?} {is_long}", offload.expert_usage);
        PromptCache::open(cache, &header, &conditions, interrupt)
    });
    let prompt_cache = prompt_cache.transpose()?;

    let gpu =
        (!split.is_empty()).then(|| Gpu::load(&file, &header, split, budget.chunk, interrupt));
    let gpu = gpu.transpose()?;
    let kernels = options.kernels.unwrap_or_else(Kernels::best);
    let loader = Loader { options, wrap, kernels, trace: options.trace.then(Trace::new) };
    let bundles = cold.filter(|_| budget.most_cold_pages > 0).map(|shape| {
        let reader = loader.stream_reader(&file, BUNDLE_TRACK, None)?;
        let options =
            BundleOptions { reads: schedule.bundle_reads, request_bytes: schedule.bundle_request };
        BundlePipeline::new(&file, &header, shape, reader, options, budget.page_shares(), interrupt)
    });
    let bundles = bundles.transpose()?;
    let reader = loader.stream_reader(&file, CLUSTER_TRACK, schedule.cluster_request)?;
    let reader_name = reader.name();
    let usage_file = options.usage_file.as_deref();
    let usage = usage_file
        .map_or_else(|| ExpertUsage::stored(&header), |path| ExpertUsage::recall(&header, path));
    let tiers = Tiers { reader, bundles, offload, gpu };
    let mut transformer = loader.transformer(&file, &header, &usage, &budget, tiers, interrupt)?;
    transformer.recorder =
        usage_file.and_then(|path| UsageRecorder::new(&header, path, usage.learned_tokens()));
    let draft = draft.zip(draft_budget).map(|((file, header), budget)| -> Result<_> {
        let (reader, offload) = (loader.single_reader(file)?, &Offload::default());
        let tiers = Tiers { reader, bundles: None, offload, gpu: None };
        let usage = ExpertUsage::stored(&header);
        let transformer = loader.transformer(file, &header, &usage, &budget, tiers, interrupt)?;
        Ok(Draft::new(Transformer { trace: None, ..transformer }, budget.context, budget.chunk))
    });
    let draft = draft.transpose()?;

    let shortcuts = Shortcuts {
        predictors: if budget.predicts { Predictors::Obeyed } else { Predictors::Unused },
        favours_residents: options.mode == Mode::Fast && budget.staging_pages > 0,
    };
    let comfortable_cells =
        transformer.pool.shape.cells_in(budget.cache_pages(), budget.page_bytes);
    let scheduler = Scheduler {
        transformer,
        threads: Threads::new(schedule, &header)?,
        queue: Queue::new(
            Conversations::new(&header, budget.context),
            budget.chunk,
            comfortable_cells,
        ),
        sampler: Sampler::new(kernels, header.architecture.vocabulary, &tokenizer),
        speculator: options.speculate.then(|| Speculator::new(draft)),
        prompt_cache,
        shortcuts,
        tokenizer: Arc::new(tokenizer),

        file,
        plan: PassPlan::new(budget.chunk, !shortcuts.is_exact()),
        passes: 0,
    };
    Ok(Loaded { header, budget, schemas, reader: reader_name, scheduler })
}

/// The groups of tracks in a trace that the two pipelines' reads go on.
const CLUSTER_TRACK: usize = 0;
const BUNDLE_TRACK: usize = 1;

/// What a model and its draft are loaded with.
struct Loader<'a> {
    options: &'a LoadOptions,
    wrap: &'a WrapDevice<'a>,
    kernels: Kernels,
    trace: Option<Trace>,
}

/// The ways to one transformer's weights that are not in memory.
struct Tiers<'a> {
    reader: Reader,
    bundles: Option<BundlePipeline>,
    offload: &'a Offload,
    gpu: Option<Gpu>,
}

impl Loader<'_> {
    /// Reads the fixed and the hot segment, and allocates the rest.
    fn transformer(
        &self,
        file: &ModelFile,
        header: &Header,
        usage: &ExpertUsage,
        budget: &Budget,
        Tiers { mut reader, bundles, offload, gpu }: Tiers,
        interrupt: &mut Interrupt,
    ) -> Result<Transformer> {
        let mut sections = header.fixed_sections(|part| offload.leaves(part, budget.predicts));
        sections.extend(budget.holds_embedding.then(|| header.embeddings().data));
        let fixed = FixedSegment::load(file, &mut reader, &sections, interrupt)?;
        let state = StateShape::of(header, budget.context);
        let weights = Weights::new(header, budget.context, &state, &fixed, gpu);
        let embedding_reader = weights.reads_embeddings().then(|| self.single_reader(file));
        let shares = budget.page_shares();
        let clusters =
            ClusterPipeline::load(file, header, usage, reader, shares, offload, interrupt)?;
        Ok(Transformer {
            weights,
            store: FfnStore::new(clusters, bundles, shares),
            embedding_reader: embedding_reader
                .transpose()?
                .map(|reader| PanelReader::new(file, reader)),
            pool: StatePool::new(state, budget.most_kv_pages(), budget.page_bytes),
            scratch: ScratchSizes::of(header)
                .allocate(budget.chunk, self.options.schedule.threads()),
            batch: Batch::new(budget.chunk, budget.context),
            kernels: self.kernels,
            trace: self.trace.clone(),
            recorder: None,
            is_mid_pass: false,
        })
    }

    /// A reader for a pipeline, which has many reads in flight.
    fn stream_reader(
        &self,
        file: &ModelFile,
        track: usize,
        request_bytes: Option<usize>,
    ) -> Result<Reader> {
        let core = self.options.schedule.io_core;
        let reader =
            self.reader(file, ReaderOptions { core, request_bytes, ..Default::default() })?;
        Ok(match &self.trace {
            Some(trace) => reader.through(|device| trace.watch(device, track)),
            None => reader,
        })
    }

    /// A reader that has one read in flight at a time.
    fn single_reader(&self, file: &ModelFile) -> Result<Reader> {
        self.reader(file, ReaderOptions { one_at_a_time: true, ..Default::default() })
    }

    fn reader(&self, file: &ModelFile, options: ReaderOptions) -> Result<Reader> {
        let LoadOptions { reader: kind, stall_limit, ref schedule, .. } = *self.options;
        let shared_cores = &[&schedule.prefill.cores[..], &schedule.decode.cores].concat();
        Ok(file
            .reader(ReaderOptions { kind, shared_cores, stall_limit, ..options })?
            .through(self.wrap))
    }
}
