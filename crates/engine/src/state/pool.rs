//! The frames of all states, over pages that are borrowed only while a cell in them is in use.
//!
//! Reserving a whole context up front would starve the weights of memory that most conversations
//! never use. So every cell has a fixed place in a row of page slots, and a slot is empty until a
//! cell there is taken. A frame takes the first cells that are free, so its own are in rising order.

use std::array::from_fn;
use std::ops::Range;
use std::slice::{ChunksExactMut, IterMut};

use platform::Buffer;

use super::shape::{FRAME_POSITIONS, FrameKind, StateShape, Tiles};
use crate::error::Result;
use crate::format::Scan;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct FrameId {
    kind: FrameKind,
    index: u32,
}

/// The frames of one kind.
#[derive(Default)]
struct FrameTable {
    /// How many states hold each frame. A frame is free at 0, and may be written only at 1.
    holders: Vec<u32>,
    /// The cells of one frame after another.
    cells: Vec<u32>,
}

#[derive(Default)]
struct PageSlot {
    page: Option<Buffer>,
    used_cells: usize,
}

pub(crate) struct StatePool {
    pub shape: StateShape,
    /// Whether a key or a value has ever been too large for an f16, and was clamped.
    pub has_clamped: bool,
    cells_per_page: usize,
    /// One for each [`FrameKind`].
    tables: [FrameTable; 3],
    /// The token at each position of each lasting frame.
    tokens: Vec<[u32; FRAME_POSITIONS]>,
    is_used: Vec<bool>,
    used_cells: usize,
    slots: Vec<PageSlot>,
    /// Whether some slot may hold a page that has no cell in use.
    has_unused_pages: bool,
}

impl StatePool {
    /// An empty pool that will borrow up to `most_pages`.
    pub fn new(shape: StateShape, most_pages: usize, page_bytes: usize) -> Self {
        let mut this = Self {
            has_clamped: false,
            cells_per_page: shape.cells_in(1, page_bytes),
            tokens: Vec::new(),
            tables: Default::default(),
            is_used: Vec::new(),
            used_cells: 0,
            slots: Vec::new(),
            has_unused_pages: false,
            shape,
        };
        this.set_most_pages(most_pages, drop);
        this
    }

    /// Changes how many pages it may borrow. The cells in use must fit in those. `give_back` gets the
    /// pages that it has no more use for.
    pub fn set_most_pages(&mut self, most_pages: usize, give_back: impl FnMut(Buffer)) {
        let cells = most_pages * self.cells_per_page;
        if self.is_used.iter().skip(cells).any(|&is_used| is_used) {
            self.compact();
        }
        self.return_unused_pages(give_back);
        self.is_used.resize(cells, false);
        self.slots.resize_with(most_pages, PageSlot::default);
        // States know their frames by number, so these tables never shrink.
        for (table, frame_cells) in self.tables.iter_mut().zip(self.shape.frame_cells) {
            let frames = cells.checked_div(frame_cells).unwrap_or(0).max(table.holders.len());
            table.holders.resize(frames, 0);
            table.cells.resize(frames * frame_cells, 0);
        }
        let lasting_frames = self.tables[FrameKind::Lasting as usize].holders.len();
        self.tokens.resize(lasting_frames, [0; FRAME_POSITIONS]);
    }

    /// Moves the cells in use to the front. They keep their order, so each frame's still rise.
    fn compact(&mut self) {
        let (per_page, cell_bytes) = (self.cells_per_page, self.shape.cell_bytes);
        let (mut new_numbers, mut used, mut pages) = (vec![0; self.is_used.len()], 0, 0);
        for slot in 0..self.slots.len() {
            if self.slots[slot].page.is_none() {
                continue;
            }
            self.slots.swap(pages, slot);
            for place in (0..per_page).filter(|place| self.is_used[slot * per_page + place]) {
                let (from, to) = ((pages * per_page + place) as u32, used as u32);
                if to < from {
                    let mut walk = CellWalk::new(&mut self.slots, per_page, cell_bytes);
                    walk.advance_to(to).copy_from_slice(walk.advance_to(from));
                }
                (new_numbers[slot * per_page + place], used) = (to, used + 1);
            }
            pages += 1;
        }
        self.is_used.iter_mut().enumerate().for_each(|(cell, is_used)| *is_used = cell < used);
        for (index, slot) in self.slots.iter_mut().enumerate() {
            slot.used_cells = used.saturating_sub(index * per_page).min(per_page);
        }
        // A free frame's list is stale, and is overwritten when the frame is taken.
        for cell in self.tables.iter_mut().flat_map(|table| &mut table.cells) {
            *cell = new_numbers.get(*cell as usize).copied().unwrap_or(0);
        }
        self.has_unused_pages = true;
    }

    pub fn most_pages(&self) -> usize {
        self.slots.len()
    }

    pub fn used_cells(&self) -> usize {
        self.used_cells
    }

    pub fn free_cells(&self) -> usize {
        self.is_used.len() - self.used_cells
    }

    /// Passes `give_back` every page that has no cell in use any more.
    pub fn return_unused_pages(&mut self, give_back: impl FnMut(Buffer)) {
        if std::mem::take(&mut self.has_unused_pages) {
            let unused = self.slots.iter_mut().rev().filter(|slot| slot.used_cells == 0);
            unused.filter_map(|slot| slot.page.take()).for_each(give_back);
        }
    }

    /// The `index`-th of a layer's `tiles` in a frame of the KV cache.
    pub fn tile(&self, frame: FrameId, tiles: Tiles, index: usize) -> &[u8] {
        let per_cell = self.shape.cell_bytes / tiles.bytes;
        let cell = self.cell(self.cells_of(frame)[tiles.first_cell + index / per_cell]);
        &cell[index % per_cell * tiles.bytes..][..tiles.bytes]
    }

    /// All of a layer's `tiles` in a frame of the KV cache.
    pub fn tiles_mut(
        &mut self,
        frame: FrameId,
        tiles: Tiles,
    ) -> impl ExactSizeIterator<Item = &mut [u8]> {
        let cells = self.cells_mut(frame, tiles.first_cell);
        let mut onwards = cells.flat_map(move |cell| cell.chunks_exact_mut(tiles.bytes));
        (0..tiles.count).map(move |_| onwards.next().expect("a tile"))
    }

    /// A layer's `tiles` in the snapshot `target`, each with the one in `source` that it goes on from.
    pub fn carry(
        &mut self,
        source: Option<FrameId>,
        target: FrameId,
        tiles: Tiles,
    ) -> impl ExactSizeIterator<Item = CarriedTile<'_>> {
        let Self { shape, tables, slots, cells_per_page, .. } = self;
        let count = tiles.count.div_ceil(shape.cell_bytes / tiles.bytes);
        let cells_of = |frame: FrameId| {
            &tables[frame.kind as usize].cells[frame.cells(shape)][tiles.first_cell..][..count]
        };
        // Both lists of cells rise, so one walk through the pages meets the cells of both.
        let wanted = [source.map_or(&[][..], cells_of), cells_of(target)];
        let mut found: [[Option<&mut [u8]>; Scan::MAX_HEADS]; 2] = from_fn(|_| from_fn(|_| None));
        let (mut walk, mut done) =
            (CellWalk::new(slots, *cells_per_page, shape.cell_bytes), [0; 2]);
        let next = |done: [usize; 2]| {
            (0..2).filter_map(|list| Some((*wanted[list].get(done[list])?, list))).min()
        };
        while let Some((cell, list)) = next(done) {
            found[list][done[list]] = Some(walk.advance_to(cell));
            done[list] += 1;
        }
        let [mut sources, mut targets] = found.map(|cells| {
            cells.into_iter().flatten().flat_map(move |cell| cell.chunks_exact_mut(tiles.bytes))
        });
        (0..tiles.count).map(move |_| CarriedTile {
            source: sources.next().map(|tile| &*tile),
            target: targets.next().expect("a tile"),
        })
    }

    /// The contents of a frame, cell by cell.
    pub fn contents(&self, frame: FrameId) -> impl Iterator<Item = &[u8]> {
        self.cells_of(frame).iter().map(|&cell| self.cell(cell))
    }

    /// The cells of a frame, from its `first` on.
    pub fn cells_mut(&mut self, frame: FrameId, first: usize) -> impl Iterator<Item = &mut [u8]> {
        let Self { shape, tables, slots, cells_per_page, .. } = self;
        let cells = &tables[frame.kind as usize].cells[frame.cells(shape)][first..];
        let mut walk = CellWalk::new(slots, *cells_per_page, shape.cell_bytes);
        cells.iter().map(move |&cell| walk.advance_to(cell))
    }

    /// Takes a frame, for which enough cells must be free.
    pub(super) fn take(
        &mut self,
        kind: FrameKind,
        borrow: &mut dyn FnMut() -> Result<Buffer>,
    ) -> Result<FrameId> {
        let Self { shape, tables, is_used, slots, cells_per_page, .. } = self;
        let FrameTable { holders, cells } = &mut tables[kind as usize];
        let index = holders.iter().position(|&holders| holders == 0).expect("a free frame");
        let frame = FrameId { kind, index: index as u32 };
        let cells = &mut cells[frame.cells(shape)];
        let mut free = (0..).zip(&*is_used).filter(|(_, is_used)| !**is_used);
        for cell in &mut *cells {
            *cell = free.next().expect("a free cell").0;
            let slot = &mut slots[*cell as usize / *cells_per_page];
            if slot.page.is_none() {
                // If a later page cannot be borrowed, this one has to find its way back.
                self.has_unused_pages = true;
                slot.page = Some(borrow()?);
            }
        }
        for &cell in &*cells {
            is_used[cell as usize] = true;
            slots[cell as usize / *cells_per_page].used_cells += 1;
        }
        holders[index] = 1;
        self.used_cells += cells.len();
        Ok(frame)
    }

    /// Counts one more holder of `frame`, and returns it.
    pub(super) fn share(&mut self, frame: FrameId) -> FrameId {
        self.tables[frame.kind as usize].holders[frame.index as usize] += 1;
        frame
    }

    pub(super) fn release(&mut self, frame: FrameId) {
        let FrameTable { holders, cells } = &mut self.tables[frame.kind as usize];
        holders[frame.index as usize] -= 1;
        if holders[frame.index as usize] == 0 {
            for &cell in &cells[frame.cells(&self.shape)] {
                self.is_used[cell as usize] = false;
                self.slots[cell as usize / self.cells_per_page].used_cells -= 1;
                self.used_cells -= 1;
            }
            self.has_unused_pages = true;
        }
    }

    pub(super) fn is_shared(&self, frame: FrameId) -> bool {
        self.tables[frame.kind as usize].holders[frame.index as usize] > 1
    }

    /// Replaces `frame` by a copy if another state holds it too.
    pub(super) fn unshare(
        &mut self,
        frame: &mut FrameId,
        borrow: &mut dyn FnMut() -> Result<Buffer>,
    ) -> Result<()> {
        if !self.is_shared(*frame) {
            return Ok(());
        }
        let (copy, cell_bytes) = (self.take(frame.kind, borrow)?, self.shape.cell_bytes);
        if frame.kind == FrameKind::Lasting {
            *self.tokens_mut(copy) = *self.tokens(*frame);
        }
        for index in 0..self.shape.frame_cells(frame.kind) {
            let [from, to] = [*frame, copy].map(|own| self.cells_of(own)[index]);
            let mut walk = CellWalk::new(&mut self.slots, self.cells_per_page, cell_bytes);
            let [first, second] = [from.min(to), from.max(to)].map(|cell| walk.advance_to(cell));
            if from < to { second.copy_from_slice(first) } else { first.copy_from_slice(second) }
        }
        self.release(std::mem::replace(frame, copy));
        Ok(())
    }

    /// The tokens of a lasting frame.
    pub(super) fn tokens(&self, frame: FrameId) -> &[u32; FRAME_POSITIONS] {
        &self.tokens[frame.index as usize]
    }

    pub(super) fn tokens_mut(&mut self, frame: FrameId) -> &mut [u32; FRAME_POSITIONS] {
        &mut self.tokens[frame.index as usize]
    }

    fn cells_of(&self, frame: FrameId) -> &[u32] {
        &self.tables[frame.kind as usize].cells[frame.cells(&self.shape)]
    }

    fn cell(&self, cell: u32) -> &[u8] {
        let (cell, bytes) = (cell as usize, self.shape.cell_bytes);
        let page = self.slots[cell / self.cells_per_page].page.as_ref().expect("it is in use");
        &page[cell % self.cells_per_page * bytes..][..bytes]
    }
}

impl FrameId {
    /// Where the frame's cells are in its kind's table.
    fn cells(self, shape: &StateShape) -> Range<usize> {
        let (index, count) = (self.index as usize, shape.frame_cells(self.kind));
        index * count..(index + 1) * count
    }
}

/// A tile of a snapshot that a pass writes, and the same tile of the one that it goes on from.
pub(crate) struct CarriedTile<'a> {
    /// `None` at the start of a sequence.
    source: Option<&'a [u8]>,
    target: &'a mut [u8],
}

impl<'a> CarriedTile<'a> {
    /// The tile to update, which starts as a copy of the earlier one, or as zeros.
    pub fn open(self) -> &'a mut [f32] {
        let (earlier, tile) = self.open_uncopied();
        earlier.inspect(|earlier| tile.copy_from_slice(earlier));
        tile
    }

    /// The earlier tile, and the one to fill from it. Without an earlier one, that has zeros.
    pub fn open_uncopied(self) -> (Option<&'a [f32]>, &'a mut [f32]) {
        if self.source.is_none() {
            self.target.fill(0);
        }
        (self.source.map(bytemuck::cast_slice), bytemuck::cast_slice_mut(self.target))
    }
}

/// Lends out cells in rising order, which proves that no two of them are the same.
struct CellWalk<'a> {
    later_slots: IterMut<'a, PageSlot>,
    /// The cells of the last page that was entered, from `next_cell` on.
    rest_of_page: ChunksExactMut<'a, u8>,
    next_cell: usize,
    cells_per_page: usize,
    cell_bytes: usize,
}

impl<'a> CellWalk<'a> {
    fn new(slots: &'a mut [PageSlot], cells_per_page: usize, cell_bytes: usize) -> Self {
        let (later_slots, rest_of_page) = (slots.iter_mut(), [].chunks_exact_mut(1));
        Self { later_slots, rest_of_page, next_cell: 0, cells_per_page, cell_bytes }
    }

    fn advance_to(&mut self, cell: u32) -> &'a mut [u8] {
        let cell = cell as usize;
        let (page, next_page) =
            (cell / self.cells_per_page, self.next_cell.div_ceil(self.cells_per_page));
        if page >= next_page {
            let slot = self.later_slots.nth(page - next_page).and_then(|slot| slot.page.as_mut());
            self.rest_of_page = slot.expect("it is in use").chunks_exact_mut(self.cell_bytes);
            self.next_cell = page * self.cells_per_page;
        }
        let skipped = cell - std::mem::replace(&mut self.next_cell, cell + 1);
        self.rest_of_page.nth(skipped).expect("the page has the cell")
    }
}
