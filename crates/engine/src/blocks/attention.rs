//! Grouped-query attention (GQA) over the KV cache.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use kernels::{Activation, Grid, KvTile, MAX_QUERIES, normalize_heads, rotate};
use platform::Team;

use crate::error::Result;
use crate::format::{self, Architecture};
use crate::offload::Gpu;
use crate::ops::{
    Batch, FixedSegment, Linear, Member, Norm, Output, Pass, ScratchAllocator, Site, Stream,
    Values, quantize_input,
};
use crate::state::{FRAME_POSITIONS, KvPool};

pub(super) struct Attention {
    norm: Norm,
    qkv: Linear,
    /// The gains of an RMS norm of each query head, and then of each key head.
    head_norms: Values<f32>,
    has_rope: bool,
    /// How many positions a token sees, its own included.
    window: usize,
    output: Linear,
    /// The block's tiles in each frame of the KV cache: one for each KV head.
    tiles: Range<usize>,
}

/// The grids have one row for each row of the batch.
pub(crate) struct AttentionScratch {
    /// The cosines, and then the sines, of the row's rotation.
    pub angles: Grid<f32>,
    qkv: Grid<f32>,
    /// What each query attended to, by KV head, then row, then query head.
    attended: Vec<f32>,
}

impl AttentionScratch {
    pub fn new(shape: &Architecture, rows: usize, memory: &mut ScratchAllocator) -> Self {
        Self {
            angles: memory.grid(rows, shape.head_dim),
            qkv: memory.grid(rows, shape.qkv_heights().iter().sum()),
            attended: memory.vec(rows * shape.heads * head_width(shape)),
        }
    }

    /// The floats that a worker needs: for all of a row's heads, or for one sweep's queries.
    pub fn worker_floats(shape: &Architecture) -> usize {
        shape.qkv_heights()[0].max(MAX_QUERIES * head_width(shape))
    }

    /// Moves a row between [`Attention::remember`] and [`Attention::attend`].
    pub(super) fn move_row(&mut self, from: usize, to: usize) {
        self.angles.copy_row(from, to);
        self.qkv.copy_row(from, to);
    }
}

/// The width of a head, rounded up to whole vectors.
fn head_width(shape: &Architecture) -> usize {
    KvTile { head_dim: shape.head_dim }.value_width()
}

/// One task: some queries of one sequence, against one KV head's cache.
struct Sweep<'a> {
    member: &'a Member,
    kv_head: usize,
    /// Queries are numbered by row, and then by their place in the KV head's group.
    queries: Range<usize>,
}

impl Attention {
    /// The block of the `index`-th layer.
    pub fn new(
        layer: &format::Layer,
        index: usize,
        shape: &Architecture,
        fixed: &FixedSegment,
        gpu: Option<&Arc<Gpu>>,
    ) -> Self {
        let (width, mixed_width) = (shape.width(), shape.qkv_heights()[0]);
        Self {
            norm: Norm::new(layer.attention_norm, fixed),
            qkv: Linear::new(&layer.qkv, width, fixed, gpu, |split| &split.layers[index].qkv),
            head_norms: fixed.values(layer.head_norms),
            has_rope: layer.rope,
            window: layer.window.unwrap_or(usize::MAX),
            output: Linear::new(&layer.output, mixed_width, fixed, gpu, |split| {
                &split.layers[index].output
            }),
            tiles: index * shape.kv_heads..(index + 1) * shape.kv_heads,
        }
    }

    /// Computes every row's query, and writes its key and value into its sequence's frames.
    pub fn remember(
        &self,
        team: &Team,
        pass: Pass,
        batch: &Batch,
        stream: &mut Stream,
        scratch: &mut AttentionScratch,
        kv: &mut KvPool,
    ) -> Result<()> {
        let rows = (0..pass.rows).map(|row| (row, ()));
        self.norm.fill_input(
            team,
            pass,
            stream,
            rows,
            &self.qkv.column_scales,
            |row, (), values| {
                pass.observe(Site::MixerInput, row, 0, values);
            },
        );
        let unscaled = Output::Replace { scale: 1.0 };
        self.qkv.apply(team, pass, &stream.input, &mut scratch.qkv, unscaled)?;
        self.normalize_heads(team, pass, &mut scratch.qkv);

        let (dim, layout) = (pass.shape.head_dim, kv.shape.tile);
        let [queries_width, keys_width, _] = pass.shape.qkv_heights();
        let has_clamped = AtomicBool::new(false);
        for member in batch.members() {
            let mut first = member.rows.start;
            while first < member.rows.end {
                let position = member.position(first);
                let end = member.rows.end.min(first + FRAME_POSITIONS - position % FRAME_POSITIONS);
                let frame = batch.frames(member)[position / FRAME_POSITIONS];
                let tiles = kv.tiles_mut(frame, self.tiles.clone()).enumerate();
                team.share(tiles, |(kv_head, tile), worker| {
                    let key = &mut pass.worker(worker).floats[..dim];
                    for row in first..end {
                        let projected = &scratch.qkv.row(row)[queries_width + kv_head * dim..];
                        rotate(&projected[..dim], self.angles(&scratch.angles, row), 1.0, key);
                        let slot = member.position(row) % FRAME_POSITIONS;
                        if !layout.store(tile, slot, key, &projected[keys_width..][..dim]) {
                            has_clamped.store(true, Relaxed);
                        }
                    }
                });
                first = end;
            }
        }
        kv.has_clamped |= has_clamped.into_inner();
        Ok(())
    }

    /// Has every row attend to its sequence, up to its position, and fills its row of `mixed`.
    pub fn attend(
        &self,
        team: &Team,
        pass: Pass,
        batch: &Batch,
        scratch: &mut AttentionScratch,
        kv: &KvPool,
        mixed: &mut Grid<Activation>,
    ) {
        let AttentionScratch { angles, qkv, attended } = scratch;
        let Pass { kernels, shape, .. } = pass;
        let (dim, width, group) = (shape.head_dim, head_width(shape), shape.heads / shape.kv_heads);

        let mut unassigned = &mut attended[..];
        let tasks = sweeps(shape, batch, team.threads()).map(move |sweep| {
            let outputs = unassigned.split_off_mut(..sweep.queries.len() * width);
            (sweep, outputs.expect("the scratch holds every query"))
        });
        team.share(tasks, |(Sweep { member, kv_head, queries }, outputs), worker| {
            let rotated = &mut pass.worker(worker).floats[..outputs.len()];
            let visible = &mut [0; MAX_QUERIES][..queries.len()];
            for (index, query) in queries.enumerate() {
                let (row, head) = (query / group, kv_head * group + query % group);
                let (projected, angles) =
                    (&qkv.row(row)[head * dim..][..dim], self.angles(angles, row));
                rotate(projected, angles, shape.attention_scale, &mut rotated[index * width..]);
                visible[index] = member.position(row) + 1;
            }
            let frames = batch.frames(member);
            let tile = |frame: usize| kv.tile(frames[frame], self.tiles.start + kv_head);
            kernels.attend(kv.shape.tile, rotated, visible, self.window, tile, outputs);
        });

        let column_scales = &*self.output.column_scales;
        team.share(mixed.rows_mut(0..pass.rows).enumerate(), |(row, blocks), worker| {
            let gathered = &mut pass.worker(worker).floats[..shape.qkv_heights()[0]];
            let (heads, padding) = gathered.split_at_mut(shape.heads * dim);
            for (head, values) in heads.chunks_exact_mut(dim).enumerate() {
                let query = (head / group * pass.rows + row) * group + head % group;
                values.copy_from_slice(&attended[query * width..][..dim]);
            }
            padding.fill(0.0);
            pass.observe(Site::MixerOutput, row, 0, gathered);
            quantize_input(kernels, gathered, column_scales, blocks);
        });
    }

    /// Projects what the rows attended to, and adds it to the residual stream.
    pub fn add_output(&self, team: &Team, pass: Pass, stream: &mut Stream) -> Result<()> {
        let output = Output::Add { scale: pass.shape.residual_scale };
        self.output.apply(team, pass, &stream.mixed, &mut stream.residual, output)
    }

    fn normalize_heads(&self, team: &Team, pass: Pass, qkv: &mut Grid<f32>) {
        let Architecture { heads, kv_heads, head_dim: dim, norm_epsilon, .. } = *pass.shape;
        let Some((query_gains, key_gains)) = self.head_norms.split_at_checked(dim) else { return };
        team.share(qkv.rows_mut(0..pass.rows), |row, _| {
            let (queries, keys) = row.split_at_mut(pass.shape.qkv_heights()[0]);
            normalize_heads(&mut queries[..heads * dim], query_gains, norm_epsilon);
            normalize_heads(&mut keys[..kv_heads * dim], key_gains, norm_epsilon);
        });
    }

    /// A row's rotation, which is empty in a block without rope.
    fn angles<'a>(&self, angles: &'a Grid<f32>, row: usize) -> &'a [f32] {
        if self.has_rope { angles.row(row) } else { &[] }
    }
}

/// The tasks of a batch, in the order of `AttentionScratch::attended`.
///
/// The queries of a sweep share each tile as it is read, so a sequence's queries are split only as
/// far as the kernel's limit demands, or to give every thread a task.
fn sweeps<'a>(
    shape: &Architecture,
    batch: &'a Batch,
    threads: usize,
) -> impl ExactSizeIterator<Item = Sweep<'a>> + Send + use<'a> {
    let (kv_heads, group) = (shape.kv_heads, shape.heads / shape.kv_heads);
    let parts = threads.div_ceil(kv_heads * batch.members().len());
    let of_head = move |kv_head| {
        batch.members().iter().flat_map(move |member| {
            let (start, end) = (member.rows.start * group, member.rows.end * group);
            let size = (end - start).div_ceil(parts).clamp(1, MAX_QUERIES);
            let sweep =
                move |first| Sweep { member, kv_head, queries: first..end.min(first + size) };
            (start..end).step_by(size).map(sweep)
        })
    };
    let mut all = (0..kv_heads).flat_map(of_head);
    (0..kv_heads * of_head(0).count()).map(move |_| all.next().expect("every head has as many"))
}
