//! Rounds weights to blocks. docs/quantization.md explains the method.

mod codebook;
mod encodings;
mod feedback;
#[cfg(test)]
mod tests;

use half::f16;
use kernels::{BLOCK, Encoding, MatrixMut, RowBlock, SUPERBLOCK};

use self::codebook::{Codebook, peak, round_within};
pub(crate) use self::encodings::{even_table, flat_4, nested, predictor_encoding};
use self::feedback::Drift;
pub(crate) use self::feedback::{DIRECTIONS, Feedback};

const SUPERBLOCK_BLOCKS: usize = SUPERBLOCK / BLOCK;

/// What is known of how a matrix's errors reach its outputs. 8-bit rounding needs none of it.
#[derive(Clone, Copy)]
pub(crate) enum Guidance<'a> {
    /// How much each weight's error counts, row by row. The slice repeats.
    Importance(&'a [f32]),
    /// The importance of the columns, and how their inputs are correlated.
    Feedback(&'a Feedback),
}

impl Guidance<'_> {
    /// Every error counts alike.
    pub const NONE: Self = Self::Importance(&[1.0; BLOCK]);
}

/// Quantizes a row-major matrix whose shape is already padded. Each row is rounded on its own, so
/// the bytes do not depend on how a matrix is cut into pieces.
pub(crate) fn quantize(
    encoding: Encoding,
    values: &[f32],
    columns: usize,
    guidance: Guidance,
) -> Vec<u8> {
    let mut bytes = vec![0; encoding.bytes(values.len() / columns, columns)];
    let mut matrix = MatrixMut::new(encoding, columns, &mut bytes);
    let codebook = (encoding != Encoding::Q8).then(|| Codebook::of(encoding));
    let mut stored = Vec::with_capacity(columns / BLOCK);
    for (row, blocks) in values.as_chunks().0.chunks_exact(columns / BLOCK).enumerate() {
        stored.clear();
        match (codebook, guidance) {
            (None, _) => stored.extend(blocks.iter().map(round_q8)),
            (Some(codebook), Guidance::Importance(all)) => {
                let importance = all.as_chunks().0.iter().cycle();
                let skipped = row * blocks.len() % (all.len() / BLOCK);
                round_row(codebook, blocks, importance.skip(skipped), &mut stored);
            }
            (Some(codebook), Guidance::Feedback(feedback)) => {
                round_row_with_feedback(codebook, blocks, feedback, &mut stored);
            }
        }
        matrix.set(row, 0, &stored);
    }
    bytes
}

fn round_row<'a>(
    codebook: &Codebook,
    blocks: &[[f32; BLOCK]],
    mut importance: impl Iterator<Item = &'a [f32; BLOCK]>,
    stored: &mut Vec<RowBlock>,
) {
    for superblock in blocks.chunks(SUPERBLOCK_BLOCKS) {
        let unit = codebook.unit(superblock);
        for (block, importance) in superblock.iter().zip(&mut importance) {
            stored.push(codebook.round(block, importance, unit).stored);
        }
    }
}

fn round_row_with_feedback(
    codebook: &Codebook,
    blocks: &[[f32; BLOCK]],
    feedback: &Feedback,
    stored: &mut Vec<RowBlock>,
) {
    assert_eq!(blocks.len(), feedback.blocks.len());
    let (mut drift, mut feedback) = (Drift::default(), feedback.blocks.iter());
    for superblock in blocks.chunks(SUPERBLOCK_BLOCKS) {
        let unit = codebook.unit(superblock);
        for (block, feedback) in superblock.iter().zip(&mut feedback) {
            let rounded =
                codebook.round(&feedback.target(block, &drift), &feedback.importance, unit);
            drift = feedback.drift_after(block, &rounded.values, drift);
            stored.push(rounded.stored);
        }
    }
}

fn round_q8(block: &[f32; BLOCK]) -> RowBlock {
    let peak = peak(block).abs();
    let mut scale = f16::from_f32(peak / 127.0);
    // A subnormal scale is coarse, and rounding it down would clip the largest weights.
    if scale.to_f32() * 127.5 < peak {
        scale = f16::from_bits(scale.to_bits() + 1);
    }
    let factor = if peak > 0.0 { scale.to_f32().recip() } else { 0.0 };
    let mut codes = [0; BLOCK];
    for column in 0..BLOCK {
        codes[column] = round_within(block[column] * factor, 127.0) as u8;
    }
    RowBlock::scaled(scale, codes)
}
