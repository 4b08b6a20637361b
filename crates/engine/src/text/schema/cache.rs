//! Compiled schemas, shared by the requests in progress that have the same one.

use std::sync::{Arc, Mutex, Weak};

use platform::lock;

use super::compiler::Schemas;
use super::constraint::Constraint;
use crate::error::Result;
use crate::text::Vocabulary;

/// A schema that answers can start from. All of them share one lexer, and one room in memory.
pub(crate) struct CompiledSchema {
    text: String,
    unstarted: Mutex<Constraint>,
}

impl CompiledSchema {
    pub fn start(&self) -> Result<Constraint> {
        let constraint = lock(&self.unstarted).clone();
        match constraint.check_room() {
            Ok(()) => Ok(constraint),
            Err(error) => {
                constraint.discard();
                Err(error)
            }
        }
    }
}

pub(crate) struct SchemaCache {
    /// `None` until the vocabulary has been indexed.
    compiler: Option<Schemas>,
    /// The bytes that one schema may take.
    room: usize,
    in_use: Vec<Weak<CompiledSchema>>,
}

impl SchemaCache {
    pub fn new(room: usize) -> Self {
        Self { compiler: None, room, in_use: Vec::new() }
    }

    /// Indexes the vocabulary, unless that has been done.
    pub fn index(&mut self, vocabulary: &Vocabulary) -> Result<&Schemas> {
        let compiler =
            self.compiler.take().map_or_else(|| Schemas::new(vocabulary, self.room), Ok)?;
        Ok(self.compiler.insert(compiler))
    }

    pub fn compile(&mut self, text: &str, vocabulary: &Vocabulary) -> Result<Arc<CompiledSchema>> {
        self.in_use.retain(|schema| schema.strong_count() > 0);
        // A lexer only grows, so a steady flow of requests must not keep one alive until it is full.
        let is_usable = |schema: &Arc<CompiledSchema>| {
            schema.text == text && lock(&schema.unstarted).has_half_its_room()
        };
        if let Some(schema) = self.in_use.iter().filter_map(Weak::upgrade).find(is_usable) {
            return Ok(schema);
        }
        let unstarted = Mutex::new(self.index(vocabulary)?.compile(text)?);
        let schema = Arc::new(CompiledSchema { text: text.into(), unstarted });
        self.in_use.push(Arc::downgrade(&schema));
        Ok(schema)
    }
}
