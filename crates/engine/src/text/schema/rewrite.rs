//! Rewrites a schema into a plain one, whose every answer is valid under the original.
//!
//! The result has only keywords that constrain an answer, and every `$ref` in it is
//! `#/$defs/N`, whatever ids, anchors and pointers the original used.

use std::collections::HashMap;

use referencing::{Draft, Registry, Resolver};
use serde_json::{Map, Value, json};

use super::allowance::Allowance;
use super::numbers;
use super::refusal::refusal;
use super::variants::{self, Exclusive};
use crate::error::Result;

/// The most schemas that `$ref`s may point to, and so the longest chain of them.
const MAX_DEFINITIONS: usize = 1000;
/// The most ranges and patterns that properties share.
const MAX_SHARED: usize = 64;
const DEFINITION_PREFIX: &str = "#/$defs/";

/// The formats that llguidance enforces. Any other is only a note to the reader.
const FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];

pub(super) struct Rewritten {
    pub schema: Value,
    /// The largest `minProperties` in the schema.
    pub least_keys: usize,
}

/// With `is_lenient`, a keyword that cannot be enforced is dropped and not refused.
pub(super) fn rewrite(
    schema: Value,
    is_lenient: bool,
    allowance: &mut Allowance,
) -> Result<Rewritten> {
    let draft = Draft::Draft202012.detect(&schema).unwrap_or_default();
    let dialect = schema.get("$schema").cloned();
    let resource = draft.create_resource(schema);
    let base = resource.id().unwrap_or("json-schema:///").to_owned();
    let registry = Registry::options().draft(draft).build([(&base, resource)]).map_err(refusal)?;
    let root = registry.try_resolver(&base).and_then(|root| root.lookup(&base)).map_err(refusal)?;

    let (targets, indices, shared) = Default::default();
    let mut rewriter =
        Rewriter { draft, is_lenient, targets, indices, shared, least_keys: 0, allowance };
    let start = rewriter.define(root.contents(), root.resolver())?;
    let mut definitions = Map::new();
    // Each target may add more. A loop follows them, so that a long chain takes no stack.
    while let Some(Target { schema, resolver }) = rewriter.targets.get(definitions.len()).cloned() {
        definitions.insert(definitions.len().to_string(), rewriter.keywords(schema, &resolver)?);
    }
    let mut schema = json!({"$ref": start});
    schema["$defs"] = definitions.into();
    if let Some(dialect) = dialect {
        schema["$schema"] = dialect;
    }
    Ok(Rewritten { schema, least_keys: rewriter.least_keys })
}

/// A schema that a `$ref` points to, and what the references inside it are relative to.
#[derive(Clone)]
struct Target<'a> {
    schema: &'a Value,
    resolver: Resolver<'a>,
}

struct Rewriter<'a, 'b> {
    draft: Draft,
    is_lenient: bool,
    targets: Vec<Target<'a>>,
    /// The index of each target, by its address.
    indices: HashMap<*const Value, usize>,
    /// The reference to each range or pattern that a property has had, by its JSON.
    shared: HashMap<String, String>,
    least_keys: usize,
    allowance: &'b mut Allowance,
}

impl<'a> Rewriter<'a, '_> {
    /// The reference to `schema` in the result.
    fn define(&mut self, schema: &'a Value, resolver: &Resolver<'a>) -> Result<String> {
        let number = *self.indices.entry(schema).or_insert_with(|| {
            self.targets.push(Target { schema, resolver: resolver.clone() });
            self.targets.len() - 1
        });
        if number > MAX_DEFINITIONS + self.shared.len() {
            return Err(refusal(format_args!(
                "its `$ref`s lead to over {MAX_DEFINITIONS} schemas"
            )));
        }
        Ok(format!("{DEFINITION_PREFIX}{number}"))
    }

    /// Rewrites a schema inside another, or each of a list of them.
    fn inner(&mut self, schema: &'a Value, outer: &Resolver<'a>) -> Result<Value> {
        if let Value::Array(schemas) = schema {
            return schemas.iter().map(|schema| self.inner(schema, outer)).collect();
        }
        let resolver = outer.in_subresource(self.draft.create_resource_ref(schema));
        self.keywords(schema, &resolver.map_err(refusal)?)
    }

    /// Properties often have the same range or pattern. Behind a `$ref`, it is compiled only once.
    fn property(&mut self, schema: &'a Value, resolver: &Resolver<'a>) -> Result<Value> {
        let rewritten = self.inner(schema, resolver)?;
        let has = |keyword| rewritten.get(keyword).is_some();
        let is_costly = ["minimum", "maximum", "pattern", "format"].into_iter().any(has);
        let is_plain = |keywords: &Map<_, Value>| {
            keywords.values().all(|value| !value.is_object() && !value.is_array())
        };
        if !is_costly || has("$ref") || has("const") || !rewritten.as_object().is_some_and(is_plain)
        {
            return Ok(rewritten);
        }
        let json = rewritten.to_string();
        if !self.shared.contains_key(&json) && self.shared.len() < MAX_SHARED {
            let reference = self.define(schema, resolver)?;
            self.shared.insert(json.clone(), reference);
        }
        Ok(self.shared.get(&json).map_or(rewritten, |reference| json!({"$ref": reference})))
    }

    fn keywords(&mut self, schema: &'a Value, resolver: &Resolver<'a>) -> Result<Value> {
        let Value::Object(keywords) = schema else { return self.allowance.copy(schema) };
        self.allowance.spend_on_values(1 + keywords.len())?;
        // `also` has further schemas that an answer must match.
        let (mut result, mut also) = (Map::new(), Vec::new());
        for (keyword, value) in keywords {
            let rewritten = match keyword.as_str() {
                "$ref" => {
                    let reference =
                        value.as_str().ok_or_else(|| refusal("a `$ref` is not text"))?;
                    let target = resolver.lookup(reference).map_err(refusal)?;
                    self.define(target.contents(), target.resolver())?.into()
                }
                "allOf"
                | "anyOf"
                | "items"
                | "prefixItems"
                | "additionalItems"
                | "additionalProperties" => self.inner(value, resolver)?,
                "oneOf" => {
                    let options = self.inner(value, resolver)?;
                    let listed = value.as_array().map_or(&[][..], Vec::as_slice);
                    let Some(exclusive) = variants::exclusive(listed, resolver) else {
                        result.insert(keyword.clone(), options);
                        continue;
                    };
                    also.push(any_of(options, &exclusive));
                    continue;
                }
                "properties" | "patternProperties" => {
                    let not_object = || refusal(format_args!("`{keyword}` must be an object"));
                    let mut rewritten = Map::new();
                    for (name, schema) in value.as_object().ok_or_else(not_object)? {
                        self.allowance.spend_on_values(1 + name.len() / 64)?;
                        rewritten.insert(name.clone(), self.property(schema, resolver)?);
                    }
                    rewritten.into()
                }
                "propertyNames" => {
                    also.extend(self.property_names(value, resolver)?);
                    continue;
                }
                "format" if FORMATS.iter().any(|known| value == known) => value.clone(),
                "format" => {
                    also.extend(format_pattern(value).map(|pattern| json!({"pattern": pattern})));
                    continue;
                }
                "const" | "enum" => {
                    numbers::check_literal(value)?;
                    self.allowance.copy(value)?
                }
                "minProperties" => {
                    self.least_keys = self.least_keys.max(value.as_u64().unwrap_or(0) as usize);
                    self.allowance.copy(value)?
                }
                "type" | "required" | "maxProperties" | "minItems" | "maxItems" | "minLength"
                | "maxLength" | "pattern" | "minimum" | "maximum" | "exclusiveMinimum"
                | "exclusiveMaximum" | "multipleOf" => self.allowance.copy(value)?,
                "uniqueItems" if value == false => continue,
                "uniqueItems"
                | "not"
                | "if"
                | "contains"
                | "dependencies"
                | "dependentRequired"
                | "dependentSchemas"
                | "unevaluatedItems"
                | "unevaluatedProperties"
                | "$dynamicRef"
                | "$recursiveRef"
                    if self.draft.is_known_keyword(keyword) && !self.is_lenient =>
                {
                    return Err(refusal(format_args!("it has `{keyword}`")));
                }
                _ => continue,
            };
            result.insert(keyword.clone(), rewritten);
        }
        numbers::tighten_bounds(&mut result)?;
        numbers::step_past_whole_bounds(&mut result);
        if also.is_empty() {
            return Ok(result.into());
        }
        also.insert(0, result.into());
        Ok(Map::from_iter([("allOf".into(), also.into())]).into())
    }

    /// Schemas that together allow only the keys that `names` does.
    fn property_names(&mut self, names: &'a Value, resolver: &Resolver<'a>) -> Result<Vec<Value>> {
        let mut names = self.inner(names, resolver)?;
        if let Some(number) =
            names.as_object().filter(|names| names.len() == 1).and_then(definition)
        {
            let Target { schema, resolver } = self.targets[number].clone();
            // A target that has `propertyNames` itself could lead back here.
            if !schema.to_string().contains("propertyNames") {
                names = self.keywords(schema, &resolver)?;
            }
        }
        let only = |keyword: &str, allowed: &mut dyn Iterator<Item = &str>| {
            let allowed = Map::from_iter(allowed.map(|key| (key.to_owned(), true.into())));
            json!({keyword: allowed, "additionalProperties": false})
        };
        let matching = |pattern: &str| only("patternProperties", &mut [pattern].into_iter());
        let Value::Object(mut names) = names else {
            return Ok(Vec::from_iter((names != true).then(|| json!({"maxProperties": 0}))));
        };
        let mut schemas = Vec::new();
        let [least, most] = ["minLength", "maxLength"].map(|key| names.remove(key));
        if least.is_some() || most.is_some() {
            let most = most.map(|most| most.to_string()).unwrap_or_default();
            schemas.push(matching(&format!("^(?s:.){{{},{most}}}$", least.unwrap_or(0.into()))));
        }
        for (keyword, value) in &names {
            match (keyword.as_str(), value) {
                ("type", kind) if kind == "string" => {}
                ("enum", Value::Array(keys)) => {
                    schemas.push(only("properties", &mut keys.iter().filter_map(Value::as_str)));
                }
                ("const", key) => schemas.push(only("properties", &mut key.as_str().into_iter())),
                ("pattern", Value::String(pattern)) => schemas.push(matching(pattern)),
                ("format", format) if format_pattern(format).is_some() => {
                    schemas.extend(format_pattern(format).as_deref().map(matching));
                }
                _ if self.is_lenient => {}
                _ => return Err(refusal(format_args!("its `propertyNames` has `{keyword}`"))),
            }
        }
        Ok(schemas)
    }
}

/// The number of the definition that a rewritten schema refers to.
pub(super) fn definition(schema: &Map<String, Value>) -> Option<usize> {
    schema.get("$ref")?.as_str()?.strip_prefix(DEFINITION_PREFIX)?.parse().ok()
}

/// The rewritten `options` of a `oneOf` as an `anyOf`, in which every object has its tag.
fn any_of(mut options: Value, Exclusive { variants, tag }: &Exclusive) -> Value {
    for (option, variant) in options.as_array_mut().into_iter().flatten().zip(variants) {
        let Some(tag) = tag.filter(|_| variant["type"] == "object") else { continue };
        if !variant["required"].as_array().is_some_and(|names| names.contains(&tag.into())) {
            *option = json!({"allOf": [option.take(), {"required": [tag]}]});
        }
    }
    Map::from_iter([("anyOf".into(), options)]).into()
}

/// A pattern for a date, a time stamp, or a UUID under any of pydantic's names for its versions.
fn format_pattern(format: &Value) -> Option<String> {
    const DATE: &str = "[1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])\
        |(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)";
    const LEAP_DAY: &str = "[1-9][0-9](0[48]|[2468][048]|[13579][26])-02-29|2000-02-29";
    const TIME: &str = "([01][0-9]|2[0-3])(:[0-5][0-9]){2}(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])";
    let hex = |count| format!("[0-9a-f]{{{count}}}");
    let version = match format.as_str()? {
        "date" => return Some(format!("^({DATE}|{LEAP_DAY})$")),
        "date-time" => return Some(format!("^({DATE}|{LEAP_DAY})T{TIME}$")),
        "uuid" => "[1-8]",
        other => {
            other.strip_prefix("uuid").filter(|digit| digit.parse::<u8>().is_ok_and(|n| n < 9))?
        }
    };
    Some(format!("^{}-{}-{version}{}-[89ab]{}-{}$", hex(8), hex(4), hex(3), hex(3), hex(12)))
}
