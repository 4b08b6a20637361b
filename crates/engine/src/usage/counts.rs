//! The router's choices that have not been saved yet.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::format::ExpertScore;
use crate::limits::MAX_DECODE_ROWS;

/// So many tokens of a prompt count as one. The cache matters most in decode, and prompts repeat
/// themselves: every chat starts with the same system message.
const PROMPT_TOKENS_AS_ONE: usize = 4;

/// The tokens that a pass of `rows` counts as.
pub(super) fn counted_tokens(rows: usize) -> usize {
    rows * weight_of_a_row(rows) / PROMPT_TOKENS_AS_ONE
}

fn weight_of_a_row(rows: usize) -> usize {
    if rows <= MAX_DECODE_ROWS { PROMPT_TOKENS_AS_ONE } else { 1 }
}

/// For each layer, the summed weights of the rows that chose each expert. The counters are atomic
/// only because every thread of a pass can see them: the leader alone adds to them.
pub(crate) struct ChoiceCounts {
    layers: Vec<Vec<AtomicU32>>,
}

impl ChoiceCounts {
    /// `experts` has the number of experts in each layer.
    pub fn new(experts: &[usize]) -> Self {
        let zeros = |&count: &usize| (0..count).map(|_| AtomicU32::new(0)).collect();
        Self { layers: experts.iter().map(zeros).collect() }
    }

    /// Counts the experts that one of a pass's `rows` has `chosen` in `layer`.
    pub fn add(&self, layer: usize, rows: usize, chosen: &[ExpertScore]) {
        let weight = weight_of_a_row(rows) as u32;
        for counter in chosen.iter().map(|choice| &self.layers[layer][choice.expert]) {
            counter.store(counter.load(Relaxed).saturating_add(weight), Relaxed);
        }
    }

    /// Returns the counts in tokens, and starts again from 0.
    pub fn take(&mut self) -> Vec<Vec<f32>> {
        let take = |counter: &mut AtomicU32| {
            std::mem::take(counter.get_mut()) as f32 / PROMPT_TOKENS_AS_ONE as f32
        };
        self.layers.iter_mut().map(|layer| layer.iter_mut().map(take).collect()).collect()
    }
}
