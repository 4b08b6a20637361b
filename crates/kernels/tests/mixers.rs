//! Attention and the recurrences against their definitions in f64, on every instruction set.

#[expect(dead_code, reason = "the other tests use the rest")]
mod comparing;

use comparing::*;
use pi2_kernels::*;
use proptest::prelude::*;

fn widened(values: &[f32]) -> Vec<f64> {
    values.iter().map(|&value| value.into()).collect()
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn attention(
        seed: u64,
        head_dim in prop::sample::select(vec![2, 16, 24, 48, 64, 80, 128]),
        mut visible in prop::collection::vec(1..200usize, 1..12),
        sharpness in 0.1..4f32,
        window in prop::sample::select(vec![1, 7, 64, 100, usize::MAX]),
        sink in prop::option::of(-3.0..6f32),
    ) {
        visible.sort_unstable();
        let (mut noise, layout) = (Noise(seed), KvTile { head_dim, precision: KvPrecision::F16 });
        let (width, length) = (layout.value_width(), visible[visible.len() - 1]);
        let mut draw = || -> Vec<f32> {
            noise.floats(head_dim, 2.0).iter().map(|&v| f16::from_f32(v).to_f32()).collect()
        };
        let cached: Vec<_> = (0..length).map(|_| (draw(), draw())).collect();
        // Slots that were never written hold NaN, which must not leak.
        let mut tiles = vec![vec![0xff; layout.bytes()]; length.div_ceil(TILE_POSITIONS)];
        for (position, (key, value)) in cached.iter().enumerate() {
            let tile = &mut tiles[position / TILE_POSITIONS];
            Kernels::best().store_kv(layout, tile, position % TILE_POSITIONS, key, value);
        }
        let attend = |queries: &[f32], visible: &[usize]| agreed(|kernels| {
            let mut out = vec![f32::NAN; queries.len()];
            let sinks = &Vec::from_iter(visible.iter().filter_map(|_| sink));
            let queries = Queries { rows: &mut queries.to_vec(), visible, window, sinks };
            kernels.attend(layout, queries, &|run| &tiles[run], &mut out);
            out
        });

        let queries = noise.floats(visible.len() * width, sharpness);
        let batched = attend(&queries, &visible);
        for ((query, got), &seen) in queries.chunks(width).zip(batched.chunks(width)).zip(&visible) {
            prop_assert_eq!(bits(&attend(query, &[seen])), bits(got));
            let cached = &cached[seen.saturating_sub(window)..seen];
            let weights: Vec<_> = cached.iter().map(|(k, _)| dot(query, k).exp()).collect();
            let total = weights.iter().sum::<f64>() + sink.map_or(0.0, |sink| f64::from(sink).exp());
            for (d, &got) in got[..head_dim].iter().enumerate() {
                let sum: f64 = weights.iter().zip(cached).map(|(w, kv)| w * f64::from(kv.1[d])).sum();
                prop_assert!((f64::from(got) - sum / total).abs() < 2e-4);
            }
        }
    }

    #[test]
    fn latent_attention(
        seed: u64,
        rank in prop::sample::select(vec![8, 32, 72, 160]),
        rotary_dim in prop::sample::select(vec![6, 64]),
        mut visible in prop::collection::vec(1..150usize, 1..8),
    ) {
        visible.sort_unstable();
        let (mut noise, layout) = (Noise(seed), LatentTile { rank, rotary_dim, precision: KvPrecision::F16 });
        let (row_width, width) = (layout.row_width(), layout.value_width());
        let length = visible[visible.len() - 1];
        let rounded = |value: &f32| f16::from_f32(*value).to_f32();
        let cached = Vec::from_iter(noise.floats(length * row_width, 2.0).iter().map(rounded));
        let mut tiles = vec![vec![0xff; layout.bytes()]; length.div_ceil(TILE_POSITIONS)];
        for (position, row) in cached.chunks(row_width).enumerate() {
            let tile = &mut tiles[position / TILE_POSITIONS];
            prop_assert!(Kernels::best().store_latent(layout, tile, position % TILE_POSITIONS, row));
        }
        let attend = |queries: &[f32], visible: &[usize]| agreed(|kernels| {
            let (mut rows, mut out) = (queries.to_vec(), vec![f32::NAN; visible.len() * width]);
            kernels.attend_latent(layout, Queries::plain(&mut rows, visible), &|run| &tiles[run], &mut out);
            out
        });

        let queries = noise.floats(visible.len() * row_width, 0.5);
        let batched = attend(&queries, &visible);
        for ((query, got), &seen) in queries.chunks(row_width).zip(batched.chunks(width)).zip(&visible) {
            prop_assert_eq!(bits(&attend(query, &[seen])), bits(got));
            let rows = || cached.chunks(row_width).take(seen);
            let weights: Vec<_> = rows().map(|row| dot(query, row).exp()).collect();
            for (column, &got) in got.iter().enumerate() {
                let sum: f64 = weights.iter().zip(rows()).map(|(w, row)| w * f64::from(row[column])).sum();
                prop_assert!((f64::from(got) - sum / weights.iter().sum::<f64>()).abs() < 2e-4);
            }
        }
    }

    #[test]
    fn convolution(seed: u64, taps in 2..6usize, vectors in 1..5usize, tokens in 1..9usize) {
        let (mut noise, width) = (Noise(seed), vectors * LANES);
        let stride = width + LANES;
        let (weights, inputs) = (noise.floats((taps + 1) * stride, 1.0), noise.floats(tokens * width, 3.0));
        let outputs = agreed(|kernels| {
            let (mut history, mut rows) = (vec![0.0; (taps - 1) * width], inputs.clone());
            for row in rows.chunks_mut(width) {
                kernels.convolve(Filter { weights: &weights, stride, taps }, &mut history, row);
            }
            rows
        });
        for (index, &got) in outputs.iter().enumerate() {
            let (token, channel) = (index / width, index % width);
            let term = |age: usize| weights[(taps - 1 - age) * stride + channel] * inputs[index - age * width];
            let wanted = weights[taps * stride + channel] + (0..taps.min(token + 1)).map(term).sum::<f32>();
            prop_assert!((got - wanted).abs() < 1e-5);
        }
    }

    #[test]
    fn scan(
        seed: u64,
        rule in prop::sample::select(vec![ScanRule::Add, ScanRule::Delta]),
        key_dim in 1..40usize,
        value_dim in 1..130usize,
        tokens in 1..12usize,
    ) {
        let (mut noise, width) = (Noise(seed), value_dim.next_multiple_of(LANES));
        let [queries, keys] = [(); 2].map(|()| noise.floats(tokens * key_dim, (key_dim as f32).sqrt().recip()));
        let (values, shares) = (noise.floats(tokens * value_dim, 2.0), noise.floats(2 * tokens, 1.0));
        let step = |token: usize| ScanStep {
            query: &queries[token * key_dim..][..key_dim],
            key: &keys[token * key_dim..][..key_dim],
            value: &values[token * value_dim..][..value_dim],
            decay: shares[2 * token].abs(),
            strength: shares[2 * token + 1].abs(),
        };
        let steps = Vec::from_iter((0..tokens).map(step));
        let scanned = |at_once: usize| agreed(|kernels| {
            let (mut state, mut outputs) = (vec![0.0; key_dim * width], vec![f32::NAN; tokens * width]);
            for (steps, outputs) in steps.chunks(at_once).zip(outputs.chunks_mut(at_once * width)) {
                // Single steps go from one state to another, as decoding does.
                let earlier = (at_once == 1).then(|| std::mem::replace(&mut state, vec![f32::NAN; key_dim * width]));
                kernels.scan(rule, earlier.as_deref(), &mut state, steps, outputs);
            }
            outputs
        });
        let outputs = scanned(tokens);
        prop_assert_eq!(bits(&scanned(1)), bits(&outputs));
        prop_assert_eq!(bits(&scanned(3)), bits(&outputs));

        for column in 0..value_dim {
            let mut held = vec![0.0; key_dim];
            for (step, outputs) in steps.iter().zip(outputs.chunks(width)) {
                let read = |held: &[f64], by: &[f32]| held.iter().zip(widened(by)).map(|(a, b)| a * b).sum::<f64>();
                held.iter_mut().for_each(|value| *value *= f64::from(step.decay));
                let recalled = if rule == ScanRule::Delta { read(&held, step.key) } else { 0.0 };
                let written = f64::from(step.strength) * (f64::from(step.value[column]) - recalled);
                held.iter_mut().zip(widened(step.key)).for_each(|(value, key)| *value += key * written);
                prop_assert!((f64::from(outputs[column]) - read(&held, step.query)).abs() < 1e-5);
            }
        }
    }
}
