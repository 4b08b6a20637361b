//! The GPU: a third tier, above memory and flash.
//!
//! An [`Offload`] is the planner's choice of what goes there, a [`Split`] says where in its
//! buffers each piece lies, and a [`Gpu`] holds the weights. They never move after loading.

mod resident;
mod split;

pub(crate) use self::resident::Gpu;
pub(crate) use self::split::{
    GpuPredictor, LayerOnGpu, NeuronTable, SUBMISSION_TOKENS, Split, cluster_shape, predictor_shape,
};
use crate::error::{Error, Result};
use crate::format::{Ffn, Header, Part};
use crate::pipeline::ClusterInfo;

/// What a plan puts on the GPU. The default is nothing.
#[derive(Clone, Debug, Default)]
pub struct Offload {
    /// A ceiling on the GPU's buffers.
    pub memory: usize,
    /// Whether those come out of the RAM.
    pub shares_ram: bool,
    /// For each layer: how many of its clusters, of which those that fire most go first.
    pub clusters: Vec<usize>,
    /// Other matrices.
    pub parts: Vec<Part>,
}

/// The indices of a layer's `entries`, those that fire most first.
pub(crate) fn ranking(ffn: &Ffn, entries: &[ClusterInfo]) -> Vec<usize> {
    let mut indices: Vec<_> = (0..entries.len()).collect();
    indices.sort_by(|&a, &b| entries[b].firings(ffn).total_cmp(&entries[a].firings(ffn)));
    indices
}

impl Offload {
    /// All that could go there.
    pub(crate) fn everything(header: &Header) -> Self {
        let (clusters, parts) = (vec![usize::MAX; header.layers.len()], header.parts().collect());
        Self { memory: usize::MAX, shares_ram: false, clusters, parts }
    }

    pub(crate) fn has(&self, part: Part) -> bool {
        self.parts.contains(&part)
    }

    /// Whether the fixed segment has to hold `part`.
    pub(crate) fn leaves(&self, part: Part, predicts: bool) -> bool {
        !self.has(part) && (predicts || !matches!(part, Part::Predictors(_)))
    }

    /// All of a layer's, each marked with its side.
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

    /// Lays it out, unless it is for another model or exceeds its own ceiling.
    pub(crate) fn split(&self, header: &Header, predicts: bool) -> Result<Split> {
        let refuse = |why| Err(Error::Argument(format!("the plan {why}; make a new one")));
        let known: Vec<_> = header.parts().collect();
        if self.clusters.len() > header.layers.len()
            || !self.parts.iter().all(|p| known.contains(p))
        {
            return refuse(format!(
                "puts a layer on the GPU that is not among the model's {}",
                header.layers.len()
            ));
        }
        let (split, memory) = (Split::new(header, self, predicts), self.memory);
        match split.bytes() {
            bytes if bytes > memory => {
                refuse(format!("puts {bytes} bytes on the GPU, but allows {memory}"))
            }
            _ => Ok(split),
        }
    }
}
