//! How far one answer has got through its form, and which tokens may come next.
//!
//! The guide and the value have a matcher each. A token that both could take, such as the brace
//! that opens a call as well as an object, goes to both. Each is dropped once a token leaves it.

use std::sync::{Arc, Mutex};

use llguidance::Matcher;
use llguidance::toktrie::SimpleVob;
use platform::lock;

use super::form::is_reserved;
use super::refusal::{about, refusal};
use super::tracker::Tracker;
use crate::error::{Error, Result};
use crate::text::Vocabulary;

/// The tokens that llguidance's vocabulary has after the model's.
#[derive(Clone, Copy)]
pub(super) struct ExtraTokens {
    /// Stands for all the tokens that end an answer.
    pub end: u32,
    /// A guide takes it where the value may begin.
    pub handover: u32,
    /// A guide takes it where a stop string may end the answer.
    pub prose: u32,
}

/// What does not change while an answer grows.
pub(super) struct SchemaRules {
    /// The option that errors name.
    pub option: &'static str,
    pub extra: ExtraTokens,
    /// All of the vocabulary's control tokens, in rising order.
    pub control_tokens: Arc<[u32]>,
    /// The control tokens that the guide may take. A value takes none.
    pub guide_tokens: Vec<u32>,
    /// The bytes that the constraints of one schema may take together.
    pub room: usize,
    /// The largest `minProperties` of the value's schema. `None` if the value is not JSON.
    pub least_keys: Option<usize>,
    /// Whether the value's text is respaced onto one line.
    pub is_one_line: bool,
}

/// Draws from the scores that are left once the function that it is given has ruled some out.
/// `None` if there is nothing to draw.
pub(crate) type Sample<'a> = dyn FnMut(&dyn Fn(&mut [f32])) -> Option<u32> + 'a;

#[derive(Clone)]
struct Progress {
    guide: Option<Matcher>,
    /// `None` before the value may begin, and after a token that only the guide took.
    value: Option<Matcher>,
    /// What `value` is each time that the guide lets it begin.
    unstarted_value: Option<Matcher>,
    tracker: Tracker,
    rules: Arc<SchemaRules>,
}

pub(crate) struct Constraint {
    progress: Progress,
    /// The heap that this constraint and its clones have taken. They share a lexer, whose states
    /// are made as the answers reach them.
    heap_bytes: Arc<Mutex<isize>>,
}

impl Clone for Constraint {
    fn clone(&self) -> Self {
        let progress = platform::heap_growth(&mut lock(&self.heap_bytes), || self.progress.clone());
        Self { progress, heap_bytes: Arc::clone(&self.heap_bytes) }
    }
}

impl Constraint {
    pub(super) fn new(
        guide: Option<Matcher>,
        value: Option<Matcher>,
        rules: SchemaRules,
        heap_bytes: isize,
    ) -> Self {
        let (value, unstarted_value) = if guide.is_some() { (None, value) } else { (value, None) };
        let (tracker, rules) = (Tracker::new(rules.is_one_line), Arc::new(rules));
        let progress = Progress { guide, value, unstarted_value, tracker, rules };
        Self { progress, heap_bytes: Arc::new(Mutex::new(heap_bytes)) }
    }

    /// Whether the last token was part of a value whose text is to be respaced onto one line.
    pub fn is_one_line(&self) -> bool {
        self.progress.rules.is_one_line && self.progress.value.is_some()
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
        self.progress.rules.room.saturating_sub(self.used_bytes())
    }

    /// From now on, counts this constraint's heap with `other`'s. It must not have clones yet.
    pub(super) fn move_into_room_of(&mut self, other: &Self) {
        *lock(&other.heap_bytes) += *lock(&self.heap_bytes);
        self.heap_bytes = Arc::clone(&other.heap_bytes);
    }

    /// Refuses to go on once the constraints that share a room have outgrown it.
    pub fn check_room(&self) -> Result<()> {
        let SchemaRules { room, option, .. } = *self.progress.rules;
        if *lock(&self.heap_bytes) <= room.cast_signed() {
            return Ok(());
        }
        Err(Error::Argument(format!(
            "following `{option}` takes over the {} MiB that there is for it; ask for fewer or \
             shorter answers, or leave out long `maxLength`s and patterns",
            room >> 20
        )))
    }

    /// The error for a place at which no token is allowed.
    pub fn dead_end(&self) -> Error {
        let option = self.progress.rules.option;
        Error::Argument(format!("no token of this model can go on within `{option}`; simplify it"))
    }

    /// Draws a token that keeps to the form. `ends` are the tokens that end an answer. `None` if
    /// `sample` finds nothing to draw.
    pub fn draw(
        &mut self,
        vocabulary: &Vocabulary,
        ends: &[u32],
        sample: &mut Sample,
    ) -> Result<Option<u32>> {
        self.check_room()?;
        self.counted(|progress| progress.draw(vocabulary, ends, sample))
    }

    /// Takes in a token that was drawn, and says whether nothing can follow it.
    pub fn consume(&mut self, token: u32, vocabulary: &Vocabulary) -> Result<bool> {
        self.counted(|progress| progress.consume(token, vocabulary))
    }

    /// Whether a stop string may end the answer here.
    pub fn is_in_prose(&mut self) -> Result<bool> {
        self.counted(|Progress { guide, rules, .. }| takes(guide, rules.extra.prose))
    }

    /// Does some work, and counts the heap that it takes.
    fn counted<T>(&mut self, work: impl FnOnce(&mut Progress) -> Result<T>) -> Result<T> {
        let mut grown = 0;
        let outcome = platform::heap_growth(&mut grown, || work(&mut self.progress));
        *lock(&self.heap_bytes) += grown;
        outcome.map_err(about(self.progress.rules.option))
    }
}

impl Progress {
    fn draw(
        &mut self,
        vocabulary: &Vocabulary,
        ends: &[u32],
        sample: &mut Sample,
    ) -> Result<Option<u32>> {
        if self.unstarted_value.is_some() && takes(&mut self.guide, self.rules.extra.handover)? {
            self.value = self.unstarted_value.clone();
            self.tracker = Tracker::new(self.rules.is_one_line);
        }
        // A mask takes a walk through the whole vocabulary, and a guide seldom has to correct.
        if self.value.is_none()
            && let Some(token) = sample(&|_| {})
            && self.guide_allows(token, vocabulary, ends)?
        {
            return Ok(Some(token));
        }
        let mut mask = self.mask()?;
        let end = self.rules.extra.end;
        let mut draw = |mask: &SimpleVob| sample(&|scores| rule_out(mask, end, ends, scores));
        let first = draw(&mask);
        let (Some(least_keys), None) = (self.rules.least_keys, &self.guide) else {
            return Ok(first);
        };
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
        Ok(token.or(first.filter(|_| self.tracker.has_distinct_keys(least_keys))))
    }

    fn guide_allows(&mut self, token: u32, vocabulary: &Vocabulary, ends: &[u32]) -> Result<bool> {
        if ends.contains(&token) {
            return self
                .guide
                .as_mut()
                .map_or(Ok(false), |own| own.is_accepting().map_err(refusal));
        }
        let is_barred = vocabulary.is_control(token) && !self.rules.guide_tokens.contains(&token);
        let bytes = vocabulary.bytes(token);
        let is_barred = is_barred || bytes.is_empty() || bytes.iter().any(is_reserved);
        Ok(!is_barred && takes(&mut self.guide, token)?)
    }

    /// The tokens that the guide or the value can take.
    fn mask(&mut self) -> Result<SimpleVob> {
        let Self { guide, value, rules, .. } = self;
        let mut union: Option<SimpleVob> = None;
        for (matcher, allowed) in [(guide, &rules.guide_tokens[..]), (value, &[])] {
            let Some(matcher) = matcher else { continue };
            let mut mask = matcher.compute_mask_or_eos().map_err(refusal)?;
            let barred = rules.control_tokens.iter().filter(|id| !allowed.contains(id));
            barred.for_each(|&id| mask.disallow_token(id));
            union.inspect(|other| mask.or(other));
            union = Some(mask);
        }
        Ok(union.expect("every token is taken by one of the two"))
    }

    /// Whether the token with these `bytes` breaks a rule, or leaves no way on but to repeat a key.
    fn breaks_a_rule(&self, token: u32, bytes: &[u8]) -> bool {
        let mut tracker = self.tracker.clone();
        if !tracker.consume(bytes) {
            return true;
        }
        let ahead = self.value.as_ref().filter(|_| tracker.may_be_repeating()).cloned();
        ahead.is_some_and(|mut ahead| {
            ahead.consume_token(token).is_ok() && !tracker.consume(&ahead.compute_ff_bytes())
        })
    }

    fn consume(&mut self, token: u32, vocabulary: &Vocabulary) -> Result<bool> {
        if self.guide.is_some() && self.value.is_some() {
            if vocabulary.is_control(token) || !takes(&mut self.value, token)? {
                self.value = None;
            } else if !takes(&mut self.guide, token)? {
                self.guide = None;
            }
        }
        if self.value.is_some() && self.rules.least_keys.is_some() {
            self.tracker.consume(vocabulary.bytes(token));
        }
        let mut is_over = true;
        for matcher in [&mut self.guide, &mut self.value].into_iter().flatten() {
            matcher.consume_token(token).map_err(refusal)?;
            is_over &= matcher.is_stopped();
        }
        Ok(is_over)
    }
}

/// Whether there is a `matcher`, and it could go on with `token`.
fn takes(matcher: &mut Option<Matcher>, token: u32) -> Result<bool> {
    match matcher.as_mut().filter(|matcher| !matcher.is_stopped()) {
        Some(matcher) => Ok(matcher.validate_tokens(&[token]).map_err(refusal)? == 1),
        None => Ok(false),
    }
}

/// In the `mask`, the token `end` stands for all the `ends`, and the model's tokens are below it.
fn rule_out(mask: &SimpleVob, end: u32, ends: &[u32], scores: &mut [f32]) {
    let is_whole = mask.is_allowed(end);
    for (score, id) in scores.iter_mut().zip(0..) {
        let as_text = id < end && mask.is_allowed(id);
        if (as_text || is_whole) && if ends.contains(&id) { is_whole } else { as_text } {
            continue;
        }
        *score = f32::NEG_INFINITY;
    }
}
