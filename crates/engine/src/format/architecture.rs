//! The shapes and constants that all of a model's layers share.

use kernels::{Kernels, padded};
use serde::{Deserialize, Serialize};

use super::activation::ActivationFunction;
use super::bounds::{Checked, check_positive, check_range};
use super::heads::Heads;

/// The shapes and constants of the one forward pass. Widths are given without padding.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Architecture {
    /// The width of the residual stream.
    pub hidden: usize,
    /// The number of query heads.
    pub heads: usize,
    /// The number of key and value heads: fewer than `heads` with GQA.
    pub kv_heads: usize,
    /// The width of a head.
    pub head_dim: usize,
    /// The number of logits.
    pub vocabulary: usize,
    /// The longest context that the model was trained for.
    pub context_limit: usize,
    /// The number of experts that a token goes through (top-k); 1 for a dense model.
    pub active_experts: usize,
    /// What a neuron computes.
    pub activation: ActivationFunction,
    /// The kind of each norm of the residual stream.
    #[serde(default)]
    pub norm: Norm,
    /// Added to the mean square in each norm.
    pub norm_epsilon: f32,
    /// Multiplies embeddings.
    pub embedding_scale: f32,
    /// Multiplies attention scores.
    pub attention_scale: f32,
    /// Multiplies what attention and the FFN add to the residual stream.
    pub residual_scale: f32,
    /// Multiplies logits.
    pub logit_scale: f32,
    /// Logits become `cap * tanh(logit / cap)`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub logit_cap: Option<f32>,
}

/// A kind of normalization.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Norm {
    /// RMSNorm, stored as f32 `[width]` gains.
    #[default]
    Rms,
    /// LayerNorm, stored as f32 `[2, width]`: the gains, and then the biases.
    Layer,
}

impl Architecture {
    /// The number of f32 values that one norm of the residual stream stores.
    pub fn norm_values(&self) -> usize {
        self.width() * if self.norm == Norm::Layer { 2 } else { 1 }
    }

    /// Applies the norm that has `values` to a row of the residual stream.
    pub fn normalize(&self, kernels: Kernels, row: &[f32], values: &[f32], out: &mut [f32]) {
        let Self { hidden, norm_epsilon: epsilon, .. } = *self;
        match self.norm {
            Norm::Rms => kernels.rms_norm(row, values, hidden, epsilon, out),
            Norm::Layer => {
                kernels.layer_norm(row, values.split_at(row.len()).into(), (hidden, epsilon), out);
            }
        }
    }

    /// The stored width of the residual stream.
    pub fn width(&self) -> usize {
        padded(self.hidden)
    }

    /// The heads of attention, in the layers that have none of their own.
    pub fn attention_heads(&self) -> Heads {
        Heads { queries: self.heads, keys: self.kv_heads, dim: self.head_dim }
    }

    /// Checks the shapes against the format's limits, for a model that has so many `layers`, of
    /// which the widest has so many `experts`.
    pub fn validate(&self, layers: usize, experts: usize) -> Checked {
        check_range("the number of layers", layers, 1..=1024)?;
        check_range("the number of experts", experts, 1..=4096)?;
        check_range("the number of active experts", self.active_experts, 1..=experts)?;
        check_range("the hidden size", self.hidden, 1..=65_536)?;
        self.attention_heads().validate()?;
        check_range("the vocabulary size", self.vocabulary, 1..=1 << 22)?;
        check_range("the context limit", self.context_limit, 1..=1 << 24)?;
        self.activation.check_numbers()?;
        let constants = [
            self.norm_epsilon,
            self.embedding_scale,
            self.attention_scale,
            self.residual_scale,
            self.logit_scale,
        ];
        check_positive(constants.into_iter().chain(self.logit_cap))
    }
}
