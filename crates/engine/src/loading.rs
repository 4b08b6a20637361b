//! Loading: dividing the memory, and reading all that stays in it.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use kernels::{Kernels, KvPrecision};
use platform::MemoryProbe;
use platform::flash::{Reader, ReaderKind};

use crate::blocks::PanelReader;
use crate::error::{Error, Interrupt, Result};
use crate::format::{Header, ModelFile};
use crate::memory::{
    Budget, Ceiling, MemoryNeeds, ModelOutline, NeedsOptions, Schedule, automatic_ceiling,
};
use crate::offload::{Gpu, Offload};
use crate::ops::{Batch, FixedSegment, Predictors, Shortcuts};
use crate::parsing::{Parsed, Parsing};
use crate::pipeline::{ClusterPipeline, HasRoom, PipelineParts, WeightStore};
use crate::readers::{Readers, WrapDevice};
use crate::resizing::{Automatic, FillGuard, Resizer};
use crate::reuse::{Conversations, PromptCache, PromptCacheOptions};
use crate::sampling::Sampler;
use crate::scheduler::{PaceMeter, PassPlan, Queue, Scheduler};
use crate::speculation::{Draft, Speculator};
use crate::state::StatePool;
use crate::text::{Footprint, SchemaCache};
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

/// How to load a model. Only `mode` and `kv` can change its logits, and `offload` their rounding.
#[derive(Clone, Default)]
pub struct LoadOptions {
    /// A ceiling on all that the model and its draft add to the process.
    pub memory: Option<usize>,
    /// Whether `memory` and `schedule` are from a plan of version 0.1.0, with no room for a request.
    pub lacks_request_room: bool,
    /// Bytes beyond `memory` that are free, and that large schemas and further conversations may take.
    pub headroom: usize,
    /// Has the ceiling follow what the system can spare, from `memory` on.
    pub automatic: Option<Automatic>,
    /// Where an automatic ceiling gets the system's figures.
    pub memory_probe: MemoryProbe,
    /// The precision of the KV cache.
    pub kv: KvPrecision,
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
    pub resizer: Resizer,
    pub schemas: SchemaCache,
    /// The name of the device that reads the weights.
    pub reader: &'static str,
    pub scheduler: Scheduler,
}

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
    let (draft, kv) = (draft_outline.as_ref(), options.kv);
    let needs =
        MemoryNeeds::new(&outline, NeedsOptions { threads, exact, kv, trace, offload, draft })?;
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
    let split = Arc::clone(&needs.split);
    let header = outline.header;
    let prompt_cache = options.prompt_cache.as_ref().map(|cache| {
        // A GPU rounds differently from the CPU, and one GPU from another.
        let adapter = if split.is_empty() { String::new() } else { gpu::Adapter::find()?.name() };
        let device = format!("{adapter} {:?} {:?}", offload.clusters, offload.parts);
        let ring = needs.state_shape(context).window;
        let is_long = header.has_long_rope(context);
        let conditions = format!("{device} {:?} {ring:?} {is_long} {kv:?}", offload.expert_usage);
        PromptCache::open(cache, &header, &conditions, interrupt)
    });
    let prompt_cache = prompt_cache.transpose()?;

    let kernels = options.kernels.unwrap_or_else(Kernels::best);
    let readers = Readers {
        kind: options.reader,
        stall_limit: options.stall_limit,
        schedule: schedule.clone(),
        trace: options.trace.then(Trace::new),
    };
    let loader = Loader { readers: &readers, wrap, kernels };
    let reader = readers.for_clusters(&file, wrap)?;
    let reader_name = reader.name();
    let usage_file = options.usage_file.as_deref();
    let usage = &usage_file
        .map_or_else(|| ExpertUsage::stored(&header), |path| ExpertUsage::recall(&header, path));
    let mut guard =
        FillGuard::new(options.automatic.map(|_| &options.memory_probe), budget.claimed_bytes);
    let (mut transformer, draft, Parsed { tokenizer, schemas }) = std::thread::scope(|scope| {
        let mut parsing = Parsing::start(scope, &file, &needs, json, footprint.indexing, &budget)?;
        parsing.make_room(needs.unpaged(context, budget.chunk) - needs.runtime(context));
        let gpu =
            (!split.is_empty()).then(|| Gpu::load(&file, &header, split, budget.chunk, interrupt));
        let gpu = gpu.transpose()?;
        let draft = loader.draft(options.draft.as_ref(), &needs, &budget, interrupt)?;
        let source = WeightSource { file: &file, needs: &needs, usage, reader, offload, gpu };
        let has_room = &mut |bytes| parsing.make_room(bytes) && guard.has_room(bytes);
        let transformer = loader.transformer(source, &budget, has_room, interrupt)?;
        Ok::<_, Error>((transformer, draft, parsing.finish()?))
    })?;
    transformer.recorder =
        usage_file.and_then(|path| UsageRecorder::new(&header, path, usage.learned_tokens()));

    let shortcuts = Shortcuts {
        predictors: if budget.predicts { Predictors::Obeyed } else { Predictors::Unused },
        favours_residents: options.mode == Mode::Fast && budget.staging_pages > 0,
    };
    let comfortable_cells =
        transformer.pool.shape.cells_in(budget.cache_pages(), budget.page_bytes);
    let mut scheduler = Scheduler {
        transformer,
        threads: Threads::new(schedule, &header)?,
        queue: Queue::new(
            Conversations::new(&header, budget.context),
            budget.chunk,
            comfortable_cells,
        ),
        sampler: Sampler::new(kernels, header.architecture.vocabulary, &tokenizer),
        speculator: options.speculate.then(|| Speculator::new(draft, &header, shortcuts)),
        prompt_cache,
        shortcuts,
        tokenizer: Arc::new(tokenizer),

        file,
        plan: PassPlan::new(budget.chunk, !shortcuts.is_exact()),
        passes: 0,
        pace: PaceMeter::default(),
        is_as_planned: true,
    };
    let favours_residents = options.mode == Mode::Fast;
    let resizer = Resizer::new(needs, readers, budget, favours_residents, &scheduler);
    if let Some(filled_bytes) = guard.stopped_at() {
        resizer.settle_for(filled_bytes, &mut scheduler, interrupt)?;
    }
    Ok(Loaded { header, resizer, schemas, reader: reader_name, scheduler })
}

/// What a model and its draft are loaded with.
struct Loader<'a> {
    readers: &'a Readers,
    wrap: &'a WrapDevice<'a>,
    kernels: Kernels,
}

/// Where one transformer's weights come from.
struct WeightSource<'a> {
    file: &'a ModelFile,
    needs: &'a MemoryNeeds,
    usage: &'a ExpertUsage,
    reader: Reader,
    offload: &'a Offload,
    gpu: Option<Gpu>,
}

impl Loader<'_> {
    /// Reads all of the draft, if the model with these `needs` and this `budget` has one.
    fn draft(
        &self,
        file: Option<&ModelFile>,
        needs: &MemoryNeeds,
        budget: &Budget,
        interrupt: &mut Interrupt,
    ) -> Result<Option<Draft>> {
        let (Some(file), Some(budget), Some(needs)) = (file, budget.for_draft(needs), &needs.draft)
        else {
            return Ok(None);
        };
        let (reader, offload) = (self.readers.single(file, self.wrap)?, &Offload::default());
        let usage = &ExpertUsage::stored(&needs.header);
        let source = WeightSource { file, needs, usage, reader, offload, gpu: None };
        let transformer = self.transformer(source, &budget, &mut |_| true, interrupt)?;
        Ok(Some(Draft::new(
            Transformer { trace: None, ..transformer },
            budget.context,
            budget.chunk,
        )))
    }

    /// Reads the fixed and the hot segment, and allocates the rest.
    fn transformer(
        &self,
        WeightSource { file, needs, usage, mut reader, offload, gpu }: WeightSource,
        budget: &Budget,
        has_room: &mut HasRoom,
        interrupt: &mut Interrupt,
    ) -> Result<Transformer> {
        let (&Self { readers, wrap, kernels }, header) = (self, &*needs.header);
        let sections = header.fixed_sections(|part| offload.leaves(part, budget.predicts));
        let fixed =
            FixedSegment::load(file, &mut reader, &sections, needs.trunk.clone(), interrupt)?;
        let state = needs.state_shape(budget.context);
        let weights = Weights::new(header, budget.context, &state, &fixed, gpu);

        let (shares, most_shared_bytes) = (budget.page_shares(), budget.most_shared_bytes(needs));
        let bundles = (needs.cold.filter(|_| budget.most_cold_pages > 0))
            .map(|shape| readers.bundle_pipeline(file, header, shape, shares, wrap, interrupt))
            .transpose()?;
        let trunk = &needs.trunk;
        let parts = PipelineParts {
            file,
            header,
            trunk,
            usage,
            offload,
            shares,
            most_shared_bytes,
            reader,
        };
        let mut store =
            WeightStore::new(ClusterPipeline::load(parts, has_room, interrupt)?, shares);
        bundles.into_iter().for_each(|bundles| store.add_bundles(bundles));

        let reader = weights.reads_embeddings().then(|| readers.single(file, wrap)).transpose()?;
        let mut embedding_reader = reader.map(|reader| PanelReader::new(file, reader));
        if let Some(reader) = &mut embedding_reader {
            let table = Some(header.embeddings().data);
            reader.hold(
                table.filter(|own| budget.holds_embedding && has_room(own.bytes)),
                interrupt,
            )?;
        }
        Ok(Transformer {
            weights,
            store,
            embedding_reader,
            pool: StatePool::new(state, budget.most_kv_pages, budget.page_bytes),
            scratch: needs.scratch.allocate(budget.chunk, needs.threads),
            batch: Batch::new(budget.chunk, budget.context),
            kernels,
            trace: readers.trace.clone(),
            recorder: None,
            is_mid_pass: false,
        })
    }
}
