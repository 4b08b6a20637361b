//! The sizes of the cold segment's slots, buffers and books, from a header alone.

use kernels::MAX_ROWS;
use platform::Arena;
use platform::flash::QUEUE_DEPTH;

use super::fetches::{BundleFetch, BundleRequest};
use crate::cache::ColdSegment;
use crate::format::Header;

/// The sizes that the cold segment of a model with predictors depends on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ColdShape {
    /// The size of the largest bundle.
    pub slot_bytes: usize,
    /// The number of neurons in the model that have a predictor.
    pub(super) neurons: usize,
    /// The most clusters of bundles in a layer that one token can need.
    pub(super) fetches: usize,
}

impl ColdShape {
    /// `None` if the model has no predictors.
    pub fn of(header: &Header) -> Option<Self> {
        let (shape, mut this) =
            (&header.architecture, Self { slot_bytes: 0, neurons: 0, fetches: 0 });
        for ffn in header.layers.iter().map(|layer| &layer.ffn) {
            let colds = ffn.experts.iter().filter_map(|expert| expert.cold.as_ref());
            for cold in colds.filter(|cold| cold.predictor.is_some()) {
                this.slot_bytes = this.slot_bytes.max(ffn.formats.bundle(shape.width()).bytes());
                this.neurons += cold.neurons();
                this.fetches = this.fetches.max(shape.active_experts * cold.clusters.len());
            }
        }
        (this.neurons > 0).then_some(this)
    }

    /// The size of one read buffer, if reads merge up to `request` bytes.
    pub(super) fn buffer_bytes(self, alignment: usize, request: usize) -> usize {
        request.max(self.slot_bytes).next_multiple_of(alignment) + alignment
    }

    /// The cold segment's memory besides its pages, if it can have up to `slots` slots.
    pub fn bytes(self, alignment: usize, request: usize, slots: usize) -> usize {
        (QUEUE_DEPTH * self.buffer_bytes(alignment, request)).next_multiple_of(Arena::HUGE_PAGE)
            + self.fetches * (size_of::<BundleFetch>() + MAX_ROWS * size_of::<BundleRequest>())
            + self.neurons * (ColdSegment::BYTES_PER_NEURON + size_of::<[u32; 2]>())
            + slots * (ColdSegment::BYTES_PER_SLOT + 1)
    }
}
