//! The table of GGUF's quantized types: each one's size, its decoder, and the layout that holds it.

use kernels::ScaleLayout::{Flat, FlatMinimum, Halves, HalvesMinimum, Nested, NestedMinimum};
use kernels::{Encoding, ScaleLayout, Table};

use super::codebooks::{self, CodebookShape};
use super::fields::Unpack;
use super::scalar;

pub(super) struct BlockType {
    /// What stands for the type in a GGUF file.
    pub number: u32,
    pub name: &'static str,
    /// The weights in a block.
    pub weights: usize,
    /// The size of a block.
    pub bytes: usize,
    pub unpack: Unpack,
    pub layout: EncodingParts,
    pub codebook: Option<CodebookShape>,
}

/// The arguments of [`Encoding::new`].
pub(super) struct EncodingParts {
    bits: u8,
    scales: ScaleLayout,
    table: Option<Table>,
}

impl EncodingParts {
    pub fn encoding(&self) -> Encoding {
        Encoding::new(self.bits, self.scales, self.table).expect("every listed layout has kernels")
    }
}

const fn plain(bits: u8, scales: ScaleLayout) -> EncodingParts {
    EncodingParts { bits, scales, table: None }
}

const fn tabled(bits: u8, scales: ScaleLayout, table: Table) -> EncodingParts {
    EncodingParts { bits, scales, table: Some(table) }
}

const Q3_LEVELS: Table = [-4, -3, -2, -1, 0, 1, 2, 3, 0, 0, 0, 0, 0, 0, 0, 0];
const Q4_LEVELS: Table = [-8, -7, -6, -5, -4, -3, -2, -1, 0, 1, 2, 3, 4, 5, 6, 7];
const IQ4_LEVELS: Table =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// Twice the values of the sixteen E2M1 floats.
const FP4_LEVELS: Table = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

const IQ1_VALUES: &[i8] = &[-1, 0, 1];
/// In eighths: the values plus an eighth, and then less an eighth.
const IQ1_LEVELS: Table = [-7, 1, 9, 0, -9, -1, 7, 0, 0, 0, 0, 0, 0, 0, 0, 0];
const IQ2_VALUES: &[i8] = &[8, 25, 43];
const IQ2_LEVELS: Table = [8, 25, 43, 0, -8, -25, -43, 0, 0, 0, 0, 0, 0, 0, 0, 0];
const IQ3_XXS_VALUES: &[i8] = &[4, 12, 20, 28, 36, 44, 52, 62];
/// Halved, which makes the table narrow, and so faster.
const IQ3_XXS_LEVELS: Table = [2, 6, 10, 14, 18, 22, 26, 31, -2, -6, -10, -14, -18, -22, -26, -31];
const IQ3_S_VALUES: &[i8] = &[1, 3, 5, 7, 9, 11, 13, 15];
/// Doubled, so that the scales fit a count of eighths of the source's own unit.
const IQ3_S_LEVELS: Table = [2, 6, 10, 14, 18, 22, 26, 30, -2, -6, -10, -14, -18, -22, -26, -30];

/// A type with blocks of 32 weights.
const fn small(
    number: u32,
    name: &'static str,
    bytes: usize,
    unpack: Unpack,
    layout: EncodingParts,
) -> BlockType {
    BlockType { number, name, weights: 32, bytes, unpack, layout, codebook: None }
}

/// A type with blocks of 256 weights.
const fn large(
    number: u32,
    name: &'static str,
    bytes: usize,
    unpack: Unpack,
    layout: EncodingParts,
) -> BlockType {
    BlockType { weights: 256, ..small(number, name, bytes, unpack, layout) }
}

impl BlockType {
    const fn with_codebook(self, entries: usize, width: usize, values: &'static [i8]) -> Self {
        Self { codebook: Some(CodebookShape { entries, width, values }), ..self }
    }
}

pub(super) static TYPES: [BlockType; 22] =
    [
        small(2, "Q4_0", 18, scalar::q4_0, tabled(4, Flat, Q4_LEVELS)),
        small(3, "Q4_1", 20, scalar::q4_1, plain(4, FlatMinimum)),
        small(6, "Q5_0", 22, scalar::q5_0, plain(5, Flat)),
        small(7, "Q5_1", 24, scalar::q5_1, plain(5, FlatMinimum)),
        small(8, "Q8_0", 34, scalar::q8_0, plain(8, Flat)),
        small(20, "IQ4_NL", 18, scalar::q4_0, tabled(4, Flat, IQ4_LEVELS)),
        small(39, "MXFP4", 17, scalar::mxfp4, tabled(4, Flat, FP4_LEVELS)),
        large(10, "Q2_K", 84, scalar::q2_k, plain(2, HalvesMinimum)),
        large(11, "Q3_K", 110, scalar::q3_k, tabled(3, Halves, Q3_LEVELS)),
        large(12, "Q4_K", 144, scalar::q4_k, plain(4, NestedMinimum)),
        large(13, "Q5_K", 176, scalar::q5_k, plain(5, NestedMinimum)),
        large(14, "Q6_K", 210, scalar::q6_k, plain(6, Halves)),
        large(23, "IQ4_XS", 136, scalar::iq4_xs, tabled(4, Nested, IQ4_LEVELS)),
        large(34, "TQ1_0", 54, scalar::tq1_0, plain(2, HalvesMinimum)),
        large(35, "TQ2_0", 66, scalar::tq2_0, plain(2, HalvesMinimum)),
        large(19, "IQ1_S", 50, codebooks::iq1_s, tabled(3, Nested, IQ1_LEVELS))
            .with_codebook(2048, 8, IQ1_VALUES),
        large(29, "IQ1_M", 56, codebooks::iq1_m, tabled(3, Halves, IQ1_LEVELS))
            .with_codebook(2048, 8, IQ1_VALUES),
        large(16, "IQ2_XXS", 66, codebooks::iq2_xxs, tabled(3, Nested, IQ2_LEVELS))
            .with_codebook(256, 8, IQ2_VALUES),
        large(17, "IQ2_XS", 74, codebooks::iq2_xs, tabled(3, Halves, IQ2_LEVELS))
            .with_codebook(512, 8, IQ2_VALUES),
        large(22, "IQ2_S", 82, codebooks::iq2_s, tabled(3, Halves, IQ2_LEVELS))
            .with_codebook(1024, 8, IQ2_VALUES),
        large(18, "IQ3_XXS", 98, codebooks::iq3_xxs, tabled(4, Nested, IQ3_XXS_LEVELS))
            .with_codebook(256, 4, IQ3_XXS_VALUES),
        large(21, "IQ3_S", 110, codebooks::iq3_s, tabled(4, Nested, IQ3_S_LEVELS)).with_codebook(
            512,
            4,
            IQ3_S_VALUES,
        ),
    ];
