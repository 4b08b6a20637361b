//! Attention: rotating, caching, and sharing out the heads.

use kernels::{MAX_QUERIES, TILE_POSITIONS};
use platform::lock;

use super::{Scratch, Step, quantize_input};
use crate::kv::KvCache;

pub(super) fn prepare_rope(step: Step, scratch: &mut Scratch) {
    let frequencies: &[f32] = step.fixed.values(step.header.rope);
    for (row, position) in scratch.rope.rows_mut(0..step.tokens).zip(step.start..) {
        let (cosines, sines) = row.split_at_mut(frequencies.len());
        for ((cos, sin), frequency) in cosines.iter_mut().zip(sines).zip(frequencies) {
            (*sin, *cos) = (position as f32 * frequency).sin_cos();
        }
    }
}

/// Rotates dimension `i` of `head` against dimension `i + head.len() / 2`, and scales it.
fn rotate(head: &[f32], rope: &[f32], scale: f32, out: &mut [f32]) {
    let half = head.len() / 2;
    let (xs, ys, cosines, sines) =
        (&head[..half], &head[half..][..half], &rope[..half], &rope[half..][..half]);
    let (first, second) = out[..2 * half].split_at_mut(half);
    for i in 0..half {
        first[i] = (xs[i] * cosines[i] - ys[i] * sines[i]) * scale;
        second[i] = (ys[i] * cosines[i] + xs[i] * sines[i]) * scale;
    }
}

/// Adds the step's keys and values to the cache.
pub(super) fn store(step: Step, layer: usize, kv: &mut KvCache, scratch: &Scratch) {
    let shape = &step.header.architecture;
    let (dim, layout, [queries, keys, _]) = (shape.head_dim, kv.shape.tile, shape.qkv_heights());
    let (start, end) = (step.start, step.start + step.tokens);
    for run in start / TILE_POSITIONS..end.div_ceil(TILE_POSITIONS) {
        let positions = start.max(run * TILE_POSITIONS)..end.min((run + 1) * TILE_POSITIONS);
        step.team.share(kv.run_mut(run, layer).enumerate(), |(head, tile), worker| {
            let key = &mut lock(&scratch.workers[worker]).row[..dim];
            for position in positions.clone() {
                let row = &scratch.qkv.row(position - start)[queries + head * dim..];
                rotate(&row[..dim], scratch.rope.row(position - start), 1.0, key);
                layout.store(tile, position % TILE_POSITIONS, key, &row[keys..][..dim]);
            }
        });
    }
}

/// Attends, and leaves the result in `scratch.mixed`.
pub(super) fn attend(step: Step, layer: usize, kv: &KvCache, scratch: &mut Scratch) {
    let Step { team, kernels, header, start, tokens, .. } = step;
    let Scratch { qkv, rope, attended, mixed, workers, .. } = scratch;
    let (shape, layout) = (&header.architecture, kv.shape.tile);
    let (dim, width, group) = (shape.head_dim, layout.value_width(), shape.heads / shape.kv_heads);

    // A task sweeps one KV head for many queries. Split further only to give each thread one.
    let per_head = tokens * group;
    let per_task = per_head.div_ceil(team.threads().div_ceil(shape.kv_heads)).min(MAX_QUERIES);
    let tasks_per_head = per_head.div_ceil(per_task);
    let tasks = attended.chunks_mut(per_task * width).take(shape.kv_heads * tasks_per_head);
    team.share(tasks.enumerate(), |(task, outputs), worker| {
        let (head, first) = (task / tasks_per_head, task % tasks_per_head * per_task);
        let count = per_task.min(per_head - first);
        let queries = &mut lock(&workers[worker]).row[..count * width];
        let mut visible = [0; MAX_QUERIES];
        for (i, query) in queries.chunks_exact_mut(width).enumerate() {
            let (token, member) = ((first + i) / group, (first + i) % group);
            let projected = &qkv.row(token)[(head * group + member) * dim..][..dim];
            rotate(projected, rope.row(token), shape.attention_scale, query);
            visible[i] = start + token + 1;
        }
        let outputs = &mut outputs[..count * width];
        kernels.attend(layout, queries, &visible[..count], kv.tiles(layer, head), outputs);
    });

    let column_scales = step.fixed.scales(header.layers[layer].output.column_scales);
    team.share(mixed.rows_mut(0..tokens).enumerate(), |(token, blocks), worker| {
        let row = &mut lock(&workers[worker]).row[..shape.qkv_heights()[0]];
        let (heads, padding) = row.split_at_mut(shape.heads * dim);
        for (head, values) in heads.chunks_exact_mut(dim).enumerate() {
            let query = head / group * tasks_per_head * per_task + token * group + head % group;
            values.copy_from_slice(&attended[query * width..][..dim]);
        }
        padding.fill(0.0);
        quantize_input(kernels, row, column_scales, blocks);
    });
}
