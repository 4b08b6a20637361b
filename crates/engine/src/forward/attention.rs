//! Attention: rotating, caching, and sharing out the heads.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use kernels::{MAX_QUERIES, TILE_POSITIONS, normalize_heads, rotate};
use platform::lock;

use super::{Pass, Scratch, Step, quantize_input};
use crate::kv::KvCache;

pub(super) fn prepare_rope(step: Step, scratch: &mut Scratch) {
    let frequencies: &[f32] = step.fixed.values(step.header.rope);
    for (token, row) in scratch.rope.rows_mut(0..step.tokens).enumerate() {
        let position = step.place.position(token);
        let (cosines, sines) = row.split_at_mut(frequencies.len());
        for ((cos, sin), frequency) in cosines.iter_mut().zip(sines).zip(frequencies) {
            (*sin, *cos) = (position as f32 * frequency).sin_cos();
        }
    }
}

/// How much of a token's row of angles applies in `layer`: all of it, or none.
fn turned(step: Step, layer: usize) -> usize {
    if step.header.layers[layer].rope { step.header.architecture.head_dim } else { 0 }
}

/// Normalizes each head of the queries and of the keys, in a layer that does.
pub(super) fn normalize(step: Step, layer: usize, scratch: &mut Scratch) {
    let Some(gains) = step.fixed.scales(step.header.layers[layer].head_norms) else { return };
    let shape = &step.header.architecture;
    let (dim, [queries, ..]) = (shape.head_dim, shape.qkv_heights());
    step.team.share(scratch.qkv.rows_mut(0..step.tokens), |row, _| {
        normalize_heads(&mut row[..shape.heads * dim], &gains[..dim], shape.norm_epsilon);
        let keys = &mut row[queries..][..shape.kv_heads * dim];
        normalize_heads(keys, &gains[dim..], shape.norm_epsilon);
    });
}

/// Adds the step's keys and values to the cache.
pub(super) fn store(step: Step, layer: usize, kv: &mut KvCache, scratch: &Scratch) {
    let shape = &step.header.architecture;
    let (dim, layout, [queries, keys, _]) = (shape.head_dim, kv.shape.tile, shape.qkv_heights());
    let (place, turned, mut first) = (step.place, turned(step, layer), 0);
    let has_clamped = AtomicBool::new(false);
    // The tokens go in groups that share their tiles.
    while first < step.tokens {
        let run =
            |token| kv.branching.place(place.position(token) / TILE_POSITIONS, place.branch(token));
        let end =
            (first..step.tokens).find(|&token| run(token) != run(first)).unwrap_or(step.tokens);
        let run = run(first);
        step.team.share(kv.run_mut(run, layer).enumerate(), |(head, tile), worker| {
            let key = &mut lock(&scratch.workers[worker]).row[..dim];
            for token in first..end {
                let row = &scratch.qkv.row(token)[queries + head * dim..];
                rotate(&row[..dim], &scratch.rope.row(token)[..turned], 1.0, key);
                let slot = place.position(token) % TILE_POSITIONS;
                if !layout.store(tile, slot, key, &row[keys..][..dim]) {
                    has_clamped.store(true, Relaxed);
                }
            }
        });
        first = end;
    }
    kv.has_clamped |= has_clamped.into_inner();
}

/// Attends, and leaves the result in `scratch.mixed`.
pub(super) fn attend(step: Step, layer: usize, kv: &KvCache, scratch: &mut Scratch) {
    let Step { team, pass: Pass { kernels, header, place, tokens, .. } } = step;
    let Scratch { qkv, rope, attended, mixed, workers, .. } = scratch;
    let (shape, layout) = (&header.architecture, kv.shape.tile);
    let (dim, width, group) = (shape.head_dim, layout.value_width(), shape.heads / shape.kv_heads);

    // A task sweeps one KV head for many queries. Split further only to give each thread one.
    let (turned, window) = (turned(step, layer), header.layers[layer].window.unwrap_or(usize::MAX));
    let per_head = tokens * group;
    let per_task = per_head.div_ceil(team.threads().div_ceil(shape.kv_heads)).min(MAX_QUERIES);
    // In branches, no two tokens have the same cache.
    let suits = |&size: &usize| place.branches.is_empty() || group.is_multiple_of(size);
    let per_task = (1..=per_task).rfind(suits).unwrap_or(1);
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
            rotate(projected, &rope.row(token)[..turned], shape.attention_scale, query);
            visible[i] = place.position(token) + 1;
        }
        let outputs = &mut outputs[..count * width];
        kernels.attend(
            layout,
            queries,
            &visible[..count],
            window,
            |run| kv.tile(kv.branching.place(run, place.branch(first / group)), layer, head),
            outputs,
        );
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
