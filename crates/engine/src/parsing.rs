//! Parses the tokenizer on a thread of its own, while the weights are read.
//!
//! A vocabulary of 250,000 tokens takes as long as gigabytes of weights do. But parsing has a peak
//! that the budget has no room for beside a full cache, so the last of the weights wait for it.

use std::thread::{Scope, ScopedJoinHandle};

use platform::Buffer;

use crate::error::{Error, Result};
use crate::format::{Header, ModelFile};
use crate::text::{SchemaCache, Tokenizer};

/// What a model needs in order to handle text.
pub(crate) struct Parsed {
    pub tokenizer: Tokenizer,
    pub schemas: SchemaCache,
}

/// A tokenizer that is being parsed.
pub(crate) struct Parsing<'scope> {
    thread: Option<ScopedJoinHandle<'scope, Result<Parsed>>>,
    outcome: Option<Result<Parsed>>,
    /// The bytes that may still be allocated beside the peak of parsing.
    room: usize,
}

impl<'scope> Parsing<'scope> {
    /// Starts on the tokenizer's `json`. Up to `room` bytes of weights may be loaded meanwhile.
    pub fn start(
        scope: &'scope Scope<'scope, '_>,
        file: &'scope ModelFile,
        header: &'scope Header,
        json: Buffer,
        mut schemas: SchemaCache,
        room: usize,
    ) -> Result<Self> {
        let parse = move || {
            let tokenizer = Tokenizer::parse(json.filled(), header.text.bos)
                .map_err(|why| file.damaged(why))?;
            drop(json);
            platform::trim_heap();
            schemas.index_unless_it_fits(schemas.room(), tokenizer.vocabulary())?;
            Ok(Parsed { tokenizer, schemas })
        };
        let builder = std::thread::Builder::new().name("pi2-tokenizer".into()).stack_size(8 << 20);
        let thread = builder.spawn_scoped(scope, parse);
        let thread = thread.map_err(|source| Error::Resource { what: "a thread", source })?;
        Ok(Self { thread: Some(thread), outcome: None, room })
    }

    /// Returns once `bytes` more may be allocated.
    pub fn make_room(&mut self, bytes: usize) {
        match self.room.checked_sub(bytes) {
            Some(left) => self.room = left,
            None => self.wait(),
        }
    }

    pub fn finish(mut self) -> Result<Parsed> {
        self.wait();
        self.outcome.expect("the thread has been joined")
    }

    fn wait(&mut self) {
        if let Some(thread) = self.thread.take() {
            self.outcome =
                Some(thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
    }
}
