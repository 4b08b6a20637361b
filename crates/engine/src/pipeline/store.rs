//! The two pipelines together, and the pages that they lend to the state of sequences.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use platform::{Buffer, lock};

use super::bundles::BundlePipeline;
use super::clusters::ClusterPipeline;
use super::page_table::MIN_STAGING;
use super::shares::{DEFAULT_STAGING, MIN_COLD, PageShares};
use super::traffic::Traffic;
use crate::error::{Interrupt, Result};
use crate::limits::MAX_RUNNING_SEQUENCES;

/// How a running pass and the thread that watches the system's memory keep each other informed.
pub(crate) struct CacheGauge {
    /// The bytes of the pages and clusters that are in use.
    pub used_bytes: AtomicUsize,
    /// The most that they may take. A pass obeys this before its next layer.
    pub limit_bytes: AtomicUsize,
}

/// Where a model's trunk and FFN weights come from. It starts out with all of the model's pages.
pub(crate) struct WeightStore {
    pub clusters: ClusterPipeline,
    /// `None` unless there are predictors and some clusters may not be resident.
    pub bundles: Option<BundlePipeline>,
    pub gauge: Arc<CacheGauge>,
    shares: PageShares,
    lent_pages: usize,
}

impl WeightStore {
    /// The pipeline must have been made with `shares`.
    pub fn new(clusters: ClusterPipeline, shares: PageShares) -> Self {
        let used_bytes = lock(&clusters.page_table).used_bytes().into();
        let gauge = Arc::new(CacheGauge { used_bytes, limit_bytes: usize::MAX.into() });
        Self { clusters, bundles: None, gauge, shares, lent_pages: 0 }
    }

    /// From now on, predicted neurons are fetched singly.
    pub fn add_bundles(&mut self, bundles: BundlePipeline) {
        (self.bundles, self.clusters.leaves_bundles) = (Some(bundles), true);
    }

    /// The largest [`PageShares::shared_bytes`] that it has address space for.
    pub fn most_shared_bytes(&self) -> usize {
        lock(&self.clusters.page_table).most_bytes()
    }

    /// Divides the pages anew, between layers. What no longer fits goes back to the system at once,
    /// and new room fills as weights are read. If the store streams, so must `shares`.
    ///
    /// The pages that are lent stay so, and the pipelines keep those that they need to work, even if
    /// `shares` has too few.
    pub fn reshare(&mut self, shares: PageShares, interrupt: &mut Interrupt) -> Result<()> {
        let least_bytes = if shares.staging_pages > 0 { self.least_bytes(0) } else { 0 };
        let shared_bytes = shares.shared_bytes.max(least_bytes);
        self.apply(PageShares { shared_bytes, ..shares }, interrupt)
    }

    fn apply(&mut self, shares: PageShares, interrupt: &mut Interrupt) -> Result<()> {
        self.narrow_staging(interrupt)?;
        let mut cold_pages = 0;
        if let Some(bundles) = &mut self.bundles {
            cold_pages = shares.cold_pages(self.lent_pages).min(bundles.pages());
            bundles.resize(cold_pages, &mut self.clusters, interrupt)?;
        }
        self.clusters.resize(shares, self.lent_pages + cold_pages, interrupt)?;
        self.shares = shares;
        self.gauge.used_bytes.store(lock(&self.clusters.page_table).used_bytes(), Relaxed);
        Ok(())
    }

    /// The memory without which a store that streams could not lend `more_pages`.
    fn least_bytes(&self, more_pages: usize) -> usize {
        let cold_pages = if self.shares.predicts { MIN_COLD } else { 0 };
        (self.lent_pages + more_pages + MIN_STAGING + cold_pages) * self.shares.page_bytes
    }

    /// Shrinks to the gauge's limit, and reports what is in use. Call it between layers: a whole pass
    /// can take longer than the system would wait.
    pub fn heed_gauge(&mut self, interrupt: &mut Interrupt) -> Result<()> {
        let shared_bytes = self.gauge.limit_bytes.load(Relaxed).max(self.least_bytes(0));
        let used_bytes = lock(&self.clusters.page_table).used_bytes();
        // A model that is held whole does not start to stream for pages that it has never touched.
        let taken_bytes = if self.clusters.streams { self.shares.shared_bytes } else { used_bytes };
        if shared_bytes < taken_bytes {
            let staging_pages =
                if self.clusters.streams { self.shares.staging_pages } else { DEFAULT_STAGING };
            return self
                .apply(PageShares { shared_bytes, staging_pages, ..self.shares }, interrupt);
        }
        self.gauge.used_bytes.store(used_bytes, Relaxed);
        Ok(())
    }

    /// Lends a page between passes: the hot segment's while it has any, then the cold segment's,
    /// and then staging's. A store that the system has squeezed below its minimum grows by the page.
    pub fn lend_page(&mut self, interrupt: &mut Interrupt) -> Result<Buffer> {
        if self.clusters.streams && self.shares.shared_bytes < self.least_bytes(1) {
            self.apply(PageShares { shared_bytes: self.least_bytes(1), ..self.shares }, interrupt)?;
        }
        if let Some(bundles) = &mut self.bundles {
            let cold_pages = self.shares.cold_pages(self.lent_pages + 1).min(bundles.pages());
            bundles.resize(cold_pages, &mut self.clusters, interrupt)?;
        }
        let page = self.clusters.surrender_page(interrupt)?;
        self.lent_pages += 1;
        Ok(page)
    }

    /// Takes back a page from [`Self::lend_page`], between passes.
    pub fn take_back(&mut self, page: Buffer) {
        self.lent_pages -= 1;
        self.clusters.receive_page(page);
    }

    /// Gives the cold segment its share of the pages that are not lent. Call it before each pass.
    pub fn rebalance(&mut self, interrupt: &mut Interrupt) -> Result<()> {
        let Some(bundles) = &mut self.bundles else { return Ok(()) };
        bundles.resize(self.shares.cold_pages(self.lent_pages), &mut self.clusters, interrupt)
    }

    /// Widens staging for a pass of `rows` through the `layers` of a mixture. A long batch reads
    /// most of the experts, and the planned staging would leave the disk idle during each mixer.
    ///
    /// A pass that could be the decode step of many requests borrows nothing, or each would evict.
    pub fn widen_staging(&mut self, rows: usize, layers: usize) {
        let is_mixture = || self.clusters.entries.iter().any(|entry| entry.expert > 0);
        if rows > MAX_RUNNING_SEQUENCES && self.clusters.streams && is_mixture() {
            let mut page_table = lock(&self.clusters.page_table);
            let lacking_bytes = page_table.lacking_bytes();
            let pages = self.shares.pages_to_borrow(rows, layers, lacking_bytes, self.lent_pages);
            page_table.borrow_for_staging(pages);
        }
    }

    /// Gives the hot segment back what [`Self::widen_staging`] took. Call it after the last layer.
    pub fn narrow_staging(&mut self, interrupt: &mut Interrupt) -> Result<()> {
        if self.clusters.has_borrowed_pages() { self.clusters.abandon(interrupt) } else { Ok(()) }
    }

    /// What one more page would save the hot segment, in pages read for each token: from 0, if no
    /// cluster is left on flash, to 1.
    pub fn marginal_use(&self) -> f32 {
        self.clusters.marginal_use()
    }

    /// Makes a clean start after a pass that ended early.
    pub fn abandon(&self, interrupt: &mut Interrupt) -> Result<()> {
        self.clusters.abandon(interrupt)?;
        self.bundles.as_ref().map_or(Ok(()), |bundles| bundles.abandon(interrupt))
    }

    pub fn traffic(&self) -> Traffic {
        self.clusters.traffic()
            + self.bundles.as_ref().map(BundlePipeline::traffic).unwrap_or_default()
    }
}
