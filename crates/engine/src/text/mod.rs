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
