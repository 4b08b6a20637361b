//! Measures what a piece of code keeps on the heap, for libraries that do not say.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

/// What the system's allocator adds to each block, about.
const BLOCK_OVERHEAD: isize = 16;

thread_local! {
    /// The bytes that this thread has allocated, less those that it has freed.
    static BALANCE: Cell<isize> = const { Cell::new(0) };
}

#[inline]
fn count(bytes: isize) {
    BALANCE.set(BALANCE.get().wrapping_add(bytes));
}

/// The system's allocator, counting for [`heap_growth`]. Install it with `#[global_allocator]`.
pub struct MeteredAllocator;

// SAFETY: every call goes to `System` unchanged. The counter is a constant-initialized `Cell`
// with no destructor, so reaching it neither allocates nor panics.
unsafe impl GlobalAlloc for MeteredAllocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size().cast_signed().wrapping_add(BLOCK_OVERHEAD));
        // SAFETY: the caller keeps this method's contract, which is also `System`'s.
        unsafe { System.alloc(layout) }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        count(layout.size().cast_signed().wrapping_add(BLOCK_OVERHEAD));
        // SAFETY: the caller keeps this method's contract, which is also `System`'s.
        unsafe { System.alloc_zeroed(layout) }
    }

    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        count(size.cast_signed() - layout.size().cast_signed());
        // SAFETY: the caller keeps this method's contract, and `block` came from `System`.
        unsafe { System.realloc(block, layout, size) }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        count(-layout.size().cast_signed() - BLOCK_OVERHEAD);
        // SAFETY: the caller keeps this method's contract, and `block` came from `System`.
        unsafe { System.dealloc(block, layout) }
    }
}

/// Runs `work`, and adds to `bytes` what it allocated on this thread and did not free. That is
/// nothing unless the [`MeteredAllocator`] is installed.
pub fn heap_growth<T>(bytes: &mut isize, work: impl FnOnce() -> T) -> T {
    let before = BALANCE.get();
    let result = work();
    *bytes += BALANCE.get().wrapping_sub(before);
    result
}
