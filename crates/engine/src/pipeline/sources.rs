//! The two pipelines together, and the sharing of pages between their segments and the KV cache.

use super::{BundlePipeline, Pipeline, Traffic};
use crate::kv::KvCache;
use crate::{Budget, Interrupt, Result};

/// Where a model's FFN weights come from.
pub(crate) struct Sources {
    pub clusters: Pipeline,
    /// `None` unless there are predictors and some clusters may not be resident.
    pub bundles: Option<BundlePipeline>,
}

impl Sources {
    /// Sizes the KV cache for `positions`, and divides what is left between hot and cold.
    pub fn make_room(
        &mut self,
        kv: &mut KvCache,
        positions: usize,
        budget: &Budget,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        let Some(bundles) = &mut self.bundles else {
            return kv.resize(positions, &mut self.clusters, interrupt);
        };
        let cold = budget.cold_pages(kv.shape.pages(positions, budget.page_bytes));
        // Whichever of the two shrinks goes first, so that the other never asks for too much.
        bundles.resize(cold.min(bundles.pages()), &mut self.clusters, interrupt)?;
        kv.resize(positions, &mut self.clusters, interrupt)?;
        bundles.resize(cold, &mut self.clusters, interrupt)
    }

    /// Makes a clean start after a step that ended early.
    pub fn abandon(&self, interrupt: &mut Interrupt) -> Result<()> {
        self.clusters.abandon(interrupt)?;
        self.bundles.as_ref().map_or(Ok(()), |bundles| bundles.abandon(interrupt))
    }

    pub fn traffic(&self) -> Traffic {
        self.clusters.traffic()
            + self.bundles.as_ref().map(BundlePipeline::traffic).unwrap_or_default()
    }
}
