//! Rounds weights to blocks.

use half::f16;
use kernels::{BLOCK, Encoding, MatrixMut, RowBlock, Table};

/// Closer together near zero, where most weights are. A block's largest weight goes to the first
/// entry, by the sign of the scale, so the positive side need not reach as far.
pub(crate) fn table() -> Table {
    [-32, -26, -21, -16, -12, -9, -6, -3, 0, 3, 6, 10, 14, 18, 23, 29]
}

/// The encoding of both matrices of every predictor.
pub(crate) fn predictor_encoding() -> Encoding {
    Encoding::q4(table())
}

/// GGUF's Q4_0. Weights that come in it keep their exact values.
pub(crate) fn even_table() -> Table {
    std::array::from_fn(|code| code as i8 - 8)
}

/// Quantizes a row-major matrix whose shape is already padded.
pub(crate) fn quantize(encoding: Encoding, values: &[f32], columns: usize) -> Vec<u8> {
    quantize_weighted(encoding, values, columns, &[1.0; BLOCK])
}

/// [`quantize`], where `importance`, which repeats, says how much each weight's error counts.
pub(crate) fn quantize_weighted(
    encoding: Encoding,
    values: &[f32],
    columns: usize,
    importance: &[f32],
) -> Vec<u8> {
    let mut bytes = vec![0; encoding.bytes(values.len() / columns, columns)];
    let mut matrix = MatrixMut::new(encoding, columns, &mut bytes);
    let codebook = encoding.table().map(Codebook::new);
    let mut importance = importance.as_chunks().0.iter().cycle();
    for (row, values) in values.chunks_exact(columns).enumerate() {
        for (index, (block, importance)) in
            values.as_chunks().0.iter().zip(&mut importance).enumerate()
        {
            let (scale, codes) = match &codebook {
                Some(codebook) => codebook.fit(block, importance),
                None => round_q8(block),
            };
            matrix.set(row, index, &[RowBlock::scaled(scale, codes.map(i8::cast_unsigned))]);
        }
    }
    bytes
}

/// The weight of the largest magnitude.
fn extreme(block: &[f32; BLOCK]) -> f32 {
    // With the sign rotated to the bottom, the bits order by magnitude, and this vectorizes.
    let largest = block.iter().map(|weight| weight.to_bits().rotate_left(1)).fold(0, u32::max);
    f32::from_bits(largest.rotate_right(1))
}

/// `value` rounded to an integer in `-limit..=limit`, with no call to libm, so that it vectorizes.
fn round_within(value: f32, limit: f32) -> i8 {
    (value.clamp(-limit, limit) + 12_582_912.0).to_bits() as i8
}

fn round_q8(block: &[f32; BLOCK]) -> (f16, [i8; BLOCK]) {
    let peak = extreme(block).abs();
    let mut scale = f16::from_f32(peak / 127.0);
    // A subnormal scale is coarse, and rounding it down would clip the largest weights.
    if scale.to_f32() * 127.5 < peak {
        scale = f16::from_bits(scale.to_bits() + 1);
    }
    let factor = if peak > 0.0 { scale.to_f32().recip() } else { 0.0 };
    (scale, block.map(|weight| round_within(weight * factor, 127.0)))
}

/// A table, with the nearest entry to any value ready to look up.
///
/// The index is `floor(2 * value)` as a byte: midpoints between entries are multiples of a half.
struct Codebook {
    first: f32,
    reaches: &'static [f32],
    codes: [i8; 256],
    values: [f32; 256],
}

impl Codebook {
    /// Where a block's largest weight is placed, as shares of the first entry. Overshooting clips
    /// that weight but gives the others finer steps. A negative share puts it at the other end.
    const REACHES: [f32; 9] = [0.84, 0.91, 0.96, 1.0, 1.04, 1.09, 1.16, -0.88, -0.95];

    /// For weights that already lie on the even table's steps: each end that it can be at.
    const STEPS: [f32; 6] = [1.0, 0.875, -0.875, 0.75, -0.75, 0.625];

    fn new(table: Table) -> Self {
        let reaches = if table == even_table() { &Self::STEPS[..] } else { &Self::REACHES };
        let entries = table.map(f32::from);
        let codes: [i8; 256] = std::array::from_fn(|index| {
            let value = (f32::from(index as i8) + 0.5) / 2.0;
            let distance = |&code: &i8| (entries[code as usize] - value).abs();
            (0..16).min_by(|a, b| distance(a).total_cmp(&distance(b))).unwrap_or_default()
        });
        Self { first: entries[0], reaches, codes, values: codes.map(|code| entries[code as usize]) }
    }

    /// Tries each reach, and keeps the codes that err least under their least-squares scale.
    fn fit(&self, block: &[f32; BLOCK], importance: &[f32; BLOCK]) -> (f16, [i8; BLOCK]) {
        let peak = extreme(block);
        let mut best = (0.0, 0.0, [0; BLOCK]);
        // No f16 scale is small enough for such a block.
        for reach in self.reaches.iter().filter(|_| peak.abs() > 1e-10) {
            let factor = 2.0 * reach * self.first / peak;
            let steps = block.map(|w| round_within(w * factor - 0.5, 127.0).cast_unsigned());
            let values = steps.map(|step| self.values[usize::from(step)]);
            let weighted = std::array::from_fn(|i| values[i] * importance[i]);
            let (agreement, energy) = (dot(block, &weighted), dot(&values, &weighted));
            let explained = agreement * agreement / energy;
            if explained > best.0 {
                best = (explained, agreement / energy, steps);
            }
        }
        (f16::from_f32(best.1), best.2.map(|step| self.codes[usize::from(step)]))
    }
}

fn dot(a: &[f32; BLOCK], b: &[f32; BLOCK]) -> f32 {
    let lanes: [f32; 4] =
        std::array::from_fn(|lane| (lane..BLOCK).step_by(4).map(|i| a[i] * b[i]).sum());
    lanes.iter().sum()
}

#[cfg(test)]
mod tests {
    use kernels::{LANES, Matrix};

    use super::*;

    const COLUMNS: usize = 16 * BLOCK;

    /// Roughly normal, with the given deviation.
    fn weights(deviation: f32) -> Vec<f32> {
        let mut state = 1u32;
        let mut uniform = || {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            state as f32 / u32::MAX as f32 - 0.5
        };
        (0..LANES * COLUMNS).map(|_| (0..12).map(|_| uniform()).sum::<f32>() * deviation).collect()
    }

    fn unpacked(encoding: Encoding, bytes: &[u8]) -> Vec<f32> {
        let mut out = vec![0.0; LANES * COLUMNS];
        for (row, out) in out.chunks_mut(COLUMNS).enumerate() {
            Matrix::new(encoding, COLUMNS, bytes).dequantize_row(row, out);
        }
        out
    }

    fn restored(encoding: Encoding, weights: &[f32]) -> Vec<f32> {
        unpacked(encoding, &quantize(encoding, weights, COLUMNS))
    }

    fn error(a: &[f32], b: &[f32]) -> f32 {
        (a.iter().zip(b).map(|(a, b)| (a - b).powi(2)).sum::<f32>() / a.len() as f32).sqrt()
    }

    #[test]
    fn q4_beats_sixteen_even_steps() {
        for deviation in [1e-3, 0.02, 1e4] {
            let weights = weights(deviation);
            let even = weights.as_chunks().0.iter().flat_map(|block| {
                let step = extreme(block) / -8.0;
                block.map(|weight| (weight / step).round().min(7.0) * step)
            });
            let baseline = error(&weights, &even.collect::<Vec<_>>());
            assert!(error(&weights, &restored(Encoding::q4(table()), &weights)) < 0.92 * baseline);
        }
    }

    #[test]
    fn important_columns_err_less() {
        let (weights, encoding) = (weights(0.02), Encoding::q4(table()));
        let importance: [f32; BLOCK] = std::array::from_fn(|i| if i % 8 == 0 { 30.0 } else { 1.0 });
        let important_error = |importance: &[f32]| {
            let bytes = quantize_weighted(encoding, &weights, COLUMNS, importance);
            let every_eighth = |all: &[f32]| Vec::from_iter(all.iter().step_by(8).copied());
            error(&every_eighth(&weights), &every_eighth(&unpacked(encoding, &bytes)))
        };
        assert!(important_error(&importance) < 0.85 * important_error(&[1.0; BLOCK]));
    }

    #[test]
    fn q8_stays_precise_with_subnormal_scales() {
        for deviation in [2e-5, 1e-3, 0.02, 1e4] {
            let weights = weights(deviation);
            assert!(error(&weights, &restored(Encoding::Q8, &weights)) < 0.007 * deviation);
        }
    }

    #[test]
    fn vanishing_weights_become_zero() {
        for encoding in [Encoding::q4(table()), Encoding::Q8] {
            for deviation in [0.0, 1e-42, 1e-9] {
                assert!(
                    restored(encoding, &weights(deviation)).iter().all(|&weight| weight == 0.0)
                );
            }
        }
    }
}
