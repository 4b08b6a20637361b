//! Keeping file contents out of the page cache, where they would count against a memory limit.

use std::fs::File;
use std::ops::Range;

use memmap2::{MmapOptions, MmapRaw};

/// Drops the clean cached pages in `range`. It is a hint, and failure is harmless.
pub fn evict(file: &File, range: Range<u64>) {
    let Some(length) = std::num::NonZeroU64::new(range.end - range.start) else { return };
    #[cfg(any(target_os = "linux", target_os = "android"))]
    let _ = rustix::fs::fadvise(file, range.start, Some(length), rustix::fs::Advice::DontNeed);
    #[cfg(not(any(target_os = "linux", target_os = "android")))]
    {
        let margin = range.start % rustix::param::page_size() as u64;
        if let Some(map) = map(file, range.start - margin, (length.get() + margin) as usize) {
            // SAFETY: the range is that of a live mapping, which nothing reads or writes.
            unsafe { libc::msync(map.as_mut_ptr().cast(), map.len(), libc::MS_INVALIDATE) };
        }
    }
}

/// Turns read-ahead off, so that a buffered read caches only the pages that it asked for.
pub(crate) fn disable_read_ahead(file: &File) {
    #[cfg(any(target_os = "linux", target_os = "android"))]
    let _ = rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::Random);
    #[cfg(not(any(target_os = "linux", target_os = "android")))]
    let _ = file;
}

/// Whether the page at `offset` is in RAM. `None` if the system will not say.
pub(crate) fn holds(file: &File, offset: u64) -> Option<bool> {
    let page = rustix::param::page_size();
    let is_resident = |offset: u64| {
        let (map, mut flags) = (map(file, offset - offset % page as u64, page)?, [0u8]);
        // SAFETY: the mapping is live and one page long, and `flags` has a byte for that page.
        let status =
            unsafe { libc::mincore(map.as_mut_ptr().cast(), page, flags.as_mut_ptr().cast()) };
        (status == 0).then_some(flags[0] & 1 == 1)
    };
    // Of a file that this user may not write, Linux says that every page is cached, even one
    // that lies far beyond its end.
    let beyond = file.metadata().ok()?.len() + (1 << 30);
    if is_resident(beyond)? { None } else { is_resident(offset) }
}

fn map(file: &File, offset: u64, bytes: usize) -> Option<MmapRaw> {
    MmapOptions::new().offset(offset).len(bytes).map_raw_read_only(file).ok()
}

/// Whether `file` is on a file system that has no storage but RAM.
pub(crate) fn is_only_in_ram(file: &File) -> bool {
    const TMPFS: u32 = 0x0102_1994;
    const RAMFS: u32 = 0x8584_58f6;
    cfg!(any(target_os = "linux", target_os = "android"))
        && rustix::fs::fstatfs(file).is_ok_and(|own| matches!(own.f_type as u32, TMPFS | RAMFS))
}
