//! The calibration text: its windows, and the tokens that are kept from whatever is fitted to it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

/// Prose, chat, code and several languages, written for this project.
pub(crate) const DEFAULT_TEXT: &str = include_str!("text.txt");
pub(crate) const MIN_TOKENS: usize = 128;
pub(crate) const MAX_TOKENS: usize = 4096;

/// A token of the calibration text. Whatever is fitted is judged on tokens that it has not seen.
#[derive(Clone, Copy)]
pub(crate) struct Visit {
    /// The token's place in the text.
    pub token: usize,
    /// Whether the token is in one of the windows that do not rank neurons for the miss curve.
    pub held_out: bool,
    /// Whether no predictor is fitted to the token's id, in any window. Early layers see little but
    /// the id, so a predictor does much better on a word that it has met.
    pub unseen: bool,
}

/// The text as it runs: in windows of equal length, each from an empty context.
pub(super) struct Windows {
    pub ids: Vec<u32>,
    pub length: usize,
}

impl Windows {
    /// Each window starts with `bos`, if the model has one.
    pub fn new(text: &[u32], bos: Option<u32>, context_limit: usize) -> Self {
        let length = (text.len() / 16).clamp(2, 128).min(context_limit.max(2));
        let parts = text.chunks(length - usize::from(bos.is_some()));
        Self { ids: parts.flat_map(|part| bos.iter().chain(part)).copied().collect(), length }
    }

    /// Holds out every fourth window, and every fourth id in order of frequency.
    pub fn visits(&self) -> Vec<Visit> {
        let mut counts = BTreeMap::<u32, usize>::new();
        self.ids.iter().for_each(|&id| *counts.entry(id).or_default() += 1);
        let mut ranked = Vec::from_iter(counts);
        ranked.sort_by_key(|&(_, count)| Reverse(count));
        let unseen: BTreeSet<_> = ranked.iter().skip(3).step_by(4).map(|&(id, _)| id).collect();
        let visit = |(token, id)| Visit {
            token,
            held_out: token / self.length % 4 == 3,
            unseen: unseen.contains(id),
        };
        self.ids.iter().enumerate().map(visit).collect()
    }
}
