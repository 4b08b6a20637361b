//! Why a conversion can fail.

use std::fmt::Display;
use std::path::{Path, PathBuf};

/// The converter's result.
pub type Result<T> = std::result::Result<T, Error>;

/// The converter's error.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error("{} {why}", .path.display())]
    Checkpoint { path: PathBuf, why: String },

    #[error("this model is not supported: {0}")]
    Unsupported(String),

    #[error(
        "cannot write {}: {source}; check that the folder is writable and its disk has room",
        .path.display()
    )]
    Write { path: PathBuf, source: std::io::Error },

    #[error(
        "{} does not have the SHA-256 that the hub gives for it; check any proxy, and try again",
        .path.display()
    )]
    WrongHash { path: PathBuf },

    #[error(transparent)]
    Engine(#[from] engine::Error),
}

impl Error {
    /// `why` continues a sentence that starts with the path.
    pub(crate) fn checkpoint(path: &Path, why: impl Display) -> Self {
        Self::Checkpoint { path: path.into(), why: why.to_string() }
    }

    pub(crate) fn unreadable(path: &Path, error: std::io::Error) -> Self {
        match error.kind() {
            std::io::ErrorKind::NotFound => Self::checkpoint(path, "is missing; download it"),
            _ => Self::checkpoint(path, format_args!("cannot be read: {error}")),
        }
    }
}
