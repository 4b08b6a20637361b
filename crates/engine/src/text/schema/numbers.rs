//! Numbers in a schema that llguidance would get wrong. It holds each as an f64, which has gaps
//! between large integers.

use serde_json::{Map, Value};

use super::refusal::refusal;
use crate::error::Result;

/// Every integer up to this magnitude is an f64.
const EXACT: f64 = (1u64 << 53) as f64;
/// llguidance writes the ranges of numbers through an i64.
const LARGEST: f64 = (i64::MAX - 4095) as f64;

/// The keywords for one end of a range.
struct RangeEnd {
    inclusive: &'static str,
    exclusive: &'static str,
    /// The sign of a step from this end into the range.
    inwards: f64,
}

const ENDS: [RangeEnd; 2] = [
    RangeEnd { inclusive: "minimum", exclusive: "exclusiveMinimum", inwards: 1.0 },
    RangeEnd { inclusive: "maximum", exclusive: "exclusiveMaximum", inwards: -1.0 },
];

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
    let mut has_large_bound = false;
    for RangeEnd { inclusive, exclusive, inwards } in ENDS {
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
    for RangeEnd { inclusive, exclusive, inwards } in ENDS.into_iter().filter(|_| has_large_bound) {
        if !schema.get(exclusive).is_some_and(Value::is_number) {
            schema.entry(inclusive).or_insert((-inwards * LARGEST).into());
        }
    }
    Ok(())
}

/// For 0 < x < 0.5 llguidance allows "0", as it does any whole bound that is the nearer to zero of
/// two with the same integer part. This replaces such a bound with an inclusive one just past it.
pub(super) fn step_past_whole_bounds(schema: &mut Map<String, Value>) {
    /// A fraction of so many digits can still be added to the digits of the bound.
    const DIGITS: i32 = 14;
    if schema.get("type").is_some_and(|kind| kind == "integer") {
        return;
    }
    for RangeEnd { inclusive, exclusive, inwards } in ENDS {
        let given = schema.get(inclusive).and_then(Value::as_f64);
        let bound = match schema.get(exclusive) {
            Some(Value::Bool(true)) => given, // As draft 4 spells it.
            other => other.and_then(Value::as_f64),
        };
        // Mirrored, a maximum is a minimum too.
        let Some(bound) = bound.map(|bound| bound * inwards) else { continue };
        if bound.fract() == 0.0 && (0.0..10f64.powi(DIGITS)).contains(&bound) {
            let past = bound + 10f64.powi(bound.max(1.0).log10() as i32 - DIGITS);
            let tightest = given.map_or(past, |given| past.max(given * inwards));
            schema.insert(inclusive.into(), (tightest * inwards).into());
            schema.shift_remove(exclusive);
        }
    }
}
