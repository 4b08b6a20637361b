//! A cluster, and where it belongs in its layer.

use crate::format::{Cluster, ClusterFormats, Ffn};

#[derive(Clone, Copy)]
pub(crate) struct ClusterInfo {
    pub cluster: Cluster,
    pub expert: usize,
    /// The cluster's index among its expert's clusters.
    pub index: usize,
    pub formats: ClusterFormats,
    /// The index of the cluster's first neuron among all of its expert's neurons.
    pub first_neuron: usize,
    /// For a cluster of bundles: the index of its first neuron among its expert's cold neurons.
    pub first_bundle: Option<usize>,
    /// Whether decoding computes only the bundles that a predictor picks.
    pub predicted: bool,
    /// Whether the cluster lives on the GPU, and so never passes through a pipeline.
    pub on_gpu: bool,
}

impl ClusterInfo {
    /// The clusters of a layer's FFN, in the stored order, with none on the GPU. `predicts` says
    /// whether decoding uses predictors.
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
                    formats: ffn.formats_of(expert),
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

    /// The share of the cluster's neurons that decoding needs, for a token that chooses its expert.
    pub fn density(&self) -> f32 {
        if self.predicted { self.cluster.density } else { 1.0 }
    }

    /// How many of the cluster's neurons fire for the average token. `usage` has the share of tokens
    /// that choose each of the layer's experts.
    pub fn firings(&self, usage: &[f32]) -> f64 {
        f64::from(usage[self.expert] * self.cluster.firing) * self.cluster.neurons as f64
    }
}
