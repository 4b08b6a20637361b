//! Turns a [`Form`] into a [`Constraint`], within a limit on memory.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use llguidance::api::{GrammarWithLexer, ParserLimits, TopLevelGrammar};
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

use super::allowance::Allowance;
use super::constraint::{Constraint, ExtraTokens, SchemaRules};
use super::form::{Form, Guide, HANDOVER_BYTE, PROSE_BYTE, ValueForm, is_reserved};
use super::refusal::{about, refusal};
use super::rewrite::Rewritten;
use super::{cost, rewrite};
use crate::error::Result;
use crate::text::Vocabulary;

const MAX_SCHEMA_BYTES: usize = 256 << 10;
/// What llguidance takes for each byte of a guide's grammar, rounded up.
const GRAMMAR_BYTES: usize = 100;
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
    /// Holds the vocabulary as a trie, followed by the `extra` tokens.
    factory: ParserFactory,
    extra: ExtraTokens,
    control_tokens: Arc<[u32]>,
    /// The bytes that one schema may take, to compile it and then to follow its answers.
    pub room: usize,
}

impl Schemas {
    /// What a schema may take of a request's `room`.
    pub fn usable(room: usize) -> usize {
        (room - STEP_BYTES).min(MAX_ROOM)
    }

    pub fn new(vocabulary: &Vocabulary, room: usize) -> Result<Self> {
        let (count, room) = (vocabulary.count() as u32, Self::usable(room));
        let extra = ExtraTokens { end: count, handover: count + 1, prose: count + 2 };

        // An empty word is never allowed.
        let word = |id| match vocabulary.bytes(id) {
            bytes if bytes.iter().any(is_reserved) => Vec::new(),
            bytes => bytes.to_vec(),
        };
        let end_word = vec![TokTrie::SPECIAL_TOKEN_MARKER, b'$'];
        let extra_words = [end_word, vec![HANDOVER_BYTE], vec![PROSE_BYTE]];
        let words = Vec::from_iter((0..count).map(word).chain(extra_words));
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, extra.end), &words);
        drop(words);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        // Slices would speed up masks inside strings, for several more copies of the trie.
        let mut factory = ParserFactory::new(&tokens, Default::default(), &[])
            .map_err(refusal)
            .map_err(about("json_schema"))?;
        let usual = ParserLimits::default();
        *factory.quiet().limits_mut() = ParserLimits {
            // A unit of fuel makes a node of a regex, or less.
            initial_lexer_fuel: usual.initial_lexer_fuel.min(room as u64 / 64),
            precompute_large_lexemes: false,
            verbose_errors: false,
            ..usual
        };
        platform::trim_heap();
        let control_tokens = (0..count).filter(|&id| vocabulary.is_control(id)).collect();
        Ok(Self { factory, extra, control_tokens, room })
    }

    /// Refuses a form whose compilation could take over `free_bytes`.
    pub fn compile(&self, form: &Form, free_bytes: usize) -> Result<Constraint> {
        // llguidance recurses through references and properties. `cost` counts that stack against
        // the room, so a stack of several times the room cannot overflow. Unused, it is free.
        let build = AssertUnwindSafe(|| self.build(form, free_bytes));
        let compiled = stacker::grow(4 * self.room, || catch_unwind(build));
        platform::trim_heap();
        compiled.unwrap_or_else(|_| Err(about(form.option())(refusal("its compiler failed on it"))))
    }

    fn build(&self, form: &Form, free_bytes: usize) -> Result<Constraint> {
        let (allowance, mut kept_bytes) = (&mut Allowance::new(free_bytes), 0);
        let mut matcher = |grammar: TopLevelGrammar| {
            let create = || self.factory.create_parser(grammar.clone());
            let parser = platform::heap_growth(&mut kept_bytes, create);
            Ok(Matcher::new(Ok(parser.map_err(refusal)?)))
        };
        let mut rules = SchemaRules {
            option: form.option(),
            extra: self.extra,
            control_tokens: Arc::clone(&self.control_tokens),
            guide_tokens: form.guide.iter().flat_map(|own| own.control_tokens.clone()).collect(),
            room: self.room,
            least_keys: None,
            is_one_line: false,
        };
        let value = form.value.as_ref().map(|value| match value {
            ValueForm::Json(text) => {
                let Prepared { rewritten, has_own_options } = prepare(text, allowance)?;
                rules.least_keys = Some(rewritten.least_keys);
                rules.is_one_line = !has_own_options;
                matcher(TopLevelGrammar::from_json_schema(rewritten.schema))
            }
            ValueForm::Regex(regex) => {
                prepare(&json!({"type": "string", "pattern": regex}).to_string(), allowance)?;
                matcher(TopLevelGrammar::from_regex(regex))
            }
        });
        let value = value.transpose().map_err(about(form.option()))?;
        let guide = form.guide.as_ref().map(|guide| matcher(grammar_of(guide, allowance)?));
        let guide = guide.transpose().map_err(about("tools"))?;
        Ok(Constraint::new(guide, value, rules, kept_bytes))
    }
}

/// A schema that llguidance can be trusted with.
struct Prepared {
    rewritten: Rewritten,
    /// Whether the schema sets llguidance's options, which then also decide the spacing.
    has_own_options: bool,
}

fn prepare(text: &str, allowance: &mut Allowance) -> Result<Prepared> {
    if text.len() > MAX_SCHEMA_BYTES {
        return Err(refusal(format_args!("it is over {MAX_SCHEMA_BYTES} bytes")));
    }
    allowance.spend_on_parsing(text)?;
    let schema: Value = serde_json::from_str(text).map_err(refusal)?;
    let options = schema.get("x-guidance").cloned();
    let is_lenient = options.as_ref().is_some_and(|options| options["lenient"] == true);
    let mut rewritten = rewrite::rewrite(schema, is_lenient, allowance)?;
    cost::spend_on_compiling(&rewritten.schema, allowance)?;
    let has_own_options = options.is_some();
    rewritten.schema["x-guidance"] =
        options.unwrap_or_else(|| json!({"whitespace_pattern": WHITESPACE}));
    Ok(Prepared { rewritten, has_own_options })
}

fn grammar_of(guide: &Guide, allowance: &mut Allowance) -> Result<TopLevelGrammar> {
    allowance.spend(guide.lark.len() * GRAMMAR_BYTES)?;
    let mut grammar = TopLevelGrammar::from_lark(guide.lark.clone());
    for (number, text) in guide.schemas.iter().enumerate() {
        let mut schema = prepare(text, allowance)?.rewritten.schema;
        schema["x-guidance"]["whitespace_pattern"] = WHITESPACE.into();
        let name = Some(format!("schema{number}"));
        grammar
            .grammars
            .push(GrammarWithLexer { name, ..GrammarWithLexer::from_json_schema(schema) });
    }
    Ok(grammar)
}
