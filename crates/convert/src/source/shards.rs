//! The files that hold a checkpoint's weights. Each is fetched and opened when it is first needed,
//! or is staged: never here whole, but downloaded a few ranges at a time.
//!
//! They are read with `pread` and not mapped, so that a file that shrinks is an error, not SIGBUS.

use std::collections::BTreeMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use platform::lock;

use crate::origin::StageRequest;
use crate::{Error, Origin, RangedFile, Result, files};

/// An open file of weights.
pub(crate) struct Shard {
    pub path: PathBuf,
    size: u64,
    contents: Contents,
}

enum Contents {
    Whole(File),
    /// The ranges that are on this device now.
    Staged(Mutex<Vec<Arc<StagedRange>>>),
}

struct StagedRange {
    /// Where the bytes are in the shard.
    range: Range<u64>,
    bytes: StagedBytes,
}

enum StagedBytes {
    OnDisk { file: File, path: PathBuf },
    InMemory(Vec<u8>),
}

impl StagedRange {
    /// `offset` counts from the start of the shard.
    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        let within = offset - self.range.start;
        match &self.bytes {
            StagedBytes::OnDisk { file, path } => {
                file.read_exact_at(bytes, within).map_err(|error| Error::unreadable(path, error))
            }
            StagedBytes::InMemory(held) => {
                bytes.copy_from_slice(&held[within as usize..][..bytes.len()]);
                Ok(())
            }
        }
    }

    fn in_memory(&self) -> Result<Self> {
        let mut bytes = vec![0; (self.range.end - self.range.start) as usize];
        self.read_at(self.range.start, &mut bytes)?;
        Ok(Self { range: self.range.clone(), bytes: StagedBytes::InMemory(bytes) })
    }
}

impl Shard {
    pub fn open(path: PathBuf) -> Result<Self> {
        let file = files::open(&path)?;
        let size = file.metadata().map_err(|error| Error::unreadable(&path, error))?.len();
        Ok(Self { path, size, contents: Contents::Whole(file) })
    }

    /// `None` if the whole shard is on this device.
    fn staged_ranges(&self) -> Option<&Mutex<Vec<Arc<StagedRange>>>> {
        match &self.contents {
            Contents::Whole(_) => None,
            Contents::Staged(ranges) => Some(ranges),
        }
    }
}

impl RangedFile for Shard {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        match &self.contents {
            Contents::Whole(file) => file
                .read_exact_at(bytes, offset)
                .map_err(|error| Error::unreadable(&self.path, error)),
            Contents::Staged(ranges) => {
                let end = offset + bytes.len() as u64;
                let covers =
                    |own: &&Arc<StagedRange>| own.range.start <= offset && end <= own.range.end;
                let staged = lock(ranges).iter().find(covers).cloned();
                let why = "cannot be converted as it downloads, because a tensor is needed out of \
                           turn; download the file, and convert that";
                staged.ok_or_else(|| Error::checkpoint(&self.path, why))?.read_at(offset, bytes)
            }
        }
    }
}

pub(crate) struct Shards<'a> {
    pub origin: Origin<'a>,
    open: Mutex<BTreeMap<String, Arc<Shard>>>,
}

impl<'a> Shards<'a> {
    pub fn new(origin: Origin<'a>) -> Self {
        Self { origin, open: Mutex::default() }
    }

    /// Opens the shard if need be. That fetches it, unless it is staged.
    pub fn get(&self, name: &str) -> Result<Arc<Shard>> {
        if let Some(shard) = lock(&self.open).get(name) {
            return Ok(Arc::clone(shard));
        }
        let shard = Arc::new(match self.staged_size(name)? {
            Some(size) => {
                Shard { path: name.into(), size, contents: Contents::Staged(Mutex::default()) }
            }
            None => Shard::open(self.origin.fetch(name)?)?,
        });
        Ok(Arc::clone(lock(&self.open).entry(name.into()).or_insert(shard)))
    }

    /// Opens a shard to read a little of it, without downloading the rest.
    pub fn peek(&self, name: &str) -> Result<Box<dyn RangedFile + 'a>> {
        match self.origin.host.map(|host| host.stream(name)).transpose()?.flatten() {
            Some(remote) => Ok(remote),
            None => Ok(Box::new(Shard::open(self.origin.fetch(name)?)?)),
        }
    }

    /// Drops what has been read from the page cache. None of it is needed twice.
    pub fn evict(&self) {
        for shard in lock(&self.open).values() {
            if let Contents::Whole(file) = &shard.contents {
                platform::page_cache::evict(file, 0..shard.size);
            }
        }
    }

    /// Closes a shard that will not be read again, and lets the host delete it.
    pub fn release(&self, name: &str) -> Result<()> {
        lock(&self.open).remove(name);
        Ok(self.origin.host.map_or(Ok(()), |host| host.release(name))?)
    }

    /// The size of a shard that the host stages. This fetches nothing.
    pub fn staged_size(&self, name: &str) -> Result<Option<u64>> {
        Ok(self.origin.host.map_or(Ok(None), |host| host.staged_size(name))?)
    }

    /// Waits for the ranges that `request` needs now, and makes them readable.
    pub fn stage(&self, request: StageRequest) -> Result<()> {
        let Some(host) = self.origin.host else { return Ok(()) };
        for (range, path) in request.now.iter().zip(host.stage(request)?) {
            let file = File::open(&path).map_err(|error| Error::unreadable(&path, error))?;
            let bytes = StagedBytes::OnDisk { file, path };
            if let Some(ranges) = self.get(&range.shard)?.staged_ranges() {
                lock(ranges).push(Arc::new(StagedRange { range: range.start..range.end, bytes }));
            }
        }
        Ok(())
    }

    /// Closes the staged ranges. An open file would keep its disk space after it is deleted.
    pub fn unstage(&self) {
        for ranges in lock(&self.open).values().filter_map(|shard| shard.staged_ranges()) {
            lock(ranges).clear();
        }
    }

    /// Reads the staged ranges into memory, so that the host can delete their files.
    pub fn move_staged_to_memory(&self) -> Result<()> {
        for ranges in lock(&self.open).values().filter_map(|shard| shard.staged_ranges()) {
            for staged in lock(ranges).iter_mut() {
                *staged = Arc::new(staged.in_memory()?);
            }
        }
        Ok(())
    }
}
