//! Per-layer embeddings, as in Gemma 4 E2B: a short vector for each token and each layer.

use kernels::padded;
use serde::{Deserialize, Serialize};

use super::architecture::Architecture;
use super::embedding::Embedding;
use super::sections::SectionTable;
use super::tensor::{Extent, Projection};

/// Gives a token its vectors for all the layers, from a table and from its ordinary embedding.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct LayerEmbeddings {
    /// The width of one layer's vector.
    pub dim: usize,
    /// `[vocabulary, layers * dim]`. It always stays on flash.
    pub table: Embedding,
    /// `[layers * dim, width]`: reads the ordinary embedding.
    pub projection: Projection,
    /// f32 `[dim]`: the gains of an RMS norm of each layer's part of that projection.
    pub norm: Extent,
}

/// Adds one layer's vector to the residual stream, as far as a gate of that stream lets it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct EmbeddingGate {
    /// The width of the vector.
    pub dim: usize,
    /// `[dim, width]`: reads the residual stream with no norm. Its outputs go through GELU.
    pub gate: Projection,
    /// `[width, dim]`.
    pub output: Projection,
    /// The values of a norm of the output.
    pub post_norm: Extent,
}

impl LayerEmbeddings {
    /// The stored width of a token's vectors for so many `layers`.
    pub fn width(&self, layers: usize) -> usize {
        padded(layers * self.dim)
    }

    pub(super) fn list(
        &self,
        layers: usize,
        architecture: &Architecture,
        table: &mut SectionTable,
    ) {
        let Self { dim, table: lookup, projection, norm } = self;
        let (height, name) = (self.width(layers), "the projection to layer embeddings");
        lookup.list(architecture, height, table);
        table.projection(name, projection, &[height], architecture.width(), None);
        table.floats("a norm of layer embeddings", *norm, *dim);
    }
}

impl EmbeddingGate {
    pub(super) fn list(&self, architecture: &Architecture, table: &mut SectionTable) {
        let Self { dim, gate, output, post_norm } = self;
        let (dim, width) = (padded(*dim), architecture.width());
        table.projection("an embedding's gate", gate, &[dim], width, None);
        table.projection("an embedding's output matrix", output, &[width], dim, None);
        table.floats("a norm", *post_norm, architecture.norm_values());
    }
}
