//! What the blocks of a model's layers are built from.

use std::sync::Arc;

use crate::format::{Architecture, Layer};
use crate::offload::Gpu;
use crate::ops::{FixedSegment, Rope};
use crate::state::StateShape;

#[derive(Clone, Copy)]
pub(crate) struct Assembly<'a> {
    pub shape: &'a Architecture,
    /// All the layers, as the header has them.
    pub layers: &'a [Layer],
    /// Where each layer's tiles are in a sequence's state.
    pub state: &'a StateShape,
    /// The rotation of the layers that have none of their own.
    pub rope: &'a Rope,
    /// The most tokens in a sequence.
    pub context: usize,
    pub fixed: &'a FixedSegment,
    pub gpu: Option<&'a Arc<Gpu>>,
}
