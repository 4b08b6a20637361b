//! Divides the memory ceiling as a schedule says, before any of it is allocated.

use platform::flash::QUEUE_DEPTH;

use super::needs::{DRAFT_CHUNK, MemoryNeeds, REQUEST_BYTES};
use super::schedule::{CHUNKS, Schedule};
use crate::error::{Error, Result};
use crate::pipeline::{DEFAULT_STAGING, MIN_STAGING, PageShares};

/// Beside a model that is held whole, large schemas have the first claim to this many free bytes.
const LARGE_SCHEMA_BYTES: usize = 32 << 20;
/// The KV cache may then grow by this many contexts, for other conversations and batch members.
const MOST_EXTRA_CONTEXTS: usize = 3;
const MOST_EXTRA_KV_BYTES: usize = 1 << 30;

/// The memory that a model may take, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Ceiling {
    /// What the model and its draft have to fit in.
    pub bytes: usize,
    /// Whether the user chose `bytes`. If not, it is what the system can spare.
    pub is_given: bool,
    /// Whether `bytes` comes from a plan of version 0.1.0, which set no room aside for a request.
    pub lacks_request_room: bool,
    /// Free memory beyond `bytes`, which large schemas and further conversations may take.
    pub headroom: usize,
    /// What the system can spare. Further conversations keep within it, however high `bytes` is.
    pub system_spare: usize,
}

/// Where a model's memory goes.
#[derive(Clone, Debug)]
pub struct Budget {
    /// The ceiling, as given or as found.
    pub ceiling: usize,
    /// The most that the model takes, large schemas aside. If the model is held whole, this can be
    /// less than `ceiling`, or more by some of the headroom.
    pub claimed_bytes: usize,
    /// The most tokens in one sequence.
    pub context: usize,
    /// The most tokens in one prefill step.
    pub chunk: usize,
    /// The size of a page, which holds any one cluster or some KV tiles.
    pub page_bytes: usize,
    /// The memory that the hot and cold segments, the KV cache and staging share.
    shared_bytes: usize,
    /// The pages that reads pass through. 0 if the model is held whole.
    pub staging_pages: usize,
    /// The most pages that the KV cache can take. They hold at least one context.
    pub(crate) most_kv_pages: usize,
    /// The memory that holds all of the trunk.
    trunk_bytes: usize,
    /// The pages for single bundles, until the KV cache has taken all of the hot segment's.
    pub most_cold_pages: usize,
    /// What the cold segment takes besides its pages.
    cold_overhead: usize,
    /// Whether an embedding table that could stay on flash is held in memory.
    pub holds_embedding: bool,
    /// Whether decoding uses predictors.
    pub predicts: bool,
    /// The bytes that one request's schema may take: those set aside, and any that nothing needs.
    pub request_room: usize,
}

/// A budget's ceiling in parts, while the KV cache holds one sequence. The fields as far as
/// `unused` add up to the ceiling, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct MemoryLayout {
    /// The weights that are always in memory.
    pub fixed_weights: usize,
    /// The tokenizer, the room for a request, code and bookkeeping.
    pub runtime: usize,
    /// All of the draft model.
    pub draft: usize,
    /// The activations of a pass.
    pub scratch: usize,
    /// The sequence's keys and values, and its recurrences.
    pub kv_cache: usize,
    /// Pages that only the KV cache can use, as sequences grow or multiply.
    pub kv_room: usize,
    /// The buffers that reads pass through.
    pub staging: usize,
    /// The cache of single neurons.
    pub cold_segment: usize,
    /// An embedding table that could have stayed on flash.
    pub embeddings: usize,
    /// The resident pieces of the trunk: the matrices of the mixers and the head.
    pub trunk: usize,
    /// The resident clusters.
    pub hot_segment: usize,
    /// What no part claims. Large schemas may take it.
    pub unused: usize,

    /// What `kv_cache` grows to with a full context.
    pub full_kv_cache: usize,
    /// What `trunk` would be with every piece that is not on the GPU.
    pub full_trunk: usize,
    /// What `hot_segment` would be with every cluster that is not on the GPU.
    pub full_hot_segment: usize,
}

/// What the system can spare, less a margin for page tables, kernel buffers and the caller.
pub fn automatic_ceiling() -> Result<usize> {
    let unknown = || Error::Argument("the free memory cannot be found here; pass `memory`".into());
    platform::trim_heap();
    let available = usize::try_from(platform::available_memory().ok_or_else(unknown)?);
    let available = available.unwrap_or(usize::MAX);
    Ok(available.saturating_sub(margin_of(available)))
}

/// What an automatic ceiling leaves free of `available` bytes.
pub(crate) fn margin_of(available: usize) -> usize {
    (8 << 20) + available / 24
}

impl Budget {
    /// Holds the model whole if it fits, and else gives pages to staging and the cold segment.
    pub fn divide(
        needs: &MemoryNeeds,
        schedule: &Schedule,
        context: usize,
        mut ceiling: Ceiling,
    ) -> Result<Self> {
        let minimum = needs.minimum_with(context, schedule.chunk, schedule.bundle_request);
        let whole = needs.whole(context, schedule.chunk);
        let with_trunk = (minimum + needs.trunk_bytes).min(whole).max(minimum);
        let needed = if schedule.staging_bytes == 0 { whole } else { with_trunk };
        if ceiling.lacks_request_room && ceiling.bytes < needed {
            // A plan that lacks only the room keeps the largest layout that it had, and the room
            // comes on top. So do the margins of the trunk's pieces, which it did not know of either.
            let lacking = REQUEST_BYTES + needs.piece_overhead();
            let layouts = [whole + needs.embedding, whole, with_trunk];
            let lacks_only_room = |&bytes: &usize| bytes <= ceiling.bytes + lacking;
            let possible = &layouts[if schedule.staging_bytes == 0 { 0 } else { 2 }..];
            let kept = possible.iter().copied().find(lacks_only_room);
            ceiling.bytes = ceiling.bytes.max(kept.unwrap_or(0));
        }
        if ceiling.bytes < minimum {
            return Err(needs.refusal(ceiling.bytes, minimum, context, ceiling.is_given));
        }
        let bare = Self::held_whole(needs, ceiling.bytes, context, schedule.chunk);
        Ok(if whole <= ceiling.bytes {
            bare.with_extras(needs, ceiling)
        } else {
            bare.streaming(needs, schedule)
        })
    }

    /// The budget with another `ceiling`, for a model that was loaded with `first` and `schedule`.
    /// One that `streams` keeps its staging however much memory it gets.
    ///
    /// A ceiling that was not given may be below the minimum. The cache is then empty, and the KV
    /// cache takes only what it needs.
    pub(crate) fn resized(
        first: &Self,
        needs: &MemoryNeeds,
        schedule: &Schedule,
        ceiling: Ceiling,
        streams: bool,
    ) -> Result<Self> {
        let (&Self { context, page_bytes, .. }, bytes) = (first, ceiling.bytes);
        let minimum = first.least_ceiling(needs, schedule);
        if ceiling.is_given && bytes < minimum {
            return Err(needs.refusal(bytes, minimum, context, true));
        }
        let bare = Self::held_whole(
            needs,
            bytes,
            context,
            first.chunk_for(needs, schedule, bytes, streams),
        );
        if !streams && bare.claimed_bytes <= bytes {
            return Ok(bare.with_extras(needs, ceiling));
        }
        // The plan's staging may be shallow for lack of memory, or absent.
        let staging_pages = match first.staging_pages {
            planned @ 1.. if bytes <= first.ceiling => planned,
            planned => planned.max(DEFAULT_STAGING),
        };
        let cold_bytes =
            if first.staging_pages > 0 { schedule.cold_bytes } else { needs.cluster_bytes / 8 };
        let staging_bytes = staging_pages * page_bytes;
        let streaming = bare
            .clone()
            .streaming(needs, &Schedule { staging_bytes, cold_bytes, ..schedule.clone() });
        let Self { staging_pages, most_cold_pages, cold_overhead, .. } = streaming;
        let reading_bytes = (staging_pages + most_cold_pages) * page_bytes;
        let rest = bytes.saturating_sub(reading_bytes + cold_overhead);
        if rest < bare.claimed_bytes {
            return Ok(streaming);
        }
        let roomy = bare.with_extras(needs, Ceiling { bytes: rest, ..ceiling });
        // As with less memory, sequences may push out clusters, so that growing never pauses one.
        let cluster_pages = needs.cluster_bytes / page_bytes;
        Ok(Self {
            most_kv_pages: roomy.most_kv_pages + cluster_pages,
            claimed_bytes: roomy.claimed_bytes + reading_bytes + cold_overhead,
            shared_bytes: roomy.shared_bytes + reading_bytes,
            staging_pages,
            most_cold_pages,
            cold_overhead,
            ..roomy
        })
    }

    /// The least that a model which was loaded with this budget can be resized to.
    pub(crate) fn least_ceiling(&self, needs: &MemoryNeeds, schedule: &Schedule) -> usize {
        needs.minimum_with(self.context, self.chunk.min(CHUNKS[0]), schedule.bundle_request)
    }

    /// The prefill chunk for a ceiling of `bytes`. Near this budget's ceiling it stays as planned,
    /// unless a smaller one lets a model that is held whole stay so.
    fn chunk_for(
        &self,
        needs: &MemoryNeeds,
        schedule: &Schedule,
        bytes: usize,
        streams: bool,
    ) -> usize {
        let context = self.context;
        let modest = needs.modest_chunk(context, bytes.saturating_sub(needs.unpaged(context, 1)));
        let most = match () {
            () if bytes < self.ceiling / 4 * 3 => self.chunk.min(modest),
            // A GPU's buffers were made for the first chunk.
            () if bytes <= self.ceiling || needs.gpu_bytes() > 0 => self.chunk,
            () => self.chunk.max(modest),
        };
        let chunks = [most].into_iter().chain(CHUNKS.into_iter().rev().filter(|&own| own < most));
        let holds_all = |&chunk: &usize| !streams && needs.whole(context, chunk) <= bytes;
        let loads =
            |&chunk: &usize| needs.minimum_with(context, chunk, schedule.bundle_request) <= bytes;
        let best = chunks.clone().find(holds_all).or_else(|| chunks.clone().find(loads));
        best.unwrap_or(most.min(CHUNKS[0]))
    }

    /// The most that [`PageShares::shared_bytes`] could come to, under any ceiling.
    pub(crate) fn most_shared_bytes(&self, needs: &MemoryNeeds) -> usize {
        let kv_pages = (1 + MOST_EXTRA_CONTEXTS) * needs.kv_pages(self.context);
        let pages = kv_pages + QUEUE_DEPTH + needs.cold_pages().end();
        needs.cacheable_bytes() + pages * self.page_bytes
    }

    /// The bytes that can be allocated beside the peak of parsing the tokenizer. A request's room is
    /// kept free, so that the system's margin is not touched meanwhile.
    pub(crate) fn room_while_parsing(&self, needs: &MemoryNeeds) -> usize {
        let allowed = self.claimed_bytes.saturating_add(self.request_room - REQUEST_BYTES);
        allowed.saturating_sub(needs.parsing_peak + REQUEST_BYTES)
    }

    /// What the model takes besides the cache, the KV cache and staging.
    pub(crate) fn unshared_bytes(&self) -> usize {
        self.claimed_bytes - self.shared_bytes
    }

    /// The budget of the draft in `needs`, for which [`Self::divide`] has left room.
    pub(crate) fn for_draft(&self, needs: &MemoryNeeds) -> Option<Self> {
        let (draft, context) = needs.draft(self.context)?;
        Some(Self::held_whole(draft, needs.draft_bytes(self.context), context, DRAFT_CHUNK))
    }

    /// Room for the trunk, every cluster and one context, and nothing more.
    fn held_whole(needs: &MemoryNeeds, ceiling: usize, context: usize, chunk: usize) -> Self {
        Self {
            ceiling,
            claimed_bytes: needs.whole(context, chunk),
            context,
            chunk: needs.pass_rows(context, chunk),
            page_bytes: needs.page_bytes,
            shared_bytes: needs.cacheable_bytes() + needs.kv_pages(context) * needs.page_bytes,
            staging_pages: 0,
            most_kv_pages: needs.kv_pages(context),
            trunk_bytes: needs.trunk_bytes,
            most_cold_pages: 0,
            cold_overhead: 0,
            holds_embedding: false,
            predicts: needs.predicts(),
            request_room: REQUEST_BYTES,
        }
    }

    /// Spends what a whole model leaves free: on the embeddings, large schemas and more KV pages.
    /// A page takes no memory until it is first written.
    fn with_extras(self, needs: &MemoryNeeds, ceiling: Ceiling) -> Self {
        let holds_embedding =
            needs.embedding > 0 && self.claimed_bytes + needs.embedding <= ceiling.bytes;
        let used = self.claimed_bytes + if holds_embedding { needs.embedding } else { 0 };
        let free = (ceiling.bytes - used).saturating_add(ceiling.headroom);
        let kv_room = free
            .min(ceiling.system_spare.saturating_sub(used))
            .saturating_sub(LARGE_SCHEMA_BYTES)
            .min(MOST_EXTRA_KV_BYTES);
        let extra_pages =
            (kv_room / self.page_bytes).min(MOST_EXTRA_CONTEXTS * needs.kv_pages(self.context));
        let extra_bytes = extra_pages * self.page_bytes;
        Self {
            claimed_bytes: used + extra_bytes,
            shared_bytes: self.shared_bytes + extra_bytes,
            most_kv_pages: self.most_kv_pages + extra_pages,
            holds_embedding,
            request_room: (free - extra_bytes).saturating_add(REQUEST_BYTES),
            ..self
        }
    }

    /// Turns all of the ceiling that is left into pages, of which some go to reading.
    fn streaming(self, needs: &MemoryNeeds, schedule: &Schedule) -> Self {
        let Self { ceiling, context, chunk, page_bytes, .. } = self;
        let cold_overhead = needs.cold_overhead(schedule.bundle_request);
        let unshared_bytes = needs.unpaged(context, chunk) + cold_overhead;
        let shared_bytes = ceiling.saturating_sub(unshared_bytes);
        let spare_pages = |bytes: usize| (bytes / page_bytes).saturating_sub(needs.working_pages());
        let most_staging = QUEUE_DEPTH.min(spare_pages(shared_bytes) + MIN_STAGING);
        // One sequence may push the trunk out, but further ones may not.
        let beside_trunk = spare_pages(shared_bytes.saturating_sub(needs.trunk_bytes));
        let (least_cold, most_cold) = needs.cold_pages().into_inner();
        Self {
            claimed_bytes: unshared_bytes + shared_bytes,
            shared_bytes,
            most_kv_pages: self.most_kv_pages.max(beside_trunk),
            staging_pages: (schedule.staging_bytes / page_bytes).clamp(MIN_STAGING, most_staging),
            most_cold_pages: (schedule.cold_bytes / page_bytes).clamp(least_cold, most_cold),
            cold_overhead,
            ..self
        }
    }

    /// The parts of the ceiling while the KV cache holds one sequence of `positions`.
    pub fn layout(&self, needs: &MemoryNeeds, positions: usize) -> MemoryLayout {
        let Self { context, chunk, page_bytes, shared_bytes, .. } = *self;
        let kv_pages = needs.kv_pages(positions.min(context));
        let cold_pages = self.page_shares().cold_pages(kv_pages);
        let staging_pages =
            self.staging_pages.min(shared_bytes / page_bytes - kv_pages - cold_pages);
        let hot_room = self.page_shares().hot_bytes(kv_pages);
        let trunk = hot_room.min(needs.trunk_bytes);
        let hot_segment = (hot_room - trunk).min(needs.cluster_bytes);
        let embeddings = if self.holds_embedding { needs.embedding } else { 0 };
        let unpaged = needs.unpaged(context, chunk) + self.cold_overhead + embeddings;
        MemoryLayout {
            fixed_weights: needs.fixed_weights,
            runtime: needs.runtime(context),
            draft: needs.draft_bytes(context),
            scratch: needs.scratch(context, chunk),
            kv_cache: kv_pages * page_bytes,
            kv_room: hot_room - trunk - hot_segment,
            staging: staging_pages * page_bytes + self.cold_overhead,
            cold_segment: cold_pages * page_bytes,
            embeddings,
            trunk,
            hot_segment,
            unused: self.ceiling.saturating_sub(unpaged + shared_bytes),
            full_kv_cache: needs.kv_pages(context) * page_bytes,
            full_trunk: needs.trunk_bytes,
            full_hot_segment: needs.cluster_bytes,
        }
    }

    /// What the pipelines need to know of this budget.
    pub(crate) fn page_shares(&self) -> PageShares {
        let Self { page_bytes, shared_bytes, staging_pages, most_cold_pages, predicts, .. } = *self;
        let trunk_bytes = self.trunk_bytes;
        PageShares {
            page_bytes,
            shared_bytes,
            trunk_bytes,
            staging_pages,
            most_cold_pages,
            predicts,
        }
    }

    /// The pages that the KV cache can take without narrowing staging.
    pub(crate) fn cache_pages(&self) -> usize {
        let most =
            self.most_kv_pages.saturating_sub(self.staging_pages.saturating_sub(MIN_STAGING));
        most.min((self.shared_bytes / self.page_bytes).saturating_sub(self.staging_pages))
    }
}
