//! Decoders of the types that store a code for each weight. Each comment gives a block's fields in
//! order, with their sizes in bytes.
//!
//! The K-quants and IQ4_XS multiply a unit by whole numbers, so eight eighths are 8 of their units.

use kernels::{BLOCK, RowBlock};

use super::fields::{
    ABSENT, Codes, Units, WHOLE, bytes_at, counted, eight_fields, from_words, half_at, spread,
};

/// The `word`-th eight of the 4-bit codes of 32 weights, from the 16 bytes at `start`. The first
/// 16 weights are in the low halves of the bytes.
#[inline(always)]
fn nibble_word(raw: &[u8], start: usize, word: usize) -> u64 {
    eight_fields(raw, start + word % 2 * 8, word / 2 * 4, 4)
}

#[inline(always)]
fn nibbles(raw: &[u8], start: usize) -> Codes {
    from_words(|word| nibble_word(raw, start, word))
}

/// The 5-bit codes of 32 weights, from their fifth bits (4) and their low bits (16) at `start`.
#[inline(always)]
fn five_bits(raw: &[u8], start: usize) -> Codes {
    from_words(|word| nibble_word(raw, start + 4, word) | spread(raw[start + word]) << 4)
}

/// Q4_0 and IQ4_NL: scale (2), 4-bit codes (16).
pub(super) fn q4_0(raw: &[u8], _: &[u64], out: &mut [RowBlock]) -> Units {
    out[0] = counted(nibbles(raw, 2), WHOLE, ABSENT);
    Units::of_scale(half_at(raw, 0))
}

/// Scale (2), an offset that is added (2), 4-bit codes (16).
pub(super) fn q4_1(raw: &[u8], _: &[u64], out: &mut [RowBlock]) -> Units {
    out[0] = counted(nibbles(raw, 4), WHOLE, WHOLE);
    Units { scale: half_at(raw, 0), minimum: -half_at(raw, 2) }
}

/// Scale (2), 5-bit codes (20).
pub(super) fn q5_0(raw: &[u8], _: &[u64], out: &mut [RowBlock]) -> Units {
    out[0] = counted(five_bits(raw, 2), WHOLE, ABSENT);
    Units::of_scale(half_at(raw, 0))
}

/// Scale (2), an offset that is added (2), 5-bit codes (20).
pub(super) fn q5_1(raw: &[u8], _: &[u64], out: &mut [RowBlock]) -> Units {
    out[0] = counted(five_bits(raw, 4), WHOLE, WHOLE);
    Units { scale: half_at(raw, 0), minimum: -half_at(raw, 2) }
}

/// Scale (2), signed codes (32).
pub(super) fn q8_0(raw: &[u8], _: &[u64], out: &mut [RowBlock]) -> Units {
    out[0] = counted(bytes_at(raw, 2), WHOLE, ABSENT);
    Units::of_scale(half_at(raw, 0))
}

/// The scale's exponent, biased by 127 (1), E2M1 codes (16).
pub(super) fn mxfp4(raw: &[u8], _: &[u64], out: &mut [RowBlock]) -> Units {
    out[0] = counted(nibbles(raw, 1), WHOLE, ABSENT);
    // The table is doubled, so the scale is halved. The two smallest are then subnormal.
    let exponent = u32::from(raw[0]);
    let bits = if exponent < 2 { 0x0020_0000 << exponent } else { (exponent - 1) << 23 };
    Units::of_scale(f32::from_bits(bits))
}

/// Eight 2-bit fields of the `index`-th 32 weights, from the 64 bytes at `start` that hold all 256.
#[inline(always)]
fn two_bit_word(raw: &[u8], start: usize, index: usize, word: usize) -> u64 {
    eight_fields(raw, start + index / 4 * BLOCK + 8 * word, index % 4 * 2, 2)
}

/// Eight 1-bit fields of the `index`-th 32 weights, from the 32 bytes at `start` that hold all 256.
#[inline(always)]
fn one_bit_word(raw: &[u8], start: usize, index: usize, word: usize) -> u64 {
    eight_fields(raw, start + 8 * word, index, 1)
}

/// A 4-bit scale and minimum for each group of 16 (16), 2-bit codes (64), the scales' unit (2), the
/// minimums' unit (2).
pub(super) fn q2_k(raw: &[u8], _: &[u64], out: &mut [RowBlock]) -> Units {
    for (index, block) in out.iter_mut().enumerate() {
        let counts = |shift: u8| bytes_at(raw, 2 * index).map(|byte| (byte >> shift & 15) as i8);
        let codes = from_words(|word| two_bit_word(raw, 16, index, word));
        *block = counted(codes, counts(0), counts(4));
    }
    Units { scale: 8.0 * half_at(raw, 80), minimum: 8.0 * half_at(raw, 82) }
}

/// Third bits (32), low 2 bits (64), the low 4 bits (8) and the high 2 bits (4) of a scale for each
/// group of 16, the scales' unit (2).
pub(super) fn q3_k(raw: &[u8], _: &[u64], out: &mut [RowBlock]) -> Units {
    let count = |group: usize| {
        let low = raw[96 + group % 8] >> (group / 8 * 4) & 15;
        let high = raw[104 + group % 4] >> (group / 4 * 2) & 3;
        (low | high << 4) as i8 - 32
    };
    for (index, block) in out.iter_mut().enumerate() {
        let codes = from_words(|word| {
            two_bit_word(raw, 32, index, word) | one_bit_word(raw, 0, index, word) << 2
        });
        *block = counted(codes, [count(2 * index), count(2 * index + 1)], ABSENT);
    }
    Units::of_scale(8.0 * half_at(raw, 108))
}

/// Decodes Q4_K or Q5_K, given the `codes` of each 32 weights. Both start with the scales' unit
/// (2), the minimums' unit (2), and a 6-bit scale and minimum for each group of 32 (12).
#[inline(always)]
fn with_minimums(raw: &[u8], out: &mut [RowBlock], codes: impl Fn(usize) -> Codes) -> Units {
    let packed: [u8; 12] = bytes_at(raw, 4);
    for (index, block) in out.iter_mut().enumerate() {
        let (scale, minimum) = if index < 4 {
            (packed[index] & 63, packed[index + 4] & 63)
        } else {
            let low = packed[index + 4];
            ((low & 15) | (packed[index - 4] >> 6) << 4, (low >> 4) | (packed[index] >> 6) << 4)
        };
        *block = counted(codes(index), [scale as i8; 2], [minimum as i8; 2]);
    }
    Units { scale: 8.0 * half_at(raw, 0), minimum: 8.0 * half_at(raw, 2) }
}

/// Eight 4-bit fields of the `index`-th 32 weights, from the 128 bytes of Q4_K or Q5_K at `start`.
#[inline(always)]
fn four_bit_word(raw: &[u8], start: usize, index: usize, word: usize) -> u64 {
    eight_fields(raw, start + index / 2 * BLOCK + 8 * word, index % 2 * 4, 4)
}

/// Scales and minimums (16), 4-bit codes (128).
pub(super) fn q4_k(raw: &[u8], _: &[u64], out: &mut [RowBlock]) -> Units {
    with_minimums(raw, out, |index| from_words(|word| four_bit_word(raw, 16, index, word)))
}

/// Scales and minimums (16), fifth bits (32), low 4 bits (128).
pub(super) fn q5_k(raw: &[u8], _: &[u64], out: &mut [RowBlock]) -> Units {
    with_minimums(raw, out, |index| {
        from_words(|word| {
            four_bit_word(raw, 48, index, word) | one_bit_word(raw, 16, index, word) << 4
        })
    })
}

/// Low 4 bits (128), high 2 bits (64), a signed scale for each group of 16 (16), the scales'
/// unit (2).
pub(super) fn q6_k(raw: &[u8], _: &[u64], out: &mut [RowBlock]) -> Units {
    for (index, block) in out.iter_mut().enumerate() {
        let (start, shift) = (index / 4 * 64 + index % 2 * BLOCK, index % 4 / 2 * 4);
        let codes = from_words(|word| {
            eight_fields(raw, start + 8 * word, shift, 4) | two_bit_word(raw, 128, index, word) << 4
        });
        *block = counted(codes, bytes_at(raw, 192 + 2 * index).map(u8::cast_signed), ABSENT);
    }
    Units::of_scale(8.0 * half_at(raw, 208))
}

/// The scales' unit (2), the high 2 bits (2) and the low 4 bits (4) of a scale for each group of
/// 32, 4-bit codes (128).
pub(super) fn iq4_xs(raw: &[u8], _: &[u64], out: &mut [RowBlock]) -> Units {
    for (index, block) in out.iter_mut().enumerate() {
        let high = raw[2 + index / 4] >> (index % 4 * 2) & 3;
        let low = raw[4 + index / 2] >> (index % 2 * 4) & 15;
        *block = counted(nibbles(raw, 8 + 16 * index), [(low | high << 4) as i8 - 32; 2], ABSENT);
    }
    Units::of_scale(8.0 * half_at(raw, 0))
}

/// Five base-3 digits in each byte, for 160 weights (32) and for 80 (16); four digits in each byte
/// for the last 16 (4); the scale (2). A weight is the scale times its digit less 1.
pub(super) fn tq1_0(raw: &[u8], _: &[u64], out: &mut [RowBlock]) -> Units {
    const POWERS: [u8; 5] = [1, 3, 9, 27, 81];
    // A byte is a fraction of 256, whose first digit is its most significant.
    let digit = |bytes: &[u8], at: usize| {
        let shifted = bytes[at % bytes.len()].wrapping_mul(POWERS[at / bytes.len()]);
        ((u16::from(shifted) * 3) >> 8) as u8
    };
    for (index, block) in out.iter_mut().enumerate() {
        let codes = std::array::from_fn(|column| match BLOCK * index + column {
            at @ ..160 => digit(&raw[..32], at),
            at @ 160..240 => digit(&raw[32..48], at - 160),
            at => digit(&raw[48..52], at - 240),
        });
        *block = counted(codes, WHOLE, WHOLE);
    }
    Units { scale: half_at(raw, 52), minimum: half_at(raw, 52) }
}

/// 2-bit codes (64), scale (2). A weight is the scale times its code less 1.
pub(super) fn tq2_0(raw: &[u8], _: &[u64], out: &mut [RowBlock]) -> Units {
    for (index, block) in out.iter_mut().enumerate() {
        *block = counted(from_words(|word| two_bit_word(raw, 0, index, word)), WHOLE, WHOLE);
    }
    Units { scale: half_at(raw, 64), minimum: half_at(raw, 64) }
}
