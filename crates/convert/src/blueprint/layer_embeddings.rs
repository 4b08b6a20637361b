//! Per-layer embeddings: their table, and each layer's gate.

use engine::format;
use kernels::Encoding;

use crate::Result;
use crate::sections::Writer;
use crate::view::{Affine, View};

/// [`format::LayerEmbeddings`] explains the fields.
pub(crate) struct LayerEmbeddings {
    pub table: View,
    pub projection: Affine,
    pub norm: View,
}

/// [`format::EmbeddingGate`] explains the fields.
pub(crate) struct EmbeddingGate {
    pub gate: Affine,
    pub output: Affine,
    pub post_norm: Affine,
}

impl LayerEmbeddings {
    pub fn views(&self) -> impl Iterator<Item = &View> {
        [&self.table, &self.norm].into_iter().chain(self.projection.views())
    }

    /// `encoding` is for the table.
    pub fn write(
        &self,
        writer: &mut Writer,
        encoding: Encoding,
    ) -> Result<format::LayerEmbeddings> {
        Ok(format::LayerEmbeddings {
            dim: self.norm.rows.len(),
            table: writer.embedding(&self.table, encoding)?,
            projection: writer.linear(&self.projection, Encoding::Q8, None)?,
            norm: writer.joined_vectors(&[&self.norm])?,
        })
    }
}

impl EmbeddingGate {
    pub fn views(&self) -> impl Iterator<Item = &View> {
        [&self.gate, &self.output, &self.post_norm].into_iter().flat_map(Affine::views)
    }

    pub fn write(&self, writer: &mut Writer, encoding: Encoding) -> Result<format::EmbeddingGate> {
        Ok(format::EmbeddingGate {
            dim: self.gate.weights.rows.len(),
            gate: writer.linear(&self.gate, encoding, None)?,
            output: writer.linear(&self.output, encoding, None)?,
            post_norm: writer.norm(&self.post_norm)?,
        })
    }
}
