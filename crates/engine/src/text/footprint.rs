//! Upper estimates of the memory that handling text takes, known before a tokenizer is parsed.

use serde_json::value::RawValue;

use super::bpe::{BpeSize, ModelJson};
use super::tokenizer_json::TokenizerJson;

const MIB: usize = 1 << 20;
/// The pre-tokenizer's regexes, and the states that they cache.
const REGEX_BYTES: usize = 3 * MIB;
/// A vocabulary's index for schemas is two copies of a trie, with some nodes for each token.
const INDEX_BYTES_PER_TOKEN: usize = 128;
const INDEXING_BYTES_PER_TOKEN: usize = 160;

/// The memory that one tokenizer takes, in bytes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Footprint {
    /// The tokenizer, and the index of its vocabulary that schemas need.
    pub resident: usize,
    /// What building the index for schemas takes for a moment, on top of `resident`.
    pub indexing: usize,
    /// The peak while loading, which is over before the last weights arrive.
    pub peak: usize,
}

impl Footprint {
    /// The footprint of a `tokenizer.json`, for a model that has so many `tokens`.
    pub fn of(json: &[u8], tokens: usize) -> Self {
        let file = serde_json::from_slice::<TokenizerJson>(json).ok();
        let added = file.as_ref().and_then(|file| file.added_tokens).map_or("", RawValue::get);
        let model = file.and_then(|file| serde_json::from_str::<ModelJson>(file.model.get()).ok());
        // Each added token is in several maps, and in an automaton that finds them.
        let added_bytes = 8 * added.len();
        match model.and_then(|model| model.bpe_size()) {
            Some(size) => Self::new(tokens, bpe_bytes(size) + added_bytes, json.len()),
            None => {
                // The `tokenizers` crate first builds a tree, with a node for every string.
                let quotes = json.iter().filter(|&&byte| byte == b'"').count();
                Self::new(tokens, 320 * tokens + added_bytes, json.len() + 100 * quotes)
            }
        }
    }

    /// An estimate for a BPE tokenizer of so many `tokens` whose file is not at hand.
    pub fn typical(tokens: usize) -> Self {
        let size = BpeSize { tokens, spelling_bytes: 22 * tokens, merges: 3 * tokens / 2 };
        Self::new(tokens, bpe_bytes(size), 100 * tokens)
    }

    fn new(tokens: usize, tokenizer_bytes: usize, parsing_bytes: usize) -> Self {
        let resident = REGEX_BYTES + tokenizer_bytes + tokens * INDEX_BYTES_PER_TOKEN;
        let indexing = tokens * INDEXING_BYTES_PER_TOKEN;
        Self { resident, indexing, peak: resident + parsing_bytes.max(indexing) }
    }
}

/// The size of the BPE model, and of the [`super::Vocabulary`] that has its tokens again as bytes.
fn bpe_bytes(size: BpeSize) -> usize {
    size.resident_bytes() + size.spelling_bytes + 5 * size.tokens
}
