//! Keeping file contents out of the page cache, where they would count against a memory limit.

use std::fs::File;
use std::ops::Range;

/// Drops the clean cached pages in `range`. It is a hint, and failure is harmless.
pub fn evict(file: &File, range: Range<u64>) {
    #[cfg(any(target_os = "linux", target_os = "android"))]
    if let Some(length) = std::num::NonZeroU64::new(range.end - range.start) {
        let _ = rustix::fs::fadvise(file, range.start, Some(length), rustix::fs::Advice::DontNeed);
    }
    #[cfg(not(any(target_os = "linux", target_os = "android")))]
    let _ = (file, range);
}

/// Turns read-ahead off, so that a buffered read caches only the pages that it asked for.
pub(crate) fn disable_read_ahead(file: &File) {
    #[cfg(any(target_os = "linux", target_os = "android"))]
    let _ = rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::Random);
    #[cfg(not(any(target_os = "linux", target_os = "android")))]
    let _ = file;
}
