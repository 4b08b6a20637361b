//! Turns a schema's text into a [`Constraint`], within a limit on memory.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use llguidance::api::{ParserLimits, TopLevelGrammar};
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

use super::allowance::Allowance;
use super::constraint::{Constraint, SchemaRules};
use super::refusal::refusal;
use super::{cost, rewrite};
use crate::error::Result;
use crate::text::Vocabulary;

const MAX_SCHEMA_BYTES: usize = 256 << 10;
/// The most bytes for one schema. More would only buy a compilation that takes seconds.
const MAX_ROOM: usize = 32 << 20;
/// What one token can add before the room is checked again, as in a very ambiguous schema.
const STEP_BYTES: usize = 5 << 20;
/// A model may write a space, or start an indented line, between two parts of the JSON. If it may
/// not, it writes something that it finds unlikely instead. If it may write any amount, a model
/// that is unsure writes nothing else. `tracker` narrows this further.
const WHITESPACE: &str = r" | ?\n[ \t]{0,32}";

/// Compiles schemas for one vocabulary.
pub(crate) struct Schemas {
    /// Holds the vocabulary as a trie, with one more token that stands for all that end an answer.
    factory: ParserFactory,
    /// The bytes that one schema may take, to compile it and then to follow its answers.
    pub room: usize,
}

impl Schemas {
    pub fn new(vocabulary: &Vocabulary, room: usize) -> Result<Self> {
        let (end, room) = (vocabulary.count() as u32, (room - STEP_BYTES).min(MAX_ROOM));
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
        let usual = ParserLimits::default();
        *factory.quiet().limits_mut() = ParserLimits {
            // A unit of fuel makes a node of a regex, or less.
            initial_lexer_fuel: usual.initial_lexer_fuel.min(room as u64 / 64),
            precompute_large_lexemes: false,
            verbose_errors: false,
            ..usual
        };
        platform::trim_heap();
        Ok(Self { factory, room })
    }

    /// Refuses a schema whose compilation could take over `free_bytes`.
    pub fn compile(&self, text: &str, free_bytes: usize) -> Result<Constraint> {
        if text.len() > MAX_SCHEMA_BYTES {
            return Err(refusal(format_args!("it is over {MAX_SCHEMA_BYTES} bytes")));
        }
        // llguidance recurses through references and properties. `cost` counts that stack against
        // the room, so a stack of several times the room cannot overflow. Unused, it is free.
        let build = AssertUnwindSafe(|| self.build(text, free_bytes));
        let compiled = stacker::grow(4 * self.room, || catch_unwind(build));
        platform::trim_heap();
        compiled.unwrap_or_else(|_| Err(refusal("its compiler failed on it")))
    }

    fn build(&self, text: &str, free_bytes: usize) -> Result<Constraint> {
        let mut allowance = Allowance::new(free_bytes);
        allowance.spend_on_parsing(text)?;
        let schema: Value = serde_json::from_str(text).map_err(refusal)?;
        // A schema may set llguidance's options, which then also decide the spacing.
        let options = schema.get("x-guidance").cloned();
        let is_lenient = options.as_ref().is_some_and(|options| options["lenient"] == true);
        let mut rewritten = rewrite::rewrite(schema, is_lenient, &mut allowance)?;
        cost::spend_on_compiling(&rewritten.schema, &mut allowance)?;

        let is_one_line = options.is_none();
        rewritten.schema["x-guidance"] =
            options.unwrap_or_else(|| json!({"whitespace_pattern": WHITESPACE}));
        let mut kept_bytes = 0;
        let grammar = || TopLevelGrammar::from_json_schema(rewritten.schema.clone());
        let parser =
            platform::heap_growth(&mut kept_bytes, || self.factory.create_parser(grammar()));
        let rules = SchemaRules {
            end: self.factory.tok_env().tok_trie().eos_token(),
            room: self.room,
            least_keys: rewritten.least_keys,
            is_one_line,
        };
        Ok(Constraint::new(Matcher::new(Ok(parser.map_err(refusal)?)), rules, kept_bytes))
    }
}
