//! A whole model: its layers, and the tables and the head around them.

use engine::format::{Architecture, Header, KvSource, Provenance, Text};
use kernels::Encoding;

use super::layer::Layer;
use super::layer_embeddings::LayerEmbeddings;
use super::mixer::Mixer;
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
    pub layer_embeddings: Option<LayerEmbeddings>,
    pub layers: Vec<Layer>,
    pub head_norm: Affine,
    pub head: Affine,
    /// A shipped predictor picks the neurons whose score exceeds this.
    pub predictor_threshold: f32,
    /// What the names start with of tensors that this model does not use.
    pub unused: Vec<String>,
}

/// The embedding table and the head, as [`Blueprint`] has them.
pub(crate) struct Tables {
    pub embedding: Option<View>,
    pub head: Affine,
}

/// What the matrices outside the layers are rounded to, unless they keep the checkpoint's blocks.
#[derive(Clone, Copy)]
pub(crate) struct OuterEncodings {
    /// For a table of embeddings that is not the head.
    pub embedding: Encoding,
    pub head: Encoding,
}

impl Blueprint {
    /// A model with no optional part. Its rope table is a stand-in.
    pub fn new(
        architecture: Architecture,
        Tables { embedding, head }: Tables,
        layers: Vec<Layer>,
        head_norm: Affine,
    ) -> Self {
        Self {
            rope: vec![1.0; architecture.head_dim / 2],
            architecture,
            embedding,
            positions: None,
            layer_embeddings: None,
            layers,
            head_norm,
            head,
            predictor_threshold: 0.0,
            unused: Vec::new(),
        }
    }

    /// Whether the residual stream is all that a layer needs of those before it. Calibration takes
    /// the layers one at a time, and keeps nothing else.
    pub fn has_separable_layers(&self) -> bool {
        let borrows_keys = |layer: &Layer| matches!(&layer.mixer, Mixer::Attention(own) if matches!(own.options.source, KvSource::Layer(_)));
        self.layer_embeddings.is_none() && !self.layers.iter().any(borrows_keys)
    }

    /// The views that belong to no layer.
    pub fn outer_views(&self) -> impl Iterator<Item = &View> {
        let tables = self.embedding.iter().chain(&self.positions);
        let tables = tables.chain(self.layer_embeddings.iter().flat_map(LayerEmbeddings::views));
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
            positions: self
                .positions
                .as_ref()
                .map(|view| writer.plain_matrix(view, Encoding::Q8))
                .transpose()?,
            rope: writer.floats(&self.rope)?,
            embedding: self
                .embedding
                .as_ref()
                .map(|view| writer.embedding(view, embedding))
                .transpose()?,
            layer_embeddings: (self.layer_embeddings.as_ref())
                .map(|own| own.write(writer, embedding))
                .transpose()?,
            layers: Vec::new(),
            head_norm: writer.norm(&self.head_norm)?,
            head: writer.linear(&self.head, head, None)?,
            miss_rates: Vec::new(),
        })
    }
}
