//! A cluster, and its place in the model.

use crate::format::{Cluster, ClusterFormats, Ffn};

#[derive(Clone, Copy)]
pub(crate) struct ClusterInfo {
    pub cluster: Cluster,
    pub expert: usize,
    /// Its index among its expert's clusters.
    pub index: usize,
    pub formats: ClusterFormats,
    /// The index of the cluster's first neuron among all of its expert's neurons.
    pub first_neuron: usize,
    /// For a cluster of bundles: its first neuron's index among its expert's cold ones.
    pub first_bundle: Option<usize>,
    /// Whether decoding computes only those of its bundles that a predictor picks.
    pub predicted: bool,
    /// Whether it lives on the GPU, and so never passes through a pipeline.
    pub on_gpu: bool,
}

impl ClusterInfo {
    /// Those of a layer, in the stored order, with none on the GPU.
    pub fn of_layer(ffn: &Ffn, predicts: bool) -> Vec<Self> {
        let mut entries = Vec::new();
        for (expert, stored) in ffn.experts.iter().enumerate() {
            let (mut neurons, mut bundles) = (0, 0);
            for (index, &cluster) in stored.all_clusters().enumerate() {
                let first_bundle = (index >= stored.clusters.len()).then_some(bundles);
                entries.push(Self {
                    cluster,
                    expert,
                    index,
                    formats: ffn.formats,
                    first_neuron: neurons,
                    first_bundle,
                    predicted: predicts && first_bundle.and(stored.predictor()).is_some(),
                    on_gpu: false,
                });
                bundles += first_bundle.map_or(0, |_| cluster.neurons);
                neurons += cluster.neurons;
            }
        }
        entries
    }

    /// The share of its neurons that decoding needs, for a token that chooses its expert.
    pub fn density(&self) -> f32 {
        if self.predicted { self.cluster.density } else { 1.0 }
    }

    /// How many of its neurons fire for the average token of the calibration text.
    pub fn firings(&self, ffn: &Ffn) -> f64 {
        f64::from(ffn.experts[self.expert].usage * self.cluster.firing)
            * self.cluster.neurons as f64
    }
}
