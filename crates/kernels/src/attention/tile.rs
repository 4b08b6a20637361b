//! What the tiles of both kinds of cache share: their precisions, and how their bytes are read.

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut, from_bytes, from_bytes_mut};
use half::f16;

use crate::blocks::LANES;
use crate::isa::Isa;

/// Positions in one tile of the cache.
pub const TILE_POSITIONS: usize = 64;

/// How the KV cache stores its keys and values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum KvPrecision {
    /// Half-precision floats.
    #[default]
    F16,
    /// 8-bit codes of each vector after a Hadamard rotation, and an f32 scale for the vector.
    Q8,
}

impl KvPrecision {
    /// The size of a tile that has `elements` values or codes for each position.
    #[inline]
    pub(super) fn tile_bytes(self, elements: usize) -> usize {
        match self {
            Self::F16 => elements * TILE_POSITIONS * size_of::<f16>(),
            Self::Q8 => size_of::<Scales>() + elements * TILE_POSITIONS,
        }
    }
}

/// The start of an 8-bit tile: what each position's codes are multiplied by.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Scales {
    /// The scales of the keys. In a latent tile, of the rotary keys.
    pub keys: [f32; TILE_POSITIONS],
    /// The scales of the values. In a latent tile, of the latent vectors.
    pub values: [f32; TILE_POSITIONS],
}

/// Divides an 8-bit tile into its scales and its codes, for writing.
pub(super) fn scales_and_codes(tile: &mut [u8]) -> (&mut Scales, &mut [i8]) {
    let (scales, codes) = tile.split_at_mut(size_of::<Scales>());
    (from_bytes_mut(scales), cast_slice_mut(codes))
}

/// One stored number of a key or a value: an `f16`, or an `i8` code.
pub(crate) trait Element: Pod {
    /// Whether vectors are stored after a Hadamard rotation, in tiles that start with [`Scales`].
    const QUANTIZED: bool;

    fn load<I: Isa>(isa: I, elements: &[Self; LANES]) -> I::Vector;
}

impl Element for f16 {
    const QUANTIZED: bool = false;

    #[inline(always)]
    fn load<I: Isa>(isa: I, elements: &[Self; LANES]) -> I::Vector {
        isa.load_f16(elements)
    }
}

impl Element for i8 {
    const QUANTIZED: bool = true;

    #[inline(always)]
    fn load<I: Isa>(isa: I, elements: &[Self; LANES]) -> I::Vector {
        isa.load_i8(elements)
    }
}

/// A tile that is being read.
#[derive(Clone, Copy)]
pub(crate) struct Tile<'a, E> {
    /// `None` in an f16 tile.
    pub(super) scales: Option<&'a Scales>,
    pub(super) elements: &'a [E],
    /// The distance in bytes to the next tile, which no hardware prefetcher could guess.
    pub(super) ahead: isize,
}

impl<'a, E: Element> Tile<'a, E> {
    #[inline(always)]
    pub(super) fn new(bytes: &'a [u8], ahead: isize) -> Self {
        if !E::QUANTIZED {
            return Self { scales: None, elements: cast_slice(bytes), ahead };
        }
        let (scales, codes) = bytes.split_at(size_of::<Scales>());
        Self { scales: Some(from_bytes(scales)), elements: cast_slice(codes), ahead }
    }
}

/// How a tile of the cache is multiplied: by queries to give scores, and by those to give outputs.
pub(crate) trait TileLayout: Copy {
    fn precision(self) -> KvPrecision;
    fn tile_bytes(self) -> usize;
    /// The floats in a query.
    fn query_width(self) -> usize;
    /// The floats in an output.
    fn output_width(self) -> usize;
    /// The floats in an output before its padding.
    fn value_dim(self) -> usize;
    /// Gives one query the Hadamard rotation that the keys of an 8-bit tile have had.
    fn rotate_query(self, isa: impl Isa, query: &mut [f32]);
    /// A tile's values, with one row for each position, and the distance between two rows.
    fn values<E: Element>(self, elements: &[E]) -> (&[E], usize);
    /// Scores at least the tile's first `positions` for a group of queries. `scores` start as zeros.
    fn score<I: Isa, E: Element>(
        self,
        isa: I,
        tile: Tile<E>,
        positions: usize,
        queries: &[f32],
        scores: &mut [[f32; TILE_POSITIONS]],
    );
}

/// Multiplies each position's score or weight by that position's scale.
#[inline(always)]
pub(super) fn apply_scales(
    isa: impl Isa,
    scales: &[f32; TILE_POSITIONS],
    row: &mut [f32; TILE_POSITIONS],
) {
    for (row, scales) in row.as_chunks_mut().0.iter_mut().zip(scales.as_chunks().0) {
        *row = isa.unload(isa.mul(isa.load(row), isa.load(scales)));
    }
}
