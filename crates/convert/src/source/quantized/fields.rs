//! What every decoder gives, and the ways in which GGUF packs fields into bytes.

use half::f16;
use kernels::{BLOCK, Factor, RowBlock};

/// Decodes one block of a type, given the type's codebook. It fills in the codes and the eighths of
/// a `RowBlock` for each 32 weights, and returns the units that they all share.
pub(super) type Unpack = fn(&[u8], &[u64], &mut [RowBlock]) -> Units;

/// The values of eight eighths. They are f32, because a source's units may not fit an f16.
pub(super) struct Units {
    pub scale: f32,
    pub minimum: f32,
}

impl Units {
    /// For a type without minimums.
    pub fn of_scale(scale: f32) -> Self {
        Self { scale, minimum: 0.0 }
    }
}

pub(super) type Codes = [u8; BLOCK];

/// The eighths of a factor that equals its unit.
pub(super) const WHOLE: [i8; 2] = [8; 2];
/// The eighths of a minimum that the type does not have.
pub(super) const ABSENT: [i8; 2] = [0; 2];

/// A block whose units are still to be filled in.
#[inline(always)]
pub(super) fn counted(codes: Codes, scale: [i8; 2], minimum: [i8; 2]) -> RowBlock {
    let factor = |eighths| Factor { unit: f16::ZERO, eighths };
    RowBlock { codes, scale: factor(scale), minimum: factor(minimum) }
}

/// The `N` bytes from offset `start`.
#[inline(always)]
pub(super) fn bytes_at<const N: usize>(raw: &[u8], start: usize) -> [u8; N] {
    *raw[start..].first_chunk().expect("a decoder reads within its block")
}

/// The f16 at offset `start`.
#[inline(always)]
pub(super) fn half_at(raw: &[u8], start: usize) -> f32 {
    f16::from_le_bytes(bytes_at(raw, start)).to_f32()
}

/// Multiplying a byte by this repeats it in all the bytes of a word.
pub(super) const EACH_BYTE: u64 = 0x0101_0101_0101_0101;

/// A word whose byte `i` is bit `i` of `bits`.
#[inline(always)]
pub(super) fn spread(bits: u8) -> u64 {
    let own_bits = (u64::from(bits) * EACH_BYTE) & 0x8040_2010_0804_0201;
    ((own_bits + 0x7f * EACH_BYTE) >> 7) & EACH_BYTE
}

/// Codes from the four words that `word` gives, each of which has eight in its bytes.
#[inline(always)]
pub(super) fn from_words(word: impl Fn(usize) -> u64) -> Codes {
    bytemuck::cast([word(0).to_le(), word(1).to_le(), word(2).to_le(), word(3).to_le()])
}

/// A field of `width` bits from bit `shift` of each of the eight bytes from offset `start`.
#[inline(always)]
pub(super) fn eight_fields(raw: &[u8], start: usize, shift: usize, width: usize) -> u64 {
    (u64::from_le_bytes(bytes_at(raw, start)) >> shift) & (((1 << width) - 1) * EACH_BYTE)
}
