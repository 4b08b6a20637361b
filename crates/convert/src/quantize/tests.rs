use kernels::{LANES, Matrix};

use super::*;

/// Two whole superblocks, and a short one.
const COLUMNS: usize = 19 * BLOCK;
const ROWS: usize = 2 * LANES;

/// Roughly normal, with the given deviation.
fn normal(count: usize, deviation: f32, mut seed: u32) -> Vec<f32> {
    let mut uniform = || {
        seed = seed.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        seed as f32 / u32::MAX as f32 - 0.5
    };
    (0..count).map(|_| (0..12).map(|_| uniform()).sum::<f32>() * deviation).collect()
}

fn weights(deviation: f32) -> Vec<f32> {
    normal(ROWS * COLUMNS, deviation, 1)
}

fn restored(encoding: Encoding, weights: &[f32], guidance: Guidance) -> Vec<f32> {
    let (bytes, mut out) = (quantize(encoding, weights, COLUMNS, guidance), weights.to_vec());
    for (row, out) in out.chunks_mut(COLUMNS).enumerate() {
        Matrix::new(encoding, COLUMNS, &bytes).dequantize_row(row, out);
    }
    out
}

/// The RMS of the differences.
fn error(a: &[f32], b: &[f32]) -> f32 {
    (a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f32>() / a.len() as f32).sqrt()
}

/// Even steps that put each block's peak at the first level, with an exact scale.
fn in_even_steps(weights: &[f32], bits: u8) -> Vec<f32> {
    let half = f32::from(1u8 << (bits - 1));
    let round = |block: &[f32; BLOCK]| {
        let step =
            block.iter().copied().max_by(|a, b| a.abs().total_cmp(&b.abs())).unwrap() / -half;
        block.map(|weight| (weight / step).round().min(half - 1.0) * step)
    };
    weights.as_chunks().0.iter().flat_map(round).collect()
}

#[test]
fn each_encoding_beats_even_steps_of_its_width() {
    let even = Encoding::q4(even_table());
    let bounds = [
        (nested(3), 0.9),
        (nested(4), 0.87),
        (nested(5), 0.97),
        (nested(6), 0.96),
        (flat_4(), 0.9),
    ];
    for (encoding, bound) in bounds.into_iter().chain([(even, 0.97)]) {
        for deviation in [1e-3, 0.02, 1e4] {
            let weights = weights(deviation);
            let baseline = error(&weights, &in_even_steps(&weights, encoding.bits()));
            let share = error(&weights, &restored(encoding, &weights, Guidance::NONE)) / baseline;
            assert!(share < bound, "{encoding} at {deviation}: {share}");
        }
    }
}

#[test]
fn every_weight_gets_the_nearest_level_of_its_stored_scale() {
    for encoding in encodings::all() {
        let weights = weights(0.02);
        let bytes = quantize(encoding, &weights, COLUMNS, Guidance::NONE);
        for (index, block) in weights.as_chunks::<BLOCK>().0.iter().enumerate() {
            let (row, place) = (index / (COLUMNS / BLOCK), index % (COLUMNS / BLOCK));
            let stored = Matrix::new(encoding, COLUMNS, &bytes).get(row, place);
            let [scale, _] = stored.scale.values();
            for (weight, code) in block.iter().zip(stored.codes) {
                let distance = |code| (f32::from(encoding.level(code)) * scale - weight).abs();
                let least = (0..1 << encoding.bits()).map(distance).fold(f32::MAX, f32::min);
                assert!(distance(code) <= least + 1e-4 * scale.abs(), "{encoding}");
            }
        }
    }
}

#[test]
fn small_blocks_stay_precise_beside_a_large_one() {
    let mut weights = weights(0.02);
    let is_large = |index: usize| (index % COLUMNS / BLOCK).is_multiple_of(SUPERBLOCK_BLOCKS);
    let small =
        |all: &[f32]| Vec::from_iter((0..all.len()).filter(|&i| !is_large(i)).map(|i| all[i]));
    let small_error = |weights: &[f32]| {
        error(&small(weights), &small(&restored(nested(4), weights, Guidance::NONE)))
    };
    let alone = small_error(&weights);
    (0..weights.len()).filter(|&index| is_large(index)).for_each(|index| weights[index] *= 8.0);
    assert!(small_error(&weights) < 1.1 * alone);
}

#[test]
fn important_columns_err_less() {
    let weights = weights(0.02);
    // The period is not that of the rows, as in a bundle's folded row.
    let importance =
        Vec::from_iter((0..2 * BLOCK).map(|i| if i % 16 == i / BLOCK { 30.0 } else { 1.0 }));
    let important = |all: &[f32]| {
        let pairs = all.iter().zip(importance.iter().cycle());
        Vec::from_iter(pairs.filter(|(_, share)| **share > 1.0).map(|(value, _)| *value))
    };
    for encoding in encodings::all() {
        let important_error = |guidance| {
            error(&important(&weights), &important(&restored(encoding, &weights, guidance)))
        };
        let guided = important_error(Guidance::Importance(&importance));
        assert!(guided < 0.7 * important_error(Guidance::NONE), "{encoding}");
    }
}

/// Inputs that have a variance of 1 in each column, and as much again along a few directions.
fn correlated_inputs() -> (Vec<Drift>, Feedback) {
    let loadings = normal(COLUMNS * DIRECTIONS, (DIRECTIONS as f32).sqrt().recip(), 2);
    let loadings = loadings.as_chunks::<DIRECTIONS>().0.to_vec();
    let mean_square = |row: &Drift| 1.0 + row.iter().map(|value| value * value).sum::<f32>();
    let feedback = Feedback::new(&loadings, &Vec::from_iter(loadings.iter().map(mean_square)));
    (loadings, feedback)
}

#[test]
fn feedback_lowers_the_error_of_the_outputs_on_correlated_inputs() {
    let (weights, (loadings, feedback)) = (weights(0.02), correlated_inputs());
    for encoding in encodings::all() {
        let output_error = |guidance| -> f32 {
            let restored = restored(encoding, &weights, guidance);
            let errors = Vec::from_iter(restored.iter().zip(&weights).map(|(a, b)| a - b));
            let along = |row: &[f32], direction: usize| -> f32 {
                row.iter().zip(&loadings).map(|(error, loading)| error * loading[direction]).sum()
            };
            let drifts =
                errors.chunks(COLUMNS).flat_map(|row| (0..DIRECTIONS).map(|d| along(row, d)));
            drifts.chain(errors.iter().copied()).map(|error| error * error).sum()
        };
        // Removing all of the drift at no cost would leave a half.
        let share = output_error(Guidance::Feedback(&feedback)) / output_error(Guidance::NONE);
        assert!(share < 0.65, "{encoding}: {share}");
    }
}

#[test]
fn a_matrix_is_the_same_whole_or_in_pieces() {
    let (weights, (_, feedback)) = (weights(0.02), correlated_inputs());
    let round = |rows: &[f32]| quantize(nested(4), rows, COLUMNS, Guidance::Feedback(&feedback));
    assert_eq!(round(&weights), Vec::from_iter(weights.chunks(LANES * COLUMNS).flat_map(round)));
}

#[test]
fn subnormal_scales_stay_precise() {
    for (encoding, bound) in [(Encoding::Q8, 0.007), (nested(6), 0.022), (nested(3), 0.16)] {
        for deviation in [2e-5, 1e-3, 0.02, 1e4] {
            let weights = weights(deviation);
            let restored = restored(encoding, &weights, Guidance::NONE);
            assert!(error(&weights, &restored) < bound * deviation, "{encoding} at {deviation}");
        }
    }
}

#[test]
fn vanishing_weights_become_zero() {
    let (_, feedback) = correlated_inputs();
    for encoding in encodings::all().chain([Encoding::Q8]) {
        for guidance in [Guidance::NONE, Guidance::Feedback(&feedback)] {
            for deviation in [0.0, 1e-42, 1e-11] {
                let restored = restored(encoding, &weights(deviation), guidance);
                assert!(restored.iter().all(|&weight| weight == 0.0), "{encoding} at {deviation}");
            }
        }
    }
}

#[test]
fn the_largest_scaled_weights_stay_finite() {
    for encoding in (3..=6).map(nested) {
        let restored = restored(encoding, &weights(1e8), Guidance::NONE);
        assert!(restored.iter().all(|weight| weight.is_finite()), "{encoding}");
    }
}
