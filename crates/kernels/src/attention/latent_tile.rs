//! The cache of multi-head latent attention (MLA), in which one vector is both key and value.

use std::ops::Range;

use bytemuck::cast_slice_mut;

use super::group::with_group_size;
use super::hadamard;
use super::rounding::{fits_halves, to_halves};
use super::tile::{Element, KvPrecision, TILE_POSITIONS, Tile, TileLayout, scales_and_codes};
use crate::blocks::{LANES, padded};
use crate::dispatch::Kernels;
use crate::isa::Isa;
use crate::vector::sum;

/// The layout of the cache for [`TILE_POSITIONS`] positions, which all heads share.
///
/// A position has one row: its latent vector, and then its rotated key, each padded. A query is
/// scored against the whole row, and the latent vector alone is the value. Rows are so long that
/// the horizontal sum of each score costs little, and so nothing is stored twice.
///
/// In an 8-bit tile the two parts of a row each have their own Hadamard rotation and scale, because
/// the latent vector is normalized and the key is not. The scales come first.
#[derive(Clone, Copy, Debug)]
pub struct LatentTile {
    /// The width of the latent vector.
    pub rank: usize,
    /// The width of the rotated key.
    pub rotary_dim: usize,
    /// How rows are stored.
    pub precision: KvPrecision,
}

impl LatentTile {
    /// The padded latent vector, which is also the width of an output.
    #[inline]
    pub fn value_width(self) -> usize {
        padded(self.rank)
    }

    /// The width of a row, and of a query.
    #[inline]
    pub fn row_width(self) -> usize {
        self.value_width() + padded(self.rotary_dim)
    }

    /// The size of a tile, which is a multiple of 64.
    #[inline]
    pub fn bytes(self) -> usize {
        self.precision.tile_bytes(self.row_width())
    }

    /// See [`Kernels::store_latent`].
    pub(crate) fn store(self, kernels: Kernels, tile: &mut [u8], slot: usize, row: &[f32]) -> bool {
        match self.precision {
            KvPrecision::F16 => {
                let stored = cast_slice_mut(tile)[slot * row.len()..].as_chunks_mut().0;
                row.chunks(LANES)
                    .zip(stored)
                    .for_each(|(values, halves)| *halves = to_halves(values));
            }
            KvPrecision::Q8 => {
                let (scales, codes) = scales_and_codes(tile);
                let (latent, key) = row.split_at(self.value_width());
                let (latent_codes, key_codes) =
                    codes[slot * row.len()..].split_at_mut(latent.len());
                scales.values[slot] = kernels.round_to_codes(latent, latent.len(), latent_codes, 1);
                scales.keys[slot] = kernels.round_to_codes(key, key.len(), key_codes, 1);
            }
        }
        fits_halves(row)
    }

    /// Scores `P` positions at a time, which share each load of a query.
    #[inline(always)]
    fn score_by<I: Isa, E: Element, const R: usize, const P: usize>(
        self,
        isa: I,
        Tile { scales, elements, ahead }: Tile<E>,
        positions: usize,
        queries: &[f32],
        scores: &mut [[f32; TILE_POSITIONS]],
    ) {
        let (vectors, scores) = (self.row_width() / LANES, &mut scores[..R]);
        let queries: [_; R] =
            std::array::from_fn(|r| &queries.as_chunks().0[r * vectors..][..vectors]);
        for first in (0..positions).step_by(P) {
            let rows: [_; P] = std::array::from_fn(|p| {
                &elements.as_chunks().0[(first + p) * vectors..][..vectors]
            });
            let sums = if let Some(scales) = scales {
                let split = self.value_width() / LANES;
                let mut sums = [[isa.splat(0.0); P]; R];
                for (part, scales) in [(0..split, &scales.values), (split..vectors, &scales.keys)] {
                    let products = lane_products(isa, queries, rows, part, ahead);
                    for r in 0..R {
                        for p in 0..P {
                            let scale = isa.splat(scales[first + p]);
                            sums[r][p] = isa.fma(products[r][p], scale, sums[r][p]);
                        }
                    }
                }
                sums
            } else {
                lane_products(isa, queries, rows, 0..vectors, ahead)
            };
            for r in 0..R {
                for p in 0..P {
                    scores[r][first + p] = sum(isa, sums[r][p]);
                }
            }
        }
    }
}

/// The dot product of each query with each row over a range of `vectors`, before the horizontal sum.
#[inline(always)]
fn lane_products<I: Isa, E: Element, const R: usize, const P: usize>(
    isa: I,
    queries: [&[[f32; LANES]]; R],
    rows: [&[[E; LANES]]; P],
    vectors: Range<usize>,
    ahead: isize,
) -> [[I::Vector; P]; R] {
    let mut sums = [[isa.splat(0.0); P]; R];
    for vector in vectors {
        for p in 0..P {
            isa.prefetch(&rows[p][vector], ahead);
            let key = E::load(isa, &rows[p][vector]);
            for r in 0..R {
                sums[r][p] = isa.fma(isa.load(&queries[r][vector]), key, sums[r][p]);
            }
        }
    }
    sums
}

impl TileLayout for LatentTile {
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
        self.row_width()
    }

    #[inline(always)]
    fn output_width(self) -> usize {
        self.value_width()
    }

    #[inline(always)]
    fn value_dim(self) -> usize {
        self.rank
    }

    #[inline(always)]
    fn rotate_query(self, isa: impl Isa, query: &mut [f32]) {
        let (latent, rotary) = query.split_at_mut(self.value_width());
        hadamard::rotate(isa, latent, self.rank);
        hadamard::rotate(isa, rotary, self.rotary_dim);
    }

    #[inline(always)]
    fn values<E: Element>(self, elements: &[E]) -> (&[E], usize) {
        (elements, self.row_width())
    }

    #[inline(always)]
    fn score<I: Isa, E: Element>(
        self,
        isa: I,
        tile: Tile<E>,
        positions: usize,
        queries: &[f32],
        scores: &mut [[f32; TILE_POSITIONS]],
    ) {
        with_group_size!(I, E, scores.len(), R => {
            if const { R * 4 <= I::ACCUMULATORS } {
                self.score_by::<I, E, R, 4>(isa, tile, positions, queries, scores);
            } else {
                self.score_by::<I, E, R, 1>(isa, tile, positions, queries, scores);
            }
        })
    }
}
