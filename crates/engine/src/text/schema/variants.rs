//! Finds out whether the options of a `oneOf` exclude each other, so that it is an `anyOf`.
//!
//! llguidance checks that too, but does not look behind a `$ref`, which is where pydantic and
//! OpenAPI keep the variants of a union.

use std::collections::BTreeSet;

use referencing::Resolver;
use serde_json::Value;

/// The most `$ref`s that are followed from one option.
const MAX_HOPS: usize = 8;

/// Why no value can match two of the options.
pub(super) struct Exclusive<'a> {
    /// The options, with their references followed.
    pub variants: Vec<&'a Value>,
    /// The property whose value tells the objects apart, if there are several. An answer must have
    /// it, even where its schema does not require it.
    pub tag: Option<&'a str>,
}

/// `None` unless the options' types differ, or they are objects that differ in a constant.
pub(super) fn exclusive<'a>(
    options: &'a [Value],
    resolver: &Resolver<'a>,
) -> Option<Exclusive<'a>> {
    let variants = options.iter().map(|option| followed(option, resolver));
    let variants: Vec<_> = variants.collect::<Option<_>>()?;
    let (objects, others): (Vec<&Value>, Vec<_>) =
        variants.iter().partition(|variant| variant["type"] == "object");
    let mut types = BTreeSet::from_iter((!objects.is_empty()).then_some("object"));
    for variant in others {
        let kind = variant["type"].as_str()?;
        types.insert(if kind == "integer" { "number" } else { kind }).then_some(())?;
    }
    let tag = match objects[..] {
        [] | [_] => None,
        [first, ..] => {
            let mut names = first["properties"].as_object()?.keys().take(64);
            Some(names.find(|name| tells_apart(name, &objects))?.as_str())
        }
    };
    Some(Exclusive { variants, tag })
}

fn followed<'a>(option: &'a Value, resolver: &Resolver<'a>) -> Option<&'a Value> {
    let (mut schema, mut resolver) = (option, resolver.clone());
    for _ in 0..MAX_HOPS {
        let Some(reference) = schema.get("$ref") else { return Some(schema) };
        // An id beside the reference would change what that is relative to.
        schema.get("$id").is_none().then_some(())?;
        (schema, resolver, _) = resolver.lookup(reference.as_str()?).ok()?.into_inner();
    }
    None
}

/// Whether each of the `objects` limits the property `name` to strings that no other allows.
fn tells_apart(name: &str, objects: &[&Value]) -> bool {
    let mut seen = BTreeSet::new();
    objects.iter().all(|object| {
        let property = &object["properties"][name];
        let listed = property["enum"].as_array().map(Vec::as_slice);
        let values = property.get("const").map(std::slice::from_ref).or(listed);
        let mut is_new = |value| Value::as_str(value).is_some_and(|text| seen.insert(text));
        property.get("$ref").is_none() && values.is_some_and(|all| all.iter().all(&mut is_new))
    })
}
