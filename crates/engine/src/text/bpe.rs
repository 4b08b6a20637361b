//! Byte-pair encoding from a few flat arrays.
//!
//! The BPE of the `tokenizers` crate keeps every token twice, in separate strings, and reads its
//! merges into a tree first. For Llama 3's vocabulary that peaks at over 100 MiB, which a small
//! device does not have. This one gives the same ids, and streams the JSON into its arrays.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fmt;
use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};
use serde::Deserialize;
use serde::de::{self, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;
use tokenizers::Token;

/// The most ids that a tokenizer of any kind may have.
pub(super) const MAX_TOKENS: usize = 1 << 22;

/// The `model` of a `tokenizer.json`, with its two large fields not yet parsed.
#[derive(Deserialize)]
pub(super) struct ModelJson<'a> {
    #[serde(rename = "type")]
    kind: Option<String>,
    #[serde(borrow)]
    vocab: &'a RawValue,
    #[serde(borrow)]
    merges: Option<&'a RawValue>,
    unk_token: Option<String>,
    fuse_unk: Option<bool>,
    byte_fallback: Option<bool>,
    ignore_merges: Option<bool>,
    dropout: Option<f32>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    /// Version 2 of the format has this flag in place of a `ByteLevel` pre-tokenizer.
    pub byte_level: Option<bool>,
}

/// Upper bounds on what a BPE model holds.
#[derive(Clone, Copy)]
pub(super) struct BpeSize {
    pub tokens: usize,
    /// The length of all the tokens' spellings together.
    pub spelling_bytes: usize,
    pub merges: usize,
}

impl BpeSize {
    pub fn resident_bytes(self) -> usize {
        // A hash table's slot takes 5 bytes, and as few as 7 slots in 16 are full.
        const BYTES_PER_TOKEN: usize = size_of::<Spelling>() + size_of::<u32>() + 12;
        self.spelling_bytes + self.tokens * BYTES_PER_TOKEN + self.merges * size_of::<Merge>()
    }
}

impl ModelJson<'_> {
    /// `None` unless this is plain BPE, as the tokenizers of all current language models are.
    pub fn bpe_size(&self) -> Option<BpeSize> {
        let mut affixes = self.continuing_subword_prefix.iter().chain(&self.end_of_word_suffix);
        let is_plain = self.kind.as_deref().is_none_or(|kind| kind == "BPE")
            && self.dropout.is_none_or(|share| share == 0.0)
            && affixes.all(String::is_empty);
        let merges = self.merges.filter(|_| is_plain)?.get();
        let strings = |json: &str| json.bytes().filter(|&byte| byte == b'"').count() / 2;
        let are_pairs = merges.strip_prefix('[')?.trim_start().starts_with('[');
        let tokens = strings(self.vocab.get());
        // Beside its spelling, a token has at least two quotes, a colon and a digit.
        Some(BpeSize {
            tokens,
            spelling_bytes: self.vocab.get().len().saturating_sub(4 * tokens),
            merges: strings(merges) / if are_pairs { 2 } else { 1 },
        })
    }
}

const ABSENT: u32 = u32::MAX;

/// One token of the vocabulary.
struct Spelling {
    /// Where the token's text ends in [`Spellings::text`]. It starts where the last token's ends.
    end: u32,
    id: u32,
}

/// The vocabulary, searchable by text and by id.
struct Spellings {
    text: String,
    entries: Vec<Spelling>,
    /// Indices of `entries`, hashed by their text.
    by_text: HashTable<u32>,
    /// For each id, its index in `entries`, or [`ABSENT`].
    by_id: Vec<u32>,
    hasher: DefaultHashBuilder,
}

fn text_of<'a>(text: &'a str, entries: &[Spelling], index: u32) -> &'a str {
    let start = index.checked_sub(1).map_or(0, |before| entries[before as usize].end);
    &text[start as usize..entries[index as usize].end as usize]
}

impl Spellings {
    fn with_capacity(size: BpeSize) -> Self {
        Self {
            text: String::with_capacity(size.spelling_bytes),
            entries: Vec::with_capacity(size.tokens),
            by_text: HashTable::with_capacity(size.tokens),
            by_id: Vec::with_capacity(size.tokens),
            hasher: DefaultHashBuilder::default(),
        }
    }

    /// A spelling that comes twice keeps its later id.
    fn insert(&mut self, spelling: &str, id: u32) {
        let Self { text, entries, by_text, by_id, hasher } = self;
        let index = entries.len() as u32;
        text.push_str(spelling);
        entries.push(Spelling { end: text.len() as u32, id });
        let stored = |index: &u32| text_of(text, entries, *index);
        let is_same = |index: &u32| stored(index) == spelling;
        let rehash = |index: &u32| hasher.hash_one(stored(index));
        let mut slot = by_text.entry(hasher.hash_one(spelling), is_same, rehash).or_insert(index);
        let earlier = std::mem::replace(slot.get_mut(), index);
        by_id.resize(by_id.len().max(id as usize + 1), ABSENT);
        by_id[entries[earlier as usize].id as usize] = ABSENT;
        by_id[id as usize] = index;
    }

    fn id(&self, spelling: &str) -> Option<u32> {
        let is_same = |&index: &u32| text_of(&self.text, &self.entries, index) == spelling;
        let index = self.by_text.find(self.hasher.hash_one(spelling), is_same)?;
        Some(self.entries[*index as usize].id)
    }

    fn spelling(&self, id: u32) -> Option<&str> {
        let index = self.by_id.get(id as usize).filter(|&&index| index != ABSENT)?;
        Some(text_of(&self.text, &self.entries, *index))
    }
}

/// Two neighbouring tokens that join. The lowest rank goes first.
#[derive(Clone, Copy)]
struct Merge {
    pair: [u32; 2],
    rank: u32,
    joined: u32,
}

pub(super) struct Bpe {
    spellings: Spellings,
    /// The merges, sorted by their pairs.
    merges: Vec<Merge>,
    /// The token for a character that has none. Without it, such a character is dropped.
    unknown: Option<String>,
    /// Whether a run of unknown characters is one token.
    fuses_unknown: bool,
    /// Whether a character that has no token is first tried as tokens such as `<0x0A>`.
    falls_back_to_bytes: bool,
    /// Whether a word that is in the vocabulary is one token, whatever the merges would give.
    takes_whole_words: bool,
}

/// One token of a word that is being merged, in a doubly linked list.
#[derive(Clone, Copy)]
struct Symbol {
    /// The token's id, or [`ABSENT`] once the symbol has been joined to the one before it.
    id: u32,
    /// The symbol covers bytes `start..end` of the word.
    start: usize,
    end: usize,
    previous: Option<usize>,
    next: usize,
}

impl Bpe {
    pub fn parse(model: &ModelJson, size: BpeSize) -> serde_json::Result<Self> {
        let mut spellings = Spellings::with_capacity(size);
        model.vocab.deserialize_map(VocabularyReader(&mut spellings))?;
        let mut merges = Vec::with_capacity(size.merges);
        if let Some(json) = model.merges {
            json.deserialize_seq(MergesReader { spellings: &spellings, merges: &mut merges })?;
        }
        // A pair that comes twice keeps its later rank.
        merges.sort_unstable_by_key(|merge| (merge.pair, Reverse(merge.rank)));
        merges.dedup_by_key(|merge| merge.pair);
        Ok(Self {
            spellings,
            merges,
            unknown: model.unk_token.clone(),
            fuses_unknown: model.fuse_unk.unwrap_or_default(),
            falls_back_to_bytes: model.byte_fallback.unwrap_or_default(),
            takes_whole_words: model.ignore_merges.unwrap_or_default(),
        })
    }

    pub fn id(&self, spelling: &str) -> Option<u32> {
        self.spellings.id(spelling)
    }

    pub fn spelling(&self, id: u32) -> Option<&str> {
        self.spellings.spelling(id)
    }

    /// The number of tokens.
    pub fn count(&self) -> usize {
        self.spellings.by_text.len()
    }

    /// One more than the highest id.
    pub fn id_limit(&self) -> usize {
        self.spellings.by_id.len()
    }

    pub fn tokenize(&self, word: &str) -> tokenizers::Result<Vec<Token>> {
        if self.takes_whole_words
            && let Some(id) = self.id(word)
        {
            return Ok(vec![Token::new(id, word.into(), (0, word.len()))]);
        }
        let mut symbols = self.letters(word)?;
        self.merge(&mut symbols);
        let token = |&Symbol { id, start, end, .. }: &Symbol| {
            Token::new(id, self.spelling(id).unwrap_or_default().into(), (start, end))
        };
        Ok(symbols.iter().filter(|symbol| symbol.id != ABSENT).map(token).collect())
    }

    /// The symbols of `word` before any merge.
    fn letters(&self, word: &str) -> tokenizers::Result<Vec<Symbol>> {
        let mut symbols: Vec<Symbol> = Vec::with_capacity(word.len());
        let push = |symbols: &mut Vec<Symbol>, id, start, end| {
            let (previous, next) = (symbols.len().checked_sub(1), symbols.len() + 1);
            symbols.push(Symbol { id, start, end, previous, next });
        };
        let mut follows_unknown = false;
        for (start, letter) in word.char_indices() {
            let end = start + letter.len_utf8();
            let may_fuse = std::mem::take(&mut follows_unknown) && self.fuses_unknown;
            if let Some(id) = self.id(&word[start..end]) {
                push(&mut symbols, id, start, end);
            } else if let Some(ids) = self.byte_tokens(&word[start..end]) {
                (start..).zip(ids).for_each(|(at, id)| push(&mut symbols, id, at, at + 1));
            } else if let Some(unknown) = &self.unknown {
                let id = self.id(unknown).ok_or("its token for unknown text does not exist")?;
                match symbols.last_mut().filter(|_| may_fuse) {
                    Some(last) => last.end = end,
                    None => push(&mut symbols, id, start, end),
                }
                follows_unknown = true;
            }
        }
        Ok(symbols)
    }

    fn byte_tokens(&self, letter: &str) -> Option<Vec<u32>> {
        let ids = letter.bytes().map(|byte| self.id(&format!("<0x{byte:02X}>")));
        self.falls_back_to_bytes.then(|| ids.collect()).flatten()
    }

    /// Joins the pair with the lowest rank, the leftmost of equals, until no pair is left.
    fn merge(&self, symbols: &mut [Symbol]) {
        let merge_at = |symbols: &[Symbol], left: usize| {
            let pair = [symbols[left].id, symbols.get(symbols[left].next)?.id];
            let found = self.merges.binary_search_by_key(&pair, |merge| merge.pair);
            found.ok().map(|index| self.merges[index])
        };
        let queued =
            |symbols: &[Symbol], left| Some(Reverse((merge_at(symbols, left)?.rank, left)));
        let mut queue: BinaryHeap<_> =
            (0..symbols.len()).filter_map(|left| queued(symbols, left)).collect();
        while let Some(Reverse((rank, left))) = queue.pop() {
            // Either symbol may have joined another since this pair was queued.
            let Some(merge) = merge_at(symbols, left).filter(|merge| merge.rank == rank) else {
                continue;
            };
            let right = symbols[left].next;
            let Symbol { end, next, .. } = symbols[right];
            symbols[right].id = ABSENT;
            symbols[left] = Symbol { id: merge.joined, end, next, ..symbols[left] };
            if let Some(following) = symbols.get_mut(next) {
                following.previous = Some(left);
            }
            let changed = symbols[left].previous.into_iter().chain([left]);
            queue.extend(changed.filter_map(|left| queued(symbols, left)));
        }
    }
}

/// A JSON string, which is copied only if it has escapes.
#[derive(Deserialize)]
struct JsonString<'a>(#[serde(borrow)] Cow<'a, str>);

struct VocabularyReader<'a>(&'a mut Spellings);

impl<'de> Visitor<'de> for VocabularyReader<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object of tokens and their ids")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut tokens: A) -> Result<(), A::Error> {
        while let Some((JsonString(spelling), id)) = tokens.next_entry::<_, u32>()? {
            if id as usize >= MAX_TOKENS {
                return Err(de::Error::custom(format_args!("its ids must be below {MAX_TOKENS}")));
            }
            self.0.insert(&spelling, id);
        }
        Ok(())
    }
}

/// The two spellings of a merge.
#[derive(Deserialize)]
#[serde(untagged)]
enum MergeJson<'a> {
    Pair(#[serde(borrow)] [JsonString<'a>; 2]),
    /// The two tokens, with a space between them.
    Line(#[serde(borrow)] JsonString<'a>),
}

struct MergesReader<'a> {
    spellings: &'a Spellings,
    merges: &'a mut Vec<Merge>,
}

impl<'de> Visitor<'de> for MergesReader<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a list of merges")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        let id = |token: &str| {
            let complaint = || de::Error::custom(format_args!("{token:?} is merged, but no token"));
            self.spellings.id(token).ok_or_else(complaint)
        };
        let mut joined = String::new();
        while let Some(merge) = list.next_element::<MergeJson>()? {
            let (left, right) = match &merge {
                MergeJson::Pair([JsonString(left), JsonString(right)]) => (&**left, &**right),
                MergeJson::Line(JsonString(line)) if line.starts_with("#version") => continue,
                MergeJson::Line(JsonString(line)) => line.split_once(' ').ok_or_else(|| {
                    de::Error::custom(format_args!("the merge {line:?} is not two tokens"))
                })?,
            };
            joined.clear();
            joined.extend([left, right]);
            let (pair, rank) = ([id(left)?, id(right)?], self.merges.len() as u32);
            self.merges.push(Merge { pair, rank, joined: id(&joined)? });
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;
    use tokenizers::Model;

    use super::*;

    proptest! {
        #![proptest_config(crate::property_config())]

        #[test]
        fn the_tokens_are_those_of_the_tokenizers_crate(
            picks in prop::collection::vec(any::<[prop::sample::Index; 2]>(), 0..40),
            [as_pairs, fuse_unk, byte_fallback, ignore_merges] in any::<[bool; 4]>(),
            words in prop::collection::vec("[ab\"éz]{0,30}", 8),
        ) {
            let mut tokens = Vec::from(["a", "b", "\""].map(String::from));
            let mut merges = Vec::new();
            for pick in picks {
                let pair = pick.map(|index| index.get(&tokens).clone());
                if pair.concat().len() < 9 {
                    tokens.push(pair.concat());
                    merges.push(if as_pairs { json!(pair) } else { json!(pair.join(" ")) });
                }
            }
            tokens.extend(["?", "<0xC3>", "<0xA9>", "<0x7A>"].map(String::from));
            let vocab = serde_json::Map::from_iter(tokens.into_iter().zip((0..).map(|id| json!(id))));
            let json = json!({
                "type": "BPE", "vocab": vocab, "merges": merges, "unk_token": "?",
                "fuse_unk": fuse_unk, "byte_fallback": byte_fallback, "ignore_merges": ignore_merges,
            }).to_string();

            let reference: tokenizers::models::bpe::BPE = serde_json::from_str(&json).unwrap();
            let model: ModelJson = serde_json::from_str(&json).unwrap();
            let size = model.bpe_size().unwrap();
            let ours = Bpe::parse(&model, size).unwrap();
            prop_assert!(ours.count() <= size.tokens && ours.merges.len() <= size.merges);
            prop_assert_eq!(ours.count(), reference.get_vocab_size());
            for word in words {
                prop_assert_eq!(ours.tokenize(&word).unwrap(), reference.tokenize(&word).unwrap());
            }
        }
    }
}
