//! How likely a finished conversation is to go on, judged by the recent requests.
//!
//! It looks at prompts and not at cache hits, because a conversation that was evicted too soon
//! would otherwise count as one that never came back.

use std::collections::VecDeque;

/// The weight of the latest request.
const LEARNING_RATE: f32 = 0.25;
/// The number of prompts that are remembered.
const MEMORY: usize = 256;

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
    /// The fading share of requests that began with an earlier request's prompt.
    chance: f32,
    prompts: VecDeque<Fingerprint>,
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
            |&seen: &Fingerprint| prompt.get(..seen.length).map(Fingerprint::of) == Some(seen);
        let goes_on = self.prompts.iter().any(is_start);
        self.chance += LEARNING_RATE * (f32::from(goes_on) - self.chance);
        // A template may spell the opening of the reply differently once the reply is there.
        let opening = (prompt.len() / 4).min(6);
        self.prompts.truncate(MEMORY - 1);
        self.prompts.push_front(Fingerprint::of(&prompt[..prompt.len() - opening]));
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
}
