//! Multi-head latent attention (MLA), over a cache of latent vectors.
//!
//! Keys and values are never expanded. Each query is taken into the latent space instead, and what
//! it attended to is taken out again.

use kernels::{
    Activation, BLOCK, Grid, LANES, LatentTile, MAX_INPUTS, MAX_QUERIES, Queries, normalize_heads,
    padded, rotate,
};
use platform::Team;

use super::scratch::MixerScratch;
use super::sweeps::{Sweep, rows_by_frame, sweeps};
use crate::blocks::Assembly;
use crate::error::{Interrupt, Result};
use crate::format::{self, Heads};
use crate::ops::{
    Batch, Linear, Matrices, Output, Pass, Rope, Values, Worker, multiply, quantize_input,
};
use crate::state::{FRAME_POSITIONS, StatePool, Tiles};

/// A projected row has the queries' latent vector, the cached one and the rotated key, each padded.
pub(super) struct Latent {
    layout: LatentTile,
    query_rank: usize,
    plain_dim: usize,
    value_dim: usize,
    /// The gains for the queries' latent vector, and then for the cached one.
    norms: Values<f32>,
    norm_epsilon: f32,
    queries: Linear,
    heads: usize,
    /// A matrix for each head.
    keys: Matrices,
    /// A matrix for each head.
    values: Matrices,
    rope: Rope,
    tiles: Tiles,
}

impl Latent {
    /// The attention of the `index`-th layer, which is `stored` so.
    pub fn new(stored: &format::Latent, assembly: Assembly, index: usize) -> Self {
        let Assembly { shape, state, rope, fixed, .. } = assembly;
        Self {
            layout: stored.tile(shape, state.precision),
            query_rank: stored.query_rank,
            plain_dim: stored.plain_dim,
            value_dim: stored.value_dim,
            norms: fixed.values(stored.norms),
            norm_epsilon: stored.norm_epsilon,
            queries: Linear::on_cpu(&stored.queries, padded(stored.query_rank), fixed),
            heads: shape.heads,
            keys: Matrices::new(&stored.keys, padded(stored.plain_dim), fixed),
            values: Matrices::new(&stored.values, padded(stored.rank), fixed),
            rope: rope.clone(),
            tiles: state.layers[index].heads,
        }
    }

    /// Writes every row's latent vector and rotated key into its sequence's frames.
    pub fn remember(
        &self,
        pass: Pass,
        batch: &Batch,
        MixerScratch { projected, angles, .. }: &mut MixerScratch,
        pool: &mut StatePool,
    ) {
        let (layout @ LatentTile { rank, rotary_dim, .. }, mut fits) = (self.layout, true);
        angles.fill(&self.rope, batch);
        let cached = &mut pass.worker(0).floats[..layout.row_width()];
        cached.fill(0.0);
        for member in batch.members() {
            for (frame, rows) in rows_by_frame(member) {
                let frame = batch.frames(member, self.tiles.kind)[frame];
                let tile = pool.tiles_mut(frame, self.tiles).next().expect("there is one tile");
                for row in rows {
                    let (latent, key) = projected.row(row)[padded(self.query_rank)..]
                        .split_at(layout.value_width());
                    cached[..rank].copy_from_slice(&latent[..rank]);
                    let gains = &self.norms[self.query_rank..];
                    normalize_heads(&mut cached[..rank], gains, self.norm_epsilon);
                    let rotated = &mut cached[layout.value_width()..];
                    rotate(&key[..rotary_dim], angles.of(&self.rope, row), 1.0, rotated);
                    let slot = member.position(row) % FRAME_POSITIONS;
                    fits &= pass.kernels.store_latent(layout, tile, slot, cached);
                }
            }
        }
        pool.has_clamped |= !fits;
    }

    /// Has every row attend to its sequence, up to its position. It overwrites `inputs`.
    #[expect(clippy::too_many_arguments, reason = "each is a separate borrow")]
    pub fn attend(
        &self,
        team: &Team,
        pass: Pass,
        batch: &Batch,
        scratch: &mut MixerScratch,
        pool: &StatePool,
        inputs: &mut Grid<Activation>,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        let MixerScratch { projected, angles, attended, head_outputs, absorbed, .. } = scratch;
        let Self { layout, plain_dim, query_rank, .. } = *self;
        let (heads, width, dim) = (self.heads, layout.value_width(), layout.rotary_dim);

        team.share(
            projected.rows_mut(0..pass.rows).zip(inputs.rows_mut(0..pass.rows)),
            |(row, blocks), _| {
                let (latent, padding) = row[..padded(query_rank)].split_at_mut(query_rank);
                normalize_heads(latent, &self.norms[..query_rank], self.norm_epsilon);
                padding.fill(0.0);
                let scales = &self.queries.column_scales;
                quantize_input(pass.kernels, &mut row[..padded(query_rank)], scales, blocks);
            },
        );
        let queries = &mut *head_outputs;
        let scaled = Output::Replace { scale: pass.shape.attention_scale };
        self.queries.apply(team, pass, inputs, queries, scaled, interrupt)?;
        let plain = |row, head| &queries.row(row)[head * plain_dim..][..plain_dim];
        multiply_heads(team, pass, &self.keys, plain, absorbed, interrupt)?;

        angles.fill(&self.rope, batch);
        let tasks = sweeps(
            Heads { queries: heads, keys: 1, dim },
            batch.members(),
            pass.rows,
            team.threads(),
            width,
            attended,
        );
        team.share(tasks, |Sweep { member, queries: numbers, outputs, .. }, worker| {
            let rows = &mut pass.worker(worker).floats[..numbers.len() * layout.row_width()];
            let visible = &mut [0; MAX_QUERIES][..numbers.len()];
            let places = rows.chunks_exact_mut(layout.row_width()).zip(&mut *visible);
            for (number, (query, visible)) in numbers.zip(places) {
                let (row, head) = (number / heads, number % heads);
                let (latent, rotated) = query.split_at_mut(width);
                latent.copy_from_slice(&absorbed.row(row)[head * width..][..width]);
                let rotary = &queries.row(row)[padded(heads * plain_dim) + head * dim..][..dim];
                rotated.fill(0.0);
                rotate(rotary, angles.of(&self.rope, row), 1.0, rotated);
                *visible = member.position(row) + 1;
            }
            let frames = batch.frames(member, self.tiles.kind);
            let tile = |frame: usize| pool.tile(frames[frame], self.tiles, 0);
            pass.kernels.attend_latent(layout, Queries::plain(rows, visible), &tile, outputs);
        });

        let latent = |row: usize, head: usize| &attended[(row * heads + head) * width..][..width];
        multiply_heads(team, pass, &self.values, latent, head_outputs, interrupt)
    }

    /// Puts a row's heads side by side.
    pub fn output(&self, row: usize, scratch: &MixerScratch, gathered: &mut [f32]) {
        let heads = scratch.head_outputs.row(row).chunks(padded(self.value_dim));
        for (values, head) in gathered.chunks_exact_mut(self.value_dim).zip(heads.take(self.heads))
        {
            values.copy_from_slice(&head[..self.value_dim]);
        }
    }
}

/// Multiplies each head's matrix by `input(row, head)`, for every row. The heads' outputs lie side by
/// side, with their padding.
fn multiply_heads<'a>(
    team: &Team,
    pass: Pass,
    matrices: &Matrices,
    input: impl Fn(usize, usize) -> &'a [f32] + Sync,
    outputs: &mut Grid<f32>,
    interrupt: &mut Interrupt,
) -> Result<()> {
    let (height, columns) = (matrices.height() / pass.shape.heads, matrices.columns);
    matrices.sweep(team, pass, interrupt, |wave| {
        team.share(outputs.stripes_within(wave.rows(), height), |mut stripe, worker| {
            let Worker { floats, blocks } = &mut *pass.worker(worker);
            let (padded_input, row_blocks) = (&mut floats[..columns], columns / BLOCK);
            padded_input.fill(0.0);
            for first in (0..pass.rows).step_by(MAX_INPUTS) {
                let count = MAX_INPUTS.min(pass.rows - first);
                for (row, blocks) in (first..first + count).zip(blocks.chunks_exact_mut(row_blocks))
                {
                    let values = input(row, stripe.columns().start / height);
                    padded_input[..values.len()].copy_from_slice(values);
                    pass.kernels.quantize(padded_input, blocks);
                }
                let rounded = |index: usize| &blocks[index * row_blocks..][..row_blocks];
                for (top, matrix) in wave.parts(stripe.columns()) {
                    let offset = top - stripe.columns().start;
                    multiply(pass.kernels, matrix, count, rounded, |index, column, sums| {
                        stripe.row(first + index)[offset + column..][..LANES].copy_from_slice(sums);
                    });
                }
            }
        });
    })
}
