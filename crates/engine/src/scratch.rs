//! The working memory of a pass. It is allocated once, and counted against the ceiling.

use std::sync::Mutex;

use kernels::{Grid, padded};

use crate::blocks::{AttentionScratch, FfnScratch, FfnSizes};
use crate::format::Header;
use crate::limits::MAX_DECODE_ROWS;
use crate::ops::{ScratchAllocator, Stream, Worker};

pub(crate) struct Scratch {
    pub stream: Stream,
    pub attention: AttentionScratch,
    pub ffn: FfnScratch,
    /// The logits of one sweep of the head.
    pub logits: Grid<f32>,
    pub workers: Vec<Mutex<Worker>>,
}

impl Scratch {
    /// For passes of up to `rows`, on up to `threads`.
    pub fn new(header: &Header, rows: usize, threads: usize) -> Self {
        Self::build(header, rows, threads, &mut ScratchAllocator::real())
    }

    pub fn bytes(header: &Header, rows: usize, threads: usize) -> usize {
        ScratchAllocator::measure(|memory| Self::build(header, rows, threads, memory))
    }

    fn build(header: &Header, rows: usize, threads: usize, memory: &mut ScratchAllocator) -> Self {
        let (shape, ffn_sizes) = (&header.architecture, FfnSizes::of(header));
        let floats = AttentionScratch::worker_floats(shape).max(ffn_sizes.worker_floats());
        let worker =
            |memory: &mut _| Mutex::new(Worker::new(floats, ffn_sizes.worker_blocks(), memory));
        Self {
            stream: Stream::new(shape, rows, memory),
            attention: AttentionScratch::new(shape, rows, memory),
            ffn: FfnScratch::new(shape, ffn_sizes, rows, memory),
            logits: memory.grid(MAX_DECODE_ROWS, padded(shape.vocabulary)),
            workers: memory.list(threads, worker),
        }
    }
}
