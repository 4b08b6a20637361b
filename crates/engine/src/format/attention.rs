//! Grouped-query attention: what a layer's has beyond the architecture's, and its tensors.

use serde::{Deserialize, Serialize};

use super::architecture::Architecture;
use super::bounds::{Checked, check_positive, check_range};
use super::heads::Heads;
use super::sections::SectionTable;
use super::tensor::{Extent, is_default};

/// The input matrices are the queries, then any keys, any values, and any gates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Attention {
    /// `None` for the architecture's heads.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub heads: Option<Heads>,
    /// `None` for the header's frequencies, which turn the whole of a head.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rope: Option<Rope>,
    /// Where the keys and values come from.
    #[serde(default, skip_serializing_if = "is_default")]
    pub source: KvSource,
    /// Whether the layer's `head_norms` take all the queries as one head, and all the keys as one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub norms_span_heads: bool,
    /// Whether each value head has an RMS norm without gains.
    #[serde(default, skip_serializing_if = "is_default")]
    pub normalizes_values: bool,
    /// Queries, keys and values are clamped to this magnitude, after their norms.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub clamp: Option<f32>,
    /// f32 `[heads]`: a score that joins each head's softmax, and has no value.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sinks: Option<Extent>,
    /// Whether each output of a head is multiplied by the sigmoid of a gate.
    #[serde(default, skip_serializing_if = "is_default")]
    pub gated: bool,
}

/// Where a layer's keys and values come from.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KvSource {
    /// A matrix each.
    #[default]
    Matrices,
    /// One matrix. The values are the keys before their norm.
    KeyMatrix,
    /// The KV cache of the earlier layer with this index.
    Layer(usize),
}

/// A layer's own rotation. It turns the first `2 * pairs` dimensions of each head.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rope {
    /// The number of pairs.
    pub pairs: usize,
    /// f32 `[pairs]`: radians per position.
    pub frequencies: Extent,
    /// Multiplies the dimensions that turn, in both queries and keys.
    pub gain: f32,
    /// LongRoPE's other frequencies.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub long: Option<LongRope>,
}

/// Frequencies that apply at every position if the model is loaded with a long context.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LongRope {
    /// A context is long if it has more tokens than this.
    pub beyond: usize,
    /// f32 `[pairs]`: radians per position.
    pub frequencies: Extent,
}

impl Attention {
    /// The layer's heads.
    pub fn heads(&self, architecture: &Architecture) -> Heads {
        self.heads.unwrap_or(architecture.attention_heads())
    }

    /// The number of gains in the norm of the queries, and in the norm of the keys.
    pub fn norm_widths(&self, architecture: &Architecture) -> [usize; 2] {
        let heads = self.heads(architecture);
        match self.source {
            KvSource::Layer(_) => [heads.dim, 0],
            _ if self.norms_span_heads => [heads.query_values(), heads.key_values()],
            _ => [heads.dim; 2],
        }
    }

    pub(super) fn input_heights(&self, architecture: &Architecture) -> Vec<usize> {
        let heads = self.heads(architecture);
        let kv_matrices = match self.source {
            KvSource::Matrices => 2,
            KvSource::KeyMatrix => 1,
            KvSource::Layer(_) => 0,
        };
        let mut heights = vec![heads.query_values()];
        heights.extend(std::iter::repeat_n(heads.key_values(), kv_matrices));
        heights.extend(self.gated.then_some(heads.query_values()));
        heights
    }

    pub(super) fn list(
        &self,
        head_norms: Option<Extent>,
        architecture: &Architecture,
        table: &mut SectionTable,
    ) {
        table.floats("a norm of heads", head_norms, self.norm_widths(architecture).iter().sum());
        table.floats("a vector of sinks", self.sinks, self.heads(architecture).queries);
        if let Some(Rope { pairs, frequencies, gain: _, long }) = self.rope {
            table.floats("a rope table", frequencies, pairs);
            table.floats("a rope table", long.map(|long| long.frequencies), pairs);
        }
    }

    /// `heads_to_share(index)` gives the heads of that layer, if this one could use its KV cache.
    pub(super) fn check_numbers(
        &self,
        architecture: &Architecture,
        heads_to_share: impl Fn(usize) -> Option<Heads>,
    ) -> Checked {
        let heads = self.heads(architecture);
        heads.validate()?;
        check_positive(self.clamp.into_iter().chain(self.rope.map(|rope| rope.gain)))?;
        let pairs = self.rope.map_or(architecture.head_dim / 2, |rope| rope.pairs);
        check_range("the number of pairs that rope turns", pairs, 1..=heads.dim / 2)?;
        let is_sound = match self.source {
            KvSource::Matrices => true,
            KvSource::KeyMatrix => !self.gated,
            KvSource::Layer(index) => !self.gated && heads_to_share(index) == Some(heads),
        };
        is_sound.then_some(()).ok_or_else(|| "a layer's keys and values do not suit it".into())
    }
}
