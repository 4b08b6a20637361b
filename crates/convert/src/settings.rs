//! A checkpoint's small files: text, and JSON whose errors name the file and the key.

use std::fs::File;
use std::io::{ErrorKind, Read};
use std::path::{Path, PathBuf};

use engine::format::MAX_TOKENIZER_BYTES;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{Error, Origin, Result};

/// Opens a file of a checkpoint, refusing pipes and the stubs that Git leaves without LFS.
pub(crate) fn open(path: &Path) -> Result<File> {
    use std::os::unix::fs::FileExt;

    const POINTER: &[u8; 23] = b"version https://git-lfs";
    let unreadable = |error| Error::unreadable(path, error);
    if !path.metadata().map_err(unreadable)?.is_file() {
        return Err(Error::checkpoint(path, "is not a regular file"));
    }
    let (file, mut start) = (File::open(path).map_err(unreadable)?, [0; POINTER.len()]);
    if file.read_exact_at(&mut start, 0).is_ok() && start == *POINTER {
        return Err(Error::checkpoint(path, "is only a Git LFS pointer; run `git lfs pull`"));
    }
    Ok(file)
}

/// A whole file, which may be as large as a tokenizer.
pub(crate) fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    let (mut bytes, most) = (Vec::new(), MAX_TOKENIZER_BYTES);
    let mut file = open(path)?.take(most as u64 + 1);
    file.read_to_end(&mut bytes).map_err(|error| Error::unreadable(path, error))?;
    if bytes.len() > most {
        return Err(Error::checkpoint(path, format_args!("is over the limit of {most} bytes")));
    }
    Ok(bytes)
}

/// A file in UTF-8, or in UTF-16 with a BOM, without that BOM. `None` if it does not exist.
pub(crate) fn read_text(path: &Path) -> Result<Option<String>> {
    if path.metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound) {
        return Ok(None);
    }
    let bytes = read_bytes(path)?;
    let not_text = || Error::checkpoint(path, "is not UTF-8; save it as that");
    Ok(Some(engine::text::decode(&bytes).ok_or_else(not_text)?.into_owned()))
}

/// A JSON object. A key that is `null` counts as absent.
pub(crate) struct Settings {
    path: PathBuf,
    values: Value,
}

impl Settings {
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
