//! Opens a checkpoint's files, with errors that say what is wrong with them.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use engine::format::MAX_TOKENIZER_BYTES;

use crate::{Error, Result};

/// How the stub starts that Git leaves in place of a large file when LFS is not installed.
pub(crate) const LFS_POINTER: &[u8; 23] = b"version https://git-lfs";
pub(crate) const IS_LFS_POINTER: &str = "is only a Git LFS pointer; run `git lfs pull`";

/// Opens a file of a checkpoint, refusing pipes and the stubs that Git leaves without LFS.
pub(crate) fn open(path: &Path) -> Result<File> {
    let unreadable = |error| Error::unreadable(path, error);
    if !path.metadata().map_err(unreadable)?.is_file() {
        return Err(Error::checkpoint(path, "is not a regular file"));
    }
    let (file, mut start) = (File::open(path).map_err(unreadable)?, [0; LFS_POINTER.len()]);
    if file.read_exact_at(&mut start, 0).is_ok() && start == *LFS_POINTER {
        return Err(Error::checkpoint(path, IS_LFS_POINTER));
    }
    Ok(file)
}

/// A whole file, which may be as large as a tokenizer.
pub(crate) fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    let (mut bytes, most) = (Vec::new(), MAX_TOKENIZER_BYTES);
    let mut file = open(path)?.take(most as u64 + 1);
    file.read_to_end(&mut bytes).map_err(|error| Error::unreadable(path, error))?;
    if bytes.len() > most {
        return Err(Error::checkpoint(path, format_args!("is over the limit of {most} bytes")));
    }
    Ok(bytes)
}

/// A file in UTF-8, or in UTF-16 with a BOM, without that BOM. `None` if it does not exist.
pub(crate) fn read_text(path: &Path) -> Result<Option<String>> {
    if path.metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
        return Ok(None);
    }
    let bytes = read_bytes(path)?;
    let not_text = || Error::checkpoint(path, "is not UTF-8; save it as that");
    Ok(Some(engine::text::decode(&bytes).ok_or_else(not_text)?.into_owned()))
}
