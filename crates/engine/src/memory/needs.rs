//! The memory that each part of a model needs. Plans and budgets both rest on these sums.

use std::ops::RangeInclusive;
use std::sync::Arc;

use kernels::{KvPrecision, MAX_ROWS, TILE_POSITIONS};
use platform::flash::QUEUE_DEPTH;

use super::outline::ModelOutline;
use super::schedule::{BUNDLE_REQUESTS, CHUNKS};
use crate::error::{Error, Result};
use crate::format::{Header, Part};
use crate::offload::{Offload, Split};
use crate::ops::FixedSegment;
use crate::pipeline::{ColdShape, HeldSizes, MIN_COLD, MIN_STAGING, Trunk, page_bytes};
use crate::scratch::ScratchSizes;
use crate::state::{FrameKind, StateShape};
use crate::trace::Trace;

const MIB: usize = 1 << 20;
const DEFAULT_CONTEXT: usize = 4096;
/// The default context does not shrink below this.
const LEAST_CONTEXT: usize = 256;
/// A draft is in memory, so a larger prefill chunk would save it no reads.
pub(super) const DRAFT_CHUNK: usize = 32;
/// This library's code as it is paged in, the planner, the template engine and allocator slack.
const RUNTIME_BYTES: usize = 12 * MIB;

/// Room for one request. It serves in turn to render the chat template, to encode the prompt, and
/// to compile and follow a schema.
pub(super) const REQUEST_BYTES: usize = 15 * MIB;
/// What the copies of a prompt's text and ids take besides, for each token of the context.
const BYTES_PER_PROMPT_TOKEN: usize = 640;

/// The books of one cluster or piece, in the cache and the pipeline.
const RECORD_BYTES: usize = 256;

/// A page is a whole number of cells if those are this large. Else much of it could go unused.
const LARGE_CELL_BYTES: usize = 128 << 10;

/// The size of one sequence's state, in bytes.
#[derive(Clone, Copy)]
pub struct StateSize {
    /// What each token adds to the KV cache, once any sliding windows are full.
    pub per_token: usize,
    /// The most that sliding windows and recurrences take besides.
    pub fixed: usize,
}

impl StateSize {
    /// For a sequence as long as the model allows, with an f16 KV cache.
    pub fn of(header: &Header) -> Self {
        let context = header.architecture.context_limit;
        let shape = StateShape::of(header, context, KvPrecision::F16);
        let frame_bytes = shape.frame_cells(FrameKind::Lasting) * shape.cell_bytes;
        let fixed = shape.bytes(context) - context.div_ceil(TILE_POSITIONS) * frame_bytes;
        Self { per_token: frame_bytes / TILE_POSITIONS, fixed }
    }
}

/// The arguments of a load that change the size of a model's parts.
#[derive(Clone, Copy)]
pub struct NeedsOptions<'a> {
    /// The compute threads of the phase that has more.
    pub threads: usize,
    /// Whether the predictors are left unused.
    pub exact: bool,
    /// The precision of the KV cache, and of the draft's.
    pub kv: KvPrecision,
    /// Whether to leave room for a trace.
    pub trace: bool,
    /// What the GPU takes over.
    pub offload: &'a Offload,
    /// A draft to leave room for, from [`ModelOutline::of_draft`].
    pub draft: Option<&'a ModelOutline>,
}

/// The lengths that a context may take, in tokens.
#[derive(Clone, Copy)]
pub struct ContextRange {
    /// The length if there is memory enough.
    pub wanted: usize,
    /// The least that it may shrink to.
    pub least: usize,
}

/// The sizes of one model's parts. They are in bytes, unless a name says pages.
pub struct MemoryNeeds {
    pub(crate) header: Arc<Header>,
    pub(crate) threads: usize,
    pub(crate) kv: KvPrecision,
    alignment: usize,
    pub(crate) scratch: ScratchSizes,
    /// `None` unless predictors are used.
    pub(crate) cold: Option<ColdShape>,
    /// What is on the GPU.
    pub(crate) split: Arc<Split>,
    /// The RAM that an integrated GPU takes for `split`.
    pub(crate) gpu_ram: usize,
    /// The size of a page, which holds any one cluster or some KV tiles.
    pub page_bytes: usize,
    /// The number of clusters that are not on the GPU.
    pub clusters: usize,
    /// The memory that holds every cluster that is not on the GPU, each in its own size.
    pub cluster_bytes: usize,
    /// The pieces of the matrices of the mixers and the head that are not on the GPU.
    pub(crate) trunk: Trunk,
    /// The memory that holds all of those pieces.
    pub trunk_bytes: usize,
    /// The fixed segment: the weights that are always in memory.
    pub(super) fixed_weights: usize,
    /// The tokenizer, the room for a request, code and bookkeeping.
    base_runtime: usize,
    /// The peak while the tokenizer is parsed, with no weights beside it.
    pub(super) parsing_peak: usize,
    /// An embedding table that can stay on flash: an untied one, or a head that is on the GPU.
    pub(crate) embedding: usize,
    pub(crate) draft: Option<Box<Self>>,
    is_draft: bool,
}

impl MemoryNeeds {
    /// The pages that staging can have: from enough for reads to overlap compute, to a full queue.
    pub const STAGING_PAGES: RangeInclusive<usize> = MIN_STAGING..=QUEUE_DEPTH;

    /// Refuses an offload that is for another model.
    pub fn new(model: &ModelOutline, options: NeedsOptions) -> Result<Self> {
        let &ModelOutline { ref header, tokenizer, alignment, page_cache_bytes } = model;
        let NeedsOptions { threads, exact, kv, trace, offload, draft } = options;
        let cold = ColdShape::of(header).filter(|_| !exact);
        let clusters = header.clusters().count();
        let split = Split::checked(header, offload, cold.is_some())?;
        let fixed = header.fixed_sections(|part| offload.leaves(part, cold.is_some()));
        // A page of the cold segment must hold every bundle of a cluster.
        let cold_page = cold.map_or(0, |cold| cold.slot_bytes * MAX_ROWS);
        let cell_bytes = StateShape::of(header, 1, kv).cell_bytes;
        let least_page = cell_bytes.max(cold_page).max(Trunk::least_page_bytes(header, alignment));
        let page_of = |least_bytes| page_bytes(header, alignment, least_bytes);
        let unit = if cell_bytes >= LARGE_CELL_BYTES { cell_bytes } else { 1 };
        let page_bytes = page_of(page_of(least_page).next_multiple_of(unit));
        let trunk = Trunk::cut(header, offload, page_bytes, alignment);
        let pieces = trunk.pieces.iter().map(|piece| piece.data);
        let stored = header.clusters().map(|cluster| cluster.data);
        let sizes = HeldSizes::new(stored.chain(pieces.clone()), alignment);
        let all_held: usize = header.clusters().map(|cluster| sizes.of(cluster.data)).sum();
        let on_gpu = || split.clusters().map(|entry| sizes.of(entry.cluster.data));
        let bookkeeping = RUNTIME_BYTES
            + threads * MIB / 4
            + (clusters + trunk.pieces.len()) * RECORD_BYTES
            + header.architecture.vocabulary * 16;
        let apart = header.embedding.is_some() || offload.has(Part::Head);
        // A draft shares the threads, and uses no predictors and no GPU.
        let offload_of_draft = &Offload::default();
        let for_draft = NeedsOptions {
            threads,
            exact: true,
            kv,
            trace: false,
            offload: offload_of_draft,
            draft: None,
        };
        let draft = draft.map(|draft| Self::new(draft, for_draft)).transpose()?;
        Ok(Self {
            header: Arc::clone(header),
            threads,
            kv,
            alignment,
            scratch: ScratchSizes::of(header),
            cold,
            page_bytes,
            clusters: clusters - on_gpu().count(),
            cluster_bytes: all_held - on_gpu().sum::<usize>(),
            trunk_bytes: pieces.map(|data| sizes.of(data)).sum(),
            trunk,
            fixed_weights: FixedSegment::bytes(&fixed, alignment),
            base_runtime: bookkeeping
                + REQUEST_BYTES
                + tokenizer.resident
                + page_cache_bytes
                + if trace { Trace::BYTES } else { 0 },
            parsing_peak: bookkeeping + tokenizer.peak,
            embedding: if apart { header.embeddings().data.buffer_bytes(alignment) } else { 0 },
            draft: draft.map(|draft| Box::new(Self { is_draft: true, ..draft })),
            is_draft: false,
            gpu_ram: if offload.shares_ram { split.bytes() } else { 0 },
            split: Arc::new(split),
        })
    }

    /// Whether decoding uses predictors.
    pub fn predicts(&self) -> bool {
        self.cold.is_some()
    }

    /// The GPU's buffers, which no other size here includes.
    pub fn gpu_bytes(&self) -> usize {
        self.split.bytes()
    }

    /// What is left of the system's `spare` memory once an integrated GPU has taken its share.
    pub fn beside_gpu(&self, spare: usize) -> usize {
        spare.saturating_sub(self.gpu_ram)
    }

    /// The draft's needs, and its share of `context`.
    pub(super) fn draft(&self, context: usize) -> Option<(&Self, usize)> {
        let draft = self.draft.as_deref()?;
        Some((draft, context.min(draft.header.architecture.context_limit)))
    }

    pub(super) fn draft_bytes(&self, context: usize) -> usize {
        self.draft(context).map_or(0, |(draft, context)| {
            draft.whole(context, DRAFT_CHUNK) - draft.runtime(context) + MIB
        })
    }

    pub(crate) fn runtime(&self, context: usize) -> usize {
        self.base_runtime + context * BYTES_PER_PROMPT_TOKEN
    }

    /// The most rows in a pass, if a schedule asks for `chunk`.
    pub(super) fn pass_rows(&self, context: usize, chunk: usize) -> usize {
        chunk.min(context).min(self.state_shape(context).most_rows())
    }

    pub(super) fn scratch(&self, context: usize, chunk: usize) -> usize {
        let chunk = self.pass_rows(context, chunk);
        self.scratch.bytes(chunk, self.threads) + self.split.host_bytes(chunk)
    }

    /// All but pages, clusters and the trunk: fixed weights, the runtime, the draft and scratch.
    pub fn unpaged(&self, context: usize, chunk: usize) -> usize {
        self.fixed_weights
            + self.runtime(context)
            + self.draft_bytes(context)
            + self.scratch(context, chunk)
    }

    /// What the cold segment takes besides its pages, if a merged read has up to `request` bytes.
    /// A model that is held whole has no cold segment.
    pub fn cold_overhead(&self, request: usize) -> usize {
        let slots = |cold: ColdShape| self.cold_pages().end() * (self.page_bytes / cold.slot_bytes);
        self.cold.map_or(0, |cold| cold.bytes(self.alignment, request, slots(cold)))
    }

    /// The pages that the cold segment can have. Without predictors it has none.
    pub fn cold_pages(&self) -> RangeInclusive<usize> {
        if self.predicts() { MIN_COLD..=(self.clusters / 2).max(MIN_COLD) } else { 0..=0 }
    }

    pub(crate) fn state_shape(&self, context: usize) -> StateShape {
        StateShape::of(&self.header, context, self.kv)
    }

    /// The state of one sequence of `positions`: its KV cache, and any recurrences.
    pub fn kv_bytes(&self, positions: usize) -> usize {
        self.state_shape(positions).bytes(positions)
    }

    /// The pages that hold one sequence of `positions`. A draft that cannot rewind freely also keeps
    /// a fork from the start of the reply.
    pub fn kv_pages(&self, positions: usize) -> usize {
        let shape = self.state_shape(positions);
        let fork = if self.is_draft && !shape.rewinds_freely() { shape.fork_cells() } else { 0 };
        shape.pages(shape.cells(positions) + fork, self.page_bytes)
    }

    /// The pages without which nothing could be read.
    pub fn working_pages(&self) -> usize {
        MIN_STAGING + self.cold_pages().start()
    }

    /// What the trunk takes beyond its bytes in the file, because it is held in pieces.
    pub(super) fn piece_overhead(&self) -> usize {
        let stored: usize = self.trunk.pieces.iter().map(|piece| piece.data.bytes).sum();
        self.trunk_bytes - stored + self.trunk.pieces.len() * RECORD_BYTES
    }

    /// The memory that holds every weight that the cache could.
    pub fn cacheable_bytes(&self) -> usize {
        self.trunk_bytes + self.cluster_bytes
    }

    /// The memory that holds the trunk and every cluster beside a full context.
    pub fn whole(&self, context: usize, chunk: usize) -> usize {
        self.unpaged(context, chunk)
            + self.cacheable_bytes()
            + self.kv_pages(context) * self.page_bytes
    }

    /// The least memory that loads with a given prefill `chunk` and merged `request`.
    pub(super) fn minimum_with(&self, context: usize, chunk: usize, request: usize) -> usize {
        let pages = (self.kv_pages(context) + self.working_pages()) * self.page_bytes;
        let streaming = self.unpaged(context, chunk) + self.cold_overhead(request) + pages;
        streaming.min(self.whole(context, chunk)).max(self.parsing_peak)
    }

    /// The error for a `budget` that is below the `minimum` for `context`.
    pub fn refusal(&self, budget: usize, minimum: usize, context: usize, given: bool) -> Error {
        let narrow = StateShape::of(&self.header, context, KvPrecision::Q8);
        let narrow_pages =
            narrow.pages(narrow.cells(context), self.page_bytes.max(narrow.cell_bytes));
        let saving = self.kv_pages(context).saturating_sub(narrow_pages) * self.page_bytes;
        let with_q8 = minimum.saturating_sub(saving).max(self.parsing_peak);
        let helps = with_q8 <= budget || with_q8 < minimum / 10 * 9;
        Error::Budget { budget, minimum, minimum_with_q8: helps.then_some(with_q8), context, given }
    }

    /// The least memory that loads with any schedule.
    pub fn minimum(&self, context: usize) -> usize {
        self.minimum_with(context, CHUNKS[0], BUNDLE_REQUESTS[0])
    }

    /// The memory beyond which one sequence runs no faster.
    pub fn ample(&self, context: usize) -> usize {
        let largest_chunk = CHUNKS[CHUNKS.len() - 1];
        self.minimum(context).max(self.whole(context, largest_chunk) + self.embedding)
    }

    /// A context that was `asked` for is exact. The default one may shrink.
    pub fn context_range(&self, asked: Option<usize>) -> Result<ContextRange> {
        let limit = self.header.architecture.context_limit;
        let wanted = asked.unwrap_or(DEFAULT_CONTEXT.min(limit));
        if !(1..=limit).contains(&wanted) {
            let complaint =
                format!("`context` is {wanted}, but this model allows from 1 to {limit}");
            return Err(Error::Argument(complaint));
        }
        Ok(ContextRange { wanted, least: asked.unwrap_or(LEAST_CONTEXT.min(limit)) })
    }

    /// The largest chunk whose scratch leaves most of `spare` bytes to the cache.
    pub(super) fn modest_chunk(&self, context: usize, spare: usize) -> usize {
        let is_modest = |&chunk: &usize| self.scratch(context, chunk) <= spare / 12;
        CHUNKS.into_iter().rev().find(is_modest).unwrap_or(CHUNKS[0])
    }

    /// The longest context in `range` that fits. If it shrinks, it leaves prefill some scratch.
    pub fn longest_context(&self, range: ContextRange, ceiling: usize) -> usize {
        let ContextRange { wanted, least } = range;
        let fits =
            |context, chunk| self.minimum_with(context, chunk, BUNDLE_REQUESTS[0]) <= ceiling;
        if fits(wanted, CHUNKS[0]) {
            return wanted;
        }
        let unavoidable = self.fixed_weights + self.base_runtime + self.draft_bytes(least);
        let spare = ceiling.saturating_sub(unavoidable);
        let modest = self.modest_chunk(wanted, spare);
        let suits = |&chunk: &usize| chunk <= modest && fits(least, chunk);
        let chunk = CHUNKS.into_iter().rev().find(suits).unwrap_or(CHUNKS[0]);
        let mut contexts = (least..=wanted).rev().step_by(TILE_POSITIONS);
        contexts.find(|&context| fits(context, chunk)).unwrap_or(least)
    }
}
