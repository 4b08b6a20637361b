//! Compiled schemas, shared by the requests in progress that have the same one.

use std::sync::{Arc, Mutex, Weak};

use platform::lock;

use super::compiler::Schemas;
use super::constraint::Constraint;
use super::form::Form;
use crate::error::Result;
use crate::text::Vocabulary;

/// A schema that answers can start from. All of them share one lexer, and one room in memory.
pub(crate) struct CompiledSchema {
    form: Form,
    /// The heap that compiling the schema left behind.
    compiled_bytes: usize,
    /// `None` only while the schema is dropped.
    unstarted: Mutex<Option<Constraint>>,
}

impl CompiledSchema {
    pub fn start(&self) -> Result<Constraint> {
        let constraint = self.with_unstarted(Constraint::clone);
        match constraint.check_room() {
            Ok(()) => Ok(constraint),
            Err(error) => {
                constraint.discard();
                Err(error)
            }
        }
    }

    /// The room that is left, once the answers have filled over half of it and a fresh copy of the
    /// schema could fit in the rest.
    fn room_for_a_successor(&self) -> Option<usize> {
        let (used, free) = self.with_unstarted(|c| (c.used_bytes(), c.free_bytes()));
        (self.compiled_bytes < free && free < used).then_some(free)
    }

    fn with_unstarted<T>(&self, work: impl FnOnce(&Constraint) -> T) -> T {
        work(lock(&self.unstarted).as_ref().expect("only dropping takes it"))
    }
}

impl Drop for CompiledSchema {
    fn drop(&mut self) {
        if let Some(constraint) = lock(&self.unstarted).take() {
            constraint.discard();
        }
    }
}

pub(crate) struct SchemaCache {
    /// `None` until the vocabulary has been indexed.
    compiler: Option<Schemas>,
    /// The bytes that one schema may take.
    room: usize,
    /// The peak while the vocabulary is indexed.
    indexing_bytes: usize,
    in_use: Vec<Weak<CompiledSchema>>,
}

impl SchemaCache {
    pub fn new(room: usize, indexing_bytes: usize) -> Self {
        Self { compiler: None, room, indexing_bytes, in_use: Vec::new() }
    }

    /// Indexes the vocabulary now, if the weights will leave only `later_room`, which is too little.
    pub fn index_unless_it_fits(
        &mut self,
        later_room: usize,
        vocabulary: &Vocabulary,
    ) -> Result<()> {
        if later_room < self.indexing_bytes { self.index(vocabulary).map(drop) } else { Ok(()) }
    }

    /// Indexes the vocabulary, unless that has been done.
    fn index(&mut self, vocabulary: &Vocabulary) -> Result<&Schemas> {
        let compiler =
            self.compiler.take().map_or_else(|| Schemas::new(vocabulary, self.room), Ok)?;
        Ok(self.compiler.insert(compiler))
    }

    /// All the requests in progress that have this `form` stay within one room together.
    ///
    /// A lexer only grows, so a steady flow of requests must not keep one alive until it is full.
    /// Later requests get a successor, which shares the room until the old answers have ended.
    /// `room` is less than at loading if the ceiling has fallen since.
    pub fn compile(
        &mut self,
        form: &Form,
        vocabulary: &Vocabulary,
        room: usize,
    ) -> Result<Arc<CompiledSchema>> {
        self.in_use.retain(|schema| schema.strong_count() > 0);
        let alive = self.in_use.iter().filter_map(Weak::upgrade);
        let mut copies = Vec::from_iter(alive.filter(|schema| schema.form == *form));
        let compiler = self.index(vocabulary)?;
        let Some(newest) = copies.pop() else {
            let constraint = compiler.compile(form, compiler.room.min(Schemas::usable(room)))?;
            return Ok(self.share(form, constraint, None));
        };
        let room = newest.room_for_a_successor().filter(|_| copies.is_empty());
        Ok(match room.and_then(|room| compiler.compile(form, room).ok()) {
            Some(successor) => self.share(form, successor, Some(&newest)),
            None => newest,
        })
    }

    fn share(
        &mut self,
        form: &Form,
        mut constraint: Constraint,
        predecessor: Option<&CompiledSchema>,
    ) -> Arc<CompiledSchema> {
        let compiled_bytes = constraint.used_bytes();
        if let Some(predecessor) = predecessor {
            predecessor.with_unstarted(|older| constraint.move_into_room_of(older));
        }
        let unstarted = Mutex::new(Some(constraint));
        let schema = Arc::new(CompiledSchema { form: form.clone(), compiled_bytes, unstarted });
        self.in_use.push(Arc::downgrade(&schema));
        schema
    }
}
