//! Takes calibration text through a model that is being converted, on the engine's own blocks.
//!
//! No file exists yet, and a layer may be larger than memory. So the whole text passes through one
//! layer at a time, and the caller hands over that layer's weights: first all but the clusters, and
//! then the clusters one by one. Each weight is thus needed once.

use std::ops::Range;
use std::sync::Mutex;

use kernels::{Kernels, Matrix};
use platform::{Arena, Cores, Pool};

use crate::blocks::{AttentionScratch, FedExpert, FfnScratch, FfnSizes, Layer, Workspace};
use crate::error::{Error, Interrupt, Result};
use crate::format::{self, Architecture, Extent};
use crate::limits::MAX_RUNNING_SEQUENCES;
pub use crate::ops::Site;
use crate::ops::{Batch, FixedSegment, Observer, Pass, Rope, ScratchAllocator, Stream, Worker};
use crate::pipeline::ClusterMatrices;
use crate::state::{KvPool, KvShape, State};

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
    /// Added to the gates' inputs. Empty if the model has none.
    pub biases: &'a [f32],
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
    /// Holds one layer of one chunk's windows. No pass is committed, so each overwrites the last.
    kv: KvPool,
    threads: Pool,
    workers: Vec<Mutex<Worker>>,
}

/// The windows that make one pass.
struct Chunk {
    /// The place of the first row in the text.
    first_token: usize,
    batch: Batch,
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
        threads: usize,
    ) -> Result<Self> {
        let windows_per_chunk = (PASS_ROWS / window).clamp(1, MAX_RUNNING_SEQUENCES);
        let kv_shape = KvShape::new(&shape, 1);
        let (page_bytes, memory) = (kv_shape.bytes(window), &mut ScratchAllocator::real());
        let mut kv = KvPool::new(kv_shape, windows_per_chunk, page_bytes);
        let mut arena = Arena::new(windows_per_chunk * page_bytes, align_of::<u64>())
            .map_err(|source| Error::Resource { what: "memory for calibration", source })?;
        let mut states: Vec<_> = (0..windows_per_chunk).map(|_| State::new(window)).collect();

        let (mut chunks, mut rows) = (Vec::new(), residual.chunks(shape.width()));
        for (index, tokens) in tokens.chunks(windows_per_chunk * window).enumerate() {
            let mut batch = Batch::new(tokens.len(), window);
            for (state, tokens) in states.iter_mut().zip(tokens.chunks(window)) {
                state.prepare(tokens, &mut kv, &mut || Ok(arena.take(page_bytes)))?;
                batch.push(state, tokens, tokens.len());
            }
            let mut stream = Stream::new(&shape, tokens.len(), memory);
            for (row, values) in stream.residual.rows_mut(0..tokens.len()).zip(&mut rows) {
                row.copy_from_slice(values);
            }
            chunks.push(Chunk { first_token: index * windows_per_chunk * window, batch, stream });
        }
        let floats = AttentionScratch::worker_floats(&shape).max(shape.width());
        let workers = memory.list(threads, |memory| Mutex::new(Worker::new(floats, 0, memory)));
        let threads = Pool::new(Cores::detect(), threads)
            .map_err(|source| Error::Resource { what: "threads", source })?;
        Ok(Self { shape, chunks, kv, threads, workers })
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
        let Self { shape, chunks, kv, threads, workers } = self;
        let (fixed, memory) = (FixedSegment::hold(stored.sections)?, &mut ScratchAllocator::real());
        let layer = Layer::new(shape, std::slice::from_ref(&stored.layer), 0, &fixed, None);
        let rope = Rope::new(stored.rope, &fixed);
        let mut attention = AttentionScratch::new(shape, chunks[0].rows(), memory);
        let (sizes, mut routed) = (FfnSizes::for_routing(stored.layer.ffn.experts.len()), vec![]);
        for chunk in chunks {
            let rows = chunk.rows();
            let sites = [
                (Site::MixerInput, shape.width()),
                (Site::MixerOutput, shape.qkv_heights()[0]),
                (Site::FfnInput, shape.width()),
            ];
            let (observer, mut ffn) =
                (Observer::new(rows, sites), FfnScratch::new(shape, sizes, rows, memory));
            rope.fill_angles(&chunk.batch, &mut attention.angles);
            let workspace = &mut Workspace {
                batch: &mut chunk.batch,
                stream: &mut chunk.stream,
                attention: &mut attention,
                ffn: &mut ffn,
                kv,
            };
            let pass = Pass { observer: Some(&observer), ..exact_pass(shape, workers, rows) };
            threads.enter(|team| layer.begin(None, team, pass, workspace, None))?;
            for (site, grid) in observer.into_grids() {
                (0..rows).for_each(|row| see(site, chunk.first_token + row, grid.row(row)));
            }
            routed.push(ffn);
            interrupt()?;
        }
        Ok(OpenLayer { calibration: self, layer, routed })
    }
}

impl Chunk {
    fn rows(&self) -> usize {
        self.batch.rows()
    }
}

fn exact_pass<'a>(shape: &'a Architecture, workers: &'a [Mutex<Worker>], rows: usize) -> Pass<'a> {
    let (kernels, shortcuts) = (Kernels::best(), Default::default());
    Pass { kernels, shape, rows, shortcuts, workers, trace: None, choices: None, observer: None }
}

/// A layer whose tokens have chosen their experts, and which waits for those experts' neurons.
pub struct OpenLayer<'a> {
    calibration: &'a mut Calibration,
    layer: Layer,
    /// Each chunk's routes.
    routed: Vec<FfnScratch>,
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
        let Calibration { shape, chunks, threads, workers, .. } = self.calibration;
        let (ffn, matrices) = (self.layer.ffn(), ClusterMatrices { gate, up, down });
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
        for (chunk, (fed, _)) in self.calibration.chunks.iter_mut().zip(expert.chunks) {
            fed.add_to(&mut chunk.stream.residual);
        }
    }

    /// Ends a layer that has had all of its experts.
    pub fn end(self) -> Result<()> {
        let Calibration { shape, chunks, threads, workers, .. } = self.calibration;
        chunks.iter_mut().try_for_each(|chunk| {
            let pass = exact_pass(shape, workers, chunk.rows());
            threads.enter(|team| self.layer.end(team, pass, &mut chunk.stream))
        })
    }
}
