//! Encoding, through the stages of the `tokenizers` crate.

use std::ops::ControlFlow;

use tokenizers::{Model, NormalizerWrapper, OffsetType, PreTokenizer, Token};

use super::stages::Stages;
use super::vocabulary::Vocabulary;
use super::windows::{Located, Windows};
use crate::error::{Error, Result};

/// The longest text that is encoded in one call.
const MAX_TEXT_BYTES: usize = 64 << 20;
/// A prompt that is too long is counted this far, and the rest of it estimated.
const COUNTED_BYTES: usize = 256 << 10;

/// Where a text came from.
#[derive(Clone, Copy)]
pub enum Framing<'a> {
    /// Straight from the caller. It gets the model's BOS, unless it starts with it.
    Plain,
    /// From a chat template, which writes every control token that it needs.
    ///
    /// Where a message spelled a control token, one of its characters was swapped for a stand-in
    /// before rendering. The `(stand-in, original)` pairs are swapped back once the template's
    /// control tokens have been found, so the message stays text.
    Chat(&'a [(char, char)]),
}

/// A model's tokenizer.
pub struct Tokenizer {
    stages: Stages,
    vocabulary: Vocabulary,
    bos: Option<u32>,
    /// Whether a token or the normalizer can swallow the whitespace before it.
    strips_whitespace: bool,
}

impl Tokenizer {
    /// Reads a `tokenizer.json`. The error says what is wrong with it.
    pub fn parse(json: &[u8], bos: Option<u32>) -> std::result::Result<Self, String> {
        // The crate panics on some malformed files instead of returning an error.
        let stages = std::panic::catch_unwind(|| Stages::parse(json))
            .unwrap_or_else(|_| Err("it is malformed".into()))
            .map_err(|error| format!("its tokenizer cannot be read ({error})"))?;
        let strips_whitespace = stages.normalizer.as_ref().is_some_and(strips)
            || stages.added.get_added_tokens_decoder().values().any(|token| token.lstrip);
        Ok(Self { vocabulary: Vocabulary::of(&stages)?, stages, bos, strips_whitespace })
    }

    /// The bytes of every token.
    pub fn vocabulary(&self) -> &Vocabulary {
        &self.vocabulary
    }

    /// A checksum of the tokens, but for the added ones, in which related models often differ.
    pub fn vocabulary_crc(&self) -> u32 {
        let added = self.stages.added.get_added_tokens_decoder();
        let mut hasher = crc32fast::Hasher::new();
        let is_ordinary = |id: &u32| self.vocabulary.has(*id) && !added.contains_key(id);
        for id in (0..self.vocabulary.count() as u32).filter(is_ordinary) {
            hasher.update(&id.to_le_bytes());
            hasher.update(self.vocabulary.bytes(id));
        }
        hasher.finalize()
    }

    /// The id of the token that is spelled so.
    pub fn id_of(&self, spelling: &str) -> Option<u32> {
        self.stages.added.token_to_id(spelling, &self.stages.words)
    }

    /// The tokens that are matched whole, before any splitting, with their ids.
    pub fn added_tokens(&self) -> impl Iterator<Item = (u32, &str)> {
        let added = self.stages.added.get_added_tokens_decoder();
        added.iter().map(|(&id, token)| (id, token.content.as_str()))
    }

    /// The token that the file's post-processor puts before a text.
    pub fn inserted_bos(&self) -> Option<u32> {
        self.stages.inserted_bos
    }

    /// The tokens of `text`.
    pub fn encode(&self, text: &str, framing: Framing) -> Result<Vec<u32>> {
        self.encode_prompt(text, framing, usize::MAX)
    }

    /// [`Self::encode`] for a prompt, which is refused quickly if it does not fit the `context`.
    pub fn encode_prompt(&self, text: &str, framing: Framing, context: usize) -> Result<Vec<u32>> {
        if text.len() > MAX_TEXT_BYTES && context == usize::MAX {
            return Err(Error::Argument(format!(
                "the text has {} bytes; split it into parts of at most {MAX_TEXT_BYTES}",
                text.len()
            )));
        }
        let (stand_ins, bos) = match framing {
            Framing::Plain => (&[][..], self.bos),
            Framing::Chat(stand_ins) => (stand_ins, None),
        };
        let encode = |window: &str| {
            self.run_stages(window, stand_ins)
                .map_err(|error| Error::Argument(format!("the text cannot be tokenized: {error}")))
        };
        let (mut ids, mut count, mut stopped_at) = (Vec::new(), 0, None);
        let windows = Windows { text, encode: &encode, strips_whitespace: self.strips_whitespace };
        windows.for_each(|tokens| {
            if count == 0 && tokens.first().map(|token| token.id) != bos {
                ids.extend(bos);
                count = ids.len();
            }
            count += tokens.len();
            let bytes = tokens.last().map_or(0, |token| token.bytes.end);
            if count <= context {
                ids.extend(tokens.iter().map(|token| token.id));
            } else if (COUNTED_BYTES..text.len()).contains(&bytes) {
                stopped_at = Some(bytes);
                return ControlFlow::Break(());
            }
            ControlFlow::Continue(())
        })?;
        if count > context {
            let tokens = stopped_at.map_or(count, |bytes| count * text.len() / bytes);
            return Err(Error::ContextOverflow { tokens, exact: stopped_at.is_none(), context });
        }
        Ok(ids)
    }

    fn run_stages(
        &self,
        text: &str,
        stand_ins: &[(char, char)],
    ) -> tokenizers::Result<Vec<Located>> {
        let Stages { added, normalizer, pre_tokenizer, .. } = &self.stages;
        let mut pieces = added.extract_and_normalize(normalizer.as_ref(), text);
        if !stand_ins.is_empty() {
            let original = |letter| {
                let pair = stand_ins.iter().find(|&&(stand_in, _)| stand_in == letter);
                pair.map_or(letter, |&(_, original)| original)
            };
            pieces.normalize(|piece| {
                piece.map(original);
                Ok(())
            })?;
        }
        if let Some(pre_tokenizer) = pre_tokenizer {
            pre_tokenizer.pre_tokenize(&mut pieces)?;
        }
        pieces.tokenize(|piece| self.tokenize_text(piece.get()))?;
        let encoding = pieces.into_encoding(None, 0, OffsetType::Byte)?;
        let tokens = encoding.get_ids().iter().zip(encoding.get_offsets());
        Ok(tokens.map(|(&id, &(start, end))| Located { id, bytes: start..end }).collect())
    }

    /// Tokenizes one word of text. Some word models have control tokens among their words, and
    /// would match them; such a match is spelled out a letter at a time.
    fn tokenize_text(&self, word: &str) -> tokenizers::Result<Vec<Token>> {
        let (model, mut tokens) = (&self.stages.words, Vec::new());
        for token in model.tokenize(word)? {
            if self.vocabulary.is_control(token.id) && word.contains(&token.value) {
                for letter in token.value.chars() {
                    let parts = model.tokenize(letter.encode_utf8(&mut [0; 4]))?.into_iter();
                    tokens.extend(parts.map(|part| Token { offsets: token.offsets, ..part }));
                }
            } else {
                tokens.push(token);
            }
        }
        Ok(tokens)
    }
}

/// Whether a normalizer strips whitespace from the ends of a text.
fn strips(normalizer: &NormalizerWrapper) -> bool {
    match normalizer {
        NormalizerWrapper::StripNormalizer(_) => true,
        NormalizerWrapper::Sequence(steps) => steps.as_ref().iter().any(strips),
        _ => false,
    }
}
