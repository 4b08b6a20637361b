//! What the writer must know of how an FFN's neurons are used, whether measured or assumed.

use engine::format::{ClusterFormats, Profile};

use crate::Result;
use crate::columns::Scaling;

/// Whether experts store their neurons that seldom fire as bundles.
#[derive(Clone, Copy, Default)]
pub(crate) struct Bundling {
    pub has_bundles: bool,
    /// Whether bundles get predictors, where those repay their size.
    pub is_predicted: bool,
}

/// How the experts and the neurons of one FFN are used.
pub(crate) trait Activity {
    fn bundling(&self) -> Bundling;

    fn expert(&self, index: usize) -> ExpertActivity<'_>;

    /// Called once for each expert in turn, so that only one predictor is in memory at a time.
    /// `column_scales` are those that the FFN was stored with.
    fn predictor(
        &mut self,
        index: usize,
        formats: ClusterFormats,
        column_scales: &[f32],
    ) -> Result<Option<QuantizedPredictor>>;

    /// The header's summary of a sparse FFN, once every expert has had its predictor.
    fn profile(&self) -> Profile;
}

#[derive(Clone, Copy)]
pub(crate) struct ExpertActivity<'a> {
    /// The share of tokens that choose the expert.
    pub usage: f32,
    pub layout: &'a Layout,
    /// For the columns of the down matrix.
    pub down: Option<&'a Scaling>,
    /// For each neuron in the checkpoint's order, the gate's output up to which it counts as silent.
    pub lossy_thresholds: Option<&'a [f32]>,
}

/// [`engine::format::Predictor`] explains the fields. A sink that only counts needs just the rank.
#[derive(Default)]
pub(crate) struct QuantizedPredictor {
    pub shipped: bool,
    pub rank: usize,
    pub narrow: Vec<u8>,
    pub widen: Vec<u8>,
    pub thresholds: Vec<f32>,
    /// For each cluster of bundles, the share of its neurons that is picked for a token.
    pub densities: Vec<f32>,
}

/// The order in which an expert's neurons are stored.
pub(crate) struct Layout {
    /// The neurons' indices in the checkpoint, padding included.
    pub order: Vec<usize>,
    /// How many of the first go into dense clusters.
    pub hot: usize,
    /// The neurons' firing rates, in the stored order.
    pub rates: Vec<f32>,
}

impl Layout {
    /// The checkpoint's order, with every neuron in a dense cluster.
    pub fn dense(neurons: usize) -> Self {
        Self { order: (0..neurons).collect(), hot: neurons, rates: vec![1.0; neurons] }
    }

    /// The neurons that are stored as bundles.
    pub fn cold(&self) -> &[usize] {
        &self.order[self.hot..]
    }

    /// The mean rate of `count` neurons, from the `first` in the stored order.
    pub fn firing(&self, first: usize, count: usize) -> f32 {
        self.rates[first..][..count].iter().sum::<f32>() / count as f32
    }
}
