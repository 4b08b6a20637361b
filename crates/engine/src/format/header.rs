//! The header: the architecture as data, and where each tensor lies.
//!
//! Unknown fields are refused, so that a build never runs a model whose features it would ignore.
//! A new field takes a default that means what files without it meant.

use std::collections::BTreeMap;

use kernels::{Encoding, Kernels, Table, padded};
use platform::flash::Span;
use serde::{Deserialize, Serialize};

use super::{ActivationFunction, Ffn};
use crate::sampling::Sampling;

/// Everything about a model except its weights and its tokenizer.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Header {
    /// What it was converted from.
    pub source: Provenance,
    /// Its shapes and constants.
    pub architecture: Architecture,
    /// How text becomes tokens.
    pub text: Text,
    /// The checkpoint's sampling options.
    pub sampling: Sampling,
    /// The checkpoint's limit on the length of an answer.
    pub max_tokens: Option<usize>,
    /// f32: the rotation per position of each pair of a head's dimensions, scaling included.
    pub rope: Extent,
    /// `None` if the head's rows are the embeddings too.
    pub embedding: Option<Embedding>,
    /// A row for each position, which is added to its token's embedding.
    #[serde(default)]
    pub positions: Option<Tensor>,
    /// The decoder layers.
    pub layers: Vec<Layer>,
    /// A [`Norm`]'s values.
    pub head_norm: Extent,
    /// Turns the last hidden state into logits.
    pub head: Projection<1>,
    /// The share of the FFN weights that decoding needs which a cache of the most used ones would
    /// miss, at evenly spaced cache sizes from none to all. Empty if the model was not profiled.
    pub miss_rates: Vec<f32>,
}

/// A checksummed run of bytes in the file.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Extent {
    /// From the start of the file.
    pub offset: u64,
    /// Its length.
    pub bytes: usize,
    /// Its CRC-32.
    pub crc: u32,
}

impl Extent {
    pub(crate) fn span(self) -> Span {
        Span { offset: self.offset, bytes: self.bytes }
    }

    pub(crate) fn buffer_bytes(self, alignment: usize) -> usize {
        self.span().buffer_bytes(alignment)
    }
}

/// The origin of a file.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Provenance {
    /// The hub id or the folder's name.
    pub name: String,
    /// The checkpoint's `model_type`. The engine does not look at it.
    pub family: String,
    /// `q4` or `q8`.
    pub weights: String,
    /// Changes when the checkpoint or the way of converting it does.
    pub fingerprint: String,
    /// The number of weights, without padding.
    pub parameters: u64,
}

/// The shapes and constants of the one forward pass. Widths are given without padding.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Architecture {
    /// The width of the residual stream.
    pub hidden: usize,
    /// Query heads.
    pub heads: usize,
    /// Key and value heads.
    pub kv_heads: usize,
    /// The width of a head.
    pub head_dim: usize,
    /// The number of logits.
    pub vocabulary: usize,
    /// The longest context that the model was trained for.
    pub context_limit: usize,
    /// The experts that a token goes through; 1 for a dense model.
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
}

/// A kind of normalization, and the f32 values that it has for each unit of width.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Norm {
    /// Gains.
    #[default]
    Rms,
    /// All the gains, and then the biases.
    Layer,
}

impl Architecture {
    /// The number of a norm's values.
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

    /// The stored heights of the query, key and value matrices.
    pub fn qkv_heights(&self) -> [usize; 3] {
        [self.heads, self.kv_heads, self.kv_heads].map(|heads| padded(heads * self.head_dim))
    }
}

/// The tokenizer and what goes with it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Text {
    /// A `tokenizer.json`.
    pub tokenizer: Extent,
    /// Covers the id and the bytes of every token but the added ones. A draft's must be the same.
    pub vocabulary_crc: u32,
    /// The token that plain text starts with, if any.
    pub bos: Option<u32>,
    /// The tokens that end an answer.
    pub eos: Vec<u32>,
    /// Jinja source.
    pub chat_template: Option<String>,
    /// The template's variables, such as `bos_token`.
    pub named_tokens: BTreeMap<String, String>,
}

/// An [`Encoding`] as the header spells it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(try_from = "Spelling", into = "Spelling")]
pub struct Format(pub Encoding);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Spelling {
    Q4([i8; 16]),
    Q8,
}

impl From<Format> for Spelling {
    fn from(format: Format) -> Self {
        match format.0 {
            Encoding::Q4(table) => Self::Q4(table.values()),
            Encoding::Q8 => Self::Q8,
        }
    }
}

impl TryFrom<Spelling> for Format {
    type Error = &'static str;

    fn try_from(spelling: Spelling) -> Result<Self, Self::Error> {
        Ok(Self(match spelling {
            Spelling::Q4(values) => Encoding::Q4(Table::new(values).ok_or("a table is too wide")?),
            Spelling::Q8 => Encoding::Q8,
        }))
    }
}

/// A quantized matrix. Its shape follows from its place.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tensor {
    /// How it is stored.
    pub format: Format,
    /// Where.
    pub data: Extent,
}

/// Matrices that take the same input, which is quantized once for all of them.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[serde(bound = "[Tensor; N]: Serialize + serde::de::DeserializeOwned")]
pub struct Projection<const N: usize> {
    /// f32: multiplies the input before it is quantized. The stored columns are divided by it.
    pub column_scales: Option<Extent>,
    /// Their outputs follow one another.
    pub matrices: [Tensor; N],
    /// f32: added to those outputs.
    #[serde(default)]
    pub biases: Option<Extent>,
}

/// An embedding table that can stay on flash, because each panel has its own checksum.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Embedding {
    /// One row per token.
    pub table: Tensor,
    /// u32: the CRC-32 of each panel.
    pub panel_crcs: Extent,
}

/// One decoder layer.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Layer {
    /// A [`Norm`]'s values.
    pub attention_norm: Extent,
    /// Query, key and value.
    pub qkv: Projection<3>,
    /// f32: the gains of an RMS norm of each query head, and then those for each key head.
    #[serde(default)]
    pub head_norms: Option<Extent>,
    /// Whether queries and keys are rotated by position.
    pub rope: bool,
    /// How many positions a token sees, its own included, if not all.
    pub window: Option<usize>,
    /// Attention's output.
    pub output: Projection<1>,
    /// A [`Norm`]'s values.
    pub ffn_norm: Extent,
    /// The feed-forward network.
    pub ffn: Ffn,
    /// Whether it reads the layer's input, without what attention adds.
    #[serde(default)]
    pub parallel: bool,
}
