//! The attention block: its fields in the header, and the table of its tensors.
//!
//! The header has attention's fields directly in each layer, so [`Layer`] is defined here. Shapes
//! are `[rows, columns]`, and `width` is the padded hidden size.

use serde::{Deserialize, Serialize};

use super::architecture::Architecture;
use super::bounds::{Checked, check_range};
use super::ffn::Ffn;
use super::sections::{Part, SectionTable};
use super::tensor::{Extent, Projection};

/// One decoder layer: attention, and the FFN that goes with it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Layer {
    /// The values of the [`Norm`](super::Norm) before attention.
    pub attention_norm: Extent,
    /// The query, key and value matrices, each `[its heads * head_dim, width]`.
    pub qkv: Projection<3>,
    /// f32 `[2, head_dim]`: the gains of an RMS norm of each query head, and of each key head.
    #[serde(default)]
    pub head_norms: Option<Extent>,
    /// Whether queries and keys are rotated by position (RoPE).
    pub rope: bool,
    /// The sliding window: how many positions a token sees, itself included. `None` if it sees all.
    pub window: Option<usize>,
    /// `[width, heads * head_dim]`: attention's output matrix.
    pub output: Projection<1>,
    /// The values of the [`Norm`](super::Norm) before the FFN.
    pub ffn_norm: Extent,
    /// The feed-forward network.
    pub ffn: Ffn,
    /// Whether the FFN reads the layer's input, without what attention adds.
    #[serde(default)]
    pub parallel: bool,
}

impl Layer {
    /// The table of the tensors of layer number `layer`, but for those inside its `ffn`.
    pub(super) fn sections(&self, layer: usize, architecture: &Architecture) -> SectionTable {
        // The pattern has no `..`, so a new field does not compile until it is listed.
        let Self {
            attention_norm,
            qkv,
            head_norms,
            rope: _,
            window: _,
            output,
            ffn_norm,
            ffn: _,
            parallel: _,
        } = self;
        let (width, heights @ [query_height, ..]) =
            (architecture.width(), architecture.qkv_heights());
        let mut table = SectionTable::default();
        table.floats("an attention norm", *attention_norm, architecture.norm_values());
        table.projection(
            "a query, key or value matrix",
            qkv,
            heights,
            width,
            Part::Attention(layer),
        );
        table.floats("a norm of heads", *head_norms, 2 * architecture.head_dim);
        table.projection("an output matrix", output, [width], query_height, Part::Attention(layer));
        table.floats("an FFN norm", *ffn_norm, architecture.norm_values());
        table
    }

    /// Checks attention's fields that are not tensors.
    pub(super) fn check_numbers(&self) -> Checked {
        check_range("an attention window", self.window.unwrap_or(1), 1..=usize::MAX)
    }
}
