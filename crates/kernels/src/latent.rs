//! The cache of multi-head latent attention (MLA), in which one vector is both key and value.

use half::f16;

use crate::attention::{TILE_POSITIONS, TileAhead, TileLayout, fits_halves, to_halves};
use crate::blocks::{LANES, padded};
use crate::isa::Isa;
use crate::vector::sum;

/// The layout of the cache for [`TILE_POSITIONS`] positions, which all heads share.
///
/// A position has one row: its latent vector, and then its rotated key, each padded. A query is
/// scored against the whole row, and the latent vector alone is the value. Rows are so long that
/// the horizontal sum of each score costs little, and so nothing is stored twice.
#[derive(Clone, Copy, Debug)]
pub struct LatentTile {
    /// The width of the latent vector.
    pub rank: usize,
    /// The width of the rotated key.
    pub rotary_dim: usize,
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

    /// The number of f16 values in a tile.
    #[inline]
    pub fn halves(self) -> usize {
        self.row_width() * TILE_POSITIONS
    }

    /// Stores the `row` of the tile's `slot`-th position, whose padding must be zero. It saturates at
    /// f16's range, and returns whether the row was within that range.
    pub fn store(self, tile: &mut [f16], slot: usize, row: &[f32]) -> bool {
        assert!(slot < TILE_POSITIONS && row.len() == self.row_width());
        let stored = tile[slot * row.len()..].as_chunks_mut().0;
        row.chunks(LANES).zip(stored).for_each(|(values, halves)| *halves = to_halves(values));
        fits_halves(row)
    }

    /// Scores `P` positions at a time, which share each load of a query.
    #[inline(always)]
    fn score_by<I: Isa, const R: usize, const P: usize>(
        self,
        isa: I,
        TileAhead { halves, ahead }: TileAhead,
        positions: usize,
        queries: &[f32],
        scores: &mut [[f32; TILE_POSITIONS]; R],
    ) {
        let vectors = self.row_width() / LANES;
        let queries: [_; R] =
            std::array::from_fn(|r| &queries.as_chunks().0[r * vectors..][..vectors]);
        for first in (0..positions).step_by(P) {
            let rows: [_; P] =
                std::array::from_fn(|p| &halves.as_chunks().0[(first + p) * vectors..][..vectors]);
            let mut sums = [[isa.splat(0.0); P]; R];
            for vector in 0..vectors {
                for p in 0..P {
                    isa.prefetch(&rows[p][vector], ahead);
                    let key = isa.load_f16(&rows[p][vector]);
                    for r in 0..R {
                        sums[r][p] = isa.fma(isa.load(&queries[r][vector]), key, sums[r][p]);
                    }
                }
            }
            for r in 0..R {
                for p in 0..P {
                    scores[r][first + p] = sum(isa, sums[r][p]);
                }
            }
        }
    }
}

impl TileLayout for LatentTile {
    #[inline(always)]
    fn query_width(self) -> usize {
        self.row_width()
    }

    #[inline(always)]
    fn output_width(self) -> usize {
        self.value_width()
    }

    #[inline(always)]
    fn values(self, tile: &[f16]) -> (&[f16], usize) {
        (tile, self.row_width())
    }

    #[inline(always)]
    fn score<I: Isa, const R: usize>(
        self,
        isa: I,
        tile: TileAhead,
        positions: usize,
        queries: &[f32],
        scores: &mut [[f32; TILE_POSITIONS]; R],
    ) {
        if R * 4 <= I::ACCUMULATORS {
            self.score_by::<I, R, 4>(isa, tile, positions, queries, scores);
        } else {
            self.score_by::<I, R, 1>(isa, tile, positions, queries, scores);
        }
    }
}
