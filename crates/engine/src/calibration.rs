//! Takes calibration text through a model that is being converted, on the engine's own blocks.
//!
//! No file exists yet, and a layer may be larger than memory. So the whole text passes through one
//! layer at a time, and the caller hands over that layer's weights: first all but the clusters, and
//! then the clusters one by one. Each weight is thus needed once.

use std::ops::Range;
use std::sync::Mutex;

use kernels::{Grid, Kernels, Matrix};
use platform::{Arena, Cores, Pool};

pub use crate::blocks::NeuronBiases;
use crate::blocks::{
    Assembly, FedExpert, FfnScratch, FfnSizes, Layer, MixerScratch, MixerSizes, Workspace,
};
use crate::error::{Error, Interrupt, Result};
use crate::format::{self, Architecture, Extent};
use crate::limits::MAX_RUNNING_SEQUENCES;
pub use crate::ops::Site;
use crate::ops::{
    Batch, FixedSegment, Observer, Pass, Rope, ScratchAllocator, Stream, StreamSizes, Worker,
};
use crate::pipeline::ClusterMatrices;
use crate::state::{State, StatePool, StateShape};

/// The most rows of one pass, which bounds the mixer's scratch and the time between two polls.
const PASS_ROWS: usize = 512;

/// A layer as a file would store it, but with no clusters, and with its sections in memory.
pub struct StoredLayer {
    /// The layer's entry in a header.
    pub layer: format::Layer,
    /// The model's RoPE frequencies.
    pub rope: Extent,
    /// The contents of every extent of `layer` and `rope`.
    pub sections: Vec<(Extent, Vec<u8>)>,
}

/// Takes one token's index in an expert's `choices`, the outputs of its gates, and those of its ups.
pub type NeuronSink<'a> = dyn FnMut(usize, &[f32], &[f32]) + 'a;

/// Some consecutive neurons of an expert.
#[derive(Clone, Copy)]
pub struct Neurons<'a> {
    /// One row for each neuron.
    pub gate: Matrix<'a>,
    /// One row for each neuron, or no rows if the activation function has no up.
    pub up: Matrix<'a>,
    /// One column for each neuron.
    pub down: Matrix<'a>,
    /// Added to the outputs of the rows.
    pub biases: NeuronBiases<'a>,
}

/// A token's choice of an expert.
#[derive(Clone, Copy)]
pub struct Choice {
    /// The token's place in the text.
    pub token: usize,
    /// The router's weight for the expert's output.
    pub weight: f32,
}

/// The text's residual stream between two layers.
pub struct Calibration {
    shape: Architecture,
    chunks: Vec<Chunk>,
    /// The tokens that run together from an empty context.
    window: usize,
    threads: Pool,
    thread_count: usize,
}

/// The windows that make one pass.
struct Chunk {
    /// The place of the first row in the text.
    first_token: usize,
    tokens: Vec<u32>,
    stream: Stream,
}

impl Calibration {
    /// `tokens` run in windows of `window`, each from an empty context. `residual` has a padded row
    /// for each token: its embedding, or what an earlier run had reached.
    pub fn new(
        shape: Architecture,
        tokens: &[u32],
        window: usize,
        residual: &[f32],
        thread_count: usize,
    ) -> Result<Self> {
        let chunk_rows = (PASS_ROWS / window).clamp(1, MAX_RUNNING_SEQUENCES) * window;
        let (mut chunks, mut rows) = (Vec::new(), residual.chunks(shape.width()));
        for (index, tokens) in tokens.chunks(chunk_rows).enumerate() {
            let memory = &mut ScratchAllocator::real();
            let mut stream = Stream::new(&shape, StreamSizes::default(), tokens.len(), memory);
            for (row, values) in stream.residual.rows_mut(0..tokens.len()).zip(&mut rows) {
                row.copy_from_slice(values);
            }
            chunks.push(Chunk { first_token: index * chunk_rows, tokens: tokens.into(), stream });
        }
        let threads = Pool::new(Cores::detect(), thread_count)
            .map_err(|source| Error::Resource { what: "threads", source })?;
        Ok(Self { shape, chunks, window, threads, thread_count })
    }

    /// Each token's row of the residual stream.
    pub fn residual(&self) -> impl Iterator<Item = &[f32]> {
        let rows = |chunk| (0..Chunk::rows(chunk)).map(move |row| chunk.stream.residual.row(row));
        self.chunks.iter().flat_map(rows)
    }

    /// Runs the next layer as far as its clusters. `see` gets a site, a token's place in the text,
    /// and that token's values at the site. Each site's tokens come in order.
    pub fn begin_layer(
        &mut self,
        stored: StoredLayer,
        see: &mut dyn FnMut(Site, usize, &[f32]),
        interrupt: &mut Interrupt,
    ) -> Result<OpenLayer<'_>> {
        let Self { ref shape, ref mut chunks, window, ref mut threads, thread_count } = *self;
        let (fixed, memory) =
            (&FixedSegment::hold(stored.sections)?, &mut ScratchAllocator::real());
        let (layers, rope) =
            (std::slice::from_ref(&stored.layer), &Rope::shared(stored.rope, fixed));
        let state = StateShape::new(shape, layers, window, kernels::KvPrecision::F16);
        let assembly =
            Assembly { shape, layers, state: &state, rope, context: window, fixed, gpu: None };
        let layer = Layer::new(assembly, 0);

        let (stream_sizes, mixer_sizes) =
            (StreamSizes::of(shape, layers), MixerSizes::of(shape, layers));
        let floats = mixer_sizes.worker_floats.max(2 * shape.width());
        let worker =
            |memory: &mut _| Mutex::new(Worker::new(floats, mixer_sizes.worker_blocks, memory));
        let workers = memory.list(thread_count, worker);
        let mut mixer = MixerScratch::new(mixer_sizes, chunks[0].rows(), memory);
        let mut windows = WindowStates::new(state, window, chunks[0].rows().div_ceil(window))?;
        let (sizes, mut routed) = (FfnSizes::for_routing(stored.layer.ffn.experts.len()), vec![]);
        for chunk in chunks {
            let (rows, has_shared) = (chunk.rows(), stored.layer.ffn.shared.is_some());
            let residual = std::mem::replace(&mut chunk.stream.residual, Grid::new(0, 0));
            chunk.stream = Stream { residual, ..Stream::new(shape, stream_sizes, rows, memory) };
            let sites = [
                Some((Site::MixerInput, shape.width())),
                Some((Site::MixerOutput, stored.layer.mixer.mixed_width(shape))),
                Some((Site::FfnInput, shape.width())),
                has_shared.then_some((Site::SharedInput, shape.width())),
            ];
            let observer = Observer::new(rows, sites.into_iter().flatten());
            let mut ffn = FfnScratch::new(shape, sizes, rows, memory);
            let batch = &mut windows.batch(&chunk.tokens)?;
            mixer.angles.forget();
            let (stream, pool) = (&mut chunk.stream, &mut windows.pool);
            let workspace =
                &mut Workspace { batch, stream, mixer: &mut mixer, ffn: &mut ffn, pool };
            let pass = Pass { observer: Some(&observer), ..exact_pass(shape, &workers, rows) };
            threads.enter(|team| layer.begin(None, team, pass, workspace, interrupt))?;
            for (site, grid) in observer.into_grids() {
                (0..rows).for_each(|row| see(site, chunk.first_token + row, grid.row(row)));
            }
            routed.push(ffn);
            interrupt()?;
        }
        Ok(OpenLayer { calibration: self, layer, routed, workers })
    }
}

impl Chunk {
    fn rows(&self) -> usize {
        self.tokens.len()
    }
}

/// One layer's states for the windows of a chunk. No pass is committed, so each overwrites the last.
struct WindowStates {
    states: Vec<State>,
    window: usize,
    pool: StatePool,
    /// The pool's pages, each of which is one cell.
    arena: Arena,
}

impl WindowStates {
    fn new(shape: StateShape, window: usize, count: usize) -> Result<Self> {
        let (cells, cell_bytes) = (count * shape.cells(window), shape.cell_bytes);
        let arena = Arena::new(cells * cell_bytes, align_of::<[f32; 16]>())
            .map_err(|source| Error::Resource { what: "memory for calibration", source })?;
        let states = (0..count).map(|_| State::new(window)).collect();
        Ok(Self { states, window, pool: StatePool::new(shape, cells, cell_bytes), arena })
    }

    fn batch(&mut self, tokens: &[u32]) -> Result<Batch> {
        let Self { states, window, pool, arena } = self;
        let (mut batch, cell_bytes) = (Batch::new(tokens.len(), *window), pool.shape.cell_bytes);
        for (state, tokens) in states.iter_mut().zip(tokens.chunks(*window)) {
            state.prepare(tokens, pool, &mut || Ok(arena.take(cell_bytes)))?;
            batch.push(state, tokens, tokens.len());
        }
        Ok(batch)
    }
}

fn exact_pass<'a>(shape: &'a Architecture, workers: &'a [Mutex<Worker>], rows: usize) -> Pass<'a> {
    Pass::exact(Kernels::best(), shape, workers, rows)
}

/// A layer whose tokens have chosen their experts, and which waits for those experts' neurons.
pub struct OpenLayer<'a> {
    calibration: &'a mut Calibration,
    layer: Layer,
    /// Each chunk's routes.
    routed: Vec<FfnScratch>,
    workers: Vec<Mutex<Worker>>,
}

/// An expert that has been given some of its neurons.
pub struct OpenExpert {
    /// The tokens that chose the expert, in order.
    pub choices: Vec<Choice>,
    /// For each chunk: the expert's work on it, and where its tokens are in `choices`.
    chunks: Vec<(FedExpert, Range<usize>)>,
}

impl OpenLayer<'_> {
    /// Each token's row of the residual stream. Before any expert ends, it is the FFN's input.
    pub fn residual(&self) -> impl Iterator<Item = &[f32]> {
        self.calibration.residual()
    }

    /// Starts on the expert with this index.
    pub fn begin_expert(&self, index: usize) -> OpenExpert {
        let mut expert = OpenExpert { choices: Vec::new(), chunks: Vec::new() };
        for (chunk, routes) in self.calibration.chunks.iter().zip(&self.routed) {
            let fed = FedExpert::new(index, routes, self.calibration.shape.width());
            let first = expert.choices.len();
            let choice = |(row, weight)| Choice { token: chunk.first_token + row, weight };
            expert.choices.extend(fed.visits().map(choice));
            expert.chunks.push((fed, first..expert.choices.len()));
        }
        expert
    }

    /// Computes `neurons` for the expert's tokens. `see` is called for each in order, with its index
    /// in the expert's `choices`, the gates' outputs after the activation function, and the ups'.
    pub fn add_neurons(
        &mut self,
        expert: &mut OpenExpert,
        Neurons { gate, up, down, biases }: Neurons,
        see: &mut NeuronSink,
    ) {
        let (Calibration { shape, chunks, threads, .. }, workers) =
            (&mut *self.calibration, &self.workers);
        let (Some(ffn), matrices) = (&self.layer.ffn, ClusterMatrices { gate, up, down }) else {
            return;
        };
        for (chunk, (fed, choices)) in chunks.iter().zip(&mut expert.chunks) {
            let sites = [Site::Gates, Site::Ups].map(|site| (site, down.columns()));
            let observer = Observer::new(choices.len(), sites);
            let pass =
                Pass { observer: Some(&observer), ..exact_pass(shape, workers, chunk.rows()) };
            let input = &chunk.stream.input;
            threads.enter(|team| fed.add_cluster(ffn, team, pass, input, matrices, biases));
            let grids: Vec<_> = observer.into_grids().map(|(_, grid)| grid).collect();
            for (visit, choice) in choices.clone().enumerate() {
                see(choice, grids[0].row(visit), grids[1].row(visit));
            }
        }
    }

    /// Adds an expert that has had all of its neurons to the residual stream.
    pub fn end_expert(&mut self, expert: OpenExpert) {
        let Some(ffn) = &self.layer.ffn else { return };
        for (chunk, (fed, _)) in self.calibration.chunks.iter_mut().zip(expert.chunks) {
            fed.add_to(ffn, &mut chunk.stream);
        }
    }

    /// Ends a layer that has had all of its experts.
    pub fn end(self) -> Result<()> {
        let Calibration { shape, chunks, threads, .. } = self.calibration;
        for (chunk, routes) in chunks.iter_mut().zip(&self.routed) {
            let pass = exact_pass(shape, &self.workers, chunk.rows());
            threads.enter(|team| {
                self.layer.end(team, pass, &mut chunk.stream, routes, &mut || Ok(()))
            })?;
            self.layer.scale(pass, &mut chunk.stream);
        }
        Ok(())
    }
}
