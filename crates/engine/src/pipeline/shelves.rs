//! The memory that pages and narrower clusters share, with one shelf for each size of buffer.
//!
//! Buffers of one size are packed side by side. Memory moves to another size by going back to the
//! system, so it never fragments, and the buffers that are out never add up to more than the budget.

use std::collections::BTreeMap;
use std::io;

use platform::{Buffer, Shelf};

use super::shares::PageShares;

struct LabelledShelf {
    shelf: Shelf,
    /// For each place, the cluster that was last admitted to it. That one may have left since.
    occupants: Vec<u32>,
}

pub(super) struct Shelves {
    /// In rising order of size. The last one has the pages.
    shelves: Vec<LabelledShelf>,
    page_bytes: usize,
    /// The part of the budget that no buffer has.
    unspent_bytes: usize,
}

impl Shelves {
    /// Shelves for pages, and for clusters of the sizes in `held_bytes`.
    pub fn new(
        PageShares { shared_bytes: budget, page_bytes, staging_pages, .. }: PageShares,
        held_bytes: impl Iterator<Item = usize>,
        alignment: usize,
    ) -> io::Result<Self> {
        let mut counts = BTreeMap::new();
        for bytes in held_bytes.filter(|&bytes| bytes < page_bytes) {
            *counts.entry(bytes).or_insert(0) += 1;
        }
        let narrow_bytes: usize = counts.iter().map(|(bytes, count)| bytes * count).sum();
        // A model that is held whole evicts nothing, so pages never get its narrow clusters' memory.
        let for_pages = if staging_pages == 0 { budget - narrow_bytes } else { budget };
        counts.insert(page_bytes, for_pages / page_bytes);
        let shelves = counts.into_iter().map(|(bytes, count): (usize, usize)| {
            let places = count.min(budget / bytes);
            let shelf = Shelf::new(places, bytes, alignment)?;
            Ok(LabelledShelf { shelf, occupants: vec![0; places] })
        });
        Ok(Self { shelves: shelves.collect::<io::Result<_>>()?, page_bytes, unspent_bytes: budget })
    }

    pub fn page_bytes(&self) -> usize {
        self.page_bytes
    }

    /// The most pages that can be out at one time.
    pub fn most_pages(&self) -> usize {
        self.shelves.last().map_or(0, |pages| pages.occupants.len())
    }

    pub fn unspent_bytes(&self) -> usize {
        self.unspent_bytes
    }

    /// A buffer for a cluster that is held in `bytes`, or a page. `None` if the budget lacks room.
    pub fn take(&mut self, bytes: usize) -> Option<Buffer> {
        let unspent_bytes = self.unspent_bytes.checked_sub(bytes)?;
        let buffer = self.of_size(bytes).shelf.take()?;
        self.unspent_bytes = unspent_bytes;
        Some(buffer)
    }

    /// Gives a buffer's memory to the system, and its bytes back to the budget.
    pub fn release(&mut self, buffer: Buffer) {
        self.unspent_bytes += buffer.len();
        self.of_size(buffer.len()).shelf.release(buffer);
    }

    /// Notes that `cluster` has been admitted in `buffer`.
    pub fn label(&mut self, buffer: &Buffer, cluster: usize) {
        let LabelledShelf { shelf, occupants } = self.of_size(buffer.len());
        occupants[shelf.place_of(buffer).expect("every buffer is from a shelf")] = cluster as u32;
    }

    /// The cluster that was last admitted to the last taken place on the shelf for `bytes`.
    pub fn last_occupant(&mut self, bytes: usize) -> Option<usize> {
        let LabelledShelf { shelf, occupants } = self.of_size(bytes);
        Some(occupants[shelf.last_taken()?] as usize)
    }

    fn of_size(&mut self, bytes: usize) -> &mut LabelledShelf {
        let found = self.shelves.binary_search_by_key(&bytes, |own| own.shelf.buffer_bytes());
        &mut self.shelves[found.expect("every size has a shelf")]
    }
}
