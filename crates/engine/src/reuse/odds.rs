//! How much of a finished prompt is likely to be asked for again, judged by the recent requests.
//!
//! It looks at prompts and not at cache hits, because a conversation that was evicted too soon
//! would otherwise count as one that never came back.

use std::collections::VecDeque;

/// The weight of the latest request.
const LEARNING_RATE: f32 = 0.25;
/// The number of prompts that are remembered.
const MEMORY: usize = 256;
/// A prompt is remembered by this many of its prefixes, of evenly spaced lengths.
const PREFIXES: usize = 8;

#[derive(Clone, Copy, PartialEq)]
struct Fingerprint {
    length: usize,
    checksum: u32,
}

impl Fingerprint {
    fn of(tokens: &[u32]) -> Self {
        Self { length: tokens.len(), checksum: crc32fast::hash(bytemuck::cast_slice(tokens)) }
    }
}

pub(super) struct ReturnOdds {
    /// The fading mean, over requests, of the largest share of an earlier prompt that each began with.
    chance: f32,
    prompts: VecDeque<[Fingerprint; PREFIXES]>,
}

impl ReturnOdds {
    pub fn new() -> Self {
        Self { chance: 1.0, prompts: VecDeque::with_capacity(MEMORY) }
    }

    pub fn chance(&self) -> f32 {
        self.chance
    }

    pub fn observe(&mut self, prompt: &[u32]) {
        let is_start =
            |&&seen: &&Fingerprint| prompt.get(..seen.length).map(Fingerprint::of) == Some(seen);
        let shared = self.prompts.iter().map(|seen| seen.iter().take_while(is_start).count());
        let share = shared.max().unwrap_or(0) as f32 / PREFIXES as f32;
        self.chance += LEARNING_RATE * (share - self.chance);
        // A template may spell the opening of the reply differently once the reply is there.
        let length = prompt.len() - (prompt.len() / 4).min(6);
        let prefix =
            |index: usize| Fingerprint::of(&prompt[..(length * (index + 1)).div_ceil(PREFIXES)]);
        self.prompts.truncate(MEMORY - 1);
        self.prompts.push_front(std::array::from_fn(prefix));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_tells_conversations_from_single_questions() {
        let prompt =
            |topic: u32, turns: u32| Vec::from_iter((0..20 * turns).map(|i| 1000 * topic + i));
        let mut odds = ReturnOdds::new();
        (0..12).for_each(|topic| odds.observe(&prompt(topic, 1)));
        assert!(odds.chance() < 0.05);
        (0..12).for_each(|turn| odds.observe(&prompt(turn % 3, 2 + turn / 3)));
        assert!(odds.chance() > 0.95);
    }

    #[test]
    fn new_questions_about_old_documents_count_as_returns() {
        let mut odds = ReturnOdds::new();
        for question in 0..40 {
            let document = (0..200).map(|i| 1000 * (question % 2) + i);
            odds.observe(&Vec::from_iter(document.chain([5000 + question; 20])));
        }
        assert!((0.8..0.95).contains(&odds.chance()));
    }
}
