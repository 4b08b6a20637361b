//! The top level of a `tokenizer.json`.

use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

/// A `tokenizer.json`, with its large parts not yet parsed.
#[derive(Deserialize)]
pub(super) struct TokenizerJson<'a> {
    pub version: Option<String>,
    #[serde(borrow)]
    pub model: &'a RawValue,
    #[serde(borrow)]
    pub added_tokens: Option<&'a RawValue>,
    #[serde(default)]
    pub normalizer: Value,
    /// Only version 2 has this stage.
    #[serde(default)]
    pub piece_normalizer: Value,
    #[serde(default)]
    pub pre_tokenizer: Value,
    #[serde(default)]
    pub post_processor: Value,
    #[serde(default)]
    pub decoder: Value,
}
