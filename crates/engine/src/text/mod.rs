//! Text to tokens, and tokens back to text as they stream.

mod schema;
mod stream;
mod tokenizer;
mod vocabulary;

pub(crate) use schema::{Constraint, Schemas};
pub(crate) use stream::TextStream;
pub(crate) use tokenizer::Footprint;
pub use tokenizer::{Framing, Tokenizer};
pub use vocabulary::Vocabulary;

/// The text of a file as editors save it: UTF-8, or UTF-16 with a BOM. Any BOM is left out.
/// `None` if `bytes` are neither.
pub fn decode(bytes: &[u8]) -> Option<std::borrow::Cow<'_, str>> {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    (!is_malformed).then_some(text)
}
