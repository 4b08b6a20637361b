//! A GGUF file's keys and values, with errors that name the file and the key.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;

use crate::strings::Strings;
use crate::{Error, Result};

/// How a number is stored. Booleans count as unsigned bytes.
#[derive(Clone, Copy)]
pub(super) enum NumberType {
    Unsigned { bytes: usize },
    Signed { bytes: usize },
    F32,
    F64,
}

impl NumberType {
    /// From a GGUF file's number for a value's type. `None` for strings, lists and unknown types.
    pub fn numbered(number: u32) -> Option<Self> {
        Some(match number {
            0 | 7 => Self::Unsigned { bytes: 1 },
            1 => Self::Signed { bytes: 1 },
            2 => Self::Unsigned { bytes: 2 },
            3 => Self::Signed { bytes: 2 },
            4 => Self::Unsigned { bytes: 4 },
            5 => Self::Signed { bytes: 4 },
            6 => Self::F32,
            10 => Self::Unsigned { bytes: 8 },
            11 => Self::Signed { bytes: 8 },
            12 => Self::F64,
            _ => return None,
        })
    }

    pub fn bytes(self) -> usize {
        match self {
            Self::Unsigned { bytes } | Self::Signed { bytes } => bytes,
            Self::F32 => 4,
            Self::F64 => 8,
        }
    }

    /// Reads one little-endian number. An integer beyond `i64` becomes its largest value.
    pub fn decode(self, raw: &[u8]) -> Number {
        let bits = raw.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
        match self {
            Self::Unsigned { .. } => Number::Integer(bits.try_into().unwrap_or(i64::MAX)),
            Self::Signed { bytes } => {
                let unused = 64 - 8 * bytes;
                Number::Integer((bits << unused).cast_signed() >> unused)
            }
            Self::F32 => Number::Real(f32::from_bits(bits as u32).into()),
            Self::F64 => Number::Real(f64::from_bits(bits)),
        }
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Number {
    Integer(i64),
    Real(f64),
}

impl Number {
    pub fn integer(self) -> Option<i64> {
        if let Self::Integer(integer) = self { Some(integer) } else { None }
    }

    pub fn real(self) -> f64 {
        match self {
            Self::Integer(integer) => integer as f64,
            Self::Real(real) => real,
        }
    }
}

pub(super) enum Value {
    Number(Number),
    Text(String),
    /// A list, still in the file's own bytes.
    Numbers(NumberType, Vec<u8>),
    Strings(Strings),
}

/// Each getter gives `None` for a key that is absent, and fails if the value has another type.
pub(crate) struct Metadata {
    /// What messages call the file.
    pub label: String,
    pub(super) values: BTreeMap<String, Value>,
}

impl Metadata {
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.values.keys().map(String::as_str)
    }

    pub fn integer(&self, key: &str) -> Result<Option<i64>> {
        self.number(key)?.map(|number| number.integer().ok_or_else(|| self.wrong(key))).transpose()
    }

    /// A finite number, which the file may have as an integer.
    pub fn real(&self, key: &str) -> Result<Option<f64>> {
        match self.number(key)?.map(Number::real) {
            Some(real) if !real.is_finite() => Err(self.wrong(key)),
            real => Ok(real),
        }
    }

    /// One number, which the file may repeat for each layer.
    fn number(&self, key: &str) -> Result<Option<Number>> {
        let differs =
            || self.unsupported(format_args!("has a `{key}` that differs between layers"));
        match self.values.get(key) {
            None => Ok(None),
            Some(Value::Number(number)) => Ok(Some(*number)),
            Some(Value::Numbers(kind, raw)) => {
                let mut numbers = raw.chunks_exact(kind.bytes());
                let first = numbers.next().ok_or_else(|| self.wrong(key))?;
                numbers
                    .all(|own| own == first)
                    .then(|| Some(kind.decode(first)))
                    .ok_or_else(differs)
            }
            Some(Value::Text(_) | Value::Strings(_)) => Err(self.wrong(key)),
        }
    }

    pub fn text(&self, key: &str) -> Result<Option<&str>> {
        match self.values.get(key) {
            None => Ok(None),
            Some(Value::Text(text)) => Ok(Some(text)),
            Some(_) => Err(self.wrong(key)),
        }
    }

    pub fn numbers(&self, key: &str) -> Result<Option<impl ExactSizeIterator<Item = Number>>> {
        match self.values.get(key) {
            None => Ok(None),
            Some(Value::Numbers(kind, raw)) => {
                Ok(Some(raw.chunks_exact(kind.bytes()).map(|raw| kind.decode(raw))))
            }
            Some(_) => Err(self.wrong(key)),
        }
    }

    /// Moves out a list of strings that must be there. A vocabulary is too large to copy.
    pub fn take_strings(&mut self, key: &str) -> Result<Strings> {
        match self.values.remove(key) {
            None => Err(self.lacks(key)),
            Some(Value::Strings(strings)) => Ok(strings),
            Some(_) => Err(self.wrong(key)),
        }
    }

    pub fn lacks(&self, key: &str) -> Error {
        self.damaged(format_args!("lacks `{key}`"))
    }

    pub fn wrong(&self, key: &str) -> Error {
        self.damaged(format_args!("has a wrong `{key}`"))
    }

    /// `why` continues a sentence that starts with the file's name.
    pub fn damaged(&self, why: impl Display) -> Error {
        damaged(&self.label, why)
    }

    /// `why` continues a sentence that starts with the file's name.
    pub fn unsupported(&self, why: impl Display) -> Error {
        Error::Unsupported(format!("{} {why}", self.label))
    }
}

pub(super) fn damaged(label: &str, why: impl Display) -> Error {
    Error::checkpoint(Path::new(label), format_args!("{why}; download it again"))
}
