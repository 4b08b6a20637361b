//! All that could go to a GPU: what each piece would take there, and how much a token uses it.

use super::mass::Mass;
use super::workload::{Side, Workload};
use crate::format::{Ffn, Header, Part};
use crate::offload::{Offload, Split, cluster_shape, predictor_shape, ranking};
use crate::pipeline::{ClusterInfo, ColdShape};
use crate::usage::ExpertUsage;

/// The pieces of one model that a GPU could hold.
pub struct GpuCandidates {
    /// The most working memory that any placement needs on the GPU.
    pub working_bytes: usize,
    /// The dense clusters that a token goes through, which tell how narrow the model's weights are.
    pub dense: Mass,
    /// The head's matrix.
    pub head: MatrixCandidate,
    /// The decoder layers.
    pub layers: Vec<LayerCandidates>,
}

/// The pieces of one layer.
pub struct LayerCandidates {
    /// The mixer's input and output matrices.
    pub attention: MatrixCandidate,
    /// The predictors of every expert.
    pub predictors: MatrixCandidate,
    /// The size of the layer's largest cluster on the GPU.
    pub cluster_bytes: usize,
    /// In the order in which they would go: those that fire most come first.
    pub clusters: Vec<ClusterCandidate>,
}

/// Matrices that go to the GPU together or not at all.
#[derive(Default)]
pub struct MatrixCandidate {
    /// The size on the GPU.
    pub bytes: usize,
    /// The bytes that the average token goes through.
    pub used_bytes: f64,
}

/// A neuron cluster, and what the average token does with it.
pub struct ClusterCandidate {
    /// The number of neurons.
    pub neurons: usize,
    /// The number of neurons that fire.
    pub firings: f64,
    /// The bytes that are computed as matrices.
    pub dense_bytes: f64,
    /// The bytes that are computed as single rows.
    pub row_bytes: f64,
}

impl GpuCandidates {
    /// `exact` leaves the predictors unused.
    pub fn of(header: &Header, usage: &ExpertUsage, exact: bool) -> Self {
        let (shape, predicts) = (&header.architecture, !exact && ColdShape::of(header).is_some());
        let whole = |part| {
            let bytes = header.matrices(part).iter().map(|matrix| matrix.data.bytes).sum();
            MatrixCandidate { bytes, used_bytes: bytes as f64 }
        };
        let of_layer = |(index, ffn): (usize, &Ffn)| {
            let (mut predictors, usage) = (MatrixCandidate::default(), usage.of_layer(index));
            for (expert, &share) in ffn.experts.iter().zip(usage).filter(|_| predicts) {
                let bytes = predictor_shape(shape, expert).map_or(0, |own| own.bytes());
                predictors.bytes += bytes;
                predictors.used_bytes += f64::from(share) * bytes as f64;
            }
            let entries = ClusterInfo::of_layer(ffn, predicts);
            let ranked = ranking(shape, ffn, usage, &entries);
            let sizes = ranked.iter().map(|&rank| cluster_shape(shape, &entries[rank]).bytes());
            let candidate = |rank: usize| {
                let (entry, mut work) = (&entries[rank], Workload::default());
                work.add_cluster(usage, entry, shape.width());
                ClusterCandidate {
                    neurons: entry.cluster.neurons,
                    firings: entry.firings(usage),
                    dense_bytes: work.dense.bytes,
                    row_bytes: work.row_bytes(),
                }
            };
            LayerCandidates {
                attention: whole(Part::Attention(index)),
                predictors,
                cluster_bytes: sizes.max().unwrap_or(0),
                clusters: ranked.into_iter().map(candidate).collect(),
            }
        };
        let everything = Split::new(header, &Offload::everything(header), predicts);
        Self {
            working_bytes: everything.room().bytes(),
            dense: Workload::of(header, usage, predicts, &Offload::default(), Side::Cpu).dense,
            head: whole(Part::Head),
            layers: header.layers.iter().map(|own| &own.ffn).enumerate().map(of_layer).collect(),
        }
    }
}
