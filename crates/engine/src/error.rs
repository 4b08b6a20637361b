//! What can go wrong, each with its cause and the way out.

use std::path::PathBuf;

/// The engine's result.
pub type Result<T> = std::result::Result<T, Error>;

/// Called on the caller's thread every few milliseconds of work. An error ends the work.
pub type Interrupt<'a> = dyn FnMut() -> Result<()> + 'a;

/// The engine's error.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error("{0}")]
    Argument(String),

    #[error(
        "the input has {}{tokens} tokens, but the context holds {context}; shorten it, or load \
         the model with a larger `context`",
        if *.exact { "" } else { "about " }
    )]
    ContextOverflow { tokens: usize, exact: bool, context: usize },

    #[error(
        "this model needs at least {} MiB with a context of {context} tokens, but {} {}; {}, or \
         use a smaller `context` or model{}",
        .minimum.div_ceil(1 << 20),
        if *.given { "`memory` is" } else { "the system can spare only" },
        if *.budget < 1 << 20 { format!("{budget} bytes") } else { format!("{} MiB", .budget >> 20) },
        if *.given { "raise it (as in \"400MiB\")" } else { "free some memory" },
        .minimum_with_q8.map_or(String::new(), |bytes| {
            format!("; with `kv=\"q8\"`, which is lossy, it needs about {} MiB", bytes.div_ceil(1 << 20))
        })
    )]
    Budget {
        budget: usize,
        minimum: usize,
        /// `None` unless an 8-bit KV cache would save a good part of `minimum`, or make the model fit.
        minimum_with_q8: Option<usize>,
        context: usize,
        given: bool,
    },

    #[error("{} is not a usable model file: {why}; copy it again, or redo it with `powerinfer2 convert`", .path.display())]
    Damaged { path: PathBuf, why: String },

    #[error("cannot read {}: {source}; check the file and its storage", .path.display())]
    Read { path: PathBuf, source: std::io::Error },

    #[error("the system refused {what}: {source}")]
    Resource { what: &'static str, source: std::io::Error },

    #[error(transparent)]
    Gpu(#[from] gpu::Error),

    #[error("the model is closed; load it again")]
    Closed,

    #[error("a signal handler cannot use a busy model")]
    Reentered,

    #[error("interrupted")]
    Interrupted,
}
