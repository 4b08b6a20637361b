//! Rounds weights to blocks.

use half::f16;
use kernels::{BLOCK, Encoding, MatrixMut, Table};

/// Closer together near zero, where most weights are. A block's largest weight goes to the first
/// entry, by the sign of the scale, so the positive side need not reach as far.
pub(crate) fn table() -> Table {
    let values = [-32, -26, -21, -16, -12, -9, -6, -3, 0, 3, 6, 10, 14, 18, 23, 29];
    Table::new(values).expect("the entries are within the limit")
}

/// Quantizes a row-major matrix whose shape is already padded.
pub(crate) fn quantize(encoding: Encoding, values: &[f32], columns: usize) -> Vec<u8> {
    let mut bytes = vec![0; encoding.bytes(values.len() / columns, columns)];
    let mut matrix = MatrixMut::new(encoding, columns, &mut bytes);
    let codebook =
        if let Encoding::Q4(table) = encoding { Some(Codebook::new(table)) } else { None };
    for (row, values) in values.chunks_exact(columns).enumerate() {
        for (index, block) in values.as_chunks().0.iter().enumerate() {
            let (scale, codes) =
                codebook.as_ref().map_or_else(|| round_q8(block), |book| book.fit(block));
            matrix.set(row, index, scale, &codes);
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
struct Codebook {
    values: [f32; 16],
    /// Indexed by `floor(2 * value)` as a byte. Midpoints between entries are multiples of a half.
    nearest: [u8; 256],
}

impl Codebook {
    /// Where a block's largest weight is placed, as shares of the first entry. Overshooting clips
    /// that weight but gives the others finer steps.
    const REACHES: [f32; 3] = [0.95, 1.0, 1.06];

    fn new(table: Table) -> Self {
        let values = table.values().map(f32::from);
        let nearest = std::array::from_fn(|index| {
            let value = (f32::from(index as i8) + 0.5) / 2.0;
            let distance = |&code: &u8| (values[usize::from(code)] - value).abs();
            (0..16).min_by(|a, b| distance(a).total_cmp(&distance(b))).unwrap_or_default()
        });
        Self { values, nearest }
    }

    /// Tries each reach, and keeps the codes that err least under their least-squares scale.
    fn fit(&self, block: &[f32; BLOCK]) -> (f16, [i8; BLOCK]) {
        let peak = extreme(block);
        let mut best = (0.0, 0.0, [0; BLOCK]);
        // No f16 scale is small enough for such a block.
        for reach in Self::REACHES.into_iter().filter(|_| peak.abs() > 1e-10) {
            let factor = 2.0 * reach * self.values[0] / peak;
            let steps = block.map(|weight| round_within(weight * factor - 0.5, 127.0));
            let codes = steps.map(|step| self.nearest[usize::from(step.cast_unsigned())]);
            let values = codes.map(|code| self.values[usize::from(code & 15)]);
            let (agreement, energy) = (dot(block, &values), dot(&values, &values));
            let explained = agreement * agreement / energy;
            if explained > best.0 {
                best = (explained, agreement / energy, codes);
            }
        }
        (f16::from_f32(best.1), best.2.map(u8::cast_signed))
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

    fn restored(encoding: Encoding, weights: &[f32]) -> Vec<f32> {
        let (bytes, mut out) = (quantize(encoding, weights, COLUMNS), weights.to_vec());
        for (row, out) in out.chunks_mut(COLUMNS).enumerate() {
            Matrix::new(encoding, COLUMNS, &bytes).dequantize_row(row, out);
        }
        out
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
            assert!(error(&weights, &restored(Encoding::Q4(table()), &weights)) < 0.92 * baseline);
        }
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
        for encoding in [Encoding::Q4(table()), Encoding::Q8] {
            for deviation in [0.0, 1e-42, 1e-9] {
                assert!(
                    restored(encoding, &weights(deviation)).iter().all(|&weight| weight == 0.0)
                );
            }
        }
    }
}
