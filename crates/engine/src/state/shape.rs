//! The sizes of the KV cache.
//!
//! A *tile* holds one head's keys and values, in one layer, for 64 positions. A *frame* holds the
//! tiles of every layer and head for those positions, and is what sequences take, share and save.

use std::ops::Range;

use kernels::{KvTile, TILE_POSITIONS, f16};

use crate::format::{Architecture, Header};

/// The positions in one frame.
pub(crate) const FRAME_POSITIONS: usize = TILE_POSITIONS;

#[derive(Clone, Copy)]
pub(crate) struct KvShape {
    pub tile: KvTile,
    pub tiles_per_frame: usize,
}

impl KvShape {
    pub fn of(header: &Header) -> Self {
        Self::new(&header.architecture, header.layers.len())
    }

    /// The shape for `layers` attention blocks, each of which has a tile for each KV head.
    pub fn new(shape: &Architecture, layers: usize) -> Self {
        Self { tile: KvTile { head_dim: shape.head_dim }, tiles_per_frame: layers * shape.kv_heads }
    }

    pub fn tile_bytes(self) -> usize {
        self.tile.halves() * size_of::<f16>()
    }

    /// The bytes of the frames that hold `positions`.
    pub fn bytes(self, positions: usize) -> usize {
        positions.div_ceil(FRAME_POSITIONS) * self.tiles_per_frame * self.tile_bytes()
    }

    /// The pages that hold `positions`. Frames are packed, so a page can serve two or more.
    pub fn pages(self, positions: usize, page_bytes: usize) -> usize {
        let tiles = positions.div_ceil(FRAME_POSITIONS) * self.tiles_per_frame;
        tiles.div_ceil(page_bytes / self.tile_bytes())
    }

    /// The whole frames that fit in `pages`.
    pub fn frames_in(self, pages: usize, page_bytes: usize) -> usize {
        pages * (page_bytes / self.tile_bytes()) / self.tiles_per_frame
    }

    /// The tiles of the `index`-th frame, counted from the start of the pool.
    pub(super) fn tiles_of(self, index: usize) -> Range<usize> {
        index * self.tiles_per_frame..(index + 1) * self.tiles_per_frame
    }
}
