//! The prompt cache's folder, which has one file for each piece of a state. Every call here blocks.
//!
//! A file is named by its key. It holds that key, the piece's cells, and the CRC-32 of both.

use std::fs::{self, DirBuilder, File, OpenOptions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

/// A SHA-256 of everything that made a piece.
pub(super) type Key = [u8; 32];

/// What a piece's file is called, and how large it must be.
#[derive(Clone, Copy)]
pub(super) struct Entry {
    pub key: Key,
    pub file_bytes: u64,
}

const EXTENSION: &str = "kv";
/// The permission bits of the group and of others.
const NOT_THE_OWNER: u32 = 0o077;

#[derive(Clone)]
pub(super) struct PieceFiles {
    pub folder: PathBuf,

    /// A random number, which tells these unfinished files from those of other models and processes.
    pub writer: u64,
}

impl PieceFiles {
    pub fn create_folder(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.folder)
    }

    /// `None` unless the piece has a file that could be one of ours.
    pub fn open(&self, Entry { key, file_bytes }: &Entry) -> Option<File> {
        let path = self.path(key);
        let found = fs::symlink_metadata(&path).ok()?;
        let is_private = found.is_file() && found.mode() & NOT_THE_OWNER == 0;
        (is_private && found.len() == *file_bytes).then(|| File::open(path).ok())?
    }

    /// Sets the time by which a piece's file is evicted. Returns whether there is such a file.
    pub fn touch(&self, entry: &Entry, used: SystemTime) -> bool {
        self.open(entry).inspect(|file| drop(file.set_modified(used))).is_some()
    }

    /// Deletes a piece's file. It fails if another process has deleted the file first.
    pub fn remove(&self, key: &Key) -> io::Result<()> {
        fs::remove_file(self.path(key))
    }

    /// Starts a piece's file, under another name until [`Self::publish`].
    pub fn create(&self, key: &Key) -> io::Result<File> {
        self.create_folder()?;
        drop(self.abandon(key));
        let file = OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(self.unfinished_path(key))?;
        if file.metadata()?.mode() & NOT_THE_OWNER != 0 {
            return Err(io::Error::other("its file system cannot keep a file from other users"));
        }
        Ok(file)
    }

    pub fn publish(&self, key: &Key) -> io::Result<()> {
        match fs::rename(self.unfinished_path(key), self.path(key)) {
            // The user, or another process that was making room, has removed it meanwhile.
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome,
        }
    }

    /// Deletes the file that [`Self::create`] started. It fails if there is none.
    pub fn abandon(&self, key: &Key) -> io::Result<()> {
        fs::remove_file(self.unfinished_path(key))
    }

    /// Removes the pieces that were used longest ago, of any model, until the rest take at most
    /// `most_bytes`. It spares `kept`, and every file that is not a piece's.
    pub fn trim(&self, most_bytes: u64, kept: &[Entry]) -> io::Result<()> {
        let kept: Vec<_> = kept.iter().map(|entry| self.path(&entry.key)).collect();
        let pieces = fs::read_dir(&self.folder)?.flatten().filter(|entry| is_piece(&entry.path()));
        let mut pieces =
            Vec::from_iter(pieces.filter_map(|e| Some((e.metadata().ok()?, e.path()))));
        pieces.sort_unstable_by_key(|(found, _)| found.modified().ok());
        let mut total: u64 = pieces.iter().map(|(found, _)| found.len()).sum();
        for (found, path) in pieces.iter().filter(|(_, path)| !kept.contains(path)) {
            if total <= most_bytes {
                break;
            }
            match fs::remove_file(path) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => total -= found.len(),
            }
        }
        Ok(())
    }

    fn path(&self, key: &Key) -> PathBuf {
        let name = String::from_iter(key.map(|byte| format!("{byte:02x}")));
        self.folder.join(name).with_extension(EXTENSION)
    }

    fn unfinished_path(&self, key: &Key) -> PathBuf {
        self.path(key).with_extension(format!("{}.{EXTENSION}", self.writer))
    }
}

/// Whether `path` is named as a piece's file is, finished or not.
fn is_piece(path: &Path) -> bool {
    let name = path.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    let key = name.split('.').next().unwrap_or_default();
    let is_key = key.len() == 2 * size_of::<Key>() && key.bytes().all(|c| c.is_ascii_hexdigit());
    is_key && path.extension().is_some_and(|extension| extension == EXTENSION)
}
