//! An MoE layer's router: its fields in the header, and the table of its tensors.

use kernels::f16;
use serde::{Deserialize, Serialize};

use super::architecture::Architecture;
use super::mixing::Mixing;
use super::sections::{Home, SectionTable};
use super::tensor::Extent;

/// Scores the routed experts of an MoE layer for each token.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Router {
    /// f16 `[experts, width]`.
    pub weights: Extent,
    /// Whether the router reads the layer's raw input, before attention. If not, it reads the
    /// FFN's normalized input, without column scales.
    pub early: bool,
    /// How the chosen experts are weighted.
    pub mixing: Mixing,
    /// The values of a norm that the router reads through, in place of the FFN's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub norm: Option<Extent>,
    /// f32 `[experts]`: added to the scores.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub biases: Option<Extent>,
    /// f32 `[experts]`: added to the sigmoids of the scores, for choosing experts but not for
    /// weighting them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub choice_biases: Option<Extent>,
    /// f32 `[experts]`: multiplies the weight of each chosen expert.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub scales: Option<Extent>,
}

impl Router {
    pub(super) fn list(
        &self,
        experts: usize,
        architecture: &Architecture,
        table: &mut SectionTable,
    ) {
        let Self { weights, early: _, mixing: _, norm, biases, choice_biases, scales } = *self;
        let bytes = experts * architecture.width() * size_of::<f16>();
        table.add("a router", weights, bytes, Home::Fixed);
        table.floats("a norm", norm, architecture.norm_values());
        for vector in [biases, choice_biases, scales] {
            table.floats("a router's vector", vector, experts);
        }
    }
}
