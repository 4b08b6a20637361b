//! Text to tokens, and tokens back to text as they stream.

mod bpe;
mod footprint;
mod schema;
mod stages;
mod stream;
mod tokenizer;
mod tokenizer_json;
mod version2;
mod vocabulary;
mod windows;

pub(crate) use footprint::Footprint;
pub(crate) use schema::{CompiledSchema, Constraint, SchemaCache};
pub use schema::{Form, Guide, ValueForm};
pub(crate) use stream::TextStream;
pub use tokenizer::{Framing, Tokenizer};
pub use vocabulary::Vocabulary;

/// The text of a file as editors save it: UTF-8, or UTF-16 with a BOM. Any BOM is left out.
/// `None` if `bytes` are neither.
pub fn decode(bytes: &[u8]) -> Option<std::borrow::Cow<'_, str>> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    (!is_malformed).then_some(text)
}
