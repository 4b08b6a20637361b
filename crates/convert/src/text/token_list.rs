//! Writes a `tokenizer.json` from a list of tokens, as a GGUF file or a `tokenizer.model` has it.
//!
//! A list can have 260,000 tokens and twice as many merges, so no token gets an allocation of its
//! own, and the JSON is written straight from the list.

use std::collections::{BTreeMap, HashMap};

use engine::format::MAX_TOKENIZER_BYTES;
use serde::{Serialize, Serializer};
use serde_json::{Value, json};

use super::added_tokens::AddedToken;
use super::reserve_memory;
use crate::strings::Strings;
use crate::{Error, Origin, Result};

/// How SentencePiece spells a space.
pub(super) const SPACE_MARK: &str = "\u{2581}";
/// A SentencePiece token is taken to be a merge at no more than its first so many characters.
const MAX_CUTS: usize = 255;

/// What a token is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum TokenKind {
    /// Text, which merges can make.
    Normal,
    /// Stands for text that no other token covers.
    Unknown,
    /// Marks structure, such as the start of a turn.
    Control,
    /// Text that is matched whole.
    UserDefined,
    /// Only pads the embedding table.
    Unused,
    /// One byte, spelled as `<0x0A>`.
    Byte,
}

impl TokenKind {
    /// From its number, which is the same in GGUF and in SentencePiece.
    pub fn numbered(number: i64) -> Self {
        match number {
            2 => Self::Unknown,
            3 => Self::Control,
            4 => Self::UserDefined,
            5 => Self::Unused,
            6 => Self::Byte,
            _ => Self::Normal,
        }
    }

    /// Whether such a token is matched whole in a text, before that is split.
    pub fn is_added(self) -> bool {
        matches!(self, Self::Unknown | Self::Control | Self::UserDefined)
    }
}

/// Where SentencePiece puts a space before the text.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum SpacePrefix {
    /// Nowhere.
    Never,
    /// At the start, unless it has one. transformers does so with `legacy: false`.
    AtStart,
    /// At the start, and after each added token.
    Always,
}

/// How a text is cut into tokens.
pub(super) enum Scheme {
    /// GPT-2's BPE, on bytes.
    ByteLevel {
        /// Each is two tokens with a space between them. The first has the highest priority.
        merges: Strings,
        /// Regular expressions that cut a text into words, one after another.
        patterns: Vec<String>,
        /// Whether a word that is a token is taken whole, whatever the merges would give.
        whole_words: bool,
    },
    /// Gemma 4's BPE, on the characters of whole lines. Spaces and bytes are spelled as in
    /// SentencePiece.
    Characters {
        /// As in [`Self::ByteLevel`].
        merges: Strings,
    },
    /// SentencePiece's BPE, which joins the neighbours that make the token with the best score.
    SentencePiece {
        /// One for each token.
        scores: Vec<f32>,
        /// Where a space is put before the text.
        prefix: SpacePrefix,
    },
}

/// A tokenizer's tokens, in the order of their ids.
pub(super) struct TokenList {
    /// As the tokenizer spells them, such as `Ġthe`.
    pub spellings: Strings,
    /// One for each token.
    pub kinds: Vec<TokenKind>,
    /// How they are found in a text.
    pub scheme: Scheme,
}

/// A token, as the merge of its first `cut` bytes with the rest.
#[derive(Clone, Copy)]
struct Cut {
    id: u32,
    cut: u32,
}

type Ids<'a> = HashMap<&'a str, u32>;

/// The parts of a `tokenizer.json` around its model.
#[derive(Serialize)]
struct Stages {
    normalizer: Value,
    pre_tokenizer: Value,
    decoder: Value,
}

#[derive(Serialize)]
struct TokenizerFile<Vocab, Merges> {
    version: &'static str,
    added_tokens: Vec<AddedToken>,
    #[serde(flatten)]
    stages: Stages,
    model: Bpe<Vocab, Merges>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename = "BPE")]
struct Bpe<Vocab, Merges> {
    unk_token: Option<String>,
    fuse_unk: bool,
    byte_fallback: bool,
    ignore_merges: bool,
    vocab: Vocab,
    merges: Merges,
}

/// Serializes an iterator as a JSON array.
struct Items<I>(I);

impl<I: Iterator<Item: Serialize> + Clone> Serialize for Items<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.clone())
    }
}

/// Serializes an iterator of tokens and their ids as a JSON object.
struct Entries<I>(I);

impl<'a, I: Iterator<Item = (&'a str, u32)> + Clone> Serialize for Entries<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.clone())
    }
}

impl TokenList {
    /// The `tokenizer.json`. `declared` has the settings of any added tokens that are not plain.
    pub(super) fn to_json(&self, origin: &Origin, declared: &[AddedToken]) -> Result<String> {
        reserve_memory(origin, self.expected_json_bytes(), self.spellings.len())?;
        let ids = self.ids();
        let json = match &self.scheme {
            Scheme::ByteLevel { merges, patterns, .. } => {
                self.write(&ids, declared, byte_level_stages(patterns), usable(merges, &ids))
            }
            Scheme::Characters { merges } => {
                let lines = split(r"\n+");
                let stages =
                    Stages { pre_tokenizer: lines, ..sentencepiece_stages(SpacePrefix::Never) };
                self.write(&ids, declared, stages, usable(merges, &ids))
            }
            Scheme::SentencePiece { scores, prefix } => {
                let too_large = || Error::checkpoint(origin.path, "has too large a tokenizer");
                let cuts = self.cuts(&ids, scores).ok_or_else(too_large)?;
                let halves =
                    |&Cut { id, cut }: &Cut| self.spellings.get(id as usize).split_at(cut as usize);
                self.write(&ids, declared, sentencepiece_stages(*prefix), cuts.iter().map(halves))
            }
        };
        Ok(json)
    }

    /// Real SentencePiece vocabularies have about two merges for each token.
    fn expected_json_bytes(&self) -> usize {
        let vocab = self.spellings.bytes() + 12 * self.spellings.len();
        vocab
            + match &self.scheme {
                Scheme::ByteLevel { merges, .. } | Scheme::Characters { merges } => {
                    merges.bytes() + 4 * merges.len()
                }
                Scheme::SentencePiece { .. } => 3 * vocab,
            }
    }

    /// Rows that only pad the table get no token, so that they are never sampled. Of two tokens
    /// with one spelling the later counts, as in llama.cpp.
    fn ids(&self) -> Ids<'_> {
        let is_padding = |spelling: &str| {
            let number = spelling.strip_prefix("[PAD").and_then(|rest| rest.strip_suffix(']'));
            spelling.is_empty() || number.is_some_and(|number| number.parse::<u64>().is_ok())
        };
        let mut ids = Ids::with_capacity(self.spellings.len());
        for ((spelling, &kind), id) in self.spellings.iter().zip(&self.kinds).zip(0..) {
            if kind != TokenKind::Unused && !is_padding(spelling) {
                ids.insert(spelling, id);
            }
        }
        ids
    }

    /// The tokens in `ids`, in order.
    fn tokens(&self, ids: &Ids) -> impl Iterator<Item = (&str, u32)> + Clone {
        self.spellings.iter().zip(0..).filter(|(spelling, id)| ids.get(spelling) == Some(id))
    }

    /// SentencePiece's merges, best first: every way to cut a token into two others.
    /// `None` if they would not fit in a `.pi2` file.
    fn cuts(&self, ids: &Ids, scores: &[f32]) -> Option<Vec<Cut>> {
        let (mut cuts, mut room) = (Vec::new(), MAX_TOKENIZER_BYTES);
        let is_normal = |&(_, id): &(&str, u32)| self.kinds[id as usize] == TokenKind::Normal;
        for (spelling, id) in self.tokens(ids).filter(is_normal) {
            for (cut, _) in spelling.char_indices().skip(1).take(MAX_CUTS) {
                if ids.contains_key(&spelling[..cut]) && ids.contains_key(&spelling[cut..]) {
                    room = room.checked_sub(spelling.len() + r#"["",""],"#.len())?;
                    cuts.push(Cut { id, cut: cut as u32 });
                }
            }
        }
        // Among equals the leftmost pair joins first, so a run of spaces grows from its start.
        // A file with no real scores keeps the order of its tokens, which is that of their merges.
        let score = |cut: &Cut| scores[cut.id as usize] + 0.0; // The sum makes -0 equal to 0.
        let left_chars =
            |cut: &Cut| self.spellings.get(cut.id as usize)[..cut.cut as usize].chars().count();
        if cuts.windows(2).any(|pair| score(&pair[0]) != score(&pair[1])) {
            cuts.sort_by(|a, b| {
                score(b).total_cmp(&score(a)).then_with(|| left_chars(b).cmp(&left_chars(a)))
            });
        }
        Some(cuts)
    }

    fn write(
        &self,
        ids: &Ids,
        declared: &[AddedToken],
        stages: Stages,
        merges: impl Iterator<Item: Serialize> + Clone,
    ) -> String {
        use TokenKind::{Unknown, UserDefined};

        let declared = BTreeMap::from_iter(declared.iter().map(|token| (token.id, token)));
        let added = self.tokens(ids).filter_map(|(spelling, id)| {
            let kind = self.kinds[id as usize];
            let plain = || AddedToken::new(id, spelling, kind != UserDefined);
            kind.is_added().then(|| declared.get(&id).map_or_else(plain, |&token| token.clone()))
        });
        let is_sentencepiece = matches!(self.scheme, Scheme::SentencePiece { .. });
        let unknown = self.tokens(ids).find(|&(_, id)| self.kinds[id as usize] == Unknown);
        let model = Bpe {
            unk_token: unknown.filter(|_| is_sentencepiece).map(|(spelling, _)| spelling.into()),
            fuse_unk: is_sentencepiece,
            byte_fallback: !matches!(self.scheme, Scheme::ByteLevel { .. }),
            ignore_merges: matches!(self.scheme, Scheme::ByteLevel { whole_words: true, .. }),
            vocab: Entries(self.tokens(ids)),
            merges: Items(merges),
        };
        let file = TokenizerFile { version: "1.0", added_tokens: added.collect(), stages, model };
        serde_json::to_string(&file).expect("its keys are strings")
    }
}

/// The `merges` that join two tokens into a third.
fn usable<'a>(merges: &'a Strings, ids: &Ids) -> impl Iterator<Item = &'a str> + Clone {
    merges.iter().filter(|merge| {
        merge.split_once(' ').is_some_and(|(left, right)| {
            let is_token = |spelling: &str| ids.contains_key(spelling);
            !right.contains(' ') && [left, right, &[left, right].concat()].into_iter().all(is_token)
        })
    })
}

/// A pre-tokenizer that cuts a text before and after each match of a regular expression.
fn split(pattern: &str) -> Value {
    json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false})
}

fn byte_level_stages(patterns: &[String]) -> Stages {
    let bytes = json!({
        "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false,
    });
    let steps =
        Vec::from_iter(patterns.iter().map(|pattern| split(pattern)).chain([bytes.clone()]));
    let pre_tokenizer = json!({"type": "Sequence", "pretokenizers": steps});
    Stages { normalizer: Value::Null, pre_tokenizer, decoder: bytes }
}

fn sentencepiece_stages(prefix: SpacePrefix) -> Stages {
    let replace = |old, new| json!({"type": "Replace", "pattern": {"String": old}, "content": new});
    let mut marking = vec![replace(" ", SPACE_MARK)];
    let mut unmarking =
        vec![replace(SPACE_MARK, " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
    if prefix == SpacePrefix::Always {
        marking.insert(0, json!({"type": "Prepend", "prepend": SPACE_MARK}));
    }
    if prefix != SpacePrefix::Never {
        unmarking.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    }
    let decoder = json!({"type": "Sequence", "decoders": unmarking});
    if prefix == SpacePrefix::AtStart {
        let pre_tokenizer = json!({
            "type": "Metaspace", "replacement": SPACE_MARK,
            "prepend_scheme": "first", "split": false,
        });
        return Stages { normalizer: Value::Null, pre_tokenizer, decoder };
    }
    let normalizer = json!({"type": "Sequence", "normalizers": marking});
    Stages { normalizer, pre_tokenizer: Value::Null, decoder }
}
