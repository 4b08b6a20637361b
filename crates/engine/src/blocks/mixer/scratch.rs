//! The mixers' working memory.

use kernels::{BLOCK, Grid, KvPrecision, KvTile, LANES, MAX_INPUTS, MAX_QUERIES, padded};

use crate::format::{Architecture, KvSource, Layer, Mamba, Mixer};
use crate::limits::MAX_DECODE_ROWS;
use crate::ops::{Angles, ScratchAllocator};

/// The most tokens in one call of a scan's kernel.
pub(super) const MAX_STEPS: usize = 32;

/// The largest of each size over some layers. The widths are those of [`MixerScratch`]'s rows.
#[derive(Clone, Copy, Default)]
pub(crate) struct MixerSizes {
    projected: usize,
    head_dim: usize,
    attended: usize,
    head_outputs: usize,
    absorbed: usize,
    /// The widest input of a recurrence.
    logged: usize,
    recurrent_layers: usize,
    /// The floats that a worker needs.
    pub worker_floats: usize,
    /// The blocks that a worker needs.
    pub worker_blocks: usize,
}

impl MixerSizes {
    pub fn of(shape: &Architecture, layers: &[Layer]) -> Self {
        // No width here depends on the precision.
        let (mut sizes, precision) = (Self::default(), KvPrecision::F16);
        let widen = |size: &mut usize, needed: usize| *size = needed.max(*size);
        for Layer { mixer, embedding_gate, .. } in layers {
            let (heights, mixed_width) = (mixer.input_heights(shape), mixer.mixed_width(shape));
            let mut projected = heights.iter().sum();
            match mixer {
                Mixer::Attention(attention) => {
                    let heads = attention.heads(shape);
                    let head_width = KvTile { head_dim: heads.dim, precision }.value_width();
                    projected +=
                        if attention.source == KvSource::KeyMatrix { heights[1] } else { 0 };
                    widen(&mut sizes.head_dim, heads.dim);
                    widen(&mut sizes.attended, heads.queries * head_width);
                    widen(&mut sizes.worker_floats, mixed_width.max(MAX_QUERIES * head_width));
                }
                Mixer::Latent(latent) => {
                    let (tile, queries) =
                        (latent.tile(shape, precision), latent.query_heights(shape));
                    let values = shape.heads * padded(latent.value_dim);
                    let widest_input = padded(latent.plain_dim.max(latent.rank));
                    widen(&mut sizes.head_dim, shape.head_dim);
                    widen(&mut sizes.attended, shape.heads * tile.value_width());
                    widen(&mut sizes.head_outputs, values.max(queries.iter().sum()));
                    widen(&mut sizes.absorbed, shape.heads * tile.value_width());
                    let vectors = mixed_width.max(widest_input).max(heights[0]);
                    widen(&mut sizes.worker_floats, vectors.max(MAX_QUERIES * tile.row_width()));
                    widen(&mut sizes.worker_blocks, MAX_INPUTS * widest_input / BLOCK);
                }
                Mixer::Convolution(_) => widen(&mut sizes.worker_floats, mixed_width),
                Mixer::DeltaNet(scan) | Mixer::Mamba(Mamba { scan, .. }) => {
                    let head_width = scan.value_dim.next_multiple_of(LANES);
                    widen(&mut sizes.head_outputs, scan.heads * head_width);
                    widen(&mut sizes.worker_floats, (2 * mixed_width).max(MAX_STEPS * head_width));
                }
            }
            if mixer.is_recurrent() {
                widen(&mut sizes.logged, projected);
                sizes.recurrent_layers += 1;
            }
            widen(&mut sizes.projected, projected);
            widen(&mut sizes.projected, embedding_gate.as_ref().map_or(0, |gate| padded(gate.dim)));
        }
        sizes
    }
}

/// Unless a field says otherwise, a grid has one row for each row of the batch.
pub(crate) struct MixerScratch {
    /// The outputs of the mixer's input matrices, each padded.
    pub projected: Grid<f32>,
    pub angles: Angles,
    /// What each query attended to, by KV head, then row, then query head.
    pub(super) attended: Vec<f32>,
    /// The outputs of the heads of a scan or of latent attention, each padded. Latent attention
    /// first has its queries here.
    pub(super) head_outputs: Grid<f32>,
    /// Latent attention: the plain part of each head's query, in the latent space.
    pub(super) absorbed: Grid<f32>,
    /// The `projected` rows of a pass with guesses, for each recurrent layer in turn. The rows that
    /// are kept can be replayed from these, with no matrix and so with no read.
    pub(super) log: Grid<f32>,
}

impl MixerScratch {
    pub fn new(sizes: MixerSizes, rows: usize, memory: &mut ScratchAllocator) -> Self {
        Self {
            projected: memory.grid(rows, sizes.projected),
            angles: Angles::new(rows, sizes.head_dim, memory),
            attended: memory.vec(rows * sizes.attended),
            head_outputs: memory.optional_grid(rows, sizes.head_outputs),
            absorbed: memory.optional_grid(rows, sizes.absorbed),
            log: memory.grid(sizes.recurrent_layers * MAX_DECODE_ROWS, sizes.logged),
        }
    }

    /// Moves a row between remembering and gathering.
    pub fn move_row(&mut self, from: usize, to: usize) {
        self.projected.copy_row(from, to);
        if self.head_outputs.width() > 0 {
            self.head_outputs.copy_row(from, to);
        }
    }
}
