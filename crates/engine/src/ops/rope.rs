//! Rotary position embeddings (RoPE).

use kernels::Grid;

use super::batch::Batch;
use super::tensors::{FixedSegment, Values};
use crate::format::Extent;

pub(crate) struct Rope {
    /// The rotation per position of each pair of a head's dimensions, in radians.
    frequencies: Values<f32>,
}

impl Rope {
    pub fn new(extent: Extent, fixed: &FixedSegment) -> Self {
        Self { frequencies: fixed.values(extent) }
    }

    /// Gives each row of the batch its cosines, and then its sines.
    pub fn fill_angles(&self, batch: &Batch, angles: &mut Grid<f32>) {
        let frequencies = &*self.frequencies;
        for (row, position) in angles.rows_mut(0..batch.rows()).zip(batch.positions()) {
            let (cosines, sines) = row.split_at_mut(frequencies.len());
            for ((cosine, sine), frequency) in cosines.iter_mut().zip(sines).zip(frequencies) {
                (*sine, *cosine) = (position as f32 * frequency).sin_cos();
            }
        }
    }
}
