//! The best guess, at a load, of how much each expert will be used.

use std::path::Path;

use super::file::UsageFile;
use crate::format::{Ffn, Header};

/// The header's figures count as so many tokens of history, if calibration has measured them.
const CALIBRATED_TOKENS: f32 = 2048.0;
/// Equal shares count as so many tokens. That keeps the luck of a short run from passing for skew.
const ASSUMED_TOKENS: f32 = 32.0;

/// The expected share of tokens that choose each expert.
#[derive(Clone, Debug)]
pub struct ExpertUsage {
    layers: Vec<Vec<f32>>,
    learned_tokens: usize,
}

impl ExpertUsage {
    /// The header's own figures.
    pub fn stored(header: &Header) -> Self {
        let layers = header.layers.iter().map(|layer| Self::stored_in(&layer.ffn)).collect();
        Self { layers, learned_tokens: 0 }
    }

    /// The header's figures for the experts of one layer.
    pub(crate) fn stored_in(ffn: &Ffn) -> Vec<f32> {
        ffn.experts.iter().map(|expert| expert.usage).collect()
    }

    /// The header's figures, blended with what earlier runs have left in the file at `path`. A file
    /// that is missing, damaged or another model's adds nothing.
    pub fn recall(header: &Header, path: &Path) -> Self {
        let mut usage = Self::stored(header);
        let history = UsageFile::of(header, path).map(|file| file.read());
        let Some(history) = history.filter(|history| history.tokens() >= 1.0) else { return usage };
        let prior_tokens = if header.is_calibrated() { CALIBRATED_TOKENS } else { ASSUMED_TOKENS };
        for (layer, shares) in usage.layers.iter_mut().enumerate() {
            let tokens = prior_tokens + history.tokens_in(layer);
            for (share, count) in shares.iter_mut().zip(&history.layers[layer]) {
                *share = ((prior_tokens * *share + count) / tokens).min(1.0);
            }
        }
        Self { learned_tokens: history.tokens().round() as usize, ..usage }
    }

    /// For each layer, the share of each expert.
    pub fn layers(&self) -> &[Vec<f32>] {
        &self.layers
    }

    /// The share of each of a layer's experts.
    pub fn of_layer(&self, layer: usize) -> &[f32] {
        &self.layers[layer]
    }

    /// The number of tokens of earlier runs that the shares rest on. Old tokens count for less.
    pub fn learned_tokens(&self) -> usize {
        self.learned_tokens
    }
}
