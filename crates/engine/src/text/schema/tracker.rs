//! What an answer keeps to beyond its grammar: distinct keys, and modest whitespace.
//!
//! A parser keeps only the last value of a repeated key. So a repeat loses data, cheats
//! `minProperties`, and, if it is spelled with `\u` escapes, slips past its property's schema.
//! Whitespace is never shown, but each token of it takes time and counts towards `max_tokens`.

use std::collections::BTreeSet;

const INDENT_PER_LEVEL: usize = 4;

/// Follows valid JSON as it is written.
#[derive(Clone, Default)]
pub(super) struct Tracker {
    /// Whether whitespace is held to what a pretty-printer would write.
    limits_whitespace: bool,
    /// The spaces and tabs since the last other byte, outside strings.
    blanks: usize,
    /// The objects and arrays that are open, the outermost first.
    open: Vec<OpenContainer>,
    /// The keys of the open objects, as they are spelled. The last may still be being written.
    keys: Vec<Vec<u8>>,
    position: JsonPosition,
    /// Whether the last byte was the backslash that starts an escape.
    escaping: bool,
}

#[derive(Clone, Copy)]
enum OpenContainer {
    Array,
    /// The object's keys are those from `first_key` on.
    Object {
        first_key: usize,
    },
}

#[derive(Clone, Copy, Default, PartialEq)]
enum JsonPosition {
    #[default]
    AroundValues,
    BeforeKey,
    InKey,
    AfterKey,
    InString,
}

impl Tracker {
    pub fn new(limits_whitespace: bool) -> Self {
        Self { limits_whitespace, ..Self::default() }
    }

    /// Whether the key that is being written is the start of an earlier one.
    pub fn may_be_repeating(&self) -> bool {
        let open =
            self.innermost_keys().split_last().filter(|_| self.position == JsonPosition::InKey);
        open.is_some_and(|(key, earlier)| earlier.iter().any(|other| other.starts_with(key)))
    }

    /// Whether the innermost object has so many different keys, or is sure to get them.
    pub fn has_distinct_keys(&self, count: usize) -> bool {
        let keys = self.innermost_keys();
        let whole = &keys[..keys.len() - usize::from(self.position == JsonPosition::InKey)];
        count <= 1 || BTreeSet::from_iter(whole).len() >= count
    }

    /// Takes in `bytes`, and says whether they kept to the rules.
    pub fn consume(&mut self, bytes: &[u8]) -> bool {
        bytes.iter().fold(true, |kept, &byte| self.step(byte) & kept)
    }

    fn step(&mut self, byte: u8) -> bool {
        let is_escaped = self.escaping;
        self.escaping = byte == b'\\' && !is_escaped;
        let blanks = std::mem::take(&mut self.blanks);
        match (self.position, byte) {
            (JsonPosition::InKey, b'"') if !is_escaped => {
                self.position = JsonPosition::AfterKey;
                let (key, earlier) = self.innermost_keys().split_last().expect("a key is open");
                return !earlier.contains(key);
            }
            (JsonPosition::InKey, _) => {
                self.keys.last_mut().expect("a key is open").push(byte);
                return !(is_escaped && byte == b'u');
            }
            (JsonPosition::InString, b'"') if !is_escaped => {
                self.position = JsonPosition::AroundValues
            }
            (JsonPosition::InString, _) => {}
            (JsonPosition::AfterKey, b':') => self.position = JsonPosition::AroundValues,
            (JsonPosition::AfterKey, _) => return !self.limits_whitespace,
            (_, b' ' | b'\t') => {
                self.blanks = blanks + 1;
                return !self.limits_whitespace
                    || self.blanks <= INDENT_PER_LEVEL * self.open.len();
            }
            (JsonPosition::BeforeKey, b'"') => {
                self.keys.push(Vec::new());
                self.position = JsonPosition::InKey;
            }
            (_, b'"') => self.position = JsonPosition::InString,
            (_, b'{') => {
                self.open.push(OpenContainer::Object { first_key: self.keys.len() });
                self.position = JsonPosition::BeforeKey;
            }
            (_, b'[') => self.open.push(OpenContainer::Array),
            (_, b',') if matches!(self.open.last(), Some(OpenContainer::Object { .. })) => {
                self.position = JsonPosition::BeforeKey;
            }
            (_, b'}' | b']') => {
                if let Some(OpenContainer::Object { first_key }) = self.open.pop() {
                    self.keys.truncate(first_key);
                }
                self.position = JsonPosition::AroundValues;
            }
            _ => {}
        }
        true
    }

    fn innermost_keys(&self) -> &[Vec<u8>] {
        match self.open.last() {
            Some(&OpenContainer::Object { first_key }) => &self.keys[first_key..],
            _ => &self.keys,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeated_keys_and_needless_whitespace_are_refused() {
        let cases = [
            (r#"{"a": {"a": 1, "b": "a"}, "b": ["a", "a", {"b": 2}], "a\"": "\u0001"}"#, true),
            (r#"{"a": "\\", "b": "\", \"b\": {"}"#, true),
            (r#"{"a": {"b": []}, "a": 1}"#, false),
            (r#"[{}, {"": 1,"": 2}]"#, false),
            ("{\n    \"a     \": [\n        1\n    ]\n}", true),
            ("[\n     1]", false),
            (r#"{"a" : 1}"#, false),
            (r#"{"\u0061": 1}"#, false),
        ];
        for (text, expected) in cases {
            for size in [1, 2, 5, 100] {
                let mut tracker = Tracker::new(true);
                let accept = |token: &[u8]| tracker.consume(token);
                assert_eq!(text.as_bytes().chunks(size).all(accept), expected, "{text}");
            }
        }
    }
}
