//! What a request has cost.

use std::time::Duration;

use crate::pipeline::Traffic;

/// The cost so far. But for `generated_tokens`, it is that of all the request's answers together.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stats {
    /// The length of the prompt.
    pub prompt_tokens: usize,
    /// The prompt's tokens that had been computed before, in memory or on disk.
    pub reused_tokens: usize,
    /// The length of the answer, without an end-of-sequence token.
    pub generated_tokens: usize,
    /// The time of the passes that computed the prompt and drew the first token.
    pub prefill_time: Duration,
    /// The tokens after the first, an end-of-sequence token included.
    pub decoded_tokens: usize,
    /// The time of the passes that drew the decoded tokens.
    pub decode_time: Duration,
    /// Guesses that were checked.
    pub guessed_tokens: usize,
    /// Guesses that were right, each of which saved a pass over the weights.
    pub accepted_tokens: usize,
    /// Weights read from flash. The requests in a pass divide its reads by their rows.
    pub flash_bytes: u64,
    /// How often a layer needed an FFN neuron.
    pub neuron_uses: u64,
    /// How often that neuron was resident.
    pub neuron_hits: u64,
    /// The time that compute waited for flash, as an average over the threads.
    pub io_wait: Duration,
    /// How often an FFN neuron fired. It is counted only in a model that uses a GPU.
    pub firings: u64,
    /// How often that neuron was on the GPU.
    pub gpu_firings: u64,
}

impl Stats {
    /// Prompt tokens computed per second, or 0 before any are.
    pub fn prefill_speed(&self) -> f64 {
        per_second(self.prompt_tokens - self.reused_tokens, self.prefill_time)
    }

    /// Tokens decoded per second, or 0 before the first.
    pub fn decode_speed(&self) -> f64 {
        per_second(self.decoded_tokens, self.decode_time)
    }

    /// The share of the neurons needed that were resident.
    pub fn hit_rate(&self) -> f64 {
        if self.neuron_uses == 0 { 1.0 } else { self.neuron_hits as f64 / self.neuron_uses as f64 }
    }

    /// The share of the neurons that fired, and so were computed in full, that were on the GPU.
    pub fn gpu_share(&self) -> f64 {
        self.gpu_firings as f64 / self.firings.max(1) as f64
    }

    /// Adds a pass that took the totals from `before` to `after`, and a `share` of its reads.
    pub(super) fn add_traffic(&mut self, before: Traffic, after: Traffic, share: f64) {
        self.flash_bytes += (share * (after.flash_bytes - before.flash_bytes) as f64) as u64;
        self.neuron_uses += after.uses - before.uses;
        self.neuron_hits += after.hits - before.hits;
        self.io_wait += after.waited - before.waited;
        self.firings += after.firings - before.firings;
        self.gpu_firings += after.gpu_firings - before.gpu_firings;
    }
}

fn per_second(count: usize, time: Duration) -> f64 {
    if time.is_zero() { 0.0 } else { count as f64 / time.as_secs_f64() }
}
