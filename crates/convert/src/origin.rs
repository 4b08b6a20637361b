//! Where a checkpoint comes from: a folder, a download in progress, or a file of another format.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use crate::checkpoint::Stored;
use crate::settings::read_text;
use crate::{Error, Result, TokenList};

/// What the converter leaves to its caller.
pub trait Host: Sync {
    /// Called before any weight is read, with the bytes that are yet to be written, and the size of
    /// all the weights as they come.
    fn reserve(&self, file_bytes: u64, source_bytes: u64) -> engine::Result<()>;
    /// Called before a tokenizer is read or built, with the memory that this will take.
    fn reserve_memory(&self, bytes: u64) -> engine::Result<()>;
    /// Hands over the tokens of the file that a [`Listing`] describes. They are large, so the host
    /// does not keep them. `None` for a folder.
    fn take_token_list(&self) -> engine::Result<Option<TokenList>>;
    /// Tells the user of something in the checkpoint that the converted model will not follow.
    fn notify(&self, notice: &str) -> engine::Result<()>;
    /// Where a shard is, once it has been downloaded.
    fn fetch(&self, shard: &str) -> engine::Result<PathBuf>;
    /// Says that a shard will not be read again, even by a conversion that resumes.
    fn release(&self, shard: &str) -> engine::Result<()>;
    /// Widens whole blocks of a `kind` that a [`Listing`] names.
    fn dequantize(&self, kind: &str, blocks: &[u8], values: &mut [f32]) -> engine::Result<()>;
}

/// A file of another format, described as the checkpoint that it stands for.
#[derive(Deserialize)]
pub struct Listing {
    /// The small files, such as `config.json`.
    files: BTreeMap<String, String>,
    pub(crate) tensors: BTreeMap<String, Stored>,
}

/// A checkpoint.
#[derive(Clone, Copy)]
pub struct Origin<'a> {
    /// Its folder, or the file that `listing` describes.
    pub path: &'a Path,
    /// `None` for a folder.
    pub listing: Option<&'a Listing>,
    /// Changes whenever it does. Without this, the times of its files tell.
    pub version: Option<&'a str>,
    /// Whether shards are fetched only as they are needed, and released afterwards.
    pub streamed: bool,
    /// Without one, the shards are in the folder.
    pub host: Option<&'a dyn Host>,
}

impl<'a> Origin<'a> {
    /// A folder that has all of its files.
    pub fn folder(path: &'a Path) -> Self {
        Self { path, listing: None, version: None, streamed: false, host: None }
    }

    /// What to call one of its small files in a message.
    pub(crate) fn file(&self, name: &str) -> PathBuf {
        if self.listing.is_some() { self.path.into() } else { self.path.join(name) }
    }

    pub(crate) fn has_file(&self, name: &str) -> bool {
        self.listing.map_or_else(|| self.file(name).exists(), |own| own.files.contains_key(name))
    }

    /// `None` if it has no such file.
    pub(crate) fn text(&self, name: &str) -> Result<Option<String>> {
        match self.listing {
            Some(listing) => Ok(listing.files.get(name).cloned()),
            None => read_text(&self.file(name)),
        }
    }

    pub(crate) fn notify(&self, notice: &str) -> Result<()> {
        Ok(self.host.map_or(Ok(()), |host| host.notify(notice))?)
    }

    pub(crate) fn fetch(&self, shard: &str) -> Result<PathBuf> {
        self.host.map_or(Ok(self.path.join(shard)), |host| host.fetch(shard).map_err(Error::from))
    }
}
