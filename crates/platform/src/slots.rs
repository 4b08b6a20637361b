//! Pages cut into small slots that different threads use at once, for one byte of bookkeeping each.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, Ordering};

use crate::Buffer;

/// Slots of one size, numbered through a list of pages that grows and shrinks at its end.
pub struct Slots {
    pages: Vec<Buffer>,
    slot_bytes: usize,
    per_page: usize,
    borrowed: Vec<AtomicBool>,
}

impl Slots {
    /// No slots yet, and room for `most_pages` pages of `page_bytes`.
    pub fn new(slot_bytes: usize, page_bytes: usize, most_pages: usize) -> Self {
        let per_page = page_bytes / slot_bytes;
        let borrowed = (0..most_pages * per_page).map(|_| AtomicBool::new(false)).collect();
        Self { pages: Vec::with_capacity(most_pages), slot_bytes, per_page, borrowed }
    }

    /// The slots in one page.
    pub fn per_page(&self) -> usize {
        self.per_page
    }

    /// The number of pages.
    pub fn pages(&self) -> usize {
        self.pages.len()
    }

    /// Adds a page's slots.
    pub fn push(&mut self, page: Buffer) {
        assert!(page.len() >= self.per_page * self.slot_bytes);
        self.pages.push(page);
    }

    /// Removes the last page's slots.
    pub fn pop(&mut self) -> Option<Buffer> {
        self.pages.pop()
    }

    /// Exclusive use of a slot. As with a `RefCell`, borrowing one twice is a bug, and panics.
    pub fn borrow(&self, index: usize) -> Slot<'_> {
        let (page, borrowed) = (&self.pages[index / self.per_page], &self.borrowed[index]);
        assert!(!borrowed.swap(true, Ordering::Acquire), "the slot is in use");
        let start = page.start.as_ptr().wrapping_add(index % self.per_page * self.slot_bytes);
        Slot { bytes: std::ptr::slice_from_raw_parts_mut(start, self.slot_bytes), borrowed }
    }
}

/// A borrowed slot.
pub struct Slot<'a> {
    bytes: *mut [u8],
    borrowed: &'a AtomicBool,
}

impl Deref for Slot<'_> {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: `push` checked that the slot lies within its page, which the lifetime keeps in
        // place. Pages are never lent whole, slots do not overlap, and the flag admits one borrower.
        unsafe { &*self.bytes }
    }
}

impl DerefMut for Slot<'_> {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and `self` is borrowed exclusively.
        unsafe { &mut *self.bytes }
    }
}

impl Drop for Slot<'_> {
    fn drop(&mut self) {
        self.borrowed.store(false, Ordering::Release);
    }
}
