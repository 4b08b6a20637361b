//! Divides the memory ceiling, before any of it is allocated.

use kernels::{MAX_ROWS, TILE_POSITIONS};
use platform::flash::{QUEUE_DEPTH, Reader};

use crate::format::{Header, ModelFile};
use crate::forward::Scratch;
use crate::kv::KvShape;
use crate::pipeline::{ColdShape, MIN_STAGING};
use crate::text::{Footprint, Tokenizer};
use crate::trace::Trace;
use crate::weights::Fixed;
use crate::{Error, LoadOptions, Result};

const MIB: usize = 1 << 20;
const DEFAULT_CONTEXT: usize = 4096;
/// The default context does not shrink below this.
const LEAST_CONTEXT: usize = 256;
/// Prefill chunks to choose from. Each chunk reads the missing weights once.
const CHUNKS: [usize; 6] = [512, 256, 128, 64, 32, 16];
/// Enough reads in flight to keep the disk busy through the head and a layer's attention.
const STAGING_BYTES: usize = 24 * MIB;
/// The cold segment has at least this many pages, so that several clusters can be in flight.
const MIN_COLD: usize = 4;
/// This library's code as it is paged in, the template engine, and the allocator's slack.
const RUNTIME_BYTES: usize = 12 * MIB;

/// Where a model's memory goes.
#[derive(Clone, Debug)]
pub struct Budget {
    /// The ceiling, as given or as found.
    pub ceiling: usize,
    /// The most tokens in one sequence.
    pub context: usize,
    /// The default context, if it had to shrink.
    pub shrunk_from: Option<usize>,
    /// The most tokens in one prefill step.
    pub chunk: usize,
    /// The size of a page, which holds one cluster or some KV tiles.
    pub page_bytes: usize,
    /// The pages that the hot segment, the KV cache and staging share.
    pub pages: usize,
    /// Those of them that reads pass through. None are needed if the model fits whole.
    pub staging_pages: usize,
    /// Whether an untied embedding table is held in memory.
    pub holds_embedding: bool,
    /// Whether decoding uses predictors.
    pub predicts: bool,
    clusters: usize,
}

/// What the system can spare, less a margin for page tables, kernel buffers and the caller.
pub(crate) fn automatic_ceiling() -> Result<usize> {
    let unknown = || Error::Argument("the free memory cannot be found here; pass `memory`".into());
    platform::trim_heap();
    let available = usize::try_from(platform::available_memory().ok_or_else(unknown)?);
    let available = available.unwrap_or(usize::MAX);
    Ok(available.saturating_sub(8 * MIB + available / 24))
}

struct Costs<'a> {
    header: &'a Header,
    threads: usize,
    /// What depends on neither the context nor the chunk.
    fixed: usize,
    kv: KvShape,
    page_bytes: usize,
    clusters: usize,
    /// The pages without which nothing could be read.
    working_pages: usize,
}

impl Costs<'_> {
    fn unpaged(&self, context: usize, chunk: usize) -> usize {
        let scratch = Scratch::bytes(self.header, chunk.min(context), self.threads);
        self.fixed + scratch + context * Tokenizer::BYTES_PER_PROMPT_TOKEN
    }

    fn kv_pages(&self, context: usize) -> usize {
        self.kv.pages(context, self.page_bytes)
    }

    fn minimum(&self, context: usize, chunk: usize) -> usize {
        let pages = self.kv_pages(context) + self.working_pages.min(self.clusters);
        self.unpaged(context, chunk) + pages * self.page_bytes
    }
}

impl Budget {
    /// The pages for single bundles, when the KV cache has `kv_pages`.
    ///
    /// Neurons are stored by firing rate, so most of the room goes to whole clusters of the most
    /// active ones. The cold segment follows the text at hand among the rest.
    pub(crate) fn cold_pages(&self, kv_pages: usize) -> usize {
        if !self.predicts || self.staging_pages == 0 {
            return 0;
        }
        let room = self.pages.saturating_sub(self.staging_pages + kv_pages);
        (room / 8).min(self.clusters.saturating_sub(room)).max(MIN_COLD)
    }

    pub(crate) fn most_cold_pages(&self) -> usize {
        (self.pages.min(self.clusters) / 8).max(MIN_COLD)
    }

    pub(crate) fn divide(
        file: &ModelFile,
        header: &Header,
        tokenizer: Footprint,
        options: &LoadOptions,
        ceiling: usize,
        threads: usize,
    ) -> Result<Self> {
        let (shape, kv, clusters) =
            (&header.architecture, KvShape::of(header), header.clusters().count());
        let largest = header.clusters().map(|cluster| file.buffer_bytes(cluster.data)).max();
        let cold = ColdShape::of(header).filter(|_| !options.exact);
        // A page of the cold segment must hold every bundle of a cluster.
        let cold_page = cold.map_or(0, |cold| cold.slot_bytes * MAX_ROWS);
        let page_bytes = largest.unwrap_or(0).max(kv.tile_bytes()).max(cold_page);
        let page_bytes = page_bytes.next_multiple_of(file.flash.alignment());
        let bookkeeping =
            RUNTIME_BYTES + threads * MIB / 4 + clusters * 256 + shape.vocabulary * 16;
        let fixed = Fixed::bytes(file, &Fixed::sections(header, cold.is_some()))
            + tokenizer.resident
            + Reader::page_cache_bytes(&file.flash)
            + cold.map_or(0, |cold| {
                cold.bytes(file, (clusters / 8).max(MIN_COLD) * (page_bytes / cold.slot_bytes))
            })
            + if options.trace { Trace::BYTES } else { 0 }
            + bookkeeping;
        let working_pages = MIN_STAGING + cold.map_or(0, |_| MIN_COLD);
        let costs = Costs { header, threads, fixed, kv, page_bytes, clusters, working_pages };

        let limit = shape.context_limit;
        let wanted = options.context.unwrap_or(DEFAULT_CONTEXT.min(limit));
        if !(1..=limit).contains(&wanted) {
            let complaint =
                format!("`context` is {wanted}, but this model allows from 1 to {limit}");
            return Err(Error::Argument(complaint));
        }
        let least = options.context.unwrap_or(LEAST_CONTEXT.min(limit));
        // The tokenizer's parser has come and gone before the weights arrive.
        let minimum = costs.minimum(least, CHUNKS[5]).max(bookkeeping + tokenizer.parsing);
        if ceiling < minimum {
            let given = options.memory.is_some();
            return Err(Error::Budget { budget: ceiling, minimum, context: least, given });
        }

        let fits = |context, chunk| costs.minimum(context, chunk) <= ceiling;
        let modest = |chunk| Scratch::bytes(header, chunk, threads) <= (ceiling - fixed) / 12;
        let sized_for = if fits(wanted, CHUNKS[5]) { wanted } else { least };
        let chunk = CHUNKS.into_iter().find(|&chunk| modest(chunk) && fits(sized_for, chunk));
        let chunk = chunk.unwrap_or(CHUNKS[5]);
        let mut contexts = (least..=wanted).rev().step_by(TILE_POSITIONS);
        let context = contexts.find(|&context| fits(context, chunk)).unwrap_or(least);

        let room = ceiling - costs.unpaged(context, chunk);
        let whole = clusters + costs.kv_pages(context);
        let pages = whole.min(room / page_bytes);
        let staging = (STAGING_BYTES / page_bytes).min(pages / 12).clamp(MIN_STAGING, QUEUE_DEPTH);
        let embedding =
            header.embedding.as_ref().map(|stored| file.buffer_bytes(stored.table.data));
        Ok(Self {
            ceiling,
            context,
            shrunk_from: (context < wanted).then_some(wanted),
            chunk: chunk.min(context),
            predicts: cold.is_some(),
            clusters,
            page_bytes,
            pages,
            staging_pages: if pages == whole { 0 } else { staging },
            holds_embedding: embedding.is_some_and(|bytes| whole * page_bytes + bytes <= room),
        })
    }
}
