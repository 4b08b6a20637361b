//! The facts about a model that its memory follows from. None of them needs a weight to be read.

use std::sync::Arc;

use platform::flash::Reader;

use crate::error::Result;
use crate::format::{Header, ModelFile, SECTION_ALIGNMENT};
use crate::speculation::checked_draft;
use crate::text::Footprint;

/// A model's header, with what its tokenizer and its disk ask of memory.
#[derive(Clone)]
pub struct ModelOutline {
    /// The shapes, and where each tensor is stored.
    pub header: Arc<Header>,
    pub(super) tokenizer: Footprint,
    /// The multiple of bytes that reads from the model's disk start and end at.
    pub(super) alignment: usize,
    /// The bytes of page cache that reads occupy. 0 with direct I/O.
    pub(super) page_cache_bytes: usize,
}

impl ModelOutline {
    pub(crate) fn new(file: &ModelFile, header: Header, tokenizer: Footprint) -> Self {
        Self {
            header: Arc::new(header),
            tokenizer,
            alignment: file.flash.alignment(),
            page_cache_bytes: Reader::page_cache_bytes(&file.flash),
        }
    }

    /// Reads the outline of a converted model.
    pub fn read(file: &ModelFile) -> Result<Self> {
        let header = file.header()?;
        let json = file.section(header.text.tokenizer, &mut || Ok(()))?;
        let tokenizer = Footprint::of(json.filled(), header.architecture.vocabulary);
        Ok(Self::new(file, header, tokenizer))
    }

    /// The outline of a model that has only the header that conversion is expected to give it.
    /// It assumes a typical tokenizer, and direct reads of ordinary blocks.
    pub fn projected(header: Header) -> Self {
        Self {
            tokenizer: Footprint::typical(header.architecture.vocabulary),
            header: Arc::new(header),
            alignment: SECTION_ALIGNMENT as usize,
            page_cache_bytes: 0,
        }
    }

    /// The outline of a draft for this model, unless its tokens differ. A draft uses this model's
    /// tokenizer, and so has none of its own.
    pub fn of_draft(&self, file: &ModelFile, header: Header) -> Result<Self> {
        Ok(Self::new(file, checked_draft(header, &self.header)?, Footprint::default()))
    }
}
