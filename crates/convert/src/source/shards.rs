//! The files that hold a checkpoint's weights. Each is fetched and opened when it is first needed.
//!
//! They are read with `pread` and not mapped, so that a file that shrinks is an error, not SIGBUS.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use platform::lock;

use crate::{Error, Origin, RangedFile, Result, files};

/// An open file of weights on this device.
pub(crate) struct Shard {
    pub path: PathBuf,
    file: File,
    size: u64,
}

impl Shard {
    pub fn open(path: PathBuf) -> Result<Self> {
        let file = files::open(&path)?;
        let size = file.metadata().map_err(|error| Error::unreadable(&path, error))?.len();
        Ok(Self { path, file, size })
    }
}

impl RangedFile for Shard {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        self.file.read_exact_at(bytes, offset).map_err(|error| Error::unreadable(&self.path, error))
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

    /// Fetches and opens the shard if need be.
    pub fn get(&self, name: &str) -> Result<Arc<Shard>> {
        if let Some(shard) = lock(&self.open).get(name) {
            return Ok(Arc::clone(shard));
        }
        let shard = Arc::new(Shard::open(self.origin.fetch(name)?)?);
        lock(&self.open).insert(name.into(), Arc::clone(&shard));
        Ok(shard)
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
            platform::page_cache::evict(&shard.file, 0..shard.size);
        }
    }

    /// Closes a shard that will not be read again, and lets the host delete it.
    pub fn release(&self, name: &str) -> Result<()> {
        lock(&self.open).remove(name);
        Ok(self.origin.host.map_or(Ok(()), |host| host.release(name))?)
    }
}
