//! Rotary position embeddings (RoPE).

use kernels::Grid;

use super::allocator::ScratchAllocator;
use super::batch::Batch;
use super::tensors::{FixedSegment, Values};
use crate::format::{self, Extent};

/// The default turns nothing.
#[derive(Clone, Default)]
pub(crate) struct Rope {
    /// The rotation per position of each pair of a head's dimensions, in radians.
    frequencies: Values<f32>,
    /// Multiplies the dimensions that turn.
    gain: f32,
}

impl Rope {
    /// The rotation that the model's layers share.
    pub fn shared(frequencies: Extent, fixed: &FixedSegment) -> Self {
        Self { frequencies: fixed.values(frequencies), gain: 1.0 }
    }

    /// A layer's own rotation, in a model that is loaded for up to `context` tokens.
    pub fn own(rope: format::Rope, context: usize, fixed: &FixedSegment) -> Self {
        let long = rope.long.filter(|long| context > long.beyond);
        let frequencies = fixed.values(long.map_or(rope.frequencies, |long| long.frequencies));
        Self { frequencies, gain: rope.gain }
    }
}

/// The rotation of each row of the batch. Layers with equal frequencies share the work.
pub(crate) struct Angles {
    /// The cosines, and then the sines.
    rows: Grid<f32>,
    /// What `rows` were filled from. It has no frequencies if they are stale.
    filled: Rope,
}

impl Angles {
    /// For heads of up to `dim`.
    pub fn new(rows: usize, dim: usize, memory: &mut ScratchAllocator) -> Self {
        Self { rows: memory.grid(rows, dim), filled: Rope::default() }
    }

    /// Call it whenever the batch's rows change.
    pub fn forget(&mut self) {
        self.filled = Rope::default();
    }

    pub fn fill(&mut self, rope: &Rope, batch: &Batch) {
        let (frequencies, gain) = (&*rope.frequencies, rope.gain);
        if frequencies.is_empty()
            || *frequencies == *self.filled.frequencies && gain == self.filled.gain
        {
            return;
        }
        for (row, position) in self.rows.rows_mut(0..batch.rows()).zip(batch.positions()) {
            let (cosines, sines) = row.split_at_mut(frequencies.len());
            for ((cosine, sine), frequency) in cosines.iter_mut().zip(sines).zip(frequencies) {
                let (turned_sine, turned_cosine) = (position as f32 * frequency).sin_cos();
                (*sine, *cosine) = (gain * turned_sine, gain * turned_cosine);
            }
        }
        self.filled = rope.clone();
    }

    /// A row's rotation by `rope`, which they must have been filled from.
    pub fn of(&self, rope: &Rope, row: usize) -> &[f32] {
        &self.rows.row(row)[..2 * rope.frequencies.len()]
    }
}
