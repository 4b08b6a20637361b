//! Keeps an answer to a JSON schema, through llguidance.

use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

use super::Vocabulary;
use crate::{Error, Result};

const MAX_SCHEMA_BYTES: usize = 256 << 10;
/// Each takes up to a KiB.
const MAX_LEXER_STATES: usize = 20_000;

fn refusal(why: impl ToString) -> Error {
    let why = why.to_string();
    let first = why.lines().next().unwrap_or_default();
    Error::Argument(format!("`json_schema` cannot be enforced: {first}; simplify it"))
}

/// A vocabulary as a trie. It has one more token, which stands for all that end an answer.
pub(crate) struct Schemas(ParserFactory);

impl Schemas {
    pub fn new(vocabulary: &Vocabulary) -> Result<Self> {
        let end = vocabulary.count() as u32;
        // An empty word is never allowed. No text has the byte that marks a special one.
        let word = |id| match vocabulary.bytes(id) {
            _ if id == end => vec![TokTrie::SPECIAL_TOKEN_MARKER, b'$'],
            bytes if vocabulary.is_control(id) || bytes.contains(&0xff) => Vec::new(),
            bytes => bytes.to_vec(),
        };
        let trie =
            TokTrie::from(&TokRxInfo::new(end + 1, end), &Vec::from_iter((0..=end).map(word)));
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        // Slices would speed up masks inside strings, for several more copies of the trie.
        let mut factory = ParserFactory::new(&tokens, Default::default(), &[]).map_err(refusal)?;
        let limits = factory.quiet().limits_mut();
        (limits.max_lexer_states, limits.verbose_errors) = (MAX_LEXER_STATES, false);
        platform::trim_heap();
        Ok(Self(factory))
    }

    pub fn compile(&self, text: &str) -> Result<Constraint> {
        if text.len() > MAX_SCHEMA_BYTES {
            return Err(refusal(format_args!("it is over {MAX_SCHEMA_BYTES} bytes")));
        }
        let mut schema: Value = serde_json::from_str(text).map_err(refusal)?;
        // With free whitespace, a model that is unsure writes nothing else.
        let spacing =
            json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "});
        schema.as_object_mut().map(|keys| keys.entry("x-guidance").or_insert(spacing));
        let parser = self.0.create_parser(TopLevelGrammar::from_json_schema(schema));
        let end = self.0.tok_env().tok_trie().eos_token();
        Ok(Constraint { matcher: Matcher::new(Ok(parser.map_err(refusal)?)), end })
    }
}

/// How far one answer has got through its schema.
#[derive(Clone)]
pub(crate) struct Constraint {
    matcher: Matcher,
    end: u32,
}

/// The tokens that can come next.
pub(crate) struct Allowed {
    tokens: SimpleVob,
    end: u32,
}

impl Constraint {
    pub fn allowed(&mut self) -> Result<Allowed> {
        Ok(Allowed { tokens: self.matcher.compute_mask_or_eos().map_err(refusal)?, end: self.end })
    }

    /// Takes in an allowed token of text, and says whether nothing can follow it.
    pub fn consume(&mut self, token: u32) -> Result<bool> {
        self.matcher.consume_token(token).map_err(refusal)?;
        Ok(self.matcher.is_stopped())
    }
}

impl Allowed {
    /// Rules out the others. `ends` are allowed if the text so far is a whole value.
    pub fn apply(&self, scores: &mut [f32], ends: &[u32]) {
        let is_whole = self.tokens.is_allowed(self.end);
        for (score, id) in scores.iter_mut().zip(0..) {
            let as_text = id < self.end && self.tokens.is_allowed(id);
            if (as_text || is_whole) && if ends.contains(&id) { is_whole } else { as_text } {
                continue;
            }
            *score = f32::NEG_INFINITY;
        }
    }
}
