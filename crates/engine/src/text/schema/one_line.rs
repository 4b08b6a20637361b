//! Respaces JSON as it streams: one space after each comma and colon, and none anywhere else.

#[derive(Default)]
pub(crate) struct OneLine {
    in_string: bool,
    /// Whether the last byte was the backslash that starts an escape.
    escaping: bool,
}

impl OneLine {
    /// Appends the next `bytes` of the JSON to `line`.
    pub fn push(&mut self, bytes: &[u8], line: &mut Vec<u8>) {
        for &byte in bytes {
            match byte {
                _ if self.in_string => line.push(byte),
                b',' | b':' => line.extend([byte, b' ']),
                _ if byte.is_ascii_whitespace() => {}
                _ => line.push(byte),
            }
            self.in_string ^= byte == b'"' && !self.escaping;
            self.escaping = byte == b'\\' && !self.escaping;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strings_keep_their_spacing() {
        let (mut filter, mut line) = (OneLine::default(), Vec::new());
        let text = "{\n  \"a, \\\" :\" :[1,2 ],\n\t\"\\\\\":  { }\n}";
        text.as_bytes().chunks(3).for_each(|token| filter.push(token, &mut line));
        assert_eq!(String::from_utf8(line).unwrap(), r#"{"a, \" :": [1, 2], "\\": {}}"#);
    }
}
