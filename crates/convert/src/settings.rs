//! A checkpoint's settings, whose errors name the file and the key.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{Error, Origin, Result};

/// A JSON object. A key that is `null` counts as absent.
#[derive(Clone)]
pub(crate) struct Settings {
    path: PathBuf,
    values: Value,
}

impl Settings {
    /// Settings that were gathered from the file at `path`, which is not JSON itself.
    pub fn new(path: &Path, values: Value) -> Self {
        Self { path: path.into(), values }
    }

    /// Adds the keys of the object `more`, in place of any that are there already.
    pub fn extend(&mut self, more: Value) {
        if let (Value::Object(values), Value::Object(more)) = (&mut self.values, more) {
            values.extend(more);
        }
    }

    /// Empty if the file does not exist.
    pub fn optional(origin: &Origin, name: &str) -> Result<Self> {
        let path = origin.file(name);
        let values = origin
            .text(name)?
            .map_or(Ok(Value::Null), |text| serde_json::from_str(&without_infinity(&text)));
        let invalid = |error| Error::checkpoint(&path, format_args!("is not valid JSON: {error}"));
        Ok(Self { values: values.map_err(invalid)?, path })
    }

    pub fn required(origin: &Origin, name: &str) -> Result<Self> {
        let this = Self::optional(origin, name)?;
        if this.is_empty() {
            return Err(this.error("is missing or empty; a checkpoint folder needs it"));
        }
        Ok(this)
    }

    pub fn is_empty(&self) -> bool {
        self.values.as_object().is_none_or(|object| object.is_empty())
    }

    /// The object under `key`.
    pub fn section(&self, key: &str) -> Self {
        Self { path: self.path.clone(), values: self.values[key].clone() }
    }

    /// The settings of a text model, which a config for several kinds of input has under
    /// `text_config`. What concerns the whole checkpoint is taken from around that.
    pub fn of_text_model(mut self) -> Self {
        const OUTER: [&str; 4] =
            ["model_type", "architectures", "tie_word_embeddings", "eos_token_id"];
        if let Value::Object(mut inner) = self.values["text_config"].clone() {
            inner.retain(|key, _| !OUTER.contains(&key.as_str()) || self.values[key].is_null());
            self.extend(inner.into());
        }
        self
    }

    /// A count that must be there, and within `range`.
    pub fn size(&self, key: &str, range: RangeInclusive<usize>) -> Result<usize> {
        let (size, least, most) = (self.get(key)?, range.start(), range.end());
        let complaint = || {
            self.error(format_args!("has {size} for `{key}`, which must be from {least} to {most}"))
        };
        range.contains(&size).then_some(size).ok_or_else(complaint)
    }

    /// A copy with the keys of the object `defaults` wherever it lacks them.
    pub fn with_defaults(&self, defaults: Value) -> Self {
        let defaults = defaults.as_object().into_iter().flatten();
        defaults.fold(self.clone(), |all, (key, default)| all.with_default(key, default.clone()))
    }

    /// Whether it has `key`, even as `null`.
    pub fn mentions(&self, key: &str) -> bool {
        self.values.get(key).is_some()
    }

    /// A copy with a family's own default for `key`.
    pub fn with_default(&self, key: &str, default: impl Into<Value>) -> Self {
        let mut values = if self.is_empty() { json!({}) } else { self.values.clone() };
        if values[key].is_null() {
            values[key] = default.into();
        }
        Self { path: self.path.clone(), values }
    }

    /// A list that is as long as its default.
    pub fn list<T: DeserializeOwned>(&self, key: &str, default: Vec<T>) -> Result<Vec<T>> {
        let length = default.len();
        let list = Some(self.or(key, default)?).filter(|list| list.len() == length);
        list.ok_or_else(|| self.error(format_args!("needs {length} entries in `{key}`")))
    }

    /// The whole file as one value, or the default if there is no file.
    pub fn whole<T: DeserializeOwned + Default>(&self) -> Result<T> {
        let value: serde_json::Result<Option<T>> = serde::Deserialize::deserialize(&self.values);
        Ok(value
            .map_err(|error| self.error(format_args!("is wrong: {error}")))?
            .unwrap_or_default())
    }

    pub fn find<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        serde::Deserialize::deserialize(&self.values[key])
            .map_err(|error| self.error(format_args!("has a wrong `{key}`: {error}")))
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.find(key)?.ok_or_else(|| self.error(format_args!("lacks `{key}`")))
    }

    pub fn or<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T> {
        Ok(self.find(key)?.unwrap_or(default))
    }

    pub fn error(&self, why: impl std::fmt::Display) -> Error {
        Error::checkpoint(&self.path, why)
    }
}

/// Python writes an unlimited number as `Infinity`, which is not JSON. This makes it a huge one.
fn without_infinity(json: &str) -> String {
    let (mut is_quoted, mut is_escaped) = (false, false);
    let mut parts = json.split("Infinity").peekable();
    let mut result = String::with_capacity(json.len());
    while let Some(part) = parts.next() {
        for byte in part.bytes() {
            is_quoted ^= byte == b'"' && !is_escaped;
            is_escaped = byte == b'\\' && !is_escaped;
        }
        result.push_str(part);
        result.extend(parts.peek().map(|_| if is_quoted { "Infinity" } else { "1e38" }));
    }
    result
}

#[cfg(test)]
mod tests {
    #[test]
    fn infinity_is_replaced_only_outside_strings() {
        let json = r#"{"a\"Infinity\\": [0, Infinity], "b": "Infinity"}"#;
        assert_eq!(super::without_infinity(json), json.replace(" Infinity]", " 1e38]"));
    }
}
