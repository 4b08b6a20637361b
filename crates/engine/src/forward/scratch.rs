//! The working memory of a step. It is allocated once, and counted against the ceiling.

use std::sync::{Mutex, RwLock};

use kernels::{Activation, BLOCK, Grid, Interleaved, KvTile, MAX_QUERIES, MAX_ROWS, SPAN, padded};

use super::neurons::Values;
use super::prefill::WAVE;
use super::routing::{Route, Routes};
use crate::format::{Expert, Header};
use crate::limits::MAX_DECODE_ROWS;
use crate::pipeline::{Mask, NeededClusters};

/// The grids have one row per token.
pub(crate) struct Scratch {
    pub(super) residual: Grid<f32>,
    /// The normalized residual.
    pub(super) input: Grid<Activation>,
    pub(super) qkv: Grid<f32>,
    /// The cosines, then the sines, of each token's rotation.
    pub(super) rope: Grid<f32>,
    /// Attention's output, by KV head, then token, then query head.
    pub(super) attended: Vec<f32>,
    /// The same by token.
    pub(super) mixed: Grid<Activation>,
    pub(super) expert_scores: Grid<f32>,
    /// Those of the next layer, if it had this layer's input.
    pub(super) guessed_scores: Vec<f32>,
    /// The share of each expert that is in memory.
    pub(super) residence: Vec<f32>,
    pub(super) routes: Routes,
    pub(super) needs: NeededClusters,
    /// `input` in the order that bundles read it. It is empty without them.
    pub(super) interleaved: Grid<Interleaved>,
    /// Predicting: the residual, one predictor's middle, and that of each route's.
    pub(super) raw_input: Grid<Activation>,
    pub(super) middle: Grid<f32>,
    pub(super) middles: Grid<Activation>,
    /// For each route, and each cluster of its expert: the bundles that were picked. It has those
    /// of the clusters on the GPU, or all if the predictors are there.
    pub(super) picks: Grid<Mask>,
    pub(super) has_all_picks: bool,
    /// Prefill: the outputs of a wave's neurons, with an equal range of columns for each cluster.
    pub(super) fired: Grid<Activation>,
    /// Decode: one for each route to each cluster that is needed, and where each cluster's start.
    pub(super) partials: Vec<RwLock<Partial>>,
    pub(super) partial_bounds: Vec<usize>,
    pub(super) logits: Grid<f32>,
    pub(super) workers: Vec<Mutex<Worker>>,
}

/// What one cluster gives one token.
pub(super) struct Partial {
    pub values: Vec<f32>,
    pub route: Route,
    /// Whether any neuron fired. If not, `values` is stale.
    pub filled: bool,
    /// For bundles that come singly: those that the token's predictor picked, and their gates.
    pub picked: Mask,
    pub gates: Values,
}

/// One thread's own memory.
#[repr(align(128))]
pub(super) struct Worker {
    /// Room for any one vector, or for one task's queries, or for a cluster's gates and ups.
    pub row: Vec<f32>,
    pub blocks: Vec<Activation>,
}

/// Allocates, or only adds up what that would take. One description then serves both.
struct Allocator {
    real: bool,
    bytes: usize,
}

impl Allocator {
    fn grid<T: Copy + Default + Send>(&mut self, rows: usize, width: usize) -> Grid<T> {
        self.bytes += Grid::<T>::bytes(rows, width);
        Grid::new(if self.real { rows } else { 0 }, width)
    }

    fn vec<T: Copy + Default>(&mut self, length: usize) -> Vec<T> {
        self.bytes += length * size_of::<T>();
        vec![T::default(); if self.real { length } else { 0 }]
    }
}

impl Scratch {
    pub fn new(header: &Header, chunk: usize, threads: usize) -> Self {
        Self::build(header, chunk, threads, &mut Allocator { real: true, bytes: 0 })
    }

    pub fn bytes(header: &Header, chunk: usize, threads: usize) -> usize {
        let mut allocator = Allocator { real: false, bytes: 0 };
        Self::build(header, chunk, threads, &mut allocator);
        allocator.bytes
    }

    fn build(header: &Header, chunk: usize, threads: usize, memory: &mut Allocator) -> Self {
        let shape = &header.architecture;
        let (width, heights) = (shape.width(), shape.qkv_heights());
        let head_width = KvTile { head_dim: shape.head_dim }.value_width();
        let ffns = || header.layers.iter().map(|layer| &layer.ffn);
        let experts = ffns().map(|ffn| ffn.experts.len()).max().unwrap_or(0);
        let neurons = header.clusters().map(|cluster| cluster.neurons).max().unwrap_or(0);
        let per_token = ffns().map(|ffn| {
            let mut counts: Vec<_> = ffn.experts.iter().map(|e| e.all_clusters().count()).collect();
            counts.sort_unstable();
            counts.iter().rev().take(shape.active_experts).sum()
        });
        let per_token = per_token.max().unwrap_or(0);
        let clusters = ffns().map(|ffn| ffn.experts.iter().flat_map(Expert::all_clusters).count());
        let clusters = clusters.max().unwrap_or(0);
        let in_expert = header.experts().map(|e| e.all_clusters().count()).max().unwrap_or(0);
        let bundled = header.experts().any(|expert| expert.cold.is_some());
        let spans = if bundled { width.div_ceil(SPAN) } else { 0 };
        let rank = header.experts().filter_map(|e| Some(e.predictor()?.rank)).max().unwrap_or(0);
        let output = width.max(spans * SPAN);
        let row =
            output.max(heights[0]).max(MAX_QUERIES * head_width).max(2 * MAX_DECODE_ROWS * neurons);
        let worker = |_| Worker {
            row: memory.vec(row),
            blocks: memory.vec(MAX_DECODE_ROWS * neurons / BLOCK),
        };
        let workers = (0..threads).map(worker).map(Mutex::new).collect();
        memory.bytes += MAX_DECODE_ROWS * per_token * size_of::<RwLock<Partial>>();
        Self {
            workers,
            residual: memory.grid(chunk, width),
            input: memory.grid(chunk, width / BLOCK),
            qkv: memory.grid(chunk, heights.iter().sum()),
            rope: memory.grid(chunk, shape.head_dim),
            attended: memory.vec((chunk * shape.heads + MAX_QUERIES * shape.kv_heads) * head_width),
            mixed: memory.grid(chunk, heights[0] / BLOCK),
            expert_scores: memory.grid(chunk, experts),
            guessed_scores: memory.vec(experts),
            residence: memory.vec(experts),
            routes: Routes::new((0..experts).map(|_| memory.vec(chunk)).collect()),
            needs: NeededClusters {
                all: memory.vec(clusters),
                whole: memory.vec(clusters),
                scattered: memory.vec(clusters),
            },
            interleaved: memory.grid(chunk, spans),
            raw_input: memory.grid(MAX_DECODE_ROWS, width / BLOCK),
            middle: memory.grid(MAX_DECODE_ROWS, rank),
            middles: memory.grid(MAX_DECODE_ROWS * shape.active_experts, rank / BLOCK),
            picks: memory.grid(MAX_DECODE_ROWS * shape.active_experts, in_expert),
            has_all_picks: false,
            fired: memory.grid(chunk, WAVE * neurons / BLOCK),
            partials: (0..MAX_DECODE_ROWS * per_token)
                .map(|_| Partial {
                    values: memory.vec(output),
                    route: Route::default(),
                    filled: false,
                    picked: 0,
                    gates: [0.0; MAX_ROWS],
                })
                .map(RwLock::new)
                .collect(),
            partial_bounds: memory.vec(clusters + 1),
            logits: memory.grid(MAX_DECODE_ROWS, padded(shape.vocabulary)),
        }
    }

    /// Makes `token` the step's only one, just before attention.
    pub(super) fn keep_only(&mut self, token: usize) {
        for grid in [&mut self.residual, &mut self.qkv, &mut self.rope] {
            grid.copy_row(token, 0);
        }
    }
}
