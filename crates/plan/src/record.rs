//! The JSON form that plans and device profiles are stored in.
//!
//! Errors name the field that is wrong. The caller adds the file and the way out.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_path_to_error::Segment;

use crate::error::{Error, Result, require};

const VERSION: u64 = 1;
const MOST_BYTES: usize = 1 << 20;
const MOST_ITEMS: usize = 4096;
/// The bounds on integers and reals keep their sums and products from overflowing.
const LARGEST_INTEGER: u64 = 1 << 62;
const LARGEST_REAL: f64 = 1e30;

/// A struct that is stored as a JSON object with a `version`. None of its numbers is negative.
pub trait Record: Serialize + DeserializeOwned {
    /// Checks what the types of the fields do not say.
    fn validate(&self) -> Result<()>;

    /// Reads and checks a stored record.
    fn from_json(text: &str) -> Result<Self> {
        require(text.len() <= MOST_BYTES, "it is far too long")?;
        let mut fields: Value = serde_json::from_str(text)
            .map_err(|error| Error::Unusable(format!("it is not valid JSON ({error})")))?;
        let version = fields.as_object_mut().and_then(|fields| fields.shift_remove("version"));
        let version = version.ok_or_else(|| Error::Unusable("it has no `version`".into()))?;
        let found = brief(&version);
        require(
            version.as_u64() == Some(VERSION),
            format!("it has version {found}, and this powerinfer2 reads version {VERSION}"),
        )?;
        Self::from_fields(&fields, "")
    }

    /// Checks fields that come with no `version`. Errors put `prefix` before a field's name.
    fn from_fields(fields: &Value, prefix: &str) -> Result<Self> {
        let record: Self = serde_path_to_error::deserialize(fields)
            .map_err(|error| Error::Unusable(explain(&error, fields, prefix)))?;
        check_magnitudes(fields, prefix.trim_end_matches('.'))?;
        check_kinds(fields, &record.fields(), prefix.trim_end_matches('.'))?;
        record.validate()?;
        Ok(record)
    }

    /// The fields, in the order of their declaration.
    fn fields(&self) -> Value {
        serde_json::to_value(self).expect("a record's keys are strings")
    }

    /// One line for each top-level field, unless it is a list of objects.
    fn to_json(&self) -> String {
        let mut lines = vec![format!("  \"version\": {VERSION}")];
        for (name, value) in self.fields().as_object().into_iter().flatten() {
            let spelled = match value {
                Value::Array(items) if items.iter().any(Value::is_object) => format!("{value:#}"),
                _ => on_one_line(value),
            };
            lines.push(format!("  \"{name}\": {}", spelled.replace('\n', "\n  ")));
        }
        format!("{{\n{}\n}}\n", in_ascii(&lines.join(",\n")))
    }
}

fn on_one_line(value: &Value) -> String {
    match value {
        Value::Array(items) => {
            format!("[{}]", Vec::from_iter(items.iter().map(on_one_line)).join(", "))
        }
        Value::Object(fields) => {
            let spell = |(name, value)| format!("\"{name}\": {}", on_one_line(value));
            format!("{{{}}}", Vec::from_iter(fields.iter().map(spell)).join(", "))
        }
        _ => value.to_string(),
    }
}

/// Escapes what is not ASCII, so that `json` can be printed in any locale.
fn in_ascii(json: &str) -> String {
    let spell = |unit: u16| match u8::try_from(unit) {
        Ok(byte @ ..0x80) => char::from(byte).to_string(),
        _ => format!("\\u{unit:04x}"),
    };
    json.encode_utf16().map(spell).collect()
}

fn brief(value: &Value) -> String {
    let spelled = on_one_line(value);
    match spelled.chars().count() {
        ..=40 => spelled,
        _ => format!("{}...", String::from_iter(spelled.chars().take(37))),
    }
}

fn must_be(name: &str, value: &Value, expected: &str) -> String {
    format!("`{name}` is {}, but must be {expected}", brief(value))
}

/// Rewords serde's message, which speaks of Rust's types.
fn explain(
    error: &serde_path_to_error::Error<serde_json::Error>,
    fields: &Value,
    prefix: &str,
) -> String {
    let (path, message) = (error.path(), error.inner().to_string());
    let name = format!("{prefix}{path}");
    if let Some(field) = message.strip_prefix("missing field `") {
        let parent = if path.iter().next().is_none() { prefix.into() } else { format!("{name}.") };
        return format!("it lacks `{parent}{field}");
    }
    if message.starts_with("unknown field") {
        return format!("it has an unknown field {}", brief(&Value::String(name)));
    }
    let value = path.iter().fold(fields, |value, segment| match segment {
        Segment::Seq { index } => &value[index],
        Segment::Map { key } => &value[key],
        Segment::Enum { .. } | Segment::Unknown => value,
    });
    let expected = match message.rsplit_once("expected ").map_or("", |(_, expected)| expected) {
        "usize" | "u64" => "a whole number, 0 or more",
        "u32" => "a whole number, from 0 to 4294967295",
        "f64" => "a number, 0 or more",
        "a string" => "text",
        "a boolean" => "true or false",
        "a sequence" => "a short list",
        "string or map" => "a name in quotes",
        kind if kind.starts_with("struct") => "an object",
        names => names,
    };
    must_be(&name, value, expected)
}

/// serde also takes a list for a struct, and an object for a name. Python could use neither.
fn check_kinds(given: &Value, written: &Value, name: &str) -> Result<()> {
    match (given, written) {
        (Value::Array(_), Value::Object(_)) => require(false, must_be(name, given, "an object")),
        (Value::Object(_), Value::String(_)) => {
            require(false, must_be(name, given, "a name in quotes"))
        }
        (Value::Array(items), _) => items.iter().enumerate().try_for_each(|(index, item)| {
            check_kinds(item, &written[index], &format!("{name}[{index}]"))
        }),
        (Value::Object(fields), _) => fields.iter().try_for_each(|(key, field)| {
            check_kinds(field, &written[key], format!("{name}.{key}").trim_start_matches('.'))
        }),
        _ => Ok(()),
    }
}

fn check_magnitudes(value: &Value, name: &str) -> Result<()> {
    match value {
        Value::Number(number) => {
            let is_sound = match number.as_u64() {
                Some(whole) => whole <= LARGEST_INTEGER,
                None => number.as_f64().is_some_and(|real| (0.0..LARGEST_REAL).contains(&real)),
            };
            require(is_sound, must_be(name, value, "0 or more, and not so large"))
        }
        Value::Array(items) => {
            require(items.len() <= MOST_ITEMS, must_be(name, value, "a short list"))?;
            (items.iter().enumerate())
                .try_for_each(|(index, item)| check_magnitudes(item, &format!("{name}[{index}]")))
        }
        Value::Object(fields) => fields.iter().try_for_each(|(key, field)| {
            check_magnitudes(field, format!("{name}.{key}").trim_start_matches('.'))
        }),
        _ => Ok(()),
    }
}
