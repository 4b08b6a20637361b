//! The usage that ranks a model's clusters for the GPU.
//!
//! Another placement rounds differently. So a calibrated model keeps calibration's order for good,
//! and any other follows what has been learned only when that is a clear gain.

use engine::work::{GpuCandidates, Side, Workload};
use engine::{ExpertUsage, Offload};

use super::{Packer, place};
use crate::device::Device;
use crate::error::Result;
use crate::model_costs::ModelFacts;
use crate::plan::{GpuPlacement, USAGE_TOKENS};

/// A placement is outdated once a new order would give the GPU this many times as much work.
const CLEAR_GAIN: f64 = 1.1;

impl ModelFacts {
    /// The best use of `memory` bytes on the device's GPU. `exact` leaves the predictors unused.
    pub fn place(
        &self,
        device: &Device,
        memory: usize,
        exact: bool,
        packer: &mut dyn Packer,
    ) -> Result<GpuPlacement> {
        let header = &self.outline.header;
        let (learned, stored) = (self.learned_order(), ExpertUsage::stored(header));
        let candidates = GpuCandidates::of(header, learned.unwrap_or(&stored), exact);
        let in_tokens = |shares: &Vec<f32>| {
            shares.iter().map(|share| (share * USAGE_TOKENS).round() as u32).collect()
        };
        let layers = learned.map(ExpertUsage::layers).unwrap_or_default();
        let expert_usage = layers.iter().map(in_tokens).collect();
        Ok(GpuPlacement { expert_usage, ..place(&candidates, device, memory, packer)? })
    }

    /// Whether a `placement` that was made earlier should be made again.
    pub fn has_outgrown(&self, placement: &GpuPlacement) -> bool {
        let (header, earlier) = (&self.outline.header, placement.offload());
        if !earlier.suits_experts_of(header) {
            return true;
        }
        let Some(usage) = self.learned_order() else { return !placement.expert_usage.is_empty() };
        let work =
            |offload: &Offload| Workload::of(header, usage, false, offload, Side::Gpu).needed_bytes;
        let reordered = Offload { expert_usage: usage.layers().into(), ..earlier.clone() };
        work(&reordered) > CLEAR_GAIN * work(&earlier)
    }

    /// `None` if the header's figures rank the clusters.
    fn learned_order(&self) -> Option<&ExpertUsage> {
        let is_learned = self.usage.learned_tokens() > 0 && !self.outline.header.is_calibrated();
        is_learned.then_some(&self.usage)
    }
}
