//! A model's weights, resolved once from its header into typed blocks. They never change.

use std::sync::Arc;

use crate::blocks::{Assembly, Embedding, Head, Layer, LayerEmbeddings};
use crate::format::{Architecture, Header};
use crate::offload::Gpu;
use crate::ops::{FixedSegment, Rope};
use crate::state::StateShape;

/// The clusters and the trunk's pieces are not in here. They come and go through the pipeline.
pub(crate) struct Weights {
    pub shape: Architecture,
    pub embedding: Embedding,
    pub layer_embeddings: Option<LayerEmbeddings>,
    pub layers: Vec<Layer>,
    pub head: Head,
    pub gpu: Option<Arc<Gpu>>,
}

impl Weights {
    /// For sequences of up to `context` tokens, whose states have the shape `state`.
    pub fn new(
        header: &Header,
        context: usize,
        state: &StateShape,
        fixed: &FixedSegment,
        gpu: Option<Gpu>,
    ) -> Self {
        let (gpu, rope) = (gpu.map(Arc::new), &Rope::shared(header.rope, fixed));
        let (shape, layers) = (&header.architecture, &header.layers);
        let assembly = Assembly { shape, layers, state, rope, context, fixed, gpu: gpu.as_ref() };
        Self {
            shape: header.architecture,
            embedding: Embedding::new(header, fixed, gpu.as_deref()),
            layer_embeddings: LayerEmbeddings::new(header, fixed),
            layers: (0..layers.len()).map(|index| Layer::new(assembly, index)).collect(),
            head: Head::new(header, fixed, gpu.as_ref()),
            gpu,
        }
    }

    /// Whether a table of embeddings is on flash, unless there is memory to spare for it.
    pub fn reads_embeddings(&self) -> bool {
        self.embedding.is_on_flash() || self.layer_embeddings.is_some()
    }
}
