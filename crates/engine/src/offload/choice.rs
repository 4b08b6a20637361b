//! The planner's choice of what goes to the GPU.

use gpu::Gate;

use crate::format::{ActivationFunction, Architecture, Ffn, Header, Part};
use crate::pipeline::ClusterInfo;
use crate::usage::ExpertUsage;

/// What a plan puts on the GPU. The default is nothing.
#[derive(Clone, Debug, Default)]
pub struct Offload {
    /// A ceiling on the GPU's buffers, in bytes.
    pub memory: usize,
    /// Whether the GPU's buffers come out of the same RAM as the CPU's.
    pub shares_ram: bool,
    /// For each layer, the number of its clusters on the GPU. The clusters that fire most go first.
    pub clusters: Vec<usize>,
    /// For each layer, the experts' shares that its clusters are ranked by. Empty for the header's.
    pub expert_usage: Vec<Vec<f32>>,
    /// The attention, predictor and head matrices on the GPU.
    pub parts: Vec<Part>,
}

/// The shaders' name for an activation function. `None` if they lack it.
pub(super) fn shader_gate(activation: ActivationFunction) -> Option<Gate> {
    match activation {
        ActivationFunction::Swiglu => Some(Gate::Silu),
        ActivationFunction::Gelu => Some(Gate::Gelu),
        ActivationFunction::Reglu(threshold) => Some(Gate::Above(threshold)),
        ActivationFunction::Drelu | ActivationFunction::Relu => Some(Gate::Above(0.0)),
        ActivationFunction::SquaredRelu
        | ActivationFunction::Geglu
        | ActivationFunction::ClampedSwiglu { .. } => None,
    }
}

/// The indices of those of an FFN's `entries` that have a shader, in falling order of how many of
/// their neurons fire. A shared expert has none, because it reads an input of its own.
pub(crate) fn ranking(
    architecture: &Architecture,
    ffn: &Ffn,
    usage: &[f32],
    entries: &[ClusterInfo],
) -> Vec<usize> {
    let has_shader = |&index: &usize| {
        let expert = entries[index].expert;
        let is_plain = expert < ffn.routed() && ffn.experts[expert].up_biases.is_none();
        is_plain && shader_gate(architecture.activation).is_some()
    };
    let mut indices: Vec<_> = (0..entries.len()).filter(has_shader).collect();
    indices.sort_by(|&a, &b| entries[b].firings(usage).total_cmp(&entries[a].firings(usage)));
    indices
}

impl Offload {
    /// Everything that could go to a GPU.
    pub(crate) fn everything(header: &Header) -> Self {
        let (clusters, parts) = (vec![usize::MAX; header.layers.len()], header.parts().collect());
        Self { memory: usize::MAX, clusters, parts, ..Self::default() }
    }

    /// Whether `expert_usage` is empty, or has a share for each of the model's experts.
    pub fn suits_experts_of(&self, header: &Header) -> bool {
        let experts = header.layers.iter().map(|layer| layer.ffn.experts.len());
        self.expert_usage.is_empty() || experts.eq(self.expert_usage.iter().map(Vec::len))
    }

    /// Whether `part` is on the GPU.
    pub(crate) fn has(&self, part: Part) -> bool {
        self.parts.contains(&part)
    }

    /// Whether the CPU needs `part`. Predictors are needed only if decoding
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
            let stored = ExpertUsage::stored_in(ffn);
            let usage = self.expert_usage.get(layer).unwrap_or(&stored);
            let ranked = ranking(&header.architecture, ffn, usage, &entries);
            ranked.into_iter().take(count).for_each(|i| entries[i].on_gpu = true);
        }
        entries
    }
}
