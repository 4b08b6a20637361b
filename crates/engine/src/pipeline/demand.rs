//! What the forward pass tells the pipeline before a layer, and what it is told in return.

/// What to read while the running layer has all that it needs.
#[derive(Clone, Copy)]
pub(crate) enum ReadAhead {
    Nothing,
    NextLayer,
    /// The later layers of this pass.
    ThisStep,
    /// The later layers of this pass, and then the earlier layers of the next.
    Onwards,
}

/// A layer that is about to run.
#[derive(Clone, Copy)]
pub(crate) struct LayerDemand {
    pub layer: usize,
    /// The number of tokens that go through the layer.
    pub tokens: usize,
    /// Whether predictors choose the cold neurons.
    pub predicting: bool,
    /// Whether the layer's mixer has yet to run.
    pub is_early: bool,
    pub read_ahead: ReadAhead,
}

/// The ids of the clusters that the CPU needs for a layer. Each list is in the stored order.
pub(crate) struct NeededClusters {
    /// The clusters of `whole` and of `scattered` together.
    pub all: Vec<usize>,
    /// The clusters to claim from the [`ClusterPipeline`](super::ClusterPipeline).
    pub whole: Vec<usize>,
    /// The clusters of which the [`BundlePipeline`](super::BundlePipeline) fetches only the
    /// predicted bundles.
    pub scattered: Vec<usize>,
}
