//! The KV cache, which grows in pages taken from the hot segment.
//!
//! Reserving a whole context up front would starve the weights of memory that most conversations
//! never use. Tiles are numbered by position first, so the cache grows and shrinks at its end.
//! Several answers to one prompt share its full tiles, and their own then alternate.

use kernels::{KvTile, TILE_POSITIONS, f16};
use platform::Buffer;

use crate::error::{Interrupt, Result};
use crate::format::Header;
use crate::pipeline::FfnStore;

#[derive(Clone, Copy)]
pub(crate) struct KvShape {
    pub tile: KvTile,
    layers: usize,
    heads: usize,
}

impl KvShape {
    pub fn of(header: &Header) -> Self {
        let shape = &header.architecture;
        let tile = KvTile { head_dim: shape.head_dim };
        Self { tile, layers: header.layers.len(), heads: shape.kv_heads }
    }

    pub fn tile_bytes(self) -> usize {
        self.tile.halves() * size_of::<f16>()
    }

    /// The tiles that hold `positions`.
    pub fn bytes(self, positions: usize) -> usize {
        self.index(positions.div_ceil(TILE_POSITIONS), 0, 0) * self.tile_bytes()
    }

    pub fn pages(self, positions: usize, page_bytes: usize) -> usize {
        let tiles = self.index(positions.div_ceil(TILE_POSITIONS), 0, 0);
        tiles.div_ceil(page_bytes / self.tile_bytes())
    }

    /// `run` counts runs of [`TILE_POSITIONS`] positions.
    fn index(self, run: usize, layer: usize, head: usize) -> usize {
        (run * self.layers + layer) * self.heads + head
    }
}

/// How many sequences the cache holds, and the runs of positions that they have in common.
#[derive(Clone, Copy)]
pub(crate) struct Branching {
    shared: usize,
    pub count: usize,
}

impl Branching {
    pub const NONE: Self = Self { shared: 0, count: 1 };

    pub fn after(positions: usize, count: usize) -> Self {
        Self { shared: positions / TILE_POSITIONS, count }
    }

    /// Where a branch has one of its runs.
    pub fn place(self, run: usize, branch: usize) -> usize {
        run.checked_sub(self.shared).map_or(run, |own| self.shared + own * self.count + branch)
    }

    /// The positions that hold every branch up to `length`, which is beyond what they share.
    pub fn span(self, length: usize) -> usize {
        self.place(length.div_ceil(TILE_POSITIONS), 0) * TILE_POSITIONS
    }
}

pub(crate) struct KvCache {
    pub shape: KvShape,
    pub branching: Branching,
    /// Whether a key or a value has ever been too large for an f16, and was clamped.
    pub has_clamped: bool,
    page_bytes: usize,
    pages: Vec<Buffer>,
}

impl KvCache {
    pub fn new(shape: KvShape, most_pages: usize, page_bytes: usize) -> Self {
        Self {
            shape,
            branching: Branching::NONE,
            has_clamped: false,
            page_bytes,
            pages: Vec::with_capacity(most_pages),
        }
    }

    /// Gives every branch its own copy of the run in which they part. There must be room.
    pub fn copy_to_branches(&mut self) {
        let (Branching { shared, count }, bytes) = (self.branching, self.shape.tile_bytes());
        let (tiles, per_page) = (self.shape.index(1, 0, 0), self.page_bytes / bytes);
        for copy in (shared + 1) * tiles..(shared + count) * tiles {
            let [(from, source), (to, target)] = [shared * tiles + copy % tiles, copy]
                .map(|tile| (tile / per_page, tile % per_page * bytes));
            match self.pages.get_disjoint_mut([from, to]) {
                Ok([from, to]) => to[target..][..bytes].copy_from_slice(&from[source..][..bytes]),
                Err(_) => self.pages[to].copy_within(source..source + bytes, target),
            }
        }
    }

    /// Takes or returns pages so as to hold just `positions`, keeping what those hold.
    pub fn resize(
        &mut self,
        positions: usize,
        store: &mut FfnStore,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        let needed = self.shape.pages(positions, self.page_bytes);
        while self.pages.len() < needed {
            self.pages.push(store.lend_page(interrupt)?);
        }
        self.pages.drain(needed..).rev().for_each(|page| store.take_back(page));
        Ok(())
    }

    /// One head's tile for one run of positions.
    pub fn tile(&self, run: usize, layer: usize, head: usize) -> &[f16] {
        let (bytes, index) = (self.shape.tile_bytes(), self.shape.index(run, layer, head));
        let per_page = self.page_bytes / bytes;
        bytemuck::cast_slice(&self.pages[index / per_page][index % per_page * bytes..][..bytes])
    }

    /// Every head's tile for one run of positions.
    pub fn run_mut(
        &mut self,
        run: usize,
        layer: usize,
    ) -> impl ExactSizeIterator<Item = &mut [f16]> {
        let bytes = self.shape.tile_bytes();
        let (first, per_page) = (self.shape.index(run, layer, 0), self.page_bytes / bytes);
        let pages = self.pages[first / per_page..].iter_mut();
        let mut tiles =
            pages.flat_map(move |page| page.chunks_exact_mut(bytes)).skip(first % per_page);
        (0..self.shape.heads).map(move |_| bytemuck::cast_slice_mut(tiles.next().expect("resized")))
    }
}
