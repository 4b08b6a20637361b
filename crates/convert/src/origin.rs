//! Where a checkpoint comes from: a folder or a GGUF file, here or still to be downloaded.

use std::path::{Path, PathBuf};

use crate::{Error, Result};

/// What the converter leaves to its caller.
pub trait Host: Sync {
    /// Called before any weight is read, with the bytes that are yet to be written.
    fn reserve(&self, file_bytes: u64) -> engine::Result<()>;
    /// Called before a tokenizer is read or built, with the memory that this will take.
    fn reserve_memory(&self, bytes: u64) -> engine::Result<()>;
    /// Tells the user of something in the checkpoint that the converted model will not follow.
    fn notify(&self, notice: &str) -> engine::Result<()>;
    /// Where a shard is, once it has been downloaded.
    fn fetch(&self, shard: &str) -> engine::Result<PathBuf>;
    /// Opens a shard without downloading all of it. `None` if the shard is on this device.
    fn stream(&self, shard: &str) -> engine::Result<Option<Box<dyn RangedFile + '_>>>;
    /// The size of a shard that comes through [`Host::stage`], and is never here whole. `None` if
    /// the shard comes through [`Host::fetch`].
    fn staged_size(&self, shard: &str) -> engine::Result<Option<u64>>;
    /// Waits for the ranges that are needed now, and gives the file that holds each. The files of
    /// ranges that `request` does not name are deleted.
    fn stage(&self, request: StageRequest) -> engine::Result<Vec<PathBuf>>;
    /// Deletes all staged ranges. False if a shard turns out not to have its published hash.
    fn finish_staging(&self) -> engine::Result<bool>;
    /// Says that a shard will not be read again, even by a conversion that resumes.
    fn release(&self, shard: &str) -> engine::Result<()>;
    /// The values of all the entries in the codebook of the GGUF type with this `name`, in order.
    fn codebook(&self, name: &str) -> engine::Result<Vec<i8>>;
    /// Looks up a GGUF type that the converter cannot dequantize itself. It fails if the host
    /// cannot either, naming `tensor`.
    fn encoding(&self, gguf_type: u32, tensor: &str) -> engine::Result<HostEncoding>;
    /// Widens whole blocks of a type that [`Host::encoding`] has accepted.
    fn dequantize(&self, gguf_type: u32, blocks: &[u8], values: &mut [f32]) -> engine::Result<()>;
}

/// The bytes of a shard from `start` up to `end`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ShardRange {
    /// The shard's file name.
    pub shard: String,
    /// The offset of the first byte.
    pub start: u64,
    /// The offset after the last byte.
    pub end: u64,
}

/// What a conversion will read of the shards that are staged.
#[derive(Clone, Copy)]
pub struct StageRequest<'a> {
    /// The ranges to wait for.
    pub now: &'a [ShardRange],
    /// The ranges to download in the background.
    pub next: &'a [ShardRange],
    /// All that will be needed after `now`, including `next`. It tells how far the download is.
    pub later_bytes: u64,
}

/// A file of which any part can be read, such as one on a web server.
pub trait RangedFile {
    /// The file's size in bytes.
    fn size(&self) -> u64;
    /// Fills `bytes` from `offset`. The range lies within the file.
    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> Result<()>;
}

/// A GGUF type that the host dequantizes, such as NVFP4, because no layout holds it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostEncoding {
    /// The number that stands for the type in a GGUF file.
    pub gguf_type: u32,
    /// What to call the type in a message.
    pub name: String,
    /// The weights in one block.
    pub block_weights: usize,
    /// The size of one block.
    pub block_bytes: usize,
}

/// A checkpoint.
#[derive(Clone, Copy)]
pub struct Origin<'a> {
    /// The checkpoint's folder, or the GGUF file that the user named.
    pub path: &'a Path,
    /// The file names of all of a GGUF file's parts, in order. Empty for a folder.
    pub gguf_parts: &'a [String],
    /// Changes whenever the checkpoint does. A folder may leave this to the times of its files.
    pub version: Option<&'a str>,
    /// Whether shards are fetched only as they are needed, and released afterwards.
    pub drops_shards: bool,
    /// Without a host, the shards are in the folder, or beside the GGUF file.
    pub host: Option<&'a dyn Host>,
}

impl<'a> Origin<'a> {
    /// A folder that has all of its files.
    pub fn folder(path: &'a Path) -> Self {
        Self { path, gguf_parts: &[], version: None, drops_shards: false, host: None }
    }

    pub(crate) fn is_gguf(&self) -> bool {
        !self.gguf_parts.is_empty()
    }

    /// Where a small file such as `config.json` is. A GGUF file has its settings inside itself.
    pub(crate) fn file(&self, name: &str) -> PathBuf {
        if self.is_gguf() { self.path.into() } else { self.path.join(name) }
    }

    pub(crate) fn has_file(&self, name: &str) -> bool {
        !self.is_gguf() && self.file(name).exists()
    }

    /// The contents of a small file. `None` if the checkpoint has no such file.
    pub(crate) fn text(&self, name: &str) -> Result<Option<String>> {
        if self.is_gguf() { Ok(None) } else { crate::files::read_text(&self.file(name)) }
    }

    pub(crate) fn notify(&self, notice: &str) -> Result<()> {
        Ok(self.host.map_or(Ok(()), |host| host.notify(notice))?)
    }

    pub(crate) fn reserve_memory(&self, bytes: usize) -> Result<()> {
        Ok(self.host.map_or(Ok(()), |host| host.reserve_memory(bytes as u64))?)
    }

    pub(crate) fn fetch(&self, shard: &str) -> Result<PathBuf> {
        match self.host {
            Some(host) => host.fetch(shard).map_err(Error::from),
            None if self.is_gguf() => Ok(self.path.with_file_name(shard)),
            None => Ok(self.path.join(shard)),
        }
    }
}
