//! A model's tokenizer. It needs no lock, so it works while the model is busy.

use std::sync::Arc;

use engine::text::{self, Framing};
use pyo3::prelude::*;

use crate::boundary::detached;

#[pyclass(frozen, module = "powerinfer2._core")]
pub struct Tokenizer(pub Arc<text::Tokenizer>);

#[pymethods]
impl Tokenizer {
    /// `stand_ins` marks a rendered chat, and `context` a prompt that has to fit in it.
    fn encode(
        &self,
        py: Python,
        text: &str,
        stand_ins: Option<Vec<(char, char)>>,
        context: Option<usize>,
    ) -> PyResult<Vec<u32>> {
        let framing = stand_ins.as_deref().map_or(Framing::Plain, Framing::Chat);
        detached(py, |_| match context {
            Some(context) => Ok(self.0.encode_prompt(text, framing, context)?),
            None => Ok(self.0.encode(text, framing)?),
        })
    }

    fn decode(&self, py: Python, ids: Vec<u32>) -> PyResult<String> {
        detached(py, |_| Ok(self.0.vocabulary().decode(&ids)))
    }

    /// A token's bytes can be part of a character.
    fn token_bytes(&self, id: u32) -> &[u8] {
        self.0.vocabulary().bytes(id)
    }

    fn added_tokens(&self) -> Vec<AddedToken> {
        let added = |(id, text): (u32, &str)| AddedToken {
            id,
            text: text.into(),
            is_control: self.0.vocabulary().is_control(id),
        };
        self.0.added_tokens().map(added).collect()
    }
}

/// A token that the tokenizer matches whole, before it cuts the text into words.
#[pyclass(frozen, get_all, module = "powerinfer2._core")]
pub struct AddedToken {
    id: u32,
    text: String,
    is_control: bool,
}
