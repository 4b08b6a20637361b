//! Anonymous memory, cut into owned buffers that direct I/O can fill.

use std::io;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::sync::Arc;

use memmap2::{MmapMut, MmapRaw};

/// A mapping from which buffers are cut in order. It takes memory only as they are first written.
pub struct Arena {
    map: Arc<MmapRaw>,
    unused: Range<usize>,
}

impl Arena {
    /// The usual size of a huge page. An arena in multiples of it, and aligned to it, can be all
    /// huge pages, and then every read into it is one DMA segment.
    pub const HUGE_PAGE: usize = 2 << 20;

    /// Reserves `bytes`, starting at a multiple of `alignment`.
    pub fn new(bytes: usize, alignment: usize) -> io::Result<Self> {
        let length = bytes.checked_add(alignment).ok_or(io::ErrorKind::OutOfMemory)?;
        let map = MmapRaw::from(MmapMut::map_anon(length)?);
        #[cfg(any(target_os = "linux", target_os = "android"))]
        for advice in [rustix::mm::Advice::LinuxHugepage, rustix::mm::Advice::LinuxDontFork] {
            // SAFETY: both are hints about this mapping, and change none of its contents. Huge
            // pages spare the TLB. After a fork, a write would copy its page, past the ceiling.
            let _ = unsafe { rustix::mm::madvise(map.as_mut_ptr().cast(), length, advice) };
        }
        let start = map.as_ptr().addr().next_multiple_of(alignment) - map.as_ptr().addr();
        Ok(Self { map: Arc::new(map), unused: start..start + bytes })
    }

    /// The next `bytes`, zeroed. They keep the arena's alignment if all sizes are multiples of it.
    pub fn take(&mut self, bytes: usize) -> Buffer {
        assert!(bytes <= self.unused.len(), "the arena is exhausted");
        self.unused.start += bytes;
        // SAFETY: these bytes were within the unused part of the mapping, and have now left it.
        unsafe { Buffer::new(&self.map, self.unused.start - bytes, bytes) }
    }
}

/// Sole ownership of part of an [`Arena`] or a [`Shelf`](crate::Shelf). Moving it never moves its bytes.
pub struct Buffer {
    pub(crate) start: NonNull<u8>,
    bytes: usize,
    pub(crate) filled: Range<usize>,
    _map: Arc<MmapRaw>,
}

// SAFETY: a buffer is the only handle on its bytes, like a `Box<[u8]>`.
unsafe impl Send for Buffer {}
// SAFETY: as above; shared access only reads.
unsafe impl Sync for Buffer {}

impl Buffer {
    /// # Safety
    /// The `bytes` from `offset` must lie within `map`, and belong to no other buffer.
    pub(crate) unsafe fn new(map: &Arc<MmapRaw>, offset: usize, bytes: usize) -> Self {
        let start = NonNull::new(map.as_mut_ptr().wrapping_add(offset));
        let start = start.expect("a mapping is not at address zero");
        Self { start, bytes, filled: 0..0, _map: Arc::clone(map) }
    }

    /// The bytes that the last read asked for, without the margins that aligned it.
    pub fn filled(&self) -> &[u8] {
        &self[self.filled.clone()]
    }

    /// Leaves the buffer as a read of `bytes` would.
    pub fn fill_with_copy(&mut self, bytes: &[u8]) {
        self[..bytes.len()].copy_from_slice(bytes);
        self.filled = 0..bytes.len();
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        // SAFETY: by `new`, no other buffer has these bytes, and `_map` keeps them mapped.
        unsafe { std::slice::from_raw_parts(self.start.as_ptr(), self.bytes) }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and `self` is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start.as_ptr(), self.bytes) }
    }
}
