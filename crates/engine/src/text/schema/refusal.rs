//! The error for a schema that cannot be enforced.

use std::fmt::Display;

use crate::error::Error;

/// Keeps only the start of `why`, because llguidance's errors can quote a whole grammar.
/// The text lacks its subject, which [`about`] adds.
pub(super) fn refusal(why: impl Display) -> Error {
    let why = why.to_string();
    let first = why.lines().next().unwrap_or_default();
    let brief = &first[..first.floor_char_boundary(300)];
    Error::Argument(format!("cannot be enforced: {brief}; simplify it"))
}

/// Completes a [`refusal`] with the name of the option that it is about.
pub(super) fn about(option: &str) -> impl Fn(Error) -> Error {
    move |error| match error {
        Error::Argument(complaint) => Error::Argument(format!("`{option}` {complaint}")),
        other => other,
    }
}
