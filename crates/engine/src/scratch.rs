//! The working memory of a pass. It is allocated once, and counted against the ceiling.

use std::sync::Mutex;

use kernels::{Grid, padded};

use crate::blocks::{FfnScratch, FfnSizes, MixerScratch, MixerSizes};
use crate::format::{Architecture, Header};
use crate::limits::MAX_DECODE_ROWS;
use crate::ops::{ScratchAllocator, Stream, StreamSizes, Worker};

pub(crate) struct Scratch {
    pub stream: Stream,
    pub mixer: MixerScratch,
    pub ffn: FfnScratch,
    /// The logits of one sweep of the head.
    pub logits: Grid<f32>,
    pub workers: Vec<Mutex<Worker>>,
}

/// The sizes of one model's scratch, whatever the batch.
#[derive(Clone, Copy)]
pub(crate) struct ScratchSizes {
    shape: Architecture,
    stream: StreamSizes,
    mixer: MixerSizes,
    ffn: FfnSizes,
}

impl ScratchSizes {
    pub fn of(header: &Header) -> Self {
        let (shape, layers) = (header.architecture, &header.layers);
        let (stream, mixer) = (StreamSizes::of(&shape, layers), MixerSizes::of(&shape, layers));
        Self { shape, stream, mixer, ffn: FfnSizes::of(header) }
    }

    /// The scratch for passes of up to `rows`, on up to `threads`.
    pub fn allocate(self, rows: usize, threads: usize) -> Scratch {
        self.build(rows, threads, &mut ScratchAllocator::real())
    }

    /// The memory that [`Self::allocate`] takes.
    pub fn bytes(self, rows: usize, threads: usize) -> usize {
        ScratchAllocator::measure(|memory| self.build(rows, threads, memory))
    }

    fn build(self, rows: usize, threads: usize, memory: &mut ScratchAllocator) -> Scratch {
        let Self { ref shape, stream, mixer, ffn } = self;
        let floats = mixer.worker_floats.max(ffn.worker_floats()).max(stream.worker_floats());
        let blocks = mixer.worker_blocks.max(ffn.worker_blocks());
        Scratch {
            stream: Stream::new(shape, stream, rows, memory),
            mixer: MixerScratch::new(mixer, rows, memory),
            ffn: FfnScratch::new(shape, ffn, rows, memory),
            logits: memory.grid(MAX_DECODE_ROWS, padded(shape.vocabulary)),
            workers: memory.list(threads, |memory| Mutex::new(Worker::new(floats, blocks, memory))),
        }
    }
}
