//! The planner's choice of what goes to the GPU.

use crate::format::{Ffn, Header, Part};
use crate::pipeline::ClusterInfo;

/// What a plan puts on the GPU. The default is nothing.
#[derive(Clone, Debug, Default)]
pub struct Offload {
    /// A ceiling on the GPU's buffers, in bytes.
    pub memory: usize,
    /// Whether the GPU's buffers come out of the same RAM as the CPU's.
    pub shares_ram: bool,
    /// For each layer, the number of its clusters on the GPU. The clusters that fire most go first.
    pub clusters: Vec<usize>,
    /// The attention, predictor and head matrices on the GPU.
    pub parts: Vec<Part>,
}

/// The indices of a layer's `entries`, in falling order of how many of their neurons fire.
pub(crate) fn ranking(ffn: &Ffn, entries: &[ClusterInfo]) -> Vec<usize> {
    let mut indices: Vec<_> = (0..entries.len()).collect();
    indices.sort_by(|&a, &b| entries[b].firings(ffn).total_cmp(&entries[a].firings(ffn)));
    indices
}

impl Offload {
    /// Everything that could go to a GPU.
    pub(crate) fn everything(header: &Header) -> Self {
        let (clusters, parts) = (vec![usize::MAX; header.layers.len()], header.parts().collect());
        Self { memory: usize::MAX, shares_ram: false, clusters, parts }
    }

    /// Whether `part` is on the GPU.
    pub(crate) fn has(&self, part: Part) -> bool {
        self.parts.contains(&part)
    }

    /// Whether the fixed segment has to hold `part`. Predictors are needed only if decoding
    /// `predicts`.
    pub(crate) fn leaves(&self, part: Part, predicts: bool) -> bool {
        !self.has(part) && (predicts || !matches!(part, Part::Predictors(_)))
    }

    /// All the clusters of a layer, with `on_gpu` set for the chosen ones.
    pub(crate) fn entries(
        &self,
        header: &Header,
        layer: usize,
        predicts: bool,
    ) -> Vec<ClusterInfo> {
        let ffn = &header.layers[layer].ffn;
        let mut entries = ClusterInfo::of_layer(ffn, predicts);
        if let Some(&count @ 1..) = self.clusters.get(layer) {
            ranking(ffn, &entries).into_iter().take(count).for_each(|i| entries[i].on_gpu = true);
        }
        entries
    }
}
