//! Works out what llguidance would take to compile a rewritten schema, before it is asked to.
//!
//! llguidance merges the parts of an `allOf`, and a `$ref` or an `anyOf` with the keywords beside
//! it, by copying. A few hundred bytes of schema can so grow exponentially. The same merges are
//! made here on outlines, which share what llguidance would copy and only count its size.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use llguidance::derivre::{Regex, RegexBuilder};
use serde_json::{Map, Value};

use super::allowance::Allowance;
use super::refusal::refusal;
use super::rewrite::definition;
use crate::error::Result;

// The bytes that llguidance takes for each of these things, measured and rounded up.
/// A literal or a plain type, in llguidance's tree and then in its lexer.
const SCALAR_BYTES: usize = 500;
/// A range of numbers, or a pattern, besides its text.
const REGEX_BYTES: usize = 2000;
/// One byte of a literal or a name.
const TEXT_BYTES: usize = 16;
/// One byte of a pattern.
const PATTERN_BYTES: usize = 250;
/// A class of characters that has hundreds of ranges, such as `\p{L}`.
const UNICODE_CLASS_BYTES: usize = 12_000;
/// An object or an array, in the grammar and on the stack.
const CONTAINER_BYTES: usize = 2000;
/// One member that an object or an array names.
const MEMBER_BYTES: usize = 6000;
/// The stack for each schema on the way from a definition to a `$ref` in it.
const LEVEL_BYTES: usize = 5000;

// The steps of llguidance's quadratic loops that each of these things counts as.
/// Merging two schemas.
const MERGE_STEPS: usize = 200;
/// Checking that two patterns are disjoint.
const PATTERN_PAIR_STEPS: usize = 20_000;
/// A class of characters that ignores case.
const CASELESS_CLASS_STEPS: usize = 400_000;
/// Checking that a pattern has a text of some length.
const LENGTH_CHECK_STEPS: usize = 20_000;
/// One pair of containers among a schema's options.
const RIVAL_STEPS: usize = 30;

/// How deep merges may reach, through members and references.
const MAX_DEPTH: usize = 256;

/// Refuses `schema` if compiling it would take more than is left of the `allowance`.
pub(super) fn spend_on_compiling(schema: &Value, allowance: &mut Allowance) -> Result<()> {
    let schemas = Vec::from_iter(schema["$defs"].as_object().into_iter().flat_map(Map::values));
    let outlines = vec![Definition::Unvisited; schemas.len()];
    let deepest_reference = vec![0; schemas.len()];
    let mut outliner = Outliner { schemas, outlines, deepest_reference, depth: 0, allowance };
    (0..outliner.schemas.len()).try_for_each(|number| outliner.definition(number).map(drop))
}

/// What matters of a schema for its cost.
struct Outline {
    form: SchemaForm,
    /// The schema's memory, with each schema inside it counted as often as llguidance would copy it.
    bytes: usize,
    /// The work of compiling the schema, in steps of llguidance's quadratic loops.
    steps: usize,
}

type SharedOutline = Rc<Outline>;

enum SchemaForm {
    Anything,
    Nothing,
    /// A type that has no members.
    Scalar(&'static str),
    Reference(usize),
    Options(Vec<SharedOutline>),
    Container(Container),
}

/// An object, or an array, whose members are named by their indices.
struct Container {
    kind: &'static str,
    named: BTreeMap<Rc<str>, SharedOutline>,
    /// The schemas of all the other members.
    others: SharedOutline,
    /// Whether the schema has `minProperties` or `maxProperties`.
    is_counted: bool,
    /// Whether a named member is optional. If the container `is_counted` too, llguidance repeats
    /// the list of members once for each member.
    has_optional: bool,
}

#[derive(Clone)]
enum Definition {
    Unvisited,
    Open,
    Done(SharedOutline),
}

struct Outliner<'a> {
    schemas: Vec<&'a Value>,
    outlines: Vec<Definition>,
    /// For each definition, the deepest level at which a `$ref` points to it.
    deepest_reference: Vec<usize>,
    depth: usize,
    allowance: &'a mut Allowance,
}

fn leaf(form: SchemaForm, bytes: usize) -> SharedOutline {
    Rc::new(Outline { form, bytes, steps: 0 })
}

fn anything() -> SharedOutline {
    leaf(SchemaForm::Anything, 0)
}

impl Outliner<'_> {
    fn definition(&mut self, number: usize) -> Result<SharedOutline> {
        match std::mem::replace(&mut self.outlines[number], Definition::Open) {
            Definition::Open => {
                Err(refusal("a `$ref` that leads to itself has keywords beside it"))
            }
            Definition::Done(outline) => Ok(outline),
            Definition::Unvisited => {
                let outline = self.outline(self.schemas[number])?;
                self.allowance.spend(outline.bytes)?;
                self.allowance.work(outline.steps)?;
                Ok(outline)
            }
        }
        .inspect(|outline| self.outlines[number] = Definition::Done(Rc::clone(outline)))
    }

    fn deeper(
        &mut self,
        work: impl FnOnce(&mut Self) -> Result<SharedOutline>,
    ) -> Result<SharedOutline> {
        if self.depth == MAX_DEPTH {
            return Err(refusal(format_args!("it merges schemas over {MAX_DEPTH} levels deep")));
        }
        self.depth += 1;
        let outline = work(self)?;
        self.depth -= 1;
        self.allowance.check(outline.bytes).map(|()| outline)
    }

    fn outline(&mut self, schema: &Value) -> Result<SharedOutline> {
        let Value::Object(keywords) = schema else {
            return Ok(if schema == false { leaf(SchemaForm::Nothing, 0) } else { anything() });
        };
        self.deeper(|this| {
            let mut merged = this.type_keywords(keywords)?;
            for (keyword, value) in keywords {
                let list = value.as_array().map_or(&[][..], Vec::as_slice);
                let parts = match keyword.as_str() {
                    "$ref" => {
                        let Some(number) = definition(keywords) else { continue };
                        // llguidance descends into a definition once, from any of its references.
                        let deeper = this.depth.saturating_sub(this.deepest_reference[number]);
                        this.deepest_reference[number] += deeper;
                        this.allowance.spend(deeper * LEVEL_BYTES)?;
                        vec![leaf(SchemaForm::Reference(number), SCALAR_BYTES)]
                    }
                    "const" => vec![this.literal(value)?],
                    "enum" => {
                        let literals = list.iter().map(|value| this.literal(value));
                        vec![options(literals.collect::<Result<_>>()?)]
                    }
                    "allOf" => this.each(list)?,
                    "anyOf" => vec![options(this.each(list)?)],
                    "oneOf" => {
                        // llguidance compares every pair of its options.
                        let all = options(this.each(list)?);
                        this.allowance.work(all.bytes / SCALAR_BYTES * list.len() / 2)?;
                        vec![all]
                    }
                    _ => continue,
                };
                merged = parts.iter().try_fold(merged, |merged, part| this.merge(&merged, part))?;
            }
            Ok(merged)
        })
    }

    fn each(&mut self, schemas: &[Value]) -> Result<Vec<SharedOutline>> {
        schemas.iter().map(|schema| self.outline(schema)).collect()
    }

    fn literal(&mut self, value: &Value) -> Result<SharedOutline> {
        let members: Vec<(Rc<str>, _)> = match value {
            Value::Array(items) => (0..).map(|i: usize| i.to_string().into()).zip(items).collect(),
            Value::Object(fields) => fields.iter().map(|(k, v)| (k.as_str().into(), v)).collect(),
            Value::String(text) => {
                return Ok(leaf(
                    SchemaForm::Scalar("string"),
                    SCALAR_BYTES + text.len() * TEXT_BYTES,
                ));
            }
            Value::Number(_) => return Ok(leaf(SchemaForm::Scalar("number"), REGEX_BYTES)),
            Value::Bool(_) | Value::Null => {
                return Ok(leaf(SchemaForm::Scalar("word"), SCALAR_BYTES));
            }
        };
        let named = members.into_iter().map(|(name, value)| Ok((name, self.literal(value)?)));
        let (named, others) = (named.collect::<Result<_>>()?, leaf(SchemaForm::Nothing, 0));
        let kind = if value.is_array() { "array" } else { "object" };
        Ok(container(Container { kind, named, others, is_counted: false, has_optional: false }))
    }

    /// Outlines the keywords that describe a type, and not those that bring in other schemas.
    fn type_keywords(&mut self, keywords: &Map<String, Value>) -> Result<SharedOutline> {
        const OTHERS: [&str; 6] = ["$ref", "const", "enum", "allOf", "anyOf", "oneOf"];
        if keywords.keys().all(|keyword| OTHERS.contains(&keyword.as_str())) {
            return Ok(anything());
        }
        let kinds = match keywords.get("type") {
            Some(Value::Array(kinds)) => kinds.iter().filter_map(Value::as_str).collect(),
            Some(kind) => Vec::from_iter(kind.as_str()),
            None => vec!["null", "number", "string", "array", "object"],
        };
        let has = |keys: &[&str]| keys.iter().any(|key| keywords.contains_key(*key));
        let pattern =
            self.pattern_bytes(keywords.get("pattern").and_then(Value::as_str).unwrap_or(""))?;
        let scalar = |kind, bytes| Ok(leaf(SchemaForm::Scalar(kind), bytes));
        let outlines = kinds.into_iter().map(|kind| match kind {
            "object" => self.object(keywords),
            "array" => self.array(keywords),
            "string" if has(&["pattern", "format"]) => {
                let steps = LENGTH_CHECK_STEPS * usize::from(has(&["minLength", "maxLength"]));
                let (form, bytes) = (SchemaForm::Scalar("string"), REGEX_BYTES + pattern);
                Ok(Rc::new(Outline { form, bytes, steps }))
            }
            "string" => scalar("string", SCALAR_BYTES),
            "number" | "integer" => scalar("number", REGEX_BYTES),
            _ => scalar("word", SCALAR_BYTES),
        });
        Ok(options(outlines.collect::<Result<_>>()?))
    }

    fn pattern_bytes(&mut self, pattern: &str) -> Result<usize> {
        let mut classes = pattern.matches(r"\p").count() + pattern.matches(r"\P").count();
        let flags =
            |group: &str| group.split([':', ')']).next().is_some_and(|flags| flags.contains('i'));
        let wide = [r"\p", r"\P", r"\x", r"\u", r"\U", r"\W", r"\S", r"\D", "[:^", "[[^"];
        let is_wide = !pattern.is_ascii() || wide.iter().any(|start| pattern.contains(start));
        if is_wide && pattern.split("(?").skip(1).any(flags) {
            // To ignore case, a class beyond ASCII is gone through a character at a time.
            classes += pattern.matches('[').count();
            self.allowance.work(classes * CASELESS_CLASS_STEPS)?;
        }
        Ok(pattern.len() * PATTERN_BYTES + classes * UNICODE_CLASS_BYTES)
    }

    fn object(&mut self, keywords: &Map<String, Value>) -> Result<SharedOutline> {
        let fields = |key| keywords.get(key).and_then(Value::as_object).into_iter().flatten();
        let mut patterned = Vec::new();
        for (pattern, schema) in fields("patternProperties") {
            self.allowance.work(patterned.len() * PATTERN_PAIR_STEPS)?;
            let bytes = self.pattern_bytes(pattern)?;
            self.allowance.spend(10 * REGEX_BYTES + 2 * bytes)?;
            patterned.push((key_regex(pattern)?, self.outline(schema)?));
        }
        let mut named = BTreeMap::new();
        for (name, schema) in fields("properties") {
            let mut outline = self.outline(schema)?;
            for (regex, other) in &mut patterned {
                if regex.is_match(name) {
                    outline = self.merge(&outline, other)?;
                }
            }
            named.insert(name.as_str().into(), outline);
        }
        let mut others = Vec::from_iter(patterned.into_iter().map(|(_, outline)| outline));
        others.push(self.outline(keywords.get("additionalProperties").unwrap_or(&true.into()))?);
        let others = options(others);
        let required = keywords.get("required").and_then(Value::as_array).into_iter().flatten();
        let required = BTreeSet::from_iter(required.filter_map(Value::as_str));
        for &name in &required {
            named.entry(name.into()).or_insert_with(|| Rc::clone(&others));
        }
        let has_optional = named.len() > required.len();
        let is_counted =
            ["minProperties", "maxProperties"].iter().any(|k| keywords.contains_key(*k));
        Ok(container(Container { kind: "object", named, others, is_counted, has_optional }))
    }

    fn array(&mut self, keywords: &Map<String, Value>) -> Result<SharedOutline> {
        let (mut first, mut others) = (Vec::new(), Vec::new());
        for key in ["prefixItems", "items", "additionalItems"] {
            match keywords.get(key) {
                Some(Value::Array(schemas)) => first.extend(self.each(schemas)?),
                Some(schema) => others.push(self.outline(schema)?),
                None => {}
            }
        }
        // llguidance counts items with some rules for each bit of a bound.
        let bounds = ["minItems", "maxItems"].map(|key| keywords.get(key).and_then(Value::as_u64));
        let bits: u32 = bounds.into_iter().flatten().filter_map(u64::checked_ilog2).sum();
        self.allowance.spend(bits as usize * REGEX_BYTES)?;
        let named = (0..).map(|index: usize| index.to_string().into()).zip(first).collect();
        let others = if others.is_empty() { anything() } else { options(others) };
        Ok(container(Container {
            kind: "array",
            named,
            others,
            is_counted: false,
            has_optional: false,
        }))
    }

    /// The outline of the values that match both `one` and `other`.
    fn merge(&mut self, one: &SharedOutline, other: &SharedOutline) -> Result<SharedOutline> {
        self.allowance.work(MERGE_STEPS)?;
        self.deeper(|this| match (&one.form, &other.form) {
            (SchemaForm::Anything, _) | (_, SchemaForm::Nothing) => Ok(Rc::clone(other)),
            (_, SchemaForm::Anything) | (SchemaForm::Nothing, _) => Ok(Rc::clone(one)),
            (&SchemaForm::Reference(number), _) => {
                let target = this.definition(number)?;
                this.allowance.work(target.bytes / SCALAR_BYTES)?;
                this.merge(&target, other)
            }
            (_, SchemaForm::Reference(_)) => this.merge(other, one),
            (SchemaForm::Options(all), _) => {
                this.allowance.work(all.len().saturating_mul(other.bytes / SCALAR_BYTES))?;
                let mut merged = Vec::with_capacity(all.len());
                let mut bytes = 0;
                for option in all {
                    merged.push(this.merge(option, other)?);
                    bytes += merged[merged.len() - 1].bytes;
                    this.allowance.check(bytes)?;
                }
                Ok(options(merged))
            }
            (_, SchemaForm::Options(_)) => this.merge(other, one),
            (&SchemaForm::Scalar(kind), &SchemaForm::Scalar(same)) if kind == same => {
                // Two ranges make one, and so do a plain type and anything. Two regexes are joined.
                let is_joined = kind == "string" && one.bytes.min(other.bytes) > SCALAR_BYTES;
                let joined = one.bytes + other.bytes + REGEX_BYTES;
                Ok(leaf(
                    SchemaForm::Scalar(kind),
                    if is_joined { joined } else { one.bytes.max(other.bytes) },
                ))
            }
            (SchemaForm::Container(one), SchemaForm::Container(other))
                if one.kind == other.kind =>
            {
                this.merge_containers(one, other)
            }
            _ => Ok(leaf(SchemaForm::Nothing, 0)),
        })
    }

    fn merge_containers(&mut self, one: &Container, other: &Container) -> Result<SharedOutline> {
        let mut named = BTreeMap::new();
        for name in one.named.keys().chain(other.named.keys()) {
            if !named.contains_key(name) {
                let [first, second] =
                    [one, other].map(|side| side.named.get(name).unwrap_or(&side.others));
                named.insert(Rc::clone(name), self.merge(first, second)?);
            }
        }
        let others = self.merge(&one.others, &other.others)?;
        let is_counted = one.is_counted || other.is_counted;
        let has_optional = one.has_optional || other.has_optional;
        Ok(container(Container { kind: one.kind, named, others, is_counted, has_optional }))
    }
}

/// A pattern of `patternProperties`, as llguidance reads it.
fn key_regex(pattern: &str) -> Result<Regex> {
    const FUEL: u64 = 10_000;
    let mut builder = RegexBuilder::new();
    let expression = builder.mk_regex_for_serach(&llguidance::regex_to_lark(pattern, "dw"));
    builder.to_regex_limited(expression.map_err(refusal)?, FUEL).map_err(refusal)
}

fn options(mut all: Vec<SharedOutline>) -> SharedOutline {
    all.retain(|option| !matches!(option.form, SchemaForm::Nothing));
    match &all[..] {
        [] => leaf(SchemaForm::Nothing, 0),
        [only] => Rc::clone(only),
        _ => {
            let bytes = all.iter().map(|option| option.bytes).sum();
            // The parser follows all the objects and arrays among them at once.
            let rivals =
                all.iter().filter(|option| matches!(option.form, SchemaForm::Container(_))).count();
            let rivalry = rivals * rivals * RIVAL_STEPS;
            let steps = all.iter().fold(rivalry, |sum, option| sum.saturating_add(option.steps));
            Rc::new(Outline { form: SchemaForm::Options(all), bytes, steps })
        }
    }
}

fn container(container: Container) -> SharedOutline {
    let count = container.named.len();
    let lists = if container.is_counted && container.has_optional { count.max(1) } else { 1 };
    let held = || container.named.values().chain([&container.others]);
    let names: usize = container.named.keys().map(|name| name.len() * TEXT_BYTES).sum();
    let frame = CONTAINER_BYTES + names + lists * count * MEMBER_BYTES;
    let bytes = frame + held().map(|member| member.bytes).sum::<usize>();
    // For each member, llguidance hashes the list of those that follow it.
    let steps =
        held().fold(lists * count * count / 4, |sum, member| sum.saturating_add(member.steps));
    Rc::new(Outline { form: SchemaForm::Container(container), bytes, steps })
}
