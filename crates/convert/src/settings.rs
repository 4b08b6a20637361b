//! A checkpoint's settings, whose errors name the file and the key.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{Error, Origin, Result};

/// A JSON object. A key that is `null` counts as absent.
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
        let values = origin.text(name)?.map_or(Ok(Value::Null), |text| serde_json::from_str(&text));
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
