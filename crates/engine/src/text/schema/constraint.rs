//! How far one answer has got through its schema, and which tokens may come next.

use std::sync::{Arc, Mutex};

use llguidance::Matcher;
use llguidance::toktrie::SimpleVob;
use platform::lock;

use super::refusal::refusal;
use super::tracker::Tracker;
use crate::error::{Error, Result};
use crate::text::Vocabulary;

/// What does not change while an answer grows.
#[derive(Clone, Copy)]
pub(super) struct SchemaRules {
    /// The token of llguidance's vocabulary that stands for all that end an answer.
    pub end: u32,
    /// The bytes that the constraints of one schema may take together.
    pub room: usize,
    /// The schema's largest `minProperties`.
    pub least_keys: usize,
    /// Whether the answer's text is respaced onto one line.
    pub is_one_line: bool,
}

pub(crate) struct Constraint {
    matcher: Matcher,
    tracker: Tracker,
    rules: SchemaRules,
    /// The heap that this constraint and its clones have taken. They share a lexer, whose states
    /// are made as the answers reach them.
    heap_bytes: Arc<Mutex<isize>>,
}

impl Clone for Constraint {
    fn clone(&self) -> Self {
        let matcher = platform::heap_growth(&mut lock(&self.heap_bytes), || self.matcher.clone());
        let heap_bytes = Arc::clone(&self.heap_bytes);
        Self { matcher, tracker: self.tracker.clone(), rules: self.rules, heap_bytes }
    }
}

impl Constraint {
    pub(super) fn new(matcher: Matcher, rules: SchemaRules, heap_bytes: isize) -> Self {
        Self {
            matcher,
            tracker: Tracker::new(rules.is_one_line),
            rules,
            heap_bytes: Arc::new(Mutex::new(heap_bytes)),
        }
    }

    /// Whether the answer's text is to be respaced onto one line.
    pub fn is_one_line(&self) -> bool {
        self.rules.is_one_line
    }

    /// Drops the constraint, and gives its heap back to the room that it shares with its clones.
    pub fn discard(self) {
        let heap_bytes = Arc::clone(&self.heap_bytes);
        platform::heap_growth(&mut lock(&heap_bytes), || drop(self));
    }

    /// The heap that all the constraints in this one's room have taken.
    pub(super) fn used_bytes(&self) -> usize {
        lock(&self.heap_bytes).max(0).cast_unsigned()
    }

    pub(super) fn free_bytes(&self) -> usize {
        self.rules.room.saturating_sub(self.used_bytes())
    }

    /// From now on, counts this constraint's heap with `other`'s. It must not have clones yet.
    pub(super) fn move_into_room_of(&mut self, other: &Self) {
        *lock(&other.heap_bytes) += *lock(&self.heap_bytes);
        self.heap_bytes = Arc::clone(&other.heap_bytes);
    }

    /// Refuses to go on once the constraints that share a room have outgrown it.
    pub fn check_room(&self) -> Result<()> {
        if *lock(&self.heap_bytes) <= self.rules.room.cast_signed() {
            return Ok(());
        }
        Err(Error::Argument(format!(
            "following `json_schema` takes over the {} MiB that there is for it; ask for fewer or \
             shorter answers, or leave out long `maxLength`s and patterns",
            self.rules.room >> 20
        )))
    }

    /// Draws a token that keeps to the schema. `ends` are the tokens that end an answer.
    ///
    /// `sample` is given a function that rules tokens out of a row of scores, and draws from the
    /// rest. `sample` returns `None` if there is nothing to draw, and then so does `draw`.
    pub fn draw(
        &mut self,
        vocabulary: &Vocabulary,
        ends: &[u32],
        mut sample: impl FnMut(&dyn Fn(&mut [f32])) -> Option<u32>,
    ) -> Result<Option<u32>> {
        self.check_room()?;
        let mut grown = 0;
        let token = platform::heap_growth(&mut grown, || {
            let mut mask = self.matcher.compute_mask_or_eos().map_err(refusal)?;
            let mut draw = |mask: &SimpleVob| sample(&|scores| self.rule_out(mask, ends, scores));
            let first = draw(&mask);
            let mut token = first;
            // Few tokens break a rule of the tracker, so each is looked at only once it has been drawn.
            while let Some(id) = token.filter(|id| !ends.contains(id)) {
                if !self.breaks_a_rule(id, vocabulary.bytes(id)) {
                    break;
                }
                mask.disallow_token(id);
                token = draw(&mask);
            }
            // If nothing else is left, a repeated key is valid once its object has enough others.
            Ok(token.or(first.filter(|_| self.tracker.has_distinct_keys(self.rules.least_keys))))
        });
        *lock(&self.heap_bytes) += grown;
        token
    }

    /// Whether the token with these `bytes` breaks a rule, or leaves no way on but to repeat a key.
    fn breaks_a_rule(&self, token: u32, bytes: &[u8]) -> bool {
        let mut tracker = self.tracker.clone();
        if !tracker.consume(bytes) {
            return true;
        }
        tracker.may_be_repeating() && {
            let mut ahead = self.matcher.clone();
            ahead.consume_token(token).is_ok() && !tracker.consume(&ahead.compute_ff_bytes())
        }
    }

    fn rule_out(&self, mask: &SimpleVob, ends: &[u32], scores: &mut [f32]) {
        let is_whole = mask.is_allowed(self.rules.end);
        for (score, id) in scores.iter_mut().zip(0..) {
            let as_text = id < self.rules.end && mask.is_allowed(id);
            if (as_text || is_whole) && if ends.contains(&id) { is_whole } else { as_text } {
                continue;
            }
            *score = f32::NEG_INFINITY;
        }
    }

    /// Takes in a token of text that was drawn, and says whether nothing can follow it.
    pub fn consume(&mut self, token: u32, vocabulary: &Vocabulary) -> Result<bool> {
        platform::heap_growth(&mut lock(&self.heap_bytes), || {
            self.tracker.consume(vocabulary.bytes(token));
            self.matcher.consume_token(token).map_err(refusal)
        })?;
        Ok(self.matcher.is_stopped())
    }
}
