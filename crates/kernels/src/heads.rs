//! Rotating and normalizing single heads, of any width. None of it depends on the instruction set.

use crate::blocks::LANES;
use crate::vector::reduce;

/// Turns the first `angles.len()` dimensions of `head`, each of the first half of those against its
/// place in the second half, and scales all of the head.
///
/// `angles` has the cosines and then the sines. If it is empty, nothing turns.
pub fn rotate(head: &[f32], angles: &[f32], scale: f32, out: &mut [f32]) {
    let half = angles.len() / 2;
    let ((xs, ys), (cosines, sines)) =
        (head[..2 * half].split_at(half), angles[..2 * half].split_at(half));
    let (first, second) = out[..2 * half].split_at_mut(half);
    for i in 0..half {
        first[i] = (xs[i] * cosines[i] - ys[i] * sines[i]) * scale;
        second[i] = (ys[i] * cosines[i] + xs[i] * sines[i]) * scale;
    }
    out[2 * half..].iter_mut().zip(&head[2 * half..]).for_each(|(out, value)| *out = value * scale);
}

/// The factor by which an RMS norm multiplies `head`.
#[inline]
pub fn inverse_rms(head: &[f32], epsilon: f32) -> f32 {
    let mut squares = [0.0; LANES];
    for values in head.chunks(LANES) {
        squares.iter_mut().zip(values).for_each(|(sum, value)| *sum += value * value);
    }
    1.0 / (reduce(squares, |a, b| a + b) / head.len() as f32 + epsilon).sqrt()
}

/// RMS normalization of each of `heads`, which are as wide as `gains`.
pub fn normalize_heads(heads: &mut [f32], gains: &[f32], epsilon: f32) {
    for head in heads.chunks_exact_mut(gains.len()) {
        let scale = inverse_rms(head, epsilon);
        head.iter_mut().zip(gains).for_each(|(value, gain)| *value *= scale * gain);
    }
}
