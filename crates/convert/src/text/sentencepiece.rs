//! A folder's `tokenizer.model`, and the tokens that transformers adds to it.
//!
//! The file is a protocol buffer. Its field numbers are those of `sentencepiece_model.proto`.

use std::collections::{BTreeMap, BTreeSet};

use super::added_tokens::{self, AddedToken};
use super::token_list::{SPACE_MARK, Scheme, SpacePrefix, TokenKind, TokenList};
use super::{ADDED_TOKENS, SENTENCEPIECE, reserve_memory};
use crate::files::read_bytes;
use crate::settings::Settings;
use crate::strings::Strings;
use crate::{Error, Origin, Result};

/// The value of `model_type` for BPE. The default, 1, is Unigram.
const BPE: u64 = 2;

#[derive(Clone, Copy)]
struct Piece<'a> {
    spelling: &'a [u8],
    score: f32,
    kind: TokenKind,
}

struct Model<'a> {
    pieces: Vec<Piece<'a>>,
    model_type: u64,
    treat_whitespace_as_suffix: bool,
    add_dummy_prefix: bool,
    remove_extra_whitespaces: bool,
    /// Whether it maps characters to others, as NFKC does.
    has_charsmap: bool,
}

/// The `tokenizer.json` that the folder's `tokenizer.model` stands for.
/// `specials` are the tokens that its configs call special, and `vocabulary` the model's rows.
pub(super) fn tokenizer_json(
    origin: &Origin,
    settings: &Settings,
    specials: &BTreeSet<String>,
    vocabulary: usize,
) -> Result<String> {
    let path = origin.file(SENTENCEPIECE);
    reserve_memory(origin, path.metadata().map_or(0, |file| file.len() as usize), vocabulary)?;
    let bytes = read_bytes(&path)?;
    let advice = "transformers' `save_pretrained` writes a tokenizer.json to use instead";
    let refuse = |why| Error::checkpoint(&path, format_args!("{why}; {advice}"));
    let mut model = Model::parse(&bytes, vocabulary)
        .ok_or_else(|| refuse("is damaged, or is not a SentencePiece model"))?;
    if model.model_type != BPE || model.treat_whitespace_as_suffix {
        return Err(refuse("is not BPE with spaces before words, as Llama's is"));
    }
    if model.has_charsmap || model.remove_extra_whitespaces {
        origin.notify(&format!(
            "{} normalizes characters or spaces, and that step is left out, as in transformers' \
             fast Llama tokenizer",
            path.display()
        ))?;
    }

    let mut added = added_tokens(origin, settings, specials)?;
    added.retain(|token| (token.id as usize) < vocabulary);
    model.add(&added, specials);
    let prefix = match settings.or("add_prefix_space", model.add_dummy_prefix)? {
        false => SpacePrefix::Never,
        true if settings.or("legacy", true)? => SpacePrefix::Always,
        true => SpacePrefix::AtStart,
    };
    let mut spellings = Strings::default();
    model.pieces.iter().for_each(|piece| spellings.push(piece.spelling));
    let (kinds, scores) = model.pieces.into_iter().map(|piece| (piece.kind, piece.score)).unzip();
    let list = TokenList { spellings, kinds, scheme: Scheme::SentencePiece { scores, prefix } };
    list.to_json(origin, &added)
}

/// The added tokens in the tokenizer's config, or else in the older `added_tokens.json`.
/// SentencePiece's own tokenizer in transformers matches them all in the text as it was given.
fn added_tokens(
    origin: &Origin,
    settings: &Settings,
    specials: &BTreeSet<String>,
) -> Result<Vec<AddedToken>> {
    let mut tokens = added_tokens::declared(settings)?;
    if tokens.is_empty() {
        let ids: BTreeMap<String, u32> = Settings::optional(origin, ADDED_TOKENS)?.whole()?;
        tokens.extend(ids.iter().map(|(content, &id)| AddedToken::new(id, content, false)));
    }
    for token in &mut tokens {
        token.special |= specials.contains(&token.content);
        token.normalized = false;
    }
    Ok(tokens)
}

impl<'a> Model<'a> {
    /// Keeps the first `vocabulary` pieces: the model has no row for any after them.
    fn parse(bytes: &'a [u8], vocabulary: usize) -> Option<Self> {
        let mut model = Self {
            pieces: Vec::new(),
            model_type: 1,
            treat_whitespace_as_suffix: false,
            add_dummy_prefix: true,
            remove_extra_whitespaces: true,
            has_charsmap: false,
        };
        for_each_field(bytes, |number, field| match (number, field) {
            (1, Field::Bytes(piece)) if model.pieces.len() < vocabulary => {
                Piece::parse(piece).map(|piece| model.pieces.push(piece))
            }
            (2, Field::Bytes(trainer)) => for_each_field(trainer, |number, field| {
                match (number, field) {
                    (3, Field::Number(kind)) => model.model_type = kind,
                    (24, Field::Number(flag)) => model.treat_whitespace_as_suffix = flag != 0,
                    _ => {}
                }
                Some(())
            }),
            (3, Field::Bytes(normalizer)) => for_each_field(normalizer, |number, field| {
                match (number, field) {
                    (2, Field::Bytes(charsmap)) => model.has_charsmap = !charsmap.is_empty(),
                    (3, Field::Number(flag)) => model.add_dummy_prefix = flag != 0,
                    (4, Field::Number(flag)) => model.remove_extra_whitespaces = flag != 0,
                    _ => {}
                }
                Some(())
            }),
            _ => Some(()),
        })?;
        (!model.pieces.is_empty()).then_some(model)
    }

    /// Puts the `added` tokens at their ids, and marks the pieces that are `specials`.
    fn add(&mut self, added: &'a [AddedToken], specials: &BTreeSet<String>) {
        for piece in &mut self.pieces {
            let spelling = str::from_utf8(piece.spelling).unwrap_or_default();
            match piece.kind {
                TokenKind::Unknown => {}
                _ if specials.contains(spelling) => piece.kind = TokenKind::Control,
                // A text has spaces and not marks, so only merges can reach such a piece.
                TokenKind::UserDefined if spelling.contains(SPACE_MARK) => {
                    piece.kind = TokenKind::Normal;
                }
                _ => {}
            }
        }
        let unused = Piece { spelling: b"", score: 0.0, kind: TokenKind::Unused };
        for AddedToken { id, content, .. } in added {
            self.pieces.resize(self.pieces.len().max(*id as usize + 1), unused);
            let piece = &mut self.pieces[*id as usize];
            piece.spelling = content.as_bytes();
            if piece.kind != TokenKind::Unknown {
                piece.kind = TokenKind::UserDefined;
            }
        }
    }
}

impl<'a> Piece<'a> {
    fn parse(bytes: &'a [u8]) -> Option<Self> {
        let mut piece = Self { spelling: b"", score: 0.0, kind: TokenKind::Normal };
        for_each_field(bytes, |number, field| {
            match (number, field) {
                (1, Field::Bytes(spelling)) => piece.spelling = spelling,
                (2, Field::Bytes(score)) => {
                    piece.score = f32::from_le_bytes(score.try_into().ok()?)
                }
                (3, Field::Number(kind)) => piece.kind = TokenKind::numbered(kind.cast_signed()),
                _ => {}
            }
            Some(())
        })?;
        Some(piece)
    }
}

/// A value in a protocol buffer. Floats, strings and messages are all bytes.
enum Field<'a> {
    Number(u64),
    Bytes(&'a [u8]),
}

/// Visits a message's fields, with their numbers. `None` if it is malformed, or `visit` says so.
fn for_each_field<'a>(
    mut message: &'a [u8],
    mut visit: impl FnMut(u64, Field<'a>) -> Option<()>,
) -> Option<()> {
    while !message.is_empty() {
        let tag = varint(&mut message)?;
        let field = match tag & 7 {
            0 => Field::Number(varint(&mut message)?),
            1 => Field::Bytes(message.split_off(..8)?),
            2 => {
                let length = usize::try_from(varint(&mut message)?).ok()?;
                Field::Bytes(message.split_off(..length)?)
            }
            5 => Field::Bytes(message.split_off(..4)?),
            _ => return None,
        };
        visit(tag >> 3, field)?;
    }
    Some(())
}

/// Takes a number of up to ten bytes, each of which has seven of its bits, the lowest first.
fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let last = bytes.iter().take(10).position(|&byte| byte < 0x80)?;
    let digits = bytes.split_off(..=last)?.iter().rev();
    Some(digits.fold(0, |number, &byte| number << 7 | u64::from(byte & 0x7f)))
}
