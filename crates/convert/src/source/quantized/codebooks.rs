//! Decoders of the IQ1, IQ2 and IQ3 types, which store an index into a codebook for each 4 or 8
//! weights. Each comment gives a block's fields in order, with their sizes in bytes.
//!
//! A codebook's entries are made of only 3 or 8 distinct values. So a weight becomes a code of its
//! own: the value's place among those, and above it one bit for the sign.

use kernels::RowBlock;

use super::fields::{ABSENT, EACH_BYTE, Units, bytes_at, counted, from_words, half_at, spread};

/// What a type's codebook looks like. The `gguf` package supplies its contents.
pub(super) struct CodebookShape {
    pub entries: usize,
    /// The weights in an entry.
    pub width: usize,
    /// The values that entries are made of.
    pub values: &'static [i8],
}

impl CodebookShape {
    /// Each entry of `grid` as a word, whose bytes are places in `values`. `None` if `grid` does
    /// not have this shape.
    pub fn entries(&self, grid: &[i8]) -> Option<Vec<u64>> {
        let word = |entry: &[i8]| {
            entry.iter().rev().try_fold(0, |word, value| {
                Some(word << 8 | self.values.iter().position(|own| own == value)? as u64)
            })
        };
        (grid.len() == self.entries * self.width).then_some(())?;
        grid.chunks(self.width).map(word).collect()
    }
}

fn u16_at(raw: &[u8], start: usize) -> usize {
    u16::from_le_bytes(bytes_at(raw, start)).into()
}

fn u32_at(raw: &[u8], start: usize) -> usize {
    u32::from_le_bytes(bytes_at(raw, start)) as usize
}

/// The signs of eight weights, one in each byte, from the low 7 `bits`. The eighth sign makes the
/// number of negative weights even.
#[inline(always)]
fn even_signs(bits: usize) -> u64 {
    let seven = (bits & 127) as u8;
    spread(seven | (seven.count_ones() as u8) << 7)
}

/// A stored scale `s` counts for `2s + 1`.
#[inline(always)]
fn odd(stored: usize) -> i8 {
    2 * stored as i8 + 1
}

/// The counts of both halves of a block, from a byte with a 4-bit scale for each.
#[inline(always)]
fn odd_halves(byte: u8) -> [i8; 2] {
    [odd((byte & 15).into()), odd((byte >> 4).into())]
}

/// The unit (2), and for each 32 weights: four indices (4), then 28 sign bits and a scale (4).
pub(super) fn iq2_xxs(raw: &[u8], codebook: &[u64], out: &mut [RowBlock]) -> Units {
    for (index, block) in out.iter_mut().enumerate() {
        let (indices, rest) = (bytes_at::<4>(raw, 2 + 8 * index), u32_at(raw, 6 + 8 * index));
        let codes = from_words(|word| {
            codebook[usize::from(indices[word])] | even_signs(rest >> (7 * word)) << 2
        });
        *block = counted(codes, [odd(rest >> 28); 2], ABSENT);
    }
    Units::of_scale(half_at(raw, 0))
}

/// The unit (2), a 9-bit index and 7 sign bits for each 8 weights (64), a scale for each 16 (8).
pub(super) fn iq2_xs(raw: &[u8], codebook: &[u64], out: &mut [RowBlock]) -> Units {
    for (index, block) in out.iter_mut().enumerate() {
        let codes = from_words(|word| {
            let both = u16_at(raw, 2 + 8 * index + 2 * word);
            codebook[both & 511] | even_signs(both >> 9) << 2
        });
        *block = counted(codes, odd_halves(raw[66 + index]), ABSENT);
    }
    Units::of_scale(half_at(raw, 0))
}

/// The unit (2), the indices' low bytes (32), signs (32), the indices' high 2 bits (8), a scale for
/// each 16 weights (8).
pub(super) fn iq2_s(raw: &[u8], codebook: &[u64], out: &mut [RowBlock]) -> Units {
    for (index, block) in out.iter_mut().enumerate() {
        let codes = from_words(|word| {
            let high = usize::from(raw[66 + index] >> (2 * word) & 3);
            let entry = usize::from(raw[2 + 4 * index + word]) | high << 8;
            codebook[entry] | spread(raw[34 + 4 * index + word]) << 2
        });
        *block = counted(codes, odd_halves(raw[74 + index]), ABSENT);
    }
    Units::of_scale(half_at(raw, 0))
}

/// The unit (2), an index for each 4 weights (64), 28 sign bits and a scale for each 32 (32).
///
/// A scale counts quarters of the unit, and the table has half of each value.
pub(super) fn iq3_xxs(raw: &[u8], codebook: &[u64], out: &mut [RowBlock]) -> Units {
    for (index, block) in out.iter_mut().enumerate() {
        let rest = u32_at(raw, 66 + 4 * index);
        let entry = |quad: usize| codebook[usize::from(raw[2 + 8 * index + quad])];
        let codes = from_words(|word| {
            entry(2 * word) | entry(2 * word + 1) << 32 | even_signs(rest >> (7 * word)) << 3
        });
        *block = counted(codes, [4 * odd(rest >> 28); 2], ABSENT);
    }
    Units::of_scale(half_at(raw, 0))
}

/// The unit (2), the low byte (64) and the ninth bit (8) of an index for each 4 weights, signs
/// (32), a scale for each 32 weights (4).
///
/// A scale counts whole units, and the table has twice each value.
pub(super) fn iq3_s(raw: &[u8], codebook: &[u64], out: &mut [RowBlock]) -> Units {
    for (index, block) in out.iter_mut().enumerate() {
        let entry = |quad: usize| {
            let ninth = usize::from(raw[66 + index] >> quad & 1);
            codebook[usize::from(raw[2 + 8 * index + quad]) | ninth << 8]
        };
        let codes = from_words(|word| {
            entry(2 * word) | entry(2 * word + 1) << 32 | spread(raw[74 + 4 * index + word]) << 3
        });
        *block = counted(codes, [4 * odd_halves(raw[106 + index / 2])[index % 2]; 2], ABSENT);
    }
    Units::of_scale(half_at(raw, 0))
}

/// The unit (2), the indices' low bytes (32), and for each 32 weights (2): the high 3 bits of four
/// indices, a 3-bit scale, and whether an eighth is subtracted from the values or added.
pub(super) fn iq1_s(raw: &[u8], codebook: &[u64], out: &mut [RowBlock]) -> Units {
    for (index, block) in out.iter_mut().enumerate() {
        let rest = u16_at(raw, 34 + 2 * index);
        let codes = from_words(|word| {
            let entry = usize::from(raw[2 + 4 * index + word]) | (rest >> (3 * word) & 7) << 8;
            codebook[entry] | ((rest >> 15) as u64 * EACH_BYTE) << 2
        });
        *block = counted(codes, [odd(rest >> 12 & 7); 2], ABSENT);
    }
    Units::of_scale(half_at(raw, 0))
}

/// The indices' low bytes (32); for each index its high 3 bits, and whether an eighth is subtracted
/// (16); four u16 (8), each with four 3-bit scales for 16 weights, and then 4 bits of the unit.
pub(super) fn iq1_m(raw: &[u8], codebook: &[u64], out: &mut [RowBlock]) -> Units {
    let scales = |at: usize| u16_at(raw, 48 + 2 * at);
    for (index, block) in out.iter_mut().enumerate() {
        let codes = from_words(|word| {
            let rest = usize::from(raw[32 + 2 * index + word / 2] >> (word % 2 * 4) & 15);
            let entry = usize::from(raw[4 * index + word]) | (rest & 7) << 8;
            codebook[entry] | ((rest >> 3) as u64 * EACH_BYTE) << 2
        });
        let both = scales(index / 2) >> (index % 2 * 6);
        *block = counted(codes, [odd(both & 7), odd(both >> 3 & 7)], ABSENT);
    }
    let unit = (0..4).fold(0, |unit, at| unit | (scales(at) >> 12) << (4 * at)) as u16;
    Units::of_scale(half_at(&unit.to_le_bytes(), 0))
}
