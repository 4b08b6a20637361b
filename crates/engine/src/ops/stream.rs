//! The residual stream, which every block reads and adds to.

use kernels::{Activation, BLOCK, Grid};

use super::allocator::ScratchAllocator;

/// Both grids have one row for each row of the batch.
pub(crate) struct Stream {
    pub residual: Grid<f32>,
    /// The running block's input: the residual, normalized and rounded to int8.
    pub input: Grid<Activation>,
}

impl Stream {
    pub fn new(rows: usize, width: usize, memory: &mut ScratchAllocator) -> Self {
        Self { residual: memory.grid(rows, width), input: memory.grid(rows, width / BLOCK) }
    }
}
