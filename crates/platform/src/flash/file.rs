//! Opening a file for direct I/O, after checking that direct I/O really works on it.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use rustix::fs::OFlags;

use super::{Span, Transfer};
use crate::{Arena, page_cache};

const MAX_ALIGNMENT: usize = 64 << 10;

/// An open file, and the way in which it has to be read.
pub struct FlashFile {
    pub(super) file: File,
    direct: bool,
    alignment: usize,
}

impl FlashFile {
    /// Opens `path` for direct reads if they pass a check, else for buffered ones.
    pub fn open(path: &Path) -> io::Result<Self> {
        let mut this = Self::open_buffered(path)?;
        if let Some(alignment) = this.enable_direct()? {
            let direct = this.bypasses_cache(alignment)?;
            // Buffered reads are dropped from the cache in whole pages.
            let alignment = if direct { alignment } else { alignment.max(this.alignment) };
            (this.direct, this.alignment) = (direct, alignment);
        }
        Ok(this)
    }

    /// Whether reads that are meant to be direct really are. tmpfs accepts them and has only RAM,
    /// and f2fs quietly buffers those of an encrypted file.
    fn bypasses_cache(&self, alignment: usize) -> io::Result<bool> {
        let (file, length) = (&self.file, self.metadata()?.len());
        if page_cache::is_only_in_ram(file) {
            return Ok(false);
        }
        let mut buffer = Arena::new(alignment, alignment)?.take(alignment);
        // Another process may be reading or writing some page, so one that stays out is enough.
        for quarter in [2, 3, 1] {
            let offset = (length / 4 * quarter).next_multiple_of(alignment as u64);
            page_cache::evict(file, 0..length);
            file.read_at(&mut buffer, offset)?;
            if page_cache::holds(file, offset) != Some(true) {
                return Ok(true);
            }
            if quarter == 2 {
                // Pages that are still to be written cannot be dropped.
                let _ = file.sync_data();
            }
        }
        page_cache::evict(file, 0..length);
        Ok(false)
    }

    /// Opens `path` for reads that go through the page cache, and drop their pages from it.
    pub fn open_buffered(path: &Path) -> io::Result<Self> {
        // Opening a pipe would otherwise wait for a writer.
        let without_blocking = OFlags::NONBLOCK.bits().cast_signed();
        let file = File::options().read(true).custom_flags(without_blocking).open(path)?;
        if !file.metadata()?.is_file() {
            return Err(io::Error::other("it is not a regular file"));
        }
        rustix::fs::fcntl_setfl(&file, OFlags::empty())?;
        page_cache::disable_read_ahead(&file);
        Ok(Self { file, direct: false, alignment: rustix::param::page_size() })
    }

    #[cfg(any(target_os = "linux", target_os = "android"))]
    fn enable_direct(&self) -> io::Result<Option<usize>> {
        let file = &self.file;
        let mut head = vec![0; file.metadata()?.len().min(2 * MAX_ALIGNMENT as u64) as usize];
        file.read_exact_at(&mut head, 0)?;
        page_cache::evict(file, 0..2 * MAX_ALIGNMENT as u64);
        if rustix::fs::fcntl_setfl(file, OFlags::DIRECT).is_err() {
            return Ok(None);
        }
        // Some file systems quietly buffer a direct read that is smaller than their block.
        let block = rustix::fs::fstatvfs(file).map_or(0, |stats| stats.f_frsize as usize);
        let alignment = direct_alignment(&head, block, |to, offset| file.read_at(to, offset))?;
        if alignment.is_none() {
            rustix::fs::fcntl_setfl(file, OFlags::empty())?;
        }
        Ok(alignment)
    }

    /// macOS has no `O_DIRECT`, but can be told not to cache a file's aligned reads.
    #[cfg(target_os = "macos")]
    fn enable_direct(&self) -> io::Result<Option<usize>> {
        Ok(rustix::fs::fcntl_nocache(&self.file, true).ok().map(|()| rustix::param::page_size()))
    }

    #[cfg(not(any(target_os = "linux", target_os = "android", target_os = "macos")))]
    fn enable_direct(&self) -> io::Result<Option<usize>> {
        Ok(None)
    }

    /// Whether reads bypass the page cache.
    pub fn is_direct(&self) -> bool {
        self.direct
    }

    /// What buffers must be aligned to.
    pub fn alignment(&self) -> usize {
        self.alignment
    }

    /// The size of the smallest buffer that `span` can be read into.
    pub fn buffer_bytes(&self, span: Span) -> usize {
        span.buffer_bytes(self.alignment)
    }

    /// The file's size and times, as they are now.
    pub fn metadata(&self) -> io::Result<Metadata> {
        self.file.metadata()
    }

    pub(super) fn pread(&self, transfer: &mut Transfer) -> io::Result<usize> {
        let offset = transfer.offset();
        let result = self.file.read_at(transfer.destination(), offset);
        self.forget(transfer);
        result
    }

    /// Drops what a buffered `transfer` has left in the page cache.
    pub(super) fn forget(&self, transfer: &Transfer) {
        if !self.direct {
            let offset = transfer.offset();
            page_cache::evict(&self.file, offset..offset + transfer.part.len() as u64);
        }
    }
}

/// The smallest alignment at which `read` returns what a buffered read of the file's `head` did.
///
/// Opening with `O_DIRECT` proves nothing: reads may then fail with `EINVAL`, or, on FUSE, report
/// success and leave the buffer untouched. So the buffer is first marked with the wrong bytes.
#[cfg_attr(not(any(target_os = "linux", target_os = "android")), allow(dead_code))]
fn direct_alignment(
    head: &[u8],
    block: usize,
    read: impl Fn(&mut [u8], u64) -> io::Result<usize>,
) -> io::Result<Option<usize>> {
    let mut buffer = Arena::new(2 * MAX_ALIGNMENT, MAX_ALIGNMENT)?.take(2 * MAX_ALIGNMENT);
    let smallest = block.clamp(512, MAX_ALIGNMENT).next_power_of_two();
    let mut alignments = (smallest.ilog2()..=MAX_ALIGNMENT.ilog2()).map(|power| 1usize << power);
    Ok(alignments.find(|&alignment| {
        // The offset, the length and the address are each aligned to no more than is on trial.
        let offset = if head.len() > alignment { alignment } else { 0 };
        let expected = &head[offset..head.len().min(offset + alignment)];
        let marked = &mut buffer[offset..offset + alignment];
        marked.iter_mut().zip(expected).for_each(|(byte, expected)| *byte = !expected);
        read(marked, offset as u64).is_ok_and(|bytes| marked.get(..bytes) == Some(expected))
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[cfg(target_os = "linux")]
    #[test]
    fn reads_that_fill_the_cache_are_not_taken_for_direct() {
        for folder in [std::env::current_dir().unwrap(), "/dev/shm".into()] {
            let temporary = tempfile::NamedTempFile::new_in(&folder).unwrap();
            std::fs::write(&temporary, vec![1; 1 << 20]).unwrap();
            // This file never gets `O_DIRECT`, as if its file system had ignored the flag.
            let buffered = FlashFile::open_buffered(temporary.path()).unwrap();
            assert!(!buffered.bypasses_cache(4096).unwrap(), "{folder:?}");
        }
    }

    #[test]
    fn direct_reads_must_prove_themselves() {
        let head = vec![0u8; 2 * MAX_ALIGNMENT];
        let needing = |alignment: u64| {
            move |to: &mut [u8], offset: u64| {
                if !offset.is_multiple_of(alignment) {
                    return Err(io::ErrorKind::InvalidInput.into());
                }
                to.fill(0);
                Ok(to.len())
            }
        };
        assert_eq!(direct_alignment(&head, 4096, needing(512)).unwrap(), Some(4096));
        assert_eq!(direct_alignment(&head, 4096, needing(16384)).unwrap(), Some(16384));
        assert_eq!(direct_alignment(&head, 4096, needing(1 << 20)).unwrap(), None);
        let leaves_the_buffer_untouched = |to: &mut [u8], _| Ok(to.len());
        assert_eq!(direct_alignment(&head, 4096, leaves_the_buffer_untouched).unwrap(), None);
    }
}
