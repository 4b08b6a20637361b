//! Encoding, through the stages of the `tokenizers` crate.

use tokenizers::{Model, ModelWrapper, OffsetReferential, OffsetType, PreTokenizer, Token};

use super::Vocabulary;
use crate::{Error, Result};

/// The longest text that is encoded in one call. Encoding takes about 100 bytes for each byte.
const MAX_TEXT_BYTES: usize = 64 << 20;

/// Where a text came from.
#[derive(Clone, Copy)]
pub enum Framing<'a> {
    /// Straight from the caller. It gets the model's BOS, unless it starts with it.
    Plain,
    /// From a chat template, which writes every control token that it needs.
    ///
    /// Where a message spelled a control token, one of its characters was swapped for a stand-in
    /// before rendering. These `(stand-in, original)` pairs are swapped back once the template's
    /// own control tokens have been found, so the message stays text.
    Chat(&'a [(char, char)]),
}

/// A model's tokenizer.
pub struct Tokenizer {
    stages: tokenizers::Tokenizer,
    vocabulary: Vocabulary,
    bos: Option<u32>,
}

/// Upper estimates of a tokenizer's memory, which are known before it is parsed.
#[derive(Clone, Copy)]
pub(crate) struct Footprint {
    /// Two hash maps of the tokens, and one of the merges.
    pub resident: usize,
    /// The parser first builds a tree of the whole file, with a node for every string.
    pub parsing: usize,
}

impl Footprint {
    pub fn of(json: &[u8], tokens: usize) -> Self {
        let (resident, quotes) =
            ((3 << 20) + 320 * tokens, json.iter().filter(|&&byte| byte == b'"'));
        Self { resident, parsing: resident + json.len() + 100 * quotes.count() }
    }

    /// For a BPE tokenizer that has not been seen: each token has an entry, and about one merge.
    pub fn typical(tokens: usize) -> Self {
        let Self { resident, parsing } = Self::of(&[], tokens);
        Self { resident, parsing: parsing + tokens * (60 + 100 * 6) }
    }
}

impl Tokenizer {
    /// Memory to set aside, for each token of the context, for encoding a prompt.
    pub(crate) const BYTES_PER_PROMPT_TOKEN: usize = 1024;

    /// Reads a `tokenizer.json`. The error says what is wrong with it.
    pub fn parse(json: &[u8], bos: Option<u32>) -> std::result::Result<Self, String> {
        // The crate panics on some malformed files instead of returning an error.
        let mut stages = std::panic::catch_unwind(|| tokenizers::Tokenizer::from_bytes(json))
            .unwrap_or_else(|_| Err("it is malformed".into()))
            .map_err(|error| format!("its tokenizer cannot be read ({error})"))?;
        // The model's cache of words can reach 80 MB on each thread, and is never freed.
        let mut model = stages.get_model().clone();
        model.resize_cache(0);
        stages
            .with_model(model)
            .with_padding(None)
            .with_truncation(None)
            .map_err(|e| e.to_string())?;
        Ok(Self { vocabulary: Vocabulary::of(&stages)?, stages, bos })
    }

    /// Its tokens.
    pub fn vocabulary(&self) -> &Vocabulary {
        &self.vocabulary
    }

    /// A checksum of its tokens, but for the added ones, in which related models often differ.
    pub fn vocabulary_crc(&self) -> u32 {
        let added = self.stages.get_added_vocabulary().get_added_tokens_decoder();
        let mut hasher = crc32fast::Hasher::new();
        let is_own = |id: &u32| self.vocabulary.has(*id) && !added.contains_key(id);
        for id in (0..self.vocabulary.count() as u32).filter(is_own) {
            hasher.update(&id.to_le_bytes());
            hasher.update(self.vocabulary.bytes(id));
        }
        hasher.finalize()
    }

    /// The id of the token that is spelled so.
    pub fn id_of(&self, spelling: &str) -> Option<u32> {
        self.stages.token_to_id(spelling)
    }

    /// The tokens that are matched whole, before any splitting, with their ids.
    pub fn added_tokens(&self) -> impl Iterator<Item = (u32, &str)> {
        let added = self.stages.get_added_vocabulary().get_added_tokens_decoder();
        added.iter().map(|(&id, token)| (id, token.content.as_str()))
    }

    /// The token that the file's own post-processor puts before a text.
    pub fn inserted_bos(&self) -> Option<u32> {
        let encoding = self.stages.encode("a", true).ok()?;
        (encoding.get_special_tokens_mask().first() == Some(&1)).then(|| encoding.get_ids()[0])
    }

    /// The tokens of `text`.
    pub fn encode(&self, text: &str, framing: Framing) -> Result<Vec<u32>> {
        check_length(text)?;
        let stand_ins = if let Framing::Chat(stand_ins) = framing { stand_ins } else { &[] };
        let mut ids = self
            .run_stages(text, stand_ins)
            .map_err(|error| Error::Argument(format!("the text cannot be tokenized: {error}")))?;
        if let (Framing::Plain, Some(bos)) = (framing, self.bos)
            && ids.first() != Some(&bos)
        {
            ids.insert(0, bos);
        }
        Ok(ids)
    }

    /// [`Self::encode`] for a prompt. One that is far too long is only counted, piece by piece,
    /// so that refusing it is quick and does not break the memory ceiling.
    pub fn encode_prompt(&self, text: &str, framing: Framing, context: usize) -> Result<Vec<u32>> {
        const PIECE: usize = 8 << 10;
        check_length(text)?;
        if text.len() > PIECE.max(4 * context) {
            let (mut rest, mut tokens, mut cuts) = (text, 0, 0);
            // Each cut may have changed the count a little.
            let overflows = |tokens, cuts: usize| tokens > context + 16 * cuts;
            while !rest.is_empty() && (cuts < 64 || !overflows(tokens, cuts)) {
                let mut end = rest.floor_char_boundary(PIECE);
                if end < rest.len() {
                    end = rest[..end].rfind(' ').filter(|&space| space > PIECE / 2).unwrap_or(end);
                }
                let as_part = if cuts == 0 { framing } else { framing.without_bos() };
                tokens += self.encode(&rest[..end], as_part)?.len();
                (rest, cuts) = (&rest[end..], cuts + 1);
            }
            if overflows(tokens, cuts) {
                let tokens = tokens * text.len() / (text.len() - rest.len());
                return Err(Error::ContextOverflow { tokens, exact: false, context });
            }
        }
        self.encode(text, framing)
    }

    fn run_stages(&self, text: &str, stand_ins: &[(char, char)]) -> tokenizers::Result<Vec<u32>> {
        let stages = &self.stages;
        let mut pieces =
            stages.get_added_vocabulary().extract_and_normalize(stages.get_normalizer(), text);
        if !stand_ins.is_empty() {
            let original = |c| stand_ins.iter().find(|pair| pair.0 == c).map_or(c, |pair| pair.1);
            pieces.normalize(|piece| {
                piece.map(original);
                Ok(())
            })?;
        }
        if let Some(pre_tokenizer) = stages.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut pieces)?;
        }
        pieces.tokenize(|piece| self.tokenize_text(stages.get_model(), piece.get()))?;
        let pieces = pieces.get_splits(OffsetReferential::Original, OffsetType::None);
        Ok(pieces.iter().flat_map(|piece| piece.2.iter().flatten()).map(|token| token.id).collect())
    }

    /// Some models have control tokens in their own vocabulary, and would match them in text.
    fn tokenize_text(&self, model: &ModelWrapper, text: &str) -> tokenizers::Result<Vec<Token>> {
        let mut tokens = Vec::new();
        for token in model.tokenize(text)? {
            if self.vocabulary.is_control(token.id) && text.contains(&token.value) {
                for letter in token.value.chars() {
                    tokens.extend(model.tokenize(letter.encode_utf8(&mut [0; 4]))?);
                }
            } else {
                tokens.push(token);
            }
        }
        Ok(tokens)
    }
}

impl Framing<'_> {
    fn without_bos(self) -> Self {
        if let Self::Plain = self { Self::Chat(&[]) } else { self }
    }
}

fn check_length(text: &str) -> Result<()> {
    let bytes = text.len();
    let complaint =
        || format!("the text has {bytes} bytes; split it into parts of at most {MAX_TEXT_BYTES}");
    (bytes <= MAX_TEXT_BYTES).then_some(()).ok_or_else(|| Error::Argument(complaint()))
}
