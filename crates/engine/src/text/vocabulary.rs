//! The bytes that each token stands for.
//!
//! The `tokenizers` crate decodes only whole sequences, to text. With bytes, a stream can hold
//! back exactly the part of a character that has arrived, and needs no allocation to do it.

use serde_json::Value;
use tokenizers::Model;

use super::bpe::MAX_TOKENS;
use super::stages::Stages;

/// How a tokenizer's decoder turns a token's spelling into bytes.
#[derive(Default)]
struct ByteDecoder {
    byte_level: bool,
    byte_fallback: bool,
    replacements: Vec<Replacement>,
    marks_first_space: bool,
}

struct Replacement {
    from: String,
    to: String,
}

impl ByteDecoder {
    fn add(&mut self, decoder: &Value) -> Result<(), String> {
        let text = |value: &Value| value.as_str().map(str::to_owned);
        let unsupported = || format!("its tokenizer's decoder is not supported: {decoder}");
        match decoder["type"].as_str().unwrap_or_default() {
            "ByteLevel" => self.byte_level = true,
            "ByteFallback" => self.byte_fallback = true,
            "Fuse" => {}
            "Replace" => {
                let from = text(&decoder["pattern"]["String"]).ok_or_else(unsupported)?;
                let to = text(&decoder["content"]).ok_or_else(unsupported)?;
                self.replacements.push(Replacement { from, to });
            }
            "Metaspace" => {
                let mark = text(&decoder["replacement"]).ok_or_else(unsupported)?;
                self.replacements.push(Replacement { from: mark, to: " ".into() });
                self.marks_first_space = decoder["prepend_scheme"] != "never";
            }
            "Strip" if decoder["content"] == " " && decoder["stop"] == 0 => {
                self.marks_first_space = decoder["start"] != 0;
            }
            "Sequence" => {
                let parts = decoder["decoders"].as_array().ok_or_else(unsupported)?;
                parts.iter().try_for_each(|part| self.add(part))?;
            }
            _ => return Err(unsupported()),
        }
        Ok(())
    }

    fn bytes(&self, token: String) -> Vec<u8> {
        let hex = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
        let hex = hex.filter(|hex| self.byte_fallback && hex.len() == 2);
        if let Some(byte) = hex.and_then(|hex| u8::from_str_radix(hex, 16).ok()) {
            return vec![byte];
        }
        let token = self
            .replacements
            .iter()
            .fold(token, |token, Replacement { from, to }| token.replace(from, to));
        let bytes = self.byte_level.then(|| token.chars().map(byte_of).collect()).flatten();
        bytes.unwrap_or_else(|| token.into_bytes())
    }
}

/// Undoes byte-level BPE's alphabet: printable bytes are themselves, and the rest follow U+0100.
fn byte_of(letter: char) -> Option<u8> {
    let printable = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..=0xff);
    match u8::try_from(letter) {
        Ok(byte) => Some(byte).filter(printable),
        Err(_) => (0..=u8::MAX).filter(|byte| !printable(byte)).nth(letter as usize - 0x100),
    }
}

#[derive(Clone, Copy, PartialEq)]
enum TokenRole {
    Missing,
    Text,
    Control,
}

/// Every token's bytes and role.
pub struct Vocabulary {
    bytes: Vec<u8>,
    /// Token `id` is `bytes[bounds[id]..bounds[id + 1]]`.
    bounds: Vec<u32>,
    roles: Vec<TokenRole>,
    marks_first_space: bool,
}

impl Vocabulary {
    pub(super) fn of(stages: &Stages) -> Result<Self, String> {
        let mut decoder = ByteDecoder::default();
        decoder.add(&stages.decoder)?;
        let (added, count) = (stages.added.get_added_tokens_decoder(), stages.id_limit());
        if !(1..=MAX_TOKENS).contains(&count) {
            return Err(format!("its tokenizer must have from 1 to {MAX_TOKENS} ids"));
        }

        let (mut bytes, mut bounds, mut roles) = (Vec::new(), vec![0], Vec::with_capacity(count));
        for id in 0..count as u32 {
            roles.push(if let Some(token) = added.get(&id) {
                // A token that is matched after normalizing stands for its normalized spelling.
                match stages
                    .added
                    .simple_id_to_token(id)
                    .filter(|spelled| *spelled != token.content)
                {
                    Some(normalized) => bytes.extend(decoder.bytes(normalized)),
                    None => bytes.extend(token.content.bytes()),
                }
                if token.special { TokenRole::Control } else { TokenRole::Text }
            } else if let Some(token) = stages.words.id_to_token(id) {
                bytes.extend(decoder.bytes(token));
                TokenRole::Text
            } else {
                TokenRole::Missing
            });
            bounds.push(bytes.len() as u32);
        }
        Ok(Self { bytes, bounds, roles, marks_first_space: decoder.marks_first_space })
    }

    /// One more than the highest id.
    pub fn count(&self) -> usize {
        self.roles.len()
    }

    /// Whether a token has this id.
    pub fn has(&self, id: u32) -> bool {
        self.roles.get(id as usize).is_some_and(|&role| role != TokenRole::Missing)
    }

    /// Whether the token marks structure, such as the start of a turn, and is not text.
    pub fn is_control(&self, id: u32) -> bool {
        self.roles.get(id as usize) == Some(&TokenRole::Control)
    }

    /// The bytes that a token stands for. Empty if no token has this id.
    pub fn bytes(&self, id: u32) -> &[u8] {
        let bounds = self.bounds.get(id as usize..=id as usize + 1);
        bounds.map_or(&[], |at| &self.bytes[at[0] as usize..at[1] as usize])
    }

    /// Whether encoding puts a space before a text, which decoding must take off.
    pub(crate) fn marks_first_space(&self) -> bool {
        self.marks_first_space
    }

    /// The text of `ids`, control tokens included. Broken characters become U+FFFD.
    pub fn decode(&self, ids: &[u32]) -> String {
        let mut bytes: Vec<u8> = ids.iter().flat_map(|&id| self.bytes(id)).copied().collect();
        if self.marks_first_space && bytes.first() == Some(&b' ') {
            bytes.remove(0);
        }
        String::from_utf8_lossy(&bytes).into_owned()
    }
}
