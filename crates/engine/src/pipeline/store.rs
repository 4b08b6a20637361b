//! The two pipelines together, and the pages that they lend to the state of sequences.

use platform::Buffer;

use super::bundles::BundlePipeline;
use super::clusters::ClusterPipeline;
use super::shares::PageShares;
use super::traffic::Traffic;
use crate::error::{Interrupt, Result};

/// Where a model's FFN weights come from. It starts out with all of the model's pages.
pub(crate) struct FfnStore {
    pub clusters: ClusterPipeline,
    /// `None` unless there are predictors and some clusters may not be resident.
    pub bundles: Option<BundlePipeline>,
    shares: PageShares,
    lent_pages: usize,
}

impl FfnStore {
    /// Both pipelines must have been made with `shares`.
    pub fn new(
        clusters: ClusterPipeline,
        bundles: Option<BundlePipeline>,
        shares: PageShares,
    ) -> Self {
        Self { clusters, bundles, shares, lent_pages: 0 }
    }

    /// Lends a page between passes: the hot segment's while it has any, then the cold segment's,
    /// and then staging's. The caller must leave the pipelines the pages that they need to work.
    pub fn lend_page(&mut self, interrupt: &mut Interrupt) -> Result<Buffer> {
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
