//! Added tokens: those that are matched whole in a text, before it is split.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::Result;
use crate::settings::Settings;

/// An entry of `added_tokens` in a `tokenizer.json`, whose format defines the fields.
#[derive(Clone, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub(super) struct AddedToken {
    pub id: u32,
    pub content: String,
    pub single_word: bool,
    pub lstrip: bool,
    pub rstrip: bool,
    pub normalized: bool,
    pub special: bool,
}

impl AddedToken {
    pub fn new(id: u32, content: &str, special: bool) -> Self {
        Self { id, content: content.into(), special, ..Self::default() }
    }
}

/// The tokens that `tokenizer_config.json` declares, in the order of their ids.
pub(super) fn declared(settings: &Settings) -> Result<Vec<AddedToken>> {
    let tokens: BTreeMap<u32, AddedToken> = settings.or("added_tokens_decoder", BTreeMap::new())?;
    Ok(tokens.into_iter().map(|(id, token)| AddedToken { id, ..token }).collect())
}

/// Adds the tokens that only the tokenizer's config declares, as transformers does on loading.
pub(super) fn with_declared_tokens(json: String, declared: &[AddedToken]) -> String {
    edited(json, |tokens| {
        let ids = BTreeSet::from_iter(tokens.iter().map(|token| token.id));
        tokens.extend(declared.iter().filter(|token| !ids.contains(&token.id)).cloned());
    })
}

/// A `tokenizer.json` whose added tokens `edit` has changed.
///
/// They are spliced into the text, because a parsed tree would be many times the file's size.
/// A file that cannot be read here is left for the tokenizer's own parser to complain about.
pub(super) fn edited(mut json: String, edit: impl FnOnce(&mut Vec<AddedToken>)) -> String {
    let Ok(parts) = serde_json::from_str::<BTreeMap<&str, &RawValue>>(&json) else { return json };
    let list = parts.get("added_tokens").map(|list| list.get());
    let Ok(listed) = serde_json::from_str::<Option<Vec<AddedToken>>>(list.unwrap_or("null")) else {
        return json;
    };
    let listed = listed.unwrap_or_default();
    let mut tokens = listed.clone();
    edit(&mut tokens);
    if tokens == listed || parts.is_empty() {
        return json;
    }
    let tokens = serde_json::to_string(&tokens).expect("its fields are plain values");
    let (place, text) = match list {
        Some(list) => {
            let start = list.as_ptr().addr() - json.as_ptr().addr();
            (start..start + list.len(), tokens)
        }
        None => {
            let after_brace = json.len() - json.trim_start().len() + 1;
            (after_brace..after_brace, format!("\"added_tokens\":{tokens},"))
        }
    };
    json.reserve_exact(text.len());
    json.replace_range(place, &text);
    json
}
