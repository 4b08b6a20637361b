//! Loading: dividing the memory, and reading all that stays in it.

use std::sync::Arc;
use std::time::Duration;

use kernels::Kernels;
use platform::flash::{Device, Reader, ReaderKind, ReaderOptions};

use crate::error::{Interrupt, Result};
use crate::format::{Header, ModelFile};
use crate::forward::{Embedder, Scratch, Transformer};
use crate::kv::{KvCache, KvShape};
use crate::model::Model;
use crate::offload::{Gpu, Offload};
use crate::pipeline::{BundleOptions, BundlePipeline, ClusterPipeline, FfnStore};
use crate::planning::{Budget, Demands, Schedule, Storage, automatic_ceiling};
use crate::runner::{Pools, Runner};
use crate::sampling::Sampler;
use crate::speculation::{Speculator, checked_draft};
use crate::text::{Footprint, Schemas, Tokenizer};
use crate::trace::Trace;
use crate::weights::Fixed;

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
    /// Whether `memory` and `schedule` are those of a plan that an earlier version may have made.
    pub is_from_a_saved_plan: bool,
    /// Bytes beyond `memory` that are free, and that a large schema may take.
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
    /// Record events for [`Model::take_trace`].
    pub trace: bool,
    /// Replaces the time after which storage that finishes nothing is an error.
    pub stall_limit: Option<Duration>,
}

impl Model {
    /// Divides the memory, and reads all that stays in it.
    pub fn load(file: ModelFile, options: &LoadOptions, interrupt: &mut Interrupt) -> Result<Self> {
        Self::load_through(file, options, |device| device, interrupt)
    }

    /// [`Self::load`], with the weights read through a device that `wrap` puts before the real one.
    pub fn load_through(
        file: ModelFile,
        options: &LoadOptions,
        wrap: impl Fn(Box<dyn Device>) -> Box<dyn Device>,
        interrupt: &mut Interrupt,
    ) -> Result<Self> {
        let (schedule, threads) = (&options.schedule, options.schedule.threads());
        schedule.validate()?;
        let spare = options.memory.map_or_else(automatic_ceiling, Ok)?;
        let header = file.patiently(interrupt, ModelFile::header)?;
        let draft = options.draft.as_ref().map(|own| -> Result<_> {
            Ok((own, checked_draft(own.patiently(interrupt, ModelFile::header)?, &header)?))
        });
        let draft = draft.transpose()?;
        let json = file.section(header.text.tokenizer, interrupt)?;
        let footprint = Footprint::of(json.filled(), header.architecture.vocabulary);
        let modes = (options.mode == Mode::Exact, options.trace);
        let (storage, offload) = (Storage::of(&file), &options.offload);
        let demands = Demands::new(&header, storage, footprint, threads, modes, offload)?
            .with_draft(draft.as_ref())?;
        let budget = Budget::divide(&demands, options, demands.ceiling(options.memory, spare))?;
        let (draft_budget, Demands { cold, split, .. }) = (budget.for_draft(&demands), demands);
        let tokenizer =
            Tokenizer::parse(json.filled(), header.text.bos).map_err(|why| file.damaged(why))?;
        drop(json);
        platform::trim_heap();
        // If the weights will leave no room to index the vocabulary for schemas, it is done now.
        let schemas = (budget.request_room < footprint.indexing)
            .then(|| Schemas::new(tokenizer.vocabulary(), budget.request_room))
            .transpose()?;

        let gpu =
            (!split.is_empty()).then(|| Gpu::load(&file, &header, split, budget.chunk, interrupt));
        let gpu = gpu.transpose()?;
        let trace = options.trace.then(Trace::new);
        let shared_cores = &[&schedule.prefill.cores[..], &schedule.decode.cores].concat();
        let (kind, stall_limit) = (options.reader, options.stall_limit);
        let plain = ReaderOptions { kind, shared_cores, stall_limit, ..Default::default() };
        let open_reader = |index, request_bytes| {
            let watch =
                |device| trace.iter().fold(device, |device, trace| trace.watch(device, index));
            let reader =
                file.reader(ReaderOptions { core: schedule.io_core, request_bytes, ..plain });
            reader.map(|reader| reader.through(&wrap).through(watch))
        };
        let open_row_reader = |file: &ModelFile| {
            let reader = file.reader(ReaderOptions { one_at_a_time: true, ..plain });
            reader.map(|reader| reader.through(&wrap))
        };
        let bundles = cold.filter(|_| budget.most_cold_pages > 0).map(|shape| {
            let reader = open_reader(1, None)?;
            let options = BundleOptions {
                reads: schedule.bundle_reads,
                request_bytes: schedule.bundle_request,
            };
            BundlePipeline::new(
                &file,
                &header,
                shape,
                reader,
                options,
                budget.page_shares(),
                interrupt,
            )
        });
        let (bundles, reader) = (bundles.transpose()?, open_reader(0, schedule.cluster_request)?);
        let (reader_name, kernels) = (reader.name(), options.kernels.unwrap_or_else(Kernels::best));
        let sampler = Sampler::new(kernels, header.architecture.vocabulary, &tokenizer);
        let compute = (kernels, threads);
        let mut runner =
            fill(&file, header, (budget, offload), reader, open_row_reader, compute, interrupt)?;
        runner.transformer.gpu = gpu;
        (runner.transformer.sources.bundles, runner.transformer.trace) = (bundles, trace);
        let draft = draft.zip(draft_budget).map(|((file, header), budget)| {
            let (all_here, reader) = (Offload::default(), open_row_reader(file)?);
            fill(file, header, (budget, &all_here), reader, open_row_reader, compute, interrupt)
        });
        let draft = draft.transpose()?;
        Ok(Self {
            runner,
            pools: Pools::new(schedule)?,
            speculator: options.speculate.then(|| Speculator::new(draft)),
            tokenizer: Arc::new(tokenizer),
            sampler,
            schemas,
            mode: options.mode,
            reader: reader_name,
            has_reported_clamping: false,
        })
    }
}

/// Reads the fixed and the hot segment, and allocates the rest.
fn fill(
    file: &ModelFile,
    header: Header,
    (budget, offload): (Budget, &Offload),
    mut reader: Reader,
    open_row_reader: impl Fn(&ModelFile) -> Result<Reader>,
    (kernels, threads): (Kernels, usize),
    interrupt: &mut Interrupt,
) -> Result<Runner> {
    let mut sections = header.fixed_sections(|part| offload.leaves(part, budget.predicts));
    sections.extend(budget.holds_embedding.then(|| header.embeddings().data));
    let fixed = Fixed::load(file, &mut reader, &sections, interrupt)?;
    let row_reader = (!fixed.holds(header.embeddings().data)).then(|| open_row_reader(file));
    let shares = budget.page_shares();
    let transformer = Transformer {
        kernels,
        fixed,
        embedder: Embedder::new(file, row_reader.transpose()?),
        sources: FfnStore::new(
            ClusterPipeline::load(file, &header, reader, shares, offload, interrupt)?,
            None,
            shares,
        ),
        gpu: None,
        kv: KvCache::new(KvShape::of(&header), budget.most_kv_pages(), budget.page_bytes),
        scratch: Scratch::new(&header, budget.chunk, threads),
        header,
        trace: None,
    };
    Ok(Runner::new(transformer, file.clone(), budget))
}
