//! The Hadamard rotation that keys and values get before they are rounded to 8 bits.
//!
//! A few channels of a key are often far larger than the rest, and would set the step by which all
//! are rounded. The rotation spreads each channel evenly over a block of `n`, which divides its
//! peak by the root of `n`. It is orthogonal, so a query with the same rotation has the same scores,
//! and the inverse rotation of a weighted sum of values is the weighted sum of the originals.

use std::ops::Range;

use crate::blocks::LANES;
use crate::isa::Isa;

/// The most channels that are mixed with each other. Storing keeps one block on the stack.
pub(super) const MAX_BLOCK: usize = 256;

/// The Hadamard matrix of order 16, in Sylvester's form. It is symmetric.
const MATRIX: [[f32; LANES]; LANES] = {
    let (mut matrix, mut cell) = ([[1.0; LANES]; LANES], 0);
    while cell < LANES * LANES {
        let (row, column) = (cell / LANES, cell % LANES);
        if (row & column).count_ones() % 2 == 1 {
            matrix[row][column] = -1.0;
        }
        cell += 1;
    }
    matrix
};

/// A fixed random sign for each channel of a block. Without them the transform would gather a
/// regular pattern, such as an offset that all channels share, into one outlier.
const SIGNS: [f32; MAX_BLOCK] = {
    // The first bits of the fraction of pi.
    const BITS: [u64; MAX_BLOCK / 64] = [
        0x243f_6a88_85a3_08d3,
        0x1319_8a2e_0370_7344,
        0xa409_3822_299f_31d0,
        0x082e_fa98_ec4e_6c89,
    ];
    let (mut signs, mut channel) = ([1.0; MAX_BLOCK], 0);
    while channel < MAX_BLOCK {
        if BITS[channel / 64] >> (channel % 64) & 1 == 1 {
            signs[channel] = -1.0;
        }
        channel += 1;
    }
    signs
};

/// Cuts `width`, a multiple of 16, into powers of two, the largest first: 96 is 64 and 32.
#[inline]
pub(super) fn blocks(width: usize) -> impl Iterator<Item = Range<usize>> {
    let mut end = 0;
    std::iter::from_fn(move || {
        let start = end;
        end += MAX_BLOCK.min(1 << (width - start).checked_ilog2()?);
        Some(start..end)
    })
}

/// Rotates the first `dim` floats of `row`, which then fill its padding too.
#[inline(never)]
pub(super) fn rotate(isa: impl Isa, row: &mut [f32], dim: usize) {
    row[dim..].fill(0.0);
    for block in blocks(row.len()) {
        transform(isa, &mut row[block], Direction::Forward);
    }
}

/// The inverse of [`rotate`]. It clears the padding, where only rounding errors would be left.
#[inline(never)]
pub(super) fn rotate_back(isa: impl Isa, row: &mut [f32], dim: usize) {
    for block in blocks(row.len()) {
        transform(isa, &mut row[block], Direction::Back);
    }
    row[dim..].fill(0.0);
}

#[derive(Clone, Copy, PartialEq)]
enum Direction {
    Forward,
    Back,
}

/// The normalized Hadamard transform is its own inverse, so the two directions differ only in
/// whether the signs are flipped before it or after it.
#[inline(never)]
fn transform(isa: impl Isa, block: &mut [f32], direction: Direction) {
    isa.enabled(
        #[inline(always)]
        || {
            if direction == Direction::Forward {
                flip_and_normalize(isa, block);
            }
            mix_within_vectors(isa, block.as_chunks_mut().0);
            mix_across_vectors(isa, block.as_chunks_mut().0);
            if direction == Direction::Back {
                flip_and_normalize(isa, block);
            }
        },
    );
}

#[inline(always)]
fn flip_and_normalize(isa: impl Isa, block: &mut [f32]) {
    let norm = isa.splat((block.len() as f32).sqrt().recip());
    for (vector, signs) in block.as_chunks_mut().0.iter_mut().zip(SIGNS.as_chunks().0) {
        *vector = isa.unload(isa.mul(isa.load(vector), isa.mul(isa.load(signs), norm)));
    }
}

/// A product with the matrix, which unlike butterflies needs no shuffle from an instruction set.
#[inline(always)]
fn mix_within_vectors(isa: impl Isa, vectors: &mut [[f32; LANES]]) {
    for vector in vectors {
        let mut sums = isa.splat(0.0);
        for (&value, row) in vector.iter().zip(&MATRIX) {
            sums = isa.fma(isa.splat(value), isa.load(row), sums);
        }
        *vector = isa.unload(sums);
    }
}

/// The butterflies of the fast Walsh-Hadamard transform, between whole vectors.
#[inline(always)]
fn mix_across_vectors(isa: impl Isa, vectors: &mut [[f32; LANES]]) {
    for level in 0..vectors.len().ilog2() {
        for run in vectors.chunks_exact_mut(2 << level) {
            let (low, high) = run.split_at_mut(1 << level);
            for (low, high) in low.iter_mut().zip(high) {
                let (a, b) = (isa.load(low), isa.load(high));
                (*low, *high) = (isa.unload(isa.add(a, b)), isa.unload(isa.sub(a, b)));
            }
        }
    }
}
