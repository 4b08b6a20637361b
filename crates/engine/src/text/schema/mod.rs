//! Keeps an answer to a JSON schema, a regex or a grammar of tool calls, through llguidance.
//!
//! llguidance trusts its input, and a schema comes from whoever can send a request. So a schema is
//! first rewritten into a form that llguidance gets right (`rewrite`), and what it would cost to
//! compile is worked out (`cost`). A [`Constraint`] then rules out tokens as an answer grows.

mod allowance;
mod cache;
mod compiler;
mod constraint;
mod cost;
mod form;
mod numbers;
mod one_line;
mod refusal;
mod rewrite;
mod tracker;
mod variants;

pub(crate) use cache::{CompiledSchema, SchemaCache};
pub(crate) use constraint::Constraint;
pub use form::{Form, Guide, ValueForm};
pub(super) use one_line::OneLine;
