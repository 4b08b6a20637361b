//! The residual stream, which every block reads and adds to.

use kernels::{Activation, BLOCK, Grid, padded};

use super::allocator::ScratchAllocator;
use crate::format::{Architecture, Layer, Mixer};

/// Each grid has one row for each row of the batch. For a shared expert, `input` and `branch` have
/// as many again, which follow the batch's.
pub(crate) struct Stream {
    pub residual: Grid<f32>,
    /// The running block's input: the residual, normalized and rounded to int8.
    pub input: Grid<Activation>,
    /// What the layer's mixer gathered, as the input of its output projection.
    pub mixed: Grid<Activation>,
    /// The running block's output, if that has a norm before it is added to the residual.
    pub branch: Grid<f32>,
    /// The token's embeddings for each layer, if the model has such.
    pub layer_embeddings: Grid<f32>,
}

/// What the most demanding of some layers needs of a [`Stream`].
#[derive(Clone, Copy, Default)]
pub(crate) struct StreamSizes {
    has_shared_expert: bool,
    has_branch: bool,
    mixed_width: usize,
    embeddings_width: usize,
}

impl StreamSizes {
    pub fn of(shape: &Architecture, layers: &[Layer]) -> Self {
        let mut sizes = Self::default();
        for Layer { mixer, mixer_post_norm, ffn, embedding_gate, .. } in layers {
            let embedding_dim = embedding_gate.as_ref().map_or(0, |gate| gate.dim);
            let query_rank = if let Mixer::Latent(latent) = mixer { latent.query_rank } else { 0 };
            let widest_input = mixer.mixed_width(shape).max(padded(embedding_dim.max(query_rank)));
            sizes.has_shared_expert |= ffn.shared.is_some();
            sizes.has_branch |= mixer_post_norm.or(ffn.post_norm).is_some() || embedding_dim > 0;
            sizes.mixed_width = sizes.mixed_width.max(widest_input);
            sizes.embeddings_width += embedding_dim;
        }
        Self { embeddings_width: padded(sizes.embeddings_width), ..sizes }
    }

    /// The floats that a worker needs for any one row.
    pub fn worker_floats(self) -> usize {
        self.mixed_width.max(self.embeddings_width)
    }
}

impl Stream {
    pub fn new(
        shape: &Architecture,
        sizes: StreamSizes,
        rows: usize,
        memory: &mut ScratchAllocator,
    ) -> Self {
        let with_shared = if sizes.has_shared_expert { 2 * rows } else { rows };
        Self {
            residual: memory.grid(rows, shape.width()),
            input: memory.grid(with_shared, shape.width() / BLOCK),
            mixed: memory.grid(rows, sizes.mixed_width / BLOCK),
            branch: memory.grid(if sizes.has_branch { with_shared } else { 0 }, shape.width()),
            layer_embeddings: memory.optional_grid(rows, sizes.embeddings_width),
        }
    }

    /// Moves all that a row carries from one block to the next.
    pub fn move_row(&mut self, from: usize, to: usize) {
        self.residual.copy_row(from, to);
        if self.layer_embeddings.width() > 0 {
            self.layer_embeddings.copy_row(from, to);
        }
    }
}
