//! Grouped-query attention (GQA) over the KV cache.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use kernels::{KvTile, MAX_QUERIES, Queries, inverse_rms, normalize_heads, padded, rotate};
use platform::Team;

use super::scratch::MixerScratch;
use super::sweeps::{Sweep, rows_by_frame, sweeps};
use crate::blocks::Assembly;
use crate::format::{self, Heads, KvSource};
use crate::ops::{Batch, Member, Pass, Rope, Values};
use crate::state::{FRAME_POSITIONS, StatePool, Tiles};

/// A projected row has the queries, the keys, the values and the gates, each padded.
pub(super) struct Attention {
    options: format::Attention,
    heads: Heads,
    layout: KvTile,
    /// The gains of an RMS norm of the queries, and then of the keys.
    head_norms: Values<f32>,
    sinks: Values<f32>,
    rope: Rope,
    /// How many positions a token sees, its own included.
    window: usize,
    /// One for each KV head. They are an earlier layer's if this one has no keys of its own.
    tiles: Tiles,
}

impl Attention {
    /// The attention of the `index`-th layer, which has these `options`.
    pub fn new(options: &format::Attention, assembly: Assembly, index: usize) -> Self {
        let Assembly { shape, layers, state, context, fixed, .. } = assembly;
        let layer = &layers[index];
        Self {
            options: *options,
            heads: options.heads(shape),
            layout: KvTile { head_dim: options.heads(shape).dim, precision: state.precision },
            head_norms: fixed.values(layer.head_norms),
            sinks: fixed.values(options.sinks),
            rope: match options.rope {
                _ if !layer.rope => Rope::default(),
                Some(own) => Rope::own(own, context, fixed),
                None => assembly.rope.clone(),
            },
            window: layer.window.unwrap_or(usize::MAX),
            tiles: state.layers[index].heads,
        }
    }

    /// Where the keys, the values and the gates start in a projected row.
    fn offsets(&self) -> [usize; 3] {
        let (queries, keys) = (padded(self.heads.query_values()), padded(self.heads.key_values()));
        [queries, queries + keys, queries + 2 * keys]
    }

    /// Finishes every row's query, and writes its key and value into its sequence's frames.
    pub fn remember(
        &self,
        team: &Team,
        pass: Pass,
        batch: &Batch,
        scratch: &mut MixerScratch,
        pool: &mut StatePool,
    ) {
        let format::Attention { source, normalizes_values, clamp, gated, .. } = self.options;
        let has_norms = !self.head_norms.is_empty() || normalizes_values;
        if has_norms || gated || clamp.is_some() || source == KvSource::KeyMatrix {
            let rows = scratch.projected.rows_mut(0..pass.rows);
            team.share(rows, |row, _| self.finish_row(pass, row));
        }
        if !matches!(source, KvSource::Layer(_)) {
            self.store(team, pass, batch, batch.sequences(), scratch, pool);
        }
    }

    /// Writes the keys and values of some `members` into their frames.
    fn store(
        &self,
        team: &Team,
        pass: Pass,
        batch: &Batch,
        members: &[Member],
        MixerScratch { projected, angles, .. }: &mut MixerScratch,
        pool: &mut StatePool,
    ) {
        angles.fill(&self.rope, batch);
        let (dim, [keys, values, _]) = (self.heads.dim, self.offsets());
        let has_clamped = AtomicBool::new(false);
        for member in members {
            for (frame, rows) in rows_by_frame(member) {
                let tiles =
                    pool.tiles_mut(batch.frames(member, self.tiles.kind)[frame], self.tiles);
                team.share(tiles.enumerate(), |(kv_head, tile), worker| {
                    let key = &mut pass.worker(worker).floats[..dim];
                    for row in rows.clone() {
                        let head =
                            |start: usize| &projected.row(row)[start + kv_head * dim..][..dim];
                        rotate(head(keys), angles.of(&self.rope, row), 1.0, key);
                        let slot = member.position(row) % FRAME_POSITIONS;
                        if !pass.kernels.store_kv(self.layout, tile, slot, key, head(values)) {
                            has_clamped.store(true, Relaxed);
                        }
                    }
                });
            }
        }
        pool.has_clamped |= has_clamped.into_inner();
    }

    /// All that happens to a projected row before the rotation.
    fn finish_row(&self, pass: Pass, row: &mut [f32]) {
        let Self { options, heads, .. } = self;
        let ([keys, values, gates], epsilon) = (self.offsets(), pass.shape.norm_epsilon);
        if options.source == KvSource::KeyMatrix {
            row.copy_within(keys..values, values);
        }
        let has_keys = !matches!(options.source, KvSource::Layer(_));
        if !self.head_norms.is_empty() {
            let (query_gains, key_gains) =
                self.head_norms.split_at(options.norm_widths(pass.shape)[0]);
            normalize_heads(&mut row[..heads.query_values()], query_gains, epsilon);
            if has_keys {
                normalize_heads(&mut row[keys..][..heads.key_values()], key_gains, epsilon);
            }
        }
        if options.normalizes_values && has_keys {
            for head in row[values..][..heads.key_values()].chunks_exact_mut(heads.dim) {
                let scale = inverse_rms(head, epsilon);
                head.iter_mut().for_each(|value| *value *= scale);
            }
        }
        if let Some(limit) = options.clamp {
            row.iter_mut().take(gates).for_each(|value| *value = value.clamp(-limit, limit));
        }
        if options.gated {
            pass.kernels.sigmoid(&mut row[gates..][..padded(heads.query_values())], 1.0);
        }
    }

    /// Has every row attend to its sequence, up to its position.
    ///
    /// An alternative takes the place of the row that it competes with, for as long as it attends.
    /// The KV cache is then laid out as in a plain step, so the alternative gets that step's bits.
    pub fn attend(
        &self,
        team: &Team,
        pass: Pass,
        batch: &Batch,
        scratch: &mut MixerScratch,
        pool: &mut StatePool,
    ) {
        self.sweep(team, pass, batch, batch.sequences(), scratch, pool);
        for alternative in batch.alternatives().chunks(1) {
            self.store(team, pass, batch, alternative, scratch, pool);
            self.sweep(team, pass, batch, alternative, scratch, pool);
        }
        if !batch.alternatives().is_empty() {
            self.store(team, pass, batch, batch.sequences(), scratch, pool);
        }
    }

    /// Fills the parts of `attended` that belong to some `members`.
    fn sweep(
        &self,
        team: &Team,
        pass: Pass,
        batch: &Batch,
        members: &[Member],
        MixerScratch { projected, angles, attended, .. }: &mut MixerScratch,
        pool: &StatePool,
    ) {
        angles.fill(&self.rope, batch);
        let (layout, dim) = (self.layout, self.heads.dim);
        let (width, group) = (layout.value_width(), self.heads.queries / self.heads.keys);
        let tasks = sweeps(self.heads, members, pass.rows, team.threads(), width, attended);
        team.share(tasks, |Sweep { member, kv_head, queries, outputs }, worker| {
            let rotated = &mut pass.worker(worker).floats[..outputs.len()];
            let visible = &mut [0; MAX_QUERIES][..queries.len()];
            let sinks =
                &mut [0.0; MAX_QUERIES][..if self.sinks.is_empty() { 0 } else { queries.len() }];
            for (index, query) in queries.enumerate() {
                let (row, head) = (query / group, kv_head * group + query % group);
                let (query, angles) =
                    (&projected.row(row)[head * dim..][..dim], angles.of(&self.rope, row));
                rotate(query, angles, pass.shape.attention_scale, &mut rotated[index * width..]);
                visible[index] = member.position(row) + 1;
                if let Some(sink) = sinks.get_mut(index) {
                    *sink = self.sinks[head];
                }
            }
            let frames = batch.frames(member, self.tiles.kind);
            let tile = |frame: usize| pool.tile(frames[frame], self.tiles, kv_head);
            let queries = Queries { rows: rotated, visible, window: self.window, sinks };
            pass.kernels.attend(layout, queries, &tile, outputs);
        });
    }

    /// Puts what a row's heads attended to side by side.
    pub fn output(&self, pass: Pass, row: usize, scratch: &MixerScratch, gathered: &mut [f32]) {
        let Heads { queries, keys, dim } = self.heads;
        let (width, group) = (self.layout.value_width(), queries / keys);
        for (head, values) in gathered.chunks_exact_mut(dim).take(queries).enumerate() {
            let query = (head / group * pass.rows + row) * group + head % group;
            values.copy_from_slice(&scratch.attended[query * width..][..dim]);
        }
        if self.options.gated {
            let [.., gates] = self.offsets();
            let gates = &scratch.projected.row(row)[gates..];
            gathered.iter_mut().zip(gates).for_each(|(value, gate)| *value *= gate);
        }
    }
}
