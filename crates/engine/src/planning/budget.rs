//! Divides the memory ceiling as a schedule says, before any of it is allocated.

use platform::flash::QUEUE_DEPTH;

use super::Demands;
use super::demands::{DRAFT_CHUNK, REQUEST_BYTES};
use crate::error::{Error, Result};
use crate::loading::LoadOptions;
use crate::pipeline::{MIN_COLD, MIN_STAGING, PageShares};

/// Where a model's memory goes.
#[derive(Clone, Debug)]
pub struct Budget {
    /// The ceiling, as given or as found.
    pub ceiling: usize,
    /// The most tokens in one sequence.
    pub context: usize,
    /// The most tokens in one prefill step.
    pub chunk: usize,
    /// The size of a page, which holds one cluster or some KV tiles.
    pub page_bytes: usize,
    /// The pages that the hot and cold segments, the KV cache and staging share.
    pub pages: usize,
    /// Those of them that reads pass through. None are needed if the model fits whole.
    pub staging_pages: usize,
    /// Those that the KV cache can never take.
    least_pages: usize,
    /// Those for single bundles, until the KV cache has taken all of the hot segment's.
    pub most_cold_pages: usize,
    /// Whether an embedding table that could stay on flash is held in memory.
    pub holds_embedding: bool,
    /// Whether decoding uses predictors.
    pub predicts: bool,
    /// The bytes that one request's schema may take: those set aside, and any that nothing needs.
    pub request_room: usize,
}

/// What the system can spare, less a margin for page tables, kernel buffers and the caller.
pub fn automatic_ceiling() -> Result<usize> {
    let unknown = || Error::Argument("the free memory cannot be found here; pass `memory`".into());
    platform::trim_heap();
    let available = usize::try_from(platform::available_memory().ok_or_else(unknown)?);
    let available = available.unwrap_or(usize::MAX);
    Ok(available.saturating_sub((8 << 20) + available / 24))
}

impl Budget {
    /// What the pipelines need to know of this budget.
    pub(crate) fn page_shares(&self) -> PageShares {
        let Self { page_bytes, pages, staging_pages, most_cold_pages, predicts, .. } = *self;
        PageShares { page_bytes, pages, staging_pages, most_cold_pages, predicts }
    }

    /// The pages that the KV cache can take without narrowing staging.
    pub(crate) fn cache_pages(&self) -> usize {
        self.most_kv_pages() - self.staging_pages.saturating_sub(MIN_STAGING)
    }

    /// At least a context's. Several answers at once can need more.
    pub(crate) fn most_kv_pages(&self) -> usize {
        self.pages - self.least_pages
    }

    /// That of the draft in `demands`, for which [`Self::divide`] has left room.
    pub(crate) fn for_draft(&self, demands: &Demands) -> Option<Self> {
        let (draft, context) = demands.draft(self.context)?;
        Some(Self::whole(draft, demands.draft_bytes(self.context), context, DRAFT_CHUNK))
    }

    fn whole(demands: &Demands, ceiling: usize, context: usize, chunk: usize) -> Self {
        Self {
            ceiling,
            context,
            chunk: chunk.min(context),
            page_bytes: demands.page_bytes,
            pages: demands.clusters + demands.kv_pages(context),
            staging_pages: 0,
            least_pages: demands.clusters,
            most_cold_pages: 0,
            holds_embedding: false,
            predicts: demands.cold.is_some(),
            request_room: REQUEST_BYTES,
        }
    }

    pub(crate) fn divide(demands: &Demands, options: &LoadOptions, ceiling: usize) -> Result<Self> {
        let (schedule, page_bytes) = (&options.schedule, demands.page_bytes);
        let (context, _) = demands.contexts(options.context)?;
        let minimum = demands.minimum(context, schedule.chunk, schedule.bundle_request);
        let whole = demands.whole(context, schedule.chunk);
        let ceiling = if options.is_from_a_saved_plan && ceiling < minimum {
            // Version 0.1.0 set no room aside for requests. If the plan lacks only that, it keeps
            // the largest layout that it had, and the room comes on top.
            let layouts = [whole + demands.embedding, whole, minimum];
            let lacks_only_room = |&needs: &usize| needs <= ceiling + REQUEST_BYTES;
            let possible = &layouts[if schedule.staging_bytes == 0 { 0 } else { 2 }..];
            possible.iter().copied().find(lacks_only_room).unwrap_or(ceiling)
        } else {
            ceiling
        };
        if ceiling < minimum {
            let given = options.memory.is_some();
            return Err(Error::Budget { budget: ceiling, minimum, context, given });
        }
        let held_whole = Self {
            holds_embedding: demands.embedding > 0 && whole + demands.embedding <= ceiling,
            ..Self::whole(demands, ceiling, context, schedule.chunk)
        };
        if whole <= ceiling {
            let used = whole + if held_whole.holds_embedding { demands.embedding } else { 0 };
            let unused = (ceiling - used).saturating_add(options.headroom);
            return Ok(Self { request_room: unused.saturating_add(REQUEST_BYTES), ..held_whole });
        }
        let unpaged = demands.unpaged(context, schedule.chunk)
            + demands.cold_overhead(schedule.bundle_request);
        let pages = (ceiling - unpaged) / page_bytes;
        let most_staging = QUEUE_DEPTH.min(pages - demands.working_pages() + MIN_STAGING);
        let cold = (schedule.cold_bytes / page_bytes).clamp(MIN_COLD, demands.most_cold_pages());
        Ok(Self {
            pages,
            least_pages: demands.working_pages(),
            staging_pages: (schedule.staging_bytes / page_bytes).clamp(MIN_STAGING, most_staging),
            most_cold_pages: if held_whole.predicts { cold } else { 0 },
            ..held_whole
        })
    }
}
