//! The FFN's working memory.

use std::sync::RwLock;

use kernels::{Activation, BLOCK, Grid, Interleaved, MAX_ROWS, SPAN};

use super::neurons::PerBundle;
use super::routing::{Route, Routes};
use crate::format::{Architecture, Expert, Ffn, Header};
use crate::limits::MAX_DECODE_ROWS;
use crate::ops::ScratchAllocator;
use crate::pipeline::{Mask, NeededClusters};

/// The most clusters that prefill computes between two barriers.
pub(super) const WAVE: usize = 8;

/// The largest of each size over all the FFNs of a model.
#[derive(Clone, Copy, Default)]
pub(crate) struct FfnSizes {
    experts: usize,
    cluster_neurons: usize,
    clusters_in_layer: usize,
    clusters_in_expert: usize,
    /// The clusters that one row can need in a layer.
    clusters_for_row: usize,
    predictor_rank: usize,
    /// The spans in a bundle's row, or 0 if there are no bundles.
    spans: usize,
    /// The floats in one cluster's output. A bundle's is padded to whole spans.
    output_width: usize,
    has_shared_expert: bool,
}

impl FfnSizes {
    pub fn of(header: &Header) -> Self {
        fn largest(sizes: impl Iterator<Item = usize>) -> usize {
            sizes.max().unwrap_or(0)
        }
        let shape = &header.architecture;
        let layers = || header.layers.iter().map(|layer| &layer.ffn.experts);
        let clusters = |expert: &Expert| expert.all_clusters().count();
        let for_row = |ffn: &Ffn| {
            let mut counts: Vec<_> = ffn.experts.iter().map(clusters).collect();
            counts.sort_unstable();
            counts.iter().rev().take(ffn.experts_per_token(shape)).sum()
        };
        let has_bundles = header.experts().any(|expert| expert.cold.is_some());
        let spans = if has_bundles { shape.width().div_ceil(SPAN) } else { 0 };
        Self {
            experts: largest(layers().map(Vec::len)),
            cluster_neurons: largest(header.clusters().map(|cluster| cluster.neurons)),
            clusters_in_layer: largest(layers().map(|experts| experts.iter().map(clusters).sum())),
            clusters_in_expert: largest(header.experts().map(clusters)),
            clusters_for_row: largest(header.layers.iter().map(|layer| for_row(&layer.ffn))),
            predictor_rank: largest(header.experts().filter_map(Expert::predictor).map(|p| p.rank)),
            spans,
            output_width: shape.width().max(spans * SPAN),
            has_shared_expert: header.layers.iter().any(|layer| layer.ffn.shared.is_some()),
        }
    }

    /// Enough to route rows among `experts`, and to compute no cluster.
    pub fn for_routing(experts: usize) -> Self {
        Self { experts, ..Self::default() }
    }

    /// The floats that a worker needs: for a cluster's output, for one beside a shared expert's, or
    /// for a cluster's gates and ups in decode.
    pub fn worker_floats(self) -> usize {
        (self.output_width * (1 + usize::from(self.has_shared_expert)))
            .max(2 * MAX_DECODE_ROWS * self.cluster_neurons)
    }

    /// The blocks that a worker needs, for a cluster's activations in decode.
    pub fn worker_blocks(self) -> usize {
        MAX_DECODE_ROWS * self.cluster_neurons / BLOCK
    }
}

pub(crate) struct FfnScratch {
    /// For each row, the router's score of each expert. Once the rows are routed, it has the next
    /// layer's scores for this layer's input.
    pub(super) expert_scores: Grid<f32>,
    /// For each of the next layer's experts, how highly all the rows ranked it by those scores.
    pub(super) guess_votes: Vec<f32>,
    /// The share of each expert that is in memory.
    pub(super) residence: Vec<f32>,
    pub(super) routes: Routes,
    pub(super) needed: NeededClusters,
    /// Each row's input in the order that bundles read it.
    pub(super) interleaved: Grid<Interleaved>,
    pub(super) prediction: Prediction,
    pub(super) activations: WaveActivations,
    /// Decode: a place for each route to each cluster that is needed.
    pub(super) partials: Vec<RwLock<Partial>>,
    /// Where each needed cluster's places start in `partials`, and where the last one's end.
    pub(super) partial_bounds: Vec<usize>,
}

/// Prefill: the outputs of a wave's neurons, with a row for each route.
pub(super) struct WaveActivations {
    pub grid: Grid<Activation>,
    /// The columns that each cluster of the wave has.
    pub blocks_per_cluster: usize,
}

pub(super) struct Prediction {
    /// Each row's residual, quantized, which shipped predictors read.
    pub raw_input: Grid<Activation>,
    /// The middle layer of one predictor, for each route to its expert.
    pub middle: Grid<f32>,
    /// The quantized middle layer for every route.
    pub middles: Grid<Activation>,
    /// For each route and each cluster of its expert, the bundles that were picked. It covers the
    /// clusters on the GPU, or all clusters if `has_all_picks`.
    pub picks: Grid<Mask>,
    pub has_all_picks: bool,
}

/// What one cluster gives one row.
pub(super) struct Partial {
    pub values: Vec<f32>,
    pub route: Route,
    /// Whether any neuron fired. If not, `values` is stale.
    pub is_filled: bool,
    /// For a cluster of bundles: the ones that the row's predictor picked, and their gates.
    pub picked: Mask,
    pub gates: PerBundle,
}

impl FfnScratch {
    pub fn new(
        shape: &Architecture,
        sizes: FfnSizes,
        rows: usize,
        memory: &mut ScratchAllocator,
    ) -> Self {
        let FfnSizes { experts, clusters_in_layer, predictor_rank, .. } = sizes;
        let blocks_per_cluster = sizes.cluster_neurons / BLOCK;
        let decode_routes = MAX_DECODE_ROWS * shape.active_experts;
        let partial = |memory: &mut ScratchAllocator| {
            RwLock::new(Partial {
                values: memory.vec(sizes.output_width),
                route: Route::default(),
                is_filled: false,
                picked: 0,
                gates: [0.0; MAX_ROWS],
            })
        };
        Self {
            expert_scores: memory.grid(rows, experts),
            guess_votes: memory.vec(experts),
            residence: memory.vec(experts),
            routes: Routes::new(experts, rows, memory),
            needed: NeededClusters {
                all: memory.vec(clusters_in_layer),
                whole: memory.vec(clusters_in_layer),
                scattered: memory.vec(clusters_in_layer),
            },
            interleaved: memory
                .grid(rows * (1 + usize::from(sizes.has_shared_expert)), sizes.spans),
            prediction: Prediction {
                raw_input: memory.grid(MAX_DECODE_ROWS, shape.width() / BLOCK),
                middle: memory.grid(MAX_DECODE_ROWS, predictor_rank),
                middles: memory.grid(decode_routes, predictor_rank / BLOCK),
                picks: memory.grid(decode_routes, sizes.clusters_in_expert),
                has_all_picks: false,
            },
            activations: WaveActivations {
                grid: memory.grid(rows, WAVE * blocks_per_cluster),
                blocks_per_cluster,
            },
            partials: memory.list(MAX_DECODE_ROWS * sizes.clusters_for_row, partial),
            partial_bounds: memory.vec(clusters_in_layer + 1),
        }
    }
}
