//! A whole model: its layers, and the tables and the head around them.

use engine::format::{Architecture, Header, Provenance, Text};
use kernels::Encoding;

use super::layer::Layer;
use crate::Result;
use crate::sections::Writer;
use crate::view::{Affine, View};

/// [`Header`] explains the fields.
pub(crate) struct Blueprint {
    pub architecture: Architecture,
    pub rope: Vec<f32>,
    /// `None` if the head serves as the embedding table.
    pub embedding: Option<View>,
    pub positions: Option<View>,
    pub layers: Vec<Layer>,
    pub head_norm: Affine,
    pub head: Affine,
    /// A shipped predictor picks the neurons whose score exceeds this.
    pub predictor_threshold: f32,
}

/// What the matrices outside the layers are rounded to, unless they keep the checkpoint's blocks.
#[derive(Clone, Copy)]
pub(crate) struct OuterEncodings {
    /// For a table of embeddings that is not the head.
    pub embedding: Encoding,
    pub head: Encoding,
}

impl Blueprint {
    /// The views that belong to no layer.
    pub fn outer_views(&self) -> impl Iterator<Item = &View> {
        let tables = self.embedding.iter().chain(&self.positions);
        tables.chain(self.head_norm.views()).chain(self.head.views())
    }

    pub fn views(&self) -> impl Iterator<Item = &View> {
        self.outer_views().chain(self.layers.iter().flat_map(Layer::views))
    }

    pub fn parameters(&self) -> u64 {
        self.views().map(View::weights).sum()
    }

    /// Writes all but the layers, and returns a header that has none yet. The head comes before
    /// the layers in the file, so that the shard of a tied table can be released early.
    pub fn write_outer(
        &self,
        writer: &mut Writer,
        OuterEncodings { embedding, head }: OuterEncodings,
        source: Provenance,
        text: Text,
    ) -> Result<Header> {
        Ok(Header {
            source,
            architecture: self.architecture,
            text,
            sampling: Default::default(),
            max_tokens: None,
            positions: self.positions.as_ref().map(|view| writer.table(view)).transpose()?,
            rope: writer.floats(&self.rope)?,
            embedding: self
                .embedding
                .as_ref()
                .map(|view| writer.embedding(view, embedding))
                .transpose()?,
            layers: Vec::new(),
            head_norm: writer.norm(&self.head_norm)?,
            head: writer.projection([&self.head], [head], None)?,
            miss_rates: Vec::new(),
        })
    }
}
