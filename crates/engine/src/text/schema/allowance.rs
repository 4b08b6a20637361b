//! Counts the memory and the work that a schema takes, and refuses it when either runs out.

use serde_json::Value;

use super::refusal::refusal;
use crate::error::Result;

/// The bytes of a JSON value, in the rewritten schema and in llguidance's copy of it. Measured, and
/// rounded up.
const VALUE_BYTES: usize = 300;
/// The most steps of llguidance's quadratic loops, each of some tens of nanoseconds.
const MAX_STEPS: usize = 10_000_000;

/// The memory and the work that one schema has taken so far.
pub(super) struct Allowance {
    /// The limit on `bytes`.
    room: usize,
    bytes: usize,
    steps: usize,
}

impl Allowance {
    pub fn new(room: usize) -> Self {
        Self { room, bytes: 0, steps: 0 }
    }

    /// Checks that there is room to parse `json`. The parsed tree is freed before llguidance starts.
    pub fn spend_on_parsing(&mut self, json: &str) -> Result<()> {
        let separators = json.bytes().filter(|byte| b"[{,".contains(byte)).count();
        self.check(2 * json.len() + separators * VALUE_BYTES)
    }

    pub fn spend_on_values(&mut self, count: usize) -> Result<()> {
        self.spend(count * VALUE_BYTES)
    }

    /// Clones `value`, and spends what the clone takes.
    pub fn copy(&mut self, value: &Value) -> Result<Value> {
        self.spend(sum_over(value, &|text| VALUE_BYTES + 2 * text))?;
        Ok(value.clone())
    }

    pub fn spend(&mut self, bytes: usize) -> Result<()> {
        self.check(bytes)?;
        self.bytes += bytes;
        Ok(())
    }

    /// Checks that there is room for `bytes` more, without spending them.
    pub fn check(&self, bytes: usize) -> Result<()> {
        if self.bytes.saturating_add(bytes) > self.room {
            let room = self.room >> 20;
            return Err(refusal(format_args!("it needs over the {room} MiB that there is for it")));
        }
        Ok(())
    }

    pub fn work(&mut self, steps: usize) -> Result<()> {
        self.steps = self.steps.saturating_add(steps);
        if self.steps > MAX_STEPS {
            return Err(refusal("it has too many combinations of options or properties"));
        }
        Ok(())
    }
}

/// Adds up `cost` for `value` and each value in it. `cost` is given the length of its text.
fn sum_over(value: &Value, cost: &dyn Fn(usize) -> usize) -> usize {
    match value {
        Value::String(text) => cost(text.len()),
        Value::Array(items) => {
            cost(0) + items.iter().map(|item| sum_over(item, cost)).sum::<usize>()
        }
        Value::Object(fields) => {
            let field = |(name, value): (&String, _)| cost(name.len()) + sum_over(value, cost);
            cost(0) + fields.iter().map(field).sum::<usize>()
        }
        _ => cost(0),
    }
}
