//! The frames of the KV cache, over pages that are borrowed only while a frame lies in them.
//!
//! Reserving a whole context up front would starve the weights of memory that most conversations
//! never use. So every frame has a fixed place in a row of page slots, and a slot is empty until a
//! frame there is taken.

use std::ops::Range;

use kernels::f16;
use platform::Buffer;

use super::shape::{FRAME_POSITIONS, KvShape};
use crate::error::Result;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct FrameId(u32);

#[derive(Clone)]
struct Frame {
    /// How many states hold the frame. It is free at 0, and may be written only at 1.
    holders: u32,
    /// The token at each position.
    tokens: [u32; FRAME_POSITIONS],
}

#[derive(Default)]
struct PageSlot {
    page: Option<Buffer>,
    /// How many frames in use lie in this page, wholly or in part.
    frames: u32,
}

pub(crate) struct KvPool {
    pub shape: KvShape,
    /// Whether a key or a value has ever been too large for an f16, and was clamped.
    pub has_clamped: bool,
    tiles_per_page: usize,
    frames: Vec<Frame>,
    slots: Vec<PageSlot>,
    used_frames: usize,
    /// Whether some slot may hold a page that no frame lies in.
    has_unused_pages: bool,
}

impl KvPool {
    /// An empty pool that will borrow up to `most_pages`.
    pub fn new(shape: KvShape, most_pages: usize, page_bytes: usize) -> Self {
        let free = Frame { holders: 0, tokens: [0; FRAME_POSITIONS] };
        Self {
            shape,
            has_clamped: false,
            tiles_per_page: page_bytes / shape.tile_bytes(),
            frames: vec![free; shape.frames_in(most_pages, page_bytes)],
            slots: (0..most_pages).map(|_| PageSlot::default()).collect(),
            used_frames: 0,
            has_unused_pages: false,
        }
    }

    pub fn used_frames(&self) -> usize {
        self.used_frames
    }

    pub fn free_frames(&self) -> usize {
        self.frames.len() - self.used_frames
    }

    /// Passes `give_back` every page that no frame lies in any more.
    pub fn return_unused_pages(&mut self, give_back: impl FnMut(Buffer)) {
        if std::mem::take(&mut self.has_unused_pages) {
            let unused = self.slots.iter_mut().rev().filter(|slot| slot.frames == 0);
            unused.filter_map(|slot| slot.page.take()).for_each(give_back);
        }
    }

    /// One tile of a frame. A block's tiles start at the index that it was given when it was loaded.
    pub fn tile(&self, frame: FrameId, tile: usize) -> &[f16] {
        let (slot, bytes) = self.locate(self.shape.tiles_of(frame.index()).start + tile);
        bytemuck::cast_slice(&self.slots[slot].page.as_ref().expect("the frame is in use")[bytes])
    }

    /// Some consecutive tiles of a frame.
    pub fn tiles_mut(
        &mut self,
        frame: FrameId,
        tiles: Range<usize>,
    ) -> impl ExactSizeIterator<Item = &mut [f16]> {
        let first = self.shape.tiles_of(frame.index()).start + tiles.start;
        let tile_bytes = self.shape.tile_bytes();
        let slots = self.slots[first / self.tiles_per_page..].iter_mut();
        let pages = slots.map_while(|slot| slot.page.as_mut());
        let mut onwards = pages
            .flat_map(move |page| page.chunks_exact_mut(tile_bytes))
            .skip(first % self.tiles_per_page);
        tiles.map(move |_| bytemuck::cast_slice_mut(onwards.next().expect("the frame is in use")))
    }

    /// Takes the first free frame, which keeps the frames in use close together. One must be free.
    pub(super) fn take(&mut self, borrow: &mut dyn FnMut() -> Result<Buffer>) -> Result<FrameId> {
        let index = self.frames.iter().position(|frame| frame.holders == 0).expect("a free frame");
        let slots = self.slots_of(index);
        for slot in self.slots[slots.clone()].iter_mut().filter(|slot| slot.page.is_none()) {
            // If a later page cannot be borrowed, this one has to find its way back.
            self.has_unused_pages = true;
            slot.page = Some(borrow()?);
        }
        self.slots[slots].iter_mut().for_each(|slot| slot.frames += 1);
        self.frames[index].holders = 1;
        self.used_frames += 1;
        Ok(FrameId(index as u32))
    }

    pub(super) fn share(&mut self, frame: FrameId) {
        self.frames[frame.index()].holders += 1;
    }

    pub(super) fn release(&mut self, frame: FrameId) {
        self.frames[frame.index()].holders -= 1;
        if self.frames[frame.index()].holders == 0 {
            let slots = self.slots_of(frame.index());
            self.slots[slots].iter_mut().for_each(|slot| slot.frames -= 1);
            self.used_frames -= 1;
            self.has_unused_pages = true;
        }
    }

    pub(super) fn is_shared(&self, frame: FrameId) -> bool {
        self.frames[frame.index()].holders > 1
    }

    pub(super) fn tokens(&self, frame: FrameId) -> &[u32; FRAME_POSITIONS] {
        &self.frames[frame.index()].tokens
    }

    pub(super) fn tokens_mut(&mut self, frame: FrameId) -> &mut [u32; FRAME_POSITIONS] {
        &mut self.frames[frame.index()].tokens
    }

    /// Overwrites the tokens and the tiles of `target` with those of `source`.
    pub(super) fn copy(&mut self, source: FrameId, target: FrameId) {
        self.frames[target.index()].tokens = self.frames[source.index()].tokens;
        let shape = self.shape;
        for (from, to) in shape.tiles_of(source.index()).zip(shape.tiles_of(target.index())) {
            let ((from_slot, from), (to_slot, to)) = (self.locate(from), self.locate(to));
            match self.slots.get_disjoint_mut([from_slot, to_slot]) {
                Ok([source, target]) => target.bytes()[to].copy_from_slice(&source.bytes()[from]),
                Err(_) => self.slots[to_slot].bytes().copy_within(from, to.start),
            }
        }
    }

    /// The slot of the pool's `tile`-th tile, and the tile's bytes within that slot's page.
    fn locate(&self, tile: usize) -> (usize, Range<usize>) {
        let start = tile % self.tiles_per_page * self.shape.tile_bytes();
        (tile / self.tiles_per_page, start..start + self.shape.tile_bytes())
    }

    fn slots_of(&self, frame: usize) -> Range<usize> {
        let tiles = self.shape.tiles_of(frame);
        tiles.start / self.tiles_per_page..tiles.end.div_ceil(self.tiles_per_page)
    }
}

impl FrameId {
    fn index(self) -> usize {
        self.0 as usize
    }
}

impl PageSlot {
    fn bytes(&mut self) -> &mut [u8] {
        self.page.as_mut().expect("the frame is in use")
    }
}
