//! All that could go to a GPU: what each piece would take there, and how much a token uses it.

use serde::Serialize;

use super::workload::Workload;
use crate::format::{Header, Part};
use crate::offload::{Offload, Split, cluster_shape, predictor_shape, ranking};
use crate::pipeline::{ClusterInfo, ColdShape};

/// Sizes are in bytes.
#[derive(Serialize)]
pub struct Stock {
    /// The most working memory that any choice needs.
    working: usize,
    head: Matrices,
    layers: Vec<Layer>,
}

#[derive(Default, Serialize)]
struct Matrices {
    bytes: usize,
    /// Those that the average token goes through.
    used: f64,
}

#[derive(Serialize)]
struct Layer {
    attention: Matrices,
    predictors: Matrices,
    /// The largest cluster.
    cluster_bytes: usize,
    /// For each cluster, in the order in which they would go: its neurons and, for the average
    /// token, those that fire and the bytes that are computed, as matrices or as single rows.
    neurons: Vec<usize>,
    firings: Vec<f64>,
    dense_bytes: Vec<f64>,
    row_bytes: Vec<f64>,
}

impl Stock {
    /// `exact` leaves the predictors unused.
    pub fn of(header: &Header, exact: bool) -> Self {
        let (shape, predicts) = (&header.architecture, !exact && ColdShape::of(header).is_some());
        let whole = |part| {
            let bytes = header.matrices(part).iter().map(|matrix| matrix.data.bytes).sum();
            Matrices { bytes, used: bytes as f64 }
        };
        let layers =
            header.layers.iter().map(|layer| &layer.ffn).enumerate().map(|(index, ffn)| {
                let mut predictors = Matrices::default();
                for expert in ffn.experts.iter().filter(|_| predicts) {
                    let bytes = predictor_shape(shape, expert).map_or(0, |own| own.bytes());
                    predictors.bytes += bytes;
                    predictors.used += f64::from(expert.usage) * bytes as f64;
                }
                let entries = ClusterInfo::of_layer(ffn, predicts);
                let ranked: Vec<_> =
                    ranking(ffn, &entries).into_iter().map(|i| &entries[i]).collect();
                let sizes = entries.iter().map(|entry| cluster_shape(shape, entry).bytes());
                let computed = |entry: &&ClusterInfo| {
                    let mut work = Workload::default();
                    work.add_cluster(ffn, entry, shape.width());
                    work.computed()
                };
                let (dense_bytes, row_bytes) = ranked.iter().map(computed).unzip();
                Layer {
                    attention: whole(Part::Attention(index)),
                    predictors,
                    cluster_bytes: sizes.max().unwrap_or(0),
                    neurons: ranked.iter().map(|entry| entry.cluster.neurons).collect(),
                    firings: ranked.iter().map(|entry| entry.firings(ffn)).collect(),
                    dense_bytes,
                    row_bytes,
                }
            });
        let working = Split::new(header, &Offload::everything(header), predicts).room().bytes();
        Self { working, head: whole(Part::Head), layers: layers.collect() }
    }
}
