//! The residual stream, which every block reads and adds to.

use kernels::{Activation, BLOCK, Grid};

use super::allocator::ScratchAllocator;
use crate::format::Architecture;

/// Each grid has one row for each row of the batch.
pub(crate) struct Stream {
    pub residual: Grid<f32>,
    /// The running block's input: the residual, normalized and rounded to int8.
    pub input: Grid<Activation>,
    /// What the layer's mixer gathered, as the input of its output projection.
    pub mixed: Grid<Activation>,
}

impl Stream {
    pub fn new(shape: &Architecture, rows: usize, memory: &mut ScratchAllocator) -> Self {
        Self {
            residual: memory.grid(rows, shape.width()),
            input: memory.grid(rows, shape.width() / BLOCK),
            mixed: memory.grid(rows, shape.qkv_heights()[0] / BLOCK),
        }
    }
}
