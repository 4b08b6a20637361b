//! Gives a loaded model another budget, between passes.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use platform::lock;

use crate::error::{Interrupt, Result};
use crate::memory::{Budget, Ceiling, MemoryNeeds};
use crate::ops::Batch;
use crate::pipeline::{CacheGauge, PageShares};
use crate::readers::Readers;
use crate::scheduler::Scheduler;
use crate::transformer::Transformer;

pub(crate) struct Resizer {
    needs: MemoryNeeds,
    readers: Readers,
    /// The budget that the model was loaded with.
    first: Budget,
    current: Mutex<Budget>,
    /// Whether routing is to prefer resident experts, once any can be missing.
    favours_residents: bool,
    pub gauge: Arc<CacheGauge>,
}

fn automatic(bytes: usize) -> Ceiling {
    Ceiling { bytes, is_given: false, lacks_request_room: false, headroom: 0, system_spare: bytes }
}

impl Resizer {
    pub fn new(
        needs: MemoryNeeds,
        readers: Readers,
        first: Budget,
        favours_residents: bool,
        scheduler: &Scheduler,
    ) -> Self {
        let (current, gauge) =
            (first.clone().into(), Arc::clone(&scheduler.transformer.store.gauge));
        Self { needs, readers, first, current, favours_residents, gauge }
    }

    pub fn budget(&self) -> Budget {
        lock(&self.current).clone()
    }

    /// The least ceiling that can be given.
    pub fn minimum(&self) -> usize {
        self.first.least_ceiling(&self.needs, &self.readers.schedule)
    }

    /// The RAM that the GPU's buffers take, outside the ceiling.
    pub fn gpu_ram(&self) -> usize {
        self.needs.gpu_ram
    }

    /// The size of an embedding table that is held only if there is memory to spare.
    pub fn embedding_bytes(&self) -> usize {
        self.needs.embedding
    }

    /// The budget for a ceiling that the user gave. Further conversations keep within `system_spare`.
    pub fn given_budget(
        &self,
        bytes: usize,
        system_spare: usize,
        scheduler: &Scheduler,
    ) -> Result<Budget> {
        let ceiling = Ceiling { is_given: true, system_spare, ..automatic(bytes) };
        self.budget_for(ceiling, scheduler.transformer.store.clusters.streams())
    }

    /// Moves the ceiling to what the system can spare, which may be below the minimum.
    pub fn follow_system(
        &self,
        bytes: usize,
        scheduler: &mut Scheduler,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        let streams = scheduler.transformer.store.clusters.streams();
        self.apply(self.budget_for(automatic(bytes), streams)?, scheduler, interrupt)
    }

    /// Lowers the ceiling to what loading has filled, when it had to leave the cache short.
    pub fn settle_for(
        &self,
        filled_bytes: usize,
        scheduler: &mut Scheduler,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        let bytes = (self.first.unshared_bytes() + filled_bytes).min(self.first.ceiling);
        self.apply(self.budget_for(automatic(bytes), true)?, scheduler, interrupt)
    }

    /// Whether the speed that was predicted for the first budget holds for `budget` too.
    fn is_near_first(&self, budget: &Budget) -> bool {
        let first = &self.first;
        match first.staging_pages {
            0 => budget.staging_pages == 0,
            _ => budget.ceiling.abs_diff(first.ceiling) <= first.ceiling / 20,
        }
    }

    fn budget_for(&self, ceiling: Ceiling, streams: bool) -> Result<Budget> {
        Budget::resized(&self.first, &self.needs, &self.readers.schedule, ceiling, streams)
    }

    /// Gives up memory first, and takes it last. After an error the model still works, and
    /// [`Self::budget`] says with which of the two.
    pub fn apply(
        &self,
        mut budget: Budget,
        scheduler: &mut Scheduler,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        let Scheduler { transformer, queue, plan, shortcuts, file, is_as_planned, .. } = scheduler;
        transformer.recover(interrupt)?;
        let Transformer { store, pool, embedding_reader, scratch, batch, .. } = transformer;
        let (Self { needs, readers, .. }, old) = (self, self.budget());
        // A model that could not reserve the address space to grow in keeps to what it has.
        let wanted = budget.page_shares();
        let shares = PageShares {
            shared_bytes: wanted.shared_bytes.min(store.most_shared_bytes()),
            ..wanted
        };
        if shares.shared_bytes < wanted.shared_bytes {
            budget.most_kv_pages = budget.most_kv_pages.min(self.first.most_kv_pages);
        }

        let cells = |pages| pool.shape.cells_in(pages, budget.page_bytes);
        let (comfortable_cells, most_cells) =
            (cells(budget.cache_pages()), cells(budget.most_kv_pages));
        queue.resize(budget.chunk.min(old.chunk), comfortable_cells, most_cells, pool);
        let kv_pages = budget.most_kv_pages.min(pool.most_pages());
        pool.set_most_pages(kv_pages, |page| store.take_back(page));
        if let Some(reader) = embedding_reader.as_mut().filter(|_| !budget.holds_embedding) {
            reader.hold(None, interrupt)?;
        }
        store.reshare(shares, interrupt)?;

        pool.set_most_pages(budget.most_kv_pages, |page| store.take_back(page));
        queue.resize(budget.chunk, comfortable_cells, most_cells, pool);
        if budget.chunk != old.chunk {
            *scratch = needs.scratch.allocate(budget.chunk, needs.threads);
            *batch = Batch::new(budget.chunk, budget.context);
        }
        shortcuts.favours_residents = self.favours_residents && budget.staging_pages > 0;
        plan.resize(budget.chunk, !shortcuts.is_exact());
        *lock(&self.current) = budget.clone();
        *is_as_planned = self.is_near_first(&budget);
        self.gauge.limit_bytes.store(usize::MAX, Relaxed);
        platform::trim_heap();

        let header = &needs.header;
        if let Some(shape) =
            needs.cold.filter(|_| budget.most_cold_pages > 0 && store.bundles.is_none())
        {
            let unwrapped = &|device| device;
            store.add_bundles(
                readers.bundle_pipeline(file, header, shape, shares, unwrapped, interrupt)?,
            );
        }
        match embedding_reader.as_mut().filter(|_| budget.holds_embedding) {
            Some(reader) => reader.hold(Some(header.embeddings().data), interrupt),
            None => Ok(()),
        }
    }
}
