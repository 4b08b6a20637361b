//! Parses the tokenizer on a thread of its own, while the weights are read.
//!
//! A vocabulary of 250,000 tokens takes as long as gigabytes of weights do. But parsing has a peak
//! that the budget has no room for beside a full cache, so the last of the weights wait for it.

use std::thread::{Scope, ScopedJoinHandle};

use platform::Buffer;

use crate::error::{Error, Result};
use crate::format::ModelFile;
use crate::memory::{Budget, MemoryNeeds};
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
    /// Starts on the tokenizer's `json`.
    pub fn start(
        scope: &'scope Scope<'scope, '_>,
        file: &'scope ModelFile,
        needs: &'scope MemoryNeeds,
        json: Buffer,
        indexing_bytes: usize,
        budget: &'scope Budget,
    ) -> Result<Self> {
        let parse = move || {
            let tokenizer = Tokenizer::parse(json.filled(), needs.header.text.bos)
                .map_err(|why| file.damaged(why))?;
            drop(json);
            platform::trim_heap();
            let mut schemas = SchemaCache::new(budget.request_room, indexing_bytes);
            schemas.index_unless_it_fits(budget.request_room, tokenizer.vocabulary())?;
            Ok(Parsed { tokenizer, schemas })
        };
        let builder = std::thread::Builder::new().name("pi2-tokenizer".into()).stack_size(8 << 20);
        let thread = builder.spawn_scoped(scope, parse);
        let thread = thread.map_err(|source| Error::Resource { what: "a thread", source })?;
        Ok(Self { thread: Some(thread), outcome: None, room: budget.room_while_parsing(needs) })
    }

    /// Returns once `bytes` more may be allocated, or with false if parsing has failed.
    pub fn make_room(&mut self, bytes: usize) -> bool {
        let is_finished = self.thread.as_ref().is_some_and(ScopedJoinHandle::is_finished);
        match self.room.checked_sub(bytes).filter(|_| !is_finished) {
            Some(left) => self.room = left,
            None => self.wait(),
        }
        !matches!(self.outcome, Some(Err(_)))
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
