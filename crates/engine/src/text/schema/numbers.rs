//! Numbers in a schema. llguidance holds each as an f64, which has gaps between large integers.

use serde_json::{Map, Value};

use super::refusal;
use crate::Result;

/// Every integer up to this magnitude is an f64.
const EXACT: f64 = (1u64 << 53) as f64;
/// llguidance writes the ranges of numbers through an i64.
const LARGEST: f64 = (i64::MAX - 4095) as f64;

/// Refuses a `const` or an `enum` that has a number which would come out as another.
pub(super) fn check_literal(literal: &Value) -> Result<()> {
    match literal {
        Value::Array(items) => items.iter().try_for_each(check_literal),
        Value::Object(fields) => fields.values().try_for_each(check_literal),
        Value::Number(number) => {
            let float = number.as_f64().unwrap_or(f64::INFINITY).abs();
            let survives = match number.as_i64() {
                Some(integer) => i128::from(integer).abs() == float as i128,
                None => float.to_string().parse() == Ok(float as i128),
            };
            if float < EXACT || float <= LARGEST && survives {
                return Ok(());
            }
            Err(refusal(format_args!("{number} has too many digits for a number")))
        }
        _ => Ok(()),
    }
}

/// Moves each large bound inwards, to an f64 that is certain to be within it.
pub(super) fn tighten_bounds(schema: &mut Map<String, Value>) -> Result<()> {
    let bounds = [("minimum", "exclusiveMinimum", 1.0), ("maximum", "exclusiveMaximum", -1.0)];
    let mut has_large_bound = false;
    for (inclusive, exclusive, inwards) in bounds {
        for key in [inclusive, exclusive] {
            let bound = schema.get(key).and_then(Value::as_f64);
            let Some(bound) = bound.filter(|bound| bound.abs() >= EXACT) else { continue };
            // Reading the bound, and printing the f64, may each have rounded it by half a step.
            let tighter = (bound + inwards * 2.0 * f64::EPSILON * bound.abs()) * inwards;
            if tighter > LARGEST {
                return Err(refusal(format_args!("its `{key}` is beyond 64-bit integers")));
            }
            schema[key] = (tighter.max(-LARGEST) * inwards).into();
            has_large_bound = true;
        }
    }
    // An open range from a bound of 19 digits would overflow.
    for (inclusive, exclusive, inwards) in bounds.into_iter().filter(|_| has_large_bound) {
        if !schema.get(exclusive).is_some_and(Value::is_number) {
            schema.entry(inclusive).or_insert((-inwards * LARGEST).into());
        }
    }
    Ok(())
}
