//! All that the planner knows of a model. No weight is read.

use std::path::Path;

use engine::ExpertUsage;
use engine::format::{Header, ModelFile};
use engine::limits::within;
use engine::memory::{
    Budget, Ceiling, MAX_THREADS, MemoryLayout, MemoryNeeds, ModelOutline, NeedsOptions,
    automatic_ceiling,
};
use engine::work::{Side, Workload};

use crate::error::Result;
use crate::limits::Limits;
use crate::plan::{GpuPlacement, Plan};

/// A model and its draft, before any limit is applied.
#[derive(Clone)]
pub struct ModelFacts {
    /// The model.
    pub outline: ModelOutline,
    /// The draft, if there is one.
    pub draft: Option<ModelOutline>,
    /// Identifies the converted weights. A model that has not been converted has none.
    pub checksum: Option<u32>,
    /// How much each expert is expected to be used.
    pub usage: ExpertUsage,
    /// The size of the `.pi2` file.
    pub file_bytes: u64,
}

impl ModelFacts {
    /// Reads the facts of a converted model.
    pub fn read(file: &ModelFile) -> engine::Result<Self> {
        let outline = ModelOutline::read(file)?;
        let (checksum, usage) =
            (Some(outline.header.checksum()), ExpertUsage::stored(&outline.header));
        Ok(Self { outline, draft: None, checksum, usage, file_bytes: file.bytes()? })
    }

    /// The facts of a model that has only the header that conversion is expected to give it.
    pub fn projected(header: Header, file_bytes: u64) -> Self {
        let usage = ExpertUsage::stored(&header);
        Self {
            outline: ModelOutline::projected(header),
            draft: None,
            checksum: None,
            usage,
            file_bytes,
        }
    }

    /// Adds what earlier runs have left in the file at `path` about the experts' usage.
    pub fn with_learned_usage(self, path: &Path) -> Self {
        Self { usage: ExpertUsage::recall(&self.outline.header, path), ..self }
    }

    /// Adds a draft, unless its tokens differ from the model's.
    pub fn with_draft(self, file: &ModelFile) -> engine::Result<Self> {
        Ok(Self { draft: Some(self.outline.of_draft(file, file.header()?)?), ..self })
    }

    /// The draft's name and weights, as a plan records them.
    pub fn draft_label(&self) -> Option<String> {
        let source = &self.draft.as_ref()?.header.source;
        Some(format!("{} in {}", source.name, source.weights))
    }
}

/// What a model needs and does within some limits.
pub struct ModelCosts {
    /// The model.
    pub facts: ModelFacts,
    /// The size of each of its parts.
    pub needs: MemoryNeeds,
    /// The model's share of the memory, in bytes.
    pub ceiling: usize,
    /// The caller's share of the memory, in bytes.
    pub reserved: usize,
    /// The most tokens in one sequence.
    pub context: usize,
    /// The context that was asked for, or the default before it shrank.
    pub wanted_context: usize,
    /// The CPU's work for one token.
    pub work: Workload,
    /// The GPU's work for one token.
    pub gpu_work: Workload,
}

impl ModelCosts {
    /// Settles the ceiling and the context, and refuses a model that does not fit.
    pub fn new(facts: ModelFacts, limits: &Limits, usable_cores: usize) -> Result<Self> {
        let threads = limits.most_threads(usable_cores);
        within("threads", threads, 1, MAX_THREADS)?;
        let offload = &limits.gpu.as_ref().map(GpuPlacement::offload).unwrap_or_default();
        let (Limits { exact, trace, .. }, draft) = (limits, facts.draft.as_ref());
        let options =
            NeedsOptions { threads, exact: *exact, kv: limits.kv, trace: *trace, offload, draft };
        let needs = MemoryNeeds::new(&facts.outline, options)?;
        let shared = match limits.memory {
            Some(given) => given,
            None => needs.beside_gpu(automatic_ceiling()?),
        };
        let contexts = needs.context_range(limits.context)?;
        let reserved = limits.reserve.min(shared.saturating_sub(needs.minimum(contexts.least)));
        let ceiling = shared - reserved;
        let context = needs.longest_context(contexts, ceiling);
        let minimum = needs.minimum(context);
        if ceiling < minimum {
            let given = limits.memory.is_some();
            return Err(needs.refusal(ceiling, minimum, context, given).into());
        }
        let work = |side| {
            Workload::of(&facts.outline.header, &facts.usage, needs.predicts(), offload, side)
        };
        let (mut work, gpu_work, wanted_context) =
            (work(Side::Cpu), work(Side::Gpu), contexts.wanted);
        work.state.precision = limits.kv;
        Ok(Self { facts, needs, ceiling, reserved, context, wanted_context, work, gpu_work })
    }

    /// The least memory that loads, with this context.
    pub fn minimum(&self) -> usize {
        self.needs.minimum(self.context)
    }

    /// The memory beyond which one sequence runs no faster.
    pub fn ample(&self) -> usize {
        self.needs.ample(self.context)
    }

    /// How the engine divides a plan's memory, while the KV cache holds `positions`.
    pub fn layout(&self, plan: &Plan, positions: usize) -> Result<MemoryLayout> {
        let ceiling = Ceiling {
            bytes: plan.memory,
            is_given: true,
            lacks_request_room: false,
            headroom: 0,
            system_spare: usize::MAX,
        };
        let budget = Budget::divide(&self.needs, &plan.schedule(), self.context, ceiling)?;
        Ok(budget.layout(&self.needs, positions))
    }
}
