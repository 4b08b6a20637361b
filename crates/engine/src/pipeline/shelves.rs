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
    /// The budget that the shelves have address space for.
    most_bytes: usize,
    budget_bytes: usize,
    /// The size of the buffers that are out.
    spent_bytes: usize,
}

impl Shelves {
    /// Shelves for pages, and for clusters of the sizes in `held_bytes`. The budget can grow to
    /// `most_bytes` later.
    pub fn new(
        PageShares { shared_bytes: budget_bytes, page_bytes, .. }: PageShares,
        most_bytes: usize,
        held_bytes: impl Iterator<Item = usize>,
        alignment: usize,
    ) -> io::Result<Self> {
        let most_bytes = most_bytes.max(budget_bytes);
        let mut counts = BTreeMap::from([(page_bytes, usize::MAX)]);
        for bytes in held_bytes.filter(|&bytes| bytes < page_bytes) {
            *counts.entry(bytes).or_insert(0) += 1;
        }
        let shelves = counts.into_iter().map(|(bytes, count): (usize, usize)| {
            let places = count.min(most_bytes / bytes);
            let shelf = Shelf::new(places, bytes, alignment)?;
            Ok(LabelledShelf { shelf, occupants: vec![0; places] })
        });
        let shelves = shelves.collect::<io::Result<_>>()?;
        Ok(Self { shelves, page_bytes, most_bytes, budget_bytes, spent_bytes: 0 })
    }

    /// The largest budget that can be set.
    pub fn most_bytes(&self) -> usize {
        self.most_bytes
    }

    /// If the budget falls, the caller must release buffers until [`Self::is_overspent`] ends.
    pub fn set_budget(&mut self, bytes: usize) {
        assert!(bytes <= self.most_bytes);
        self.budget_bytes = bytes;
    }

    pub fn is_overspent(&self) -> bool {
        self.spent_bytes > self.budget_bytes
    }

    pub fn spent_bytes(&self) -> usize {
        self.spent_bytes
    }

    pub fn page_bytes(&self) -> usize {
        self.page_bytes
    }

    /// The most pages that can be out at one time.
    pub fn most_pages(&self) -> usize {
        self.shelves.last().map_or(0, |pages| pages.occupants.len())
    }

    pub fn unspent_bytes(&self) -> usize {
        self.budget_bytes.saturating_sub(self.spent_bytes)
    }

    /// A buffer for a cluster that is held in `bytes`, or a page. `None` if the budget lacks room.
    pub fn take(&mut self, bytes: usize) -> Option<Buffer> {
        self.unspent_bytes().checked_sub(bytes)?;
        let buffer = self.of_size(bytes).shelf.take()?;
        self.spent_bytes += bytes;
        Some(buffer)
    }

    /// Gives a buffer's memory to the system, and its bytes back to the budget.
    pub fn release(&mut self, buffer: Buffer) {
        self.spent_bytes -= buffer.len();
        self.of_size(buffer.len()).shelf.release(buffer);
    }

    /// Notes that `cluster` has been admitted in `buffer`.
    pub fn label(&mut self, buffer: &Buffer, cluster: usize) {
        let LabelledShelf { shelf, occupants } = self.of_size(buffer.len());
        occupants[shelf.place_of(buffer).expect("every buffer is from a shelf")] = cluster as u32;
    }

    /// The clusters that were last admitted to the places after `buffer`'s, from the shelf's end.
    pub fn occupants_after(&mut self, buffer: &Buffer) -> impl Iterator<Item = usize> + use<'_> {
        let LabelledShelf { shelf, occupants } = self.of_size(buffer.len());
        let own = shelf.place_of(buffer).expect("every buffer is from a shelf");
        let later = &occupants[own + 1..=shelf.last_taken().unwrap_or(own)];
        later.iter().rev().map(|&cluster| cluster as usize)
    }

    fn of_size(&mut self, bytes: usize) -> &mut LabelledShelf {
        let found = self.shelves.binary_search_by_key(&bytes, |own| own.shelf.buffer_bytes());
        &mut self.shelves[found.expect("every size has a shelf")]
    }
}
