//! The cache of grouped-query attention (GQA), which has a key and a value for each head.

use bytemuck::cast_slice_mut;
use half::f16;

use super::hadamard;
use super::product::Product;
use super::rounding::{fits_halves, to_halves};
use super::tile::{
    Element, KvPrecision, TILE_POSITIONS, Tile, TileLayout, apply_scales, scales_and_codes,
};
use crate::blocks::LANES;
use crate::dispatch::Kernels;
use crate::isa::Isa;

/// The layout of one head's keys and values for [`TILE_POSITIONS`] positions.
///
/// Keys come first, one row per dimension; then values, one row per position. Both products
/// then broadcast one float against a row, and neither needs a horizontal sum.
///
/// An 8-bit tile starts with the scale of each key and of each value. Those multiply the scores
/// and the softmax's weights, and so the products see only codes.
#[derive(Clone, Copy, Debug)]
pub struct KvTile {
    /// The width of a head.
    pub head_dim: usize,
    /// How keys and values are stored.
    pub precision: KvPrecision,
}

impl KvTile {
    /// `head_dim` rounded up to whole vectors.
    #[inline]
    pub fn value_width(self) -> usize {
        self.head_dim.next_multiple_of(LANES)
    }

    /// The size of a tile, which is a multiple of 64.
    #[inline]
    pub fn bytes(self) -> usize {
        self.precision.tile_bytes(self.key_rows() + self.value_width())
    }

    /// The Hadamard rotation spreads a key over its padding, which must then be stored too.
    #[inline]
    fn key_rows(self) -> usize {
        match self.precision {
            KvPrecision::F16 => self.head_dim,
            KvPrecision::Q8 => self.value_width(),
        }
    }

    /// See [`Kernels::store_kv`].
    pub(crate) fn store(
        self,
        kernels: Kernels,
        tile: &mut [u8],
        slot: usize,
        key: &[f32],
        value: &[f32],
    ) -> bool {
        match self.precision {
            KvPrecision::F16 => self.store_halves(cast_slice_mut(tile), slot, key, value),
            KvPrecision::Q8 => {
                let (width, (scales, codes)) = (self.value_width(), scales_and_codes(tile));
                let (keys, values) = codes.split_at_mut(width * TILE_POSITIONS);
                scales.keys[slot] =
                    kernels.round_to_codes(key, width, &mut keys[slot..], TILE_POSITIONS);
                scales.values[slot] =
                    kernels.round_to_codes(value, width, &mut values[slot * width..], 1);
            }
        }
        fits_halves(key) & fits_halves(value)
    }

    fn store_halves(self, tile: &mut [f16], slot: usize, key: &[f32], value: &[f32]) {
        let (keys, values) = tile.split_at_mut(self.head_dim * TILE_POSITIONS);
        for (key, rows) in key.chunks(LANES).zip(keys.chunks_mut(LANES * TILE_POSITIONS)) {
            for (row, half) in rows.chunks_exact_mut(TILE_POSITIONS).zip(to_halves(key)) {
                row[slot] = half;
            }
        }
        let row = values[slot * self.value_width()..].as_chunks_mut().0;
        for (value, halves) in value.chunks(LANES).zip(row) {
            *halves = to_halves(value);
        }
    }
}

impl TileLayout for KvTile {
    #[inline(always)]
    fn precision(self) -> KvPrecision {
        self.precision
    }

    #[inline(always)]
    fn tile_bytes(self) -> usize {
        self.bytes()
    }

    #[inline(always)]
    fn query_width(self) -> usize {
        self.value_width()
    }

    #[inline(always)]
    fn output_width(self) -> usize {
        self.value_width()
    }

    #[inline(always)]
    fn value_dim(self) -> usize {
        self.head_dim
    }

    #[inline(always)]
    fn rotate_query(self, isa: impl Isa, query: &mut [f32]) {
        hadamard::rotate(isa, query, self.head_dim);
    }

    #[inline(always)]
    fn values<E: Element>(self, elements: &[E]) -> (&[E], usize) {
        (&elements[self.key_rows() * TILE_POSITIONS..], self.value_width())
    }

    #[inline(always)]
    fn score<I: Isa, E: Element>(
        self,
        isa: I,
        Tile { scales, elements, ahead }: Tile<E>,
        _: usize,
        queries: &[f32],
        scores: &mut [[f32; TILE_POSITIONS]],
    ) {
        let count = scores.len();
        Product {
            factors: queries,
            factor_stride: self.value_width(),
            rows: elements,
            row_stride: TILE_POSITIONS,
            depth: self.key_rows(),
            width: TILE_POSITIONS,
            ahead,
            outputs: scores.as_flattened_mut(),
        }
        .run(isa, count);
        if let Some(scales) = scales {
            for scores in scores {
                apply_scales(isa, &scales.keys, scores);
            }
        }
    }
}
