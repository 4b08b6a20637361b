//! What can go wrong in planning.

/// The planner's result.
pub type Result<T> = std::result::Result<T, Error>;

/// The planner's error.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A plan or a device profile is damaged, or does not suit the request.
    #[error("{0}")]
    Unusable(String),

    /// The model cannot be read, or does not fit.
    #[error(transparent)]
    Engine(#[from] engine::Error),
}

/// Refuses with `complaint` unless `sound`.
pub(crate) fn require(sound: bool, complaint: impl Into<String>) -> Result<()> {
    if sound { Ok(()) } else { Err(Error::Unusable(complaint.into())) }
}
