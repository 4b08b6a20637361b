//! The file being written. It takes its real name only once it is whole and on the disk.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use engine::Interrupt;
use engine::format::{Extent, Header, MAX_HEADER_BYTES, Preamble, SECTION_ALIGNMENT};
use rustix::fs::{FlockOperation, flock};
use rustix::io::Errno;

use crate::journal::{Entry, Journal, State};
use crate::pieces::ranges;
use crate::sections::Storage;
use crate::{Error, Result};

/// Dirty pages count against a memory limit and cannot be dropped, so few are left to pile up.
const SYNC_BYTES: u64 = 16 << 20;
/// What is read at a time when a partial file is checked.
const CHECK_BYTES: usize = 1 << 20;

pub(crate) struct Output {
    path: PathBuf,
    /// `None` once renamed.
    partial: Option<PathBuf>,
    file: File,
    journal: Journal,
    length: u64,
    synced: u64,
    /// The start and the checksum of the open section.
    section: (u64, crc32fast::Hasher),
}

impl Output {
    /// Takes the lock on `path`'s partial file, waiting for any other conversion that holds it.
    ///
    /// The lock dies with its process. `key` tells whether what that left can be used.
    pub fn create(path: &Path, key: String, waiting: &mut Interrupt) -> Result<Self> {
        let failed = |source| Error::Write { path: path.into(), source };
        if path.is_dir() {
            return Err(failed(io::ErrorKind::IsADirectory.into()));
        }
        let partial = path.with_added_extension("partial");
        let file = loop {
            match try_lock(&partial).map_err(failed)? {
                Some(file) => break file,
                None => waiting()?,
            }
            std::thread::sleep(Duration::from_millis(100));
        };
        let (journal, path, partial) = (Journal::beside(path, key), path.into(), Some(partial));
        Ok(Self { path, partial, file, journal, length: 0, synced: 0, section: Default::default() })
    }

    /// Where the same conversion last stopped, if the file is as long as it was then.
    pub fn saved(&self) -> Result<Option<Entry>> {
        let written = self.file.metadata().map_err(|error| self.failed(error))?.len();
        Ok(self.journal.read().filter(|entry| entry.length <= written))
    }

    /// Whether every section that `header` lists can be read, and has its checksum.
    pub fn is_intact(&self, header: &Header, poll: &mut Interrupt) -> Result<bool> {
        let (mut buffer, mut checked) = (vec![0; CHECK_BYTES], 0);
        for Extent { offset, bytes, crc } in header.sections() {
            let mut hasher = crc32fast::Hasher::new();
            for piece in ranges(bytes, CHECK_BYTES) {
                let (start, contents) = (offset + piece.start as u64, &mut buffer[..piece.len()]);
                if self.file.read_exact_at(contents, start).is_err() {
                    return Ok(false);
                }
                hasher.update(contents);
                if start >= checked + SYNC_BYTES {
                    platform::page_cache::evict(&self.file, checked..start);
                    checked = start;
                    poll()?;
                }
            }
            if hasher.finalize() != crc {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Drops all that was written after `entry` was saved, or everything if there is none.
    pub fn continue_from(&mut self, entry: Option<&Entry>) -> Result<()> {
        if entry.is_none() {
            self.journal.remove();
        }
        let kept = entry.map_or(0, |entry| entry.length);
        self.file.set_len(kept).map_err(|error| self.failed(error))?;
        (self.length, self.synced) = (kept.max(SECTION_ALIGNMENT), kept);
        self.section.0 = self.length;
        Ok(())
    }

    /// Makes this a place to resume from. No section may be open.
    pub fn save(&mut self, state: &State, residual: &[f32]) -> Result<()> {
        self.file.set_len(self.length).map_err(|error| self.failed(error))?;
        self.sync()?;
        self.journal.write(self.length, state, residual).map_err(|error| self.failed(error))
    }

    fn section(&mut self, bytes: &[u8]) -> Result<Extent> {
        self.append(bytes)?;
        Ok(self.close_section())
    }

    pub fn finish(&mut self, header: &Header) -> Result<()> {
        header.validate(self.length).map_err(Error::Unsupported)?;
        let json = serde_json::to_vec(header).map_err(|error| self.failed(error.into()))?;
        if json.len() > MAX_HEADER_BYTES {
            return Err(Error::Unsupported("it has more clusters than a header can list".into()));
        }
        let preamble = Preamble::encode(self.section(&json)?);
        self.file.write_all_at(&preamble, 0).map_err(|error| self.failed(error))?;
        self.sync()?;
        let partial = self.partial.as_ref().expect("it is finished only once");
        self.journal.remove();
        fs::rename(partial, &self.path).map_err(|error| self.failed(error))?;
        self.partial = None;
        Ok(())
    }

    fn sync(&mut self) -> Result<()> {
        self.file.sync_data().map_err(|error| self.failed(error))?;
        platform::page_cache::evict(&self.file, 0..self.length);
        self.synced = self.length;
        Ok(())
    }

    fn failed(&self, source: io::Error) -> Error {
        Error::Write { path: self.path.clone(), source }
    }
}

impl Storage for Output {
    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all_at(bytes, self.length).map_err(|error| self.failed(error))?;
        self.section.1.update(bytes);
        self.length += bytes.len() as u64;
        if self.length - self.synced > SYNC_BYTES { self.sync() } else { Ok(()) }
    }

    fn close_section(&mut self) -> Extent {
        let next = self.length.next_multiple_of(SECTION_ALIGNMENT);
        let (offset, hasher) = std::mem::replace(&mut self.section, (next, Default::default()));
        let bytes = (std::mem::replace(&mut self.length, next) - offset) as usize;
        Extent { offset, bytes, crc: hasher.finalize() }
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        if let Some(partial) = self.partial.as_ref().filter(|_| !self.journal.exists()) {
            self.journal.remove();
            let _ = fs::remove_file(partial);
        }
    }
}

/// Opens and locks the file at `path`. `None` if another process has it.
fn try_lock(path: &Path) -> io::Result<Option<File>> {
    let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
    // `File::try_lock` always fails on Android.
    match flock(&file, FlockOperation::NonBlockingLockExclusive) {
        Err(Errno::WOULDBLOCK | Errno::INTR) => return Ok(None),
        // Android's shared storage has no locks. Should two conversions collide there, the
        // checksums refuse the result.
        Ok(()) | Err(Errno::NOSYS | Errno::NOLCK | Errno::OPNOTSUPP) => {}
        Err(error) => return Err(error.into()),
    }
    // The last holder may have renamed or removed it between the open and the lock.
    let inode = file.metadata()?.ino();
    Ok(path.metadata().is_ok_and(|named| named.ino() == inode).then_some(file))
}
