//! The part of an FFN that is always in memory. Its clusters come from the pipeline.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use kernels::{Kernels, f16};

use crate::format::{self, Architecture, Mixing};
use crate::limits::MAX_DECODE_ROWS;
use crate::offload::{Gpu, LayerOnGpu};
use crate::ops::{FixedSegment, HeldMatrix, Norm, Pass, Values};
use crate::pipeline::{ClusterInfo, ReadAhead};

/// A dense FFN is a mixture of one expert, with no router.
pub(crate) struct Ffn {
    /// The index of its layer, by which the pipeline and the GPU know it.
    pub layer: usize,
    pub norm: Norm,
    /// Multiplies the input of every gate and up row.
    pub column_scales: Values<f32>,
    pub output_biases: Values<f32>,
    pub(super) router: Option<Router>,
    pub(super) experts: Vec<Expert>,
    /// Whether any neurons are stored singly, as bundles.
    pub has_bundles: bool,
    /// Whether the model has a mixture in any layer.
    model_has_mixtures: bool,
    /// Whether there is a next layer, of which every token needs every cluster.
    next_is_read_whole: bool,
    gpu: Option<Arc<Gpu>>,
}

pub(super) struct Router {
    /// One row for each expert.
    weights: Values<f16>,
    /// Whether it reads the layer's raw input, before attention. If not, it reads the FFN's.
    pub is_early: bool,
    pub mixing: Mixing,
}

pub(super) struct Expert {
    /// Added to each gate's input, in the stored order of the neurons.
    biases: Values<f32>,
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
    /// The FFN of `layers[layer]`.
    pub fn new(
        shape: &Architecture,
        layers: &[format::Layer],
        layer: usize,
        fixed: &FixedSegment,
        gpu: Option<&Arc<Gpu>>,
    ) -> Self {
        let format::Layer { ffn, ffn_norm, .. } = &layers[layer];
        let router = |router: format::Router| Router {
            weights: fixed.values(router.weights),
            is_early: router.early,
            mixing: router.mixing,
        };
        let expert = |expert| Expert::new(expert, shape.width(), fixed);
        let is_read_whole = |layer: &format::Layer| matches!(&layer.ffn.experts[..], [only] if only.predictor().is_none());
        Self {
            layer,
            norm: Norm::new(*ffn_norm, fixed),
            column_scales: fixed.values(ffn.column_scales),
            output_biases: fixed.values(ffn.output_biases),
            router: ffn.router.map(router),
            experts: ffn.experts.iter().map(expert).collect(),
            has_bundles: ffn.experts.iter().any(|expert| expert.cold.is_some()),
            model_has_mixtures: layers.iter().any(|layer| layer.ffn.router.is_some()),
            next_is_read_whole: layers.get(layer + 1).is_some_and(is_read_whole),
            gpu: gpu.cloned(),
        }
    }

    /// The gate biases, starting at this cluster's first neuron. Empty if the model has none.
    pub fn gate_biases(&self, cluster: &ClusterInfo) -> &[f32] {
        self.experts[cluster.expert].biases.get(cluster.first_neuron..).unwrap_or_default()
    }

    /// What to read while this layer runs, given how many of its experts the `pass` uses.
    pub fn read_ahead(&self, experts_used: usize, pass: Pass) -> ReadAhead {
        // Reading far ahead from a dense layer would fetch every expert of the mixtures after it.
        let is_wary = pass.predicts() || self.router.is_none() && self.model_has_mixtures;
        match self.experts.len() {
            _ if is_wary && self.next_is_read_whole => ReadAhead::NextLayer,
            _ if is_wary => ReadAhead::Nothing,
            1 => ReadAhead::Onwards,
            // A few rows' experts are guessed, one layer ahead.
            _ if pass.rows <= MAX_DECODE_ROWS => ReadAhead::Nothing,
            // The next layer's experts are unknown, but a batch that used most here will there too.
            experts if 4 * experts_used >= 3 * experts => ReadAhead::ThisStep,
            _ => ReadAhead::Nothing,
        }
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

impl Router {
    pub fn score(&self, kernels: Kernels, input: &[f32], scores: &mut [f32]) {
        for (score, weights) in scores.iter_mut().zip(self.weights.chunks_exact(input.len())) {
            *score = kernels.dot_f16(weights, input);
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
            biases: fixed.values(expert.biases),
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
