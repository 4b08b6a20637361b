//! The part of an FFN that is always in memory. Its clusters come from the pipeline.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use kernels::{Grid, f16};

use super::router::Router;
use crate::blocks::Assembly;
use crate::format;
use crate::limits::MAX_DECODE_ROWS;
use crate::offload::{Gpu, LayerOnGpu};
use crate::ops::{FixedSegment, HeldMatrix, Norm, Pass, Values};
use crate::pipeline::{ClusterInfo, ClusterPipeline, ReadAhead};

/// A dense FFN is a mixture of one expert, with no router.
pub(crate) struct Ffn {
    /// The index of its layer, by which the pipeline and the GPU know it.
    pub layer: usize,
    pub norm: Norm,
    /// Multiplies the input of every gate and up row.
    pub column_scales: Values<f32>,
    pub output_biases: Values<f32>,
    pub(super) router: Option<Router>,
    /// The routed experts, and then any shared one.
    pub(super) experts: Vec<Expert>,
    pub(super) shared: Option<Shared>,
    /// If there is one, the experts add to the stream's branch and not to its residual.
    pub post_norm: Option<Norm>,
    /// Whether any expert has output biases of its own.
    pub has_expert_biases: bool,
    /// Whether any neurons are stored singly, as bundles.
    pub has_bundles: bool,
    /// Whether the model has a mixture in any layer.
    model_has_mixtures: bool,
    /// Whether there is a next layer, of which every token needs every cluster.
    next_is_read_whole: bool,
    gpu: Option<Arc<Gpu>>,
}

/// [`format::Shared`] explains the fields.
pub(super) struct Shared {
    pub norm: Option<Norm>,
    pub column_scales: Values<f32>,
    pub gate: Values<f16>,
    pub post_norms: Option<[Norm; 2]>,
}

/// What is added to the outputs of some neurons' rows, from the first neuron on. A list is empty if
/// the model has no such biases.
#[derive(Clone, Copy, Default)]
pub struct NeuronBiases<'a> {
    /// For the gate rows.
    pub gates: &'a [f32],
    /// For the up rows.
    pub ups: &'a [f32],
}

impl NeuronBiases<'_> {
    /// The biases from the `first` of these neurons on.
    pub fn starting_at(self, first: usize) -> Self {
        let [gates, ups] = [self.gates, self.ups].map(|all| all.get(first..).unwrap_or_default());
        Self { gates, ups }
    }
}

pub(super) struct Expert {
    /// In the stored order of the neurons.
    gate_biases: Values<f32>,
    up_biases: Values<f32>,
    pub output_biases: Values<f32>,
    /// For each bundle, the magnitude up to which its gate's output counts as 0. This is lossy.
    pub thresholds: Values<f32>,
    pub predictor: Option<Predictor>,
    /// The number of dense clusters, which come first.
    pub dense_clusters: usize,
    /// The number of bundles in each of the other clusters.
    pub bundle_counts: Vec<usize>,
}

/// Scores an expert's bundles through a narrow middle layer.
pub(super) struct Predictor {
    /// A shipped predictor reads the raw residual, and has a ReLU in the middle.
    pub is_shipped: bool,
    /// The width of the middle.
    pub rank: usize,
    /// `None` if the matrices are on the GPU, or predictors are not used.
    matrices: Option<PredictorMatrices>,
    /// A bundle is computed if its score exceeds its threshold.
    pub thresholds: Values<f32>,
}

pub(super) struct PredictorMatrices {
    pub narrow: HeldMatrix,
    pub widen: HeldMatrix,
}

impl Ffn {
    /// The FFN of the layer with this index. `None` if it has none.
    pub fn new(Assembly { shape, layers, fixed, gpu, .. }: Assembly, layer: usize) -> Option<Self> {
        let format::Layer { ffn, ffn_norm, .. } = &layers[layer];
        let norm = |extent| Norm::new(extent, fixed);
        let shared = |shared: format::Shared| Shared {
            norm: shared.norm.map(norm),
            column_scales: fixed.values(shared.column_scales),
            gate: fixed.values(shared.gate),
            post_norms: shared.post_norms.map(|both| both.map(norm)),
        };
        let expert = |expert| Expert::new(expert, shape.width(), fixed);
        let is_read_whole = |layer: &format::Layer| matches!(&layer.ffn.experts[..], [only] if only.predictor().is_none());
        Some(Self {
            layer,
            norm: norm((*ffn_norm)?),
            column_scales: fixed.values(ffn.column_scales),
            output_biases: fixed.values(ffn.output_biases),
            router: ffn.router.map(|router| Router::new(router, fixed)),
            shared: ffn.shared.map(shared),
            post_norm: ffn.post_norm.map(norm),
            has_expert_biases: ffn.experts.iter().any(|expert| expert.output_biases.is_some()),
            experts: ffn.experts.iter().map(expert).collect(),
            has_bundles: ffn.experts.iter().any(|expert| expert.cold.is_some()),
            model_has_mixtures: layers.iter().any(|layer| layer.ffn.router.is_some()),
            next_is_read_whole: layers.get(layer + 1).is_some_and(is_read_whole),
            gpu: gpu.cloned(),
        })
    }

    /// The number of experts that are not shared, which is also the index of a shared one.
    pub fn routed(&self) -> usize {
        self.experts.len() - usize::from(self.shared.is_some())
    }

    /// The one of a stream's two grids that the experts add to.
    pub fn sums<'a>(
        &self,
        residual: &'a mut Grid<f32>,
        branch: &'a mut Grid<f32>,
    ) -> &'a mut Grid<f32> {
        if self.post_norm.is_some() { branch } else { residual }
    }

    /// The biases of a cluster's neurons.
    pub fn biases(&self, cluster: &ClusterInfo) -> NeuronBiases<'_> {
        let Expert { gate_biases, up_biases, .. } = &self.experts[cluster.expert];
        NeuronBiases { gates: gate_biases, ups: up_biases }.starting_at(cluster.first_neuron)
    }

    /// What to read while this layer runs, given how many of its experts the `pass` uses.
    pub fn read_ahead(&self, experts_used: usize, pass: Pass) -> ReadAhead {
        // Reading far ahead from a dense layer would fetch every expert of the mixtures after it.
        let is_wary = pass.predicts() || self.router.is_none() && self.model_has_mixtures;
        match self.experts.len() {
            _ if is_wary && self.next_is_read_whole => ReadAhead::NextLayer,
            _ if is_wary => ReadAhead::Nothing,
            1 => ReadAhead::Onwards,
            _ if Self::guesses_experts(pass) => ReadAhead::Nothing,
            // The next layer's experts are unknown, but a batch that used most here will there too.
            experts if 4 * experts_used >= 3 * experts => ReadAhead::ThisStep,
            _ => ReadAhead::Nothing,
        }
    }

    /// Whether the `pass` reads the next layer's experts by a guess. A batch needs more staging for
    /// that than a plan has.
    pub fn guesses_experts(pass: Pass) -> bool {
        pass.rows <= MAX_DECODE_ROWS
            || pass.pipeline.is_some_and(ClusterPipeline::has_borrowed_pages)
    }

    /// The GPU and what it has of this layer, if the model uses one.
    pub fn on_gpu(&self) -> Option<(&Gpu, &LayerOnGpu)> {
        self.gpu.as_deref().map(|gpu| (gpu, &gpu.split.layers[self.layer]))
    }

    /// Counts neurons that fired on the CPU, if there is a GPU to compare them with.
    pub fn count_firings(&self, count: impl FnOnce() -> u32) {
        if let Some(gpu) = &self.gpu {
            gpu.cpu_firings.fetch_add(count().into(), Relaxed);
        }
    }
}

impl Expert {
    fn new(expert: &format::Expert, width: usize, fixed: &FixedSegment) -> Self {
        let predictor = |stored: &format::Predictor| Predictor {
            is_shipped: stored.shipped,
            rank: stored.rank,
            matrices: (fixed.matrix(stored.narrow, width))
                .zip(fixed.matrix(stored.widen, stored.rank))
                .map(|(narrow, widen)| PredictorMatrices { narrow, widen }),
            thresholds: fixed.values(stored.thresholds),
        };
        let bundled = expert.cold.iter().flat_map(|cold| &cold.clusters);
        Self {
            gate_biases: fixed.values(expert.biases),
            up_biases: fixed.values(expert.up_biases),
            output_biases: fixed.values(expert.output_biases),
            thresholds: fixed.values(expert.cold.as_ref().and_then(|cold| cold.thresholds)),
            predictor: expert.predictor().map(predictor),
            dense_clusters: expert.clusters.len(),
            bundle_counts: bundled.map(|cluster| cluster.neurons).collect(),
        }
    }
}

impl Predictor {
    pub fn matrices(&self) -> &PredictorMatrices {
        self.matrices.as_ref().expect("a predictor that runs on the CPU is in memory")
    }
}
