//! The memory that a model needs, from its header alone. Plans and budgets both rest on this.

use kernels::{MAX_ROWS, TILE_POSITIONS};
use platform::flash::Reader;

use super::schedule::{BUNDLE_REQUESTS, CHUNKS};
use crate::error::{Error, Result};
use crate::format::{Header, ModelFile, Part, SECTION_ALIGNMENT};
use crate::offload::{Offload, Split};
use crate::ops::FixedSegment;
use crate::pipeline::{ColdShape, MIN_COLD, MIN_STAGING};
use crate::scratch::Scratch;
use crate::state::KvShape;
use crate::text::Footprint;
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

/// What reading from a disk asks of memory.
#[derive(Clone, Copy)]
pub(crate) struct Storage {
    alignment: usize,
    page_cache: usize,
}

impl Storage {
    /// Direct reads of ordinary blocks.
    pub const TYPICAL: Self = Self { alignment: SECTION_ALIGNMENT as usize, page_cache: 0 };

    pub fn of(file: &ModelFile) -> Self {
        Self {
            alignment: file.flash.alignment(),
            page_cache: Reader::page_cache_bytes(&file.flash),
        }
    }
}

pub(crate) struct Demands<'a> {
    pub(super) header: &'a Header,
    threads: usize,
    alignment: usize,
    /// `None` unless predictors are used.
    pub cold: Option<ColdShape>,
    /// What is on the GPU, and the RAM that it takes there.
    pub split: Split,
    shared: usize,
    pub(super) page_bytes: usize,
    /// Those that are not on the GPU.
    pub(super) clusters: usize,
    /// The fixed segment.
    pub(super) weights: usize,
    /// The tokenizer, the room for a request, code and bookkeeping.
    runtime: usize,
    /// The peak while the tokenizer is parsed, which is over before the weights arrive.
    parsing: usize,
    /// A table that can stay on flash: an untied one, or a head that is on the GPU.
    pub(super) embedding: usize,
    pub(super) draft: Option<Box<Self>>,
}

impl<'a> Demands<'a> {
    pub fn new(
        header: &'a Header,
        Storage { alignment, page_cache }: Storage,
        tokenizer: Footprint,
        threads: usize,
        (exact, trace): (bool, bool),
        offload: &Offload,
    ) -> Result<Self> {
        let (cold, clusters) =
            (ColdShape::of(header).filter(|_| !exact), header.clusters().count());
        let split = Split::checked(header, offload, cold.is_some())?;
        let fixed = header.fixed_sections(|part| offload.leaves(part, cold.is_some()));
        let largest = header.clusters().map(|cluster| cluster.data.buffer_bytes(alignment)).max();
        // A page of the cold segment must hold every bundle of a cluster.
        let cold_page = cold.map_or(0, |cold| cold.slot_bytes * MAX_ROWS);
        let page_bytes = largest.unwrap_or(0).max(KvShape::of(header).tile_bytes()).max(cold_page);
        let bookkeeping = RUNTIME_BYTES
            + threads * MIB / 4
            + clusters * 256
            + header.architecture.vocabulary * 16;
        let apart = header.embedding.is_some() || offload.has(Part::Head);
        Ok(Self {
            header,
            threads,
            alignment,
            cold,
            page_bytes: page_bytes.next_multiple_of(alignment),
            clusters: clusters - split.clusters(),
            weights: FixedSegment::bytes(&fixed, alignment),
            runtime: bookkeeping
                + REQUEST_BYTES
                + tokenizer.resident
                + page_cache
                + if trace { Trace::BYTES } else { 0 },
            parsing: bookkeeping + tokenizer.peak,
            embedding: if apart { header.embeddings().data.buffer_bytes(alignment) } else { 0 },
            draft: None,
            shared: if offload.shares_ram { split.bytes() } else { 0 },
            split,
        })
    }

    /// A draft shares the tokenizer and the threads, and uses no predictors and no GPU.
    pub fn with_draft(self, draft: Option<&'a (&ModelFile, Header)>) -> Result<Self> {
        let (none, threads) = (Footprint::default(), self.threads);
        let of = |(file, header): &'a (&ModelFile, Header)| {
            Self::new(header, Storage::of(file), none, threads, (true, false), &Offload::default())
        };
        Ok(Self { draft: draft.map(of).transpose()?.map(Box::new), ..self })
    }

    /// The one that was given, or else what is left of the `spare` memory beside the GPU's.
    pub fn ceiling(&self, given: Option<usize>, spare: usize) -> usize {
        given.unwrap_or(spare.saturating_sub(self.shared))
    }

    /// The draft, and its share of `context`.
    pub(super) fn draft(&self, context: usize) -> Option<(&Self, usize)> {
        let draft = self.draft.as_deref()?;
        Some((draft, context.min(draft.header.architecture.context_limit)))
    }

    pub(super) fn draft_bytes(&self, context: usize) -> usize {
        self.draft(context).map_or(0, |(draft, context)| {
            draft.whole(context, DRAFT_CHUNK) - draft.runtime(context) + MIB
        })
    }

    /// It includes the draft.
    pub(super) fn runtime(&self, context: usize) -> usize {
        self.runtime + context * BYTES_PER_PROMPT_TOKEN + self.draft_bytes(context)
    }

    pub(super) fn scratch(&self, context: usize, chunk: usize) -> usize {
        let chunk = chunk.min(context);
        Scratch::bytes(self.header, chunk, self.threads) + self.split.host_bytes(chunk)
    }

    pub(super) fn unpaged(&self, context: usize, chunk: usize) -> usize {
        self.weights + self.runtime(context) + self.scratch(context, chunk)
    }

    /// What the cold segment takes besides its pages. A model that is held whole has none.
    pub(super) fn cold_overhead(&self, request: usize) -> usize {
        let slots = |cold: ColdShape| self.most_cold_pages() * (self.page_bytes / cold.slot_bytes);
        self.cold.map_or(0, |cold| cold.bytes(self.alignment, request, slots(cold)))
    }

    pub(super) fn most_cold_pages(&self) -> usize {
        (self.clusters / 2).max(MIN_COLD)
    }

    pub(super) fn kv_pages(&self, context: usize) -> usize {
        KvShape::of(self.header).pages(context, self.page_bytes)
    }

    /// The pages without which nothing could be read.
    pub(super) fn working_pages(&self) -> usize {
        MIN_STAGING + self.cold.map_or(0, |_| MIN_COLD)
    }

    /// The memory that holds every cluster beside a full context.
    pub(super) fn whole(&self, context: usize, chunk: usize) -> usize {
        self.unpaged(context, chunk) + (self.clusters + self.kv_pages(context)) * self.page_bytes
    }

    pub(super) fn minimum(&self, context: usize, chunk: usize, request: usize) -> usize {
        let pages = (self.kv_pages(context) + self.working_pages()) * self.page_bytes;
        let streaming = self.unpaged(context, chunk) + self.cold_overhead(request) + pages;
        streaming.min(self.whole(context, chunk)).max(self.parsing)
    }

    /// The context if there were memory enough, and the least that it may shrink to.
    pub(super) fn contexts(&self, asked: Option<usize>) -> Result<(usize, usize)> {
        let limit = self.header.architecture.context_limit;
        let wanted = asked.unwrap_or(DEFAULT_CONTEXT.min(limit));
        if !(1..=limit).contains(&wanted) {
            let complaint =
                format!("`context` is {wanted}, but this model allows from 1 to {limit}");
            return Err(Error::Argument(complaint));
        }
        Ok((wanted, asked.unwrap_or(LEAST_CONTEXT.min(limit))))
    }

    /// The longest context up to `wanted` that fits. If it shrinks, it leaves prefill some scratch.
    pub(super) fn longest_context(&self, (wanted, least): (usize, usize), ceiling: usize) -> usize {
        let fits = |context, chunk| self.minimum(context, chunk, BUNDLE_REQUESTS[0]) <= ceiling;
        if fits(wanted, CHUNKS[0]) {
            return wanted;
        }
        let spare = ceiling.saturating_sub(self.weights + self.runtime + self.draft_bytes(least));
        let modest =
            |&chunk: &usize| self.scratch(wanted, chunk) <= spare / 12 && fits(least, chunk);
        let chunk = CHUNKS.into_iter().rev().find(modest).unwrap_or(CHUNKS[0]);
        let mut contexts = (least..=wanted).rev().step_by(TILE_POSITIONS);
        contexts.find(|&context| fits(context, chunk)).unwrap_or(least)
    }
}
