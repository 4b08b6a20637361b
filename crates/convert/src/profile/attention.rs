//! The profiler's attention, over one window of the text at a time.

use engine::Interrupt;
use kernels::{Kernels, KvTile, MAX_QUERIES, TILE_POSITIONS, f16, normalize_heads, rotate};
use rayon::prelude::*;

use super::{Profiler, Rows};
use crate::Result;
use crate::blueprint::Layer;
use crate::columns::Columns;
use crate::pieces::ranges;

impl Profiler<'_> {
    /// Returns the columns of query, key and value, and those of the output.
    pub(super) fn attend(
        &mut self,
        layer: &Layer,
        interrupt: &mut Interrupt,
    ) -> Result<[Columns; 2]> {
        let input = self.normalized(&self.residual, &layer.attention_norm)?;
        let (mut qkv, input) = (self.columns(&input), { input }.quantized());
        let project = |view| self.project(view, &input, &mut qkv.weights, interrupt);
        let [queries, keys, values] = layer.qkv.each_ref().map(project);
        let (mut mixed, mut keys, values) = (queries?, keys?, values?);
        if let Some(views) = &layer.head_norms {
            let (shape, gains) =
                (self.blueprint.architecture, self.checkpoint.unpadded_vectors(views)?);
            for (rows, gains) in
                [&mut mixed, &mut keys].into_iter().zip(gains.chunks(shape.head_dim))
            {
                for row in rows.values.chunks_mut(rows.width) {
                    normalize_heads(row, gains, shape.norm_epsilon);
                }
            }
        }
        let windows = mixed.values.par_chunks_mut(self.window * mixed.width).enumerate();
        self.pool.install(|| {
            windows.for_each(|(index, rows)| {
                self.mix(layer, rows, [&keys, &values], index * self.window)
            })
        });
        let mut columns = self.columns(&mixed);
        let output =
            self.project(&layer.output, &mixed.quantized(), &mut columns.weights, interrupt)?;
        let scale = self.blueprint.architecture.residual_scale;
        (0..self.tokens).for_each(|token| self.residual.add(token, scale, output.row(token)));
        Ok([qkv, columns])
    }

    /// Replaces the queries of the window that starts at token `first` by what they attend to.
    fn mix(&self, layer: &Layer, rows: &mut [f32], [keys, values]: [&Rows; 2], first: usize) {
        let shape = self.blueprint.architecture;
        let (dim, stride, layout) =
            (shape.head_dim, shape.qkv_heights()[0], KvTile { head_dim: shape.head_dim });
        let (length, width, group) =
            (rows.len() / stride, layout.value_width(), shape.heads / shape.kv_heads);
        let frequencies = if layer.rope { &self.blueprint.rope[..] } else { &[] };
        let angles = |position: usize| -> Vec<f32> {
            let turns = frequencies.iter().map(|frequency| position as f32 * frequency);
            turns.clone().map(f32::cos).chain(turns.map(f32::sin)).collect()
        };
        let angles: Vec<_> = (0..length).map(angles).collect();

        let mut tiles = vec![vec![f16::ZERO; layout.halves()]; length.div_ceil(TILE_POSITIONS)];
        let (mut queries, mut outputs) =
            (vec![0.0; MAX_QUERIES * width], vec![0.0; MAX_QUERIES * width]);
        for head in 0..shape.heads {
            for position in (0..length).filter(|_| head % group == 0) {
                let [key, value] = [keys, values]
                    .map(|all| &all.row(first + position)[head / group * dim..][..dim]);
                rotate(key, &angles[position], 1.0, &mut queries[..dim]);
                layout.store(
                    &mut tiles[position / TILE_POSITIONS],
                    position % TILE_POSITIONS,
                    &queries[..dim],
                    value,
                );
            }
            for positions in ranges(length, MAX_QUERIES) {
                let (queries, outputs) = (
                    &mut queries[..positions.len() * width],
                    &mut outputs[..positions.len() * width],
                );
                for (position, query) in positions.clone().zip(queries.chunks_mut(width)) {
                    rotate(
                        &rows[position * stride + head * dim..][..dim],
                        &angles[position],
                        shape.attention_scale,
                        query,
                    );
                }
                let visible: Vec<_> = positions.clone().map(|position| position + 1).collect();
                let window = layer.window.unwrap_or(usize::MAX);
                Kernels::best().attend(
                    layout,
                    queries,
                    &visible,
                    window,
                    |run| &tiles[run],
                    outputs,
                );
                for (position, output) in positions.zip(outputs.chunks(width)) {
                    rows[position * stride + head * dim..][..dim].copy_from_slice(&output[..dim]);
                }
            }
        }
    }
}
