//! A model's weights, resolved once from its header into typed blocks. They never change.

use std::sync::Arc;

use crate::blocks::{Embedding, Head, Layer};
use crate::format::{Architecture, Header};
use crate::offload::Gpu;
use crate::ops::{FixedSegment, Rope};

/// All but the FFN's clusters, which come and go through the pipeline.
pub(crate) struct Weights {
    pub shape: Architecture,
    pub embedding: Embedding,
    pub rope: Rope,
    pub layers: Vec<Layer>,
    pub head: Head,
    pub gpu: Option<Arc<Gpu>>,
}

impl Weights {
    pub fn new(header: &Header, fixed: &FixedSegment, gpu: Option<Gpu>) -> Self {
        let gpu = gpu.map(Arc::new);
        let layer =
            |index| Layer::new(&header.architecture, &header.layers, index, fixed, gpu.as_ref());
        Self {
            shape: header.architecture,
            embedding: Embedding::new(header, fixed, gpu.as_deref()),
            rope: Rope::new(header.rope, fixed),
            layers: (0..header.layers.len()).map(layer).collect(),
            head: Head::new(header, fixed, gpu.as_ref()),
            gpu,
        }
    }
}
