//! Stands in for calibration, in a projection and where calibration has little to tell.
//!
//! All experts are used alike, and a sparse FFN has the sparsity that the PowerInfer papers report
//! for ReLU models.

use engine::format::{ClusterFormats, Profile};
use kernels::{MAX_ROWS, padded};

use crate::Result;
use crate::blueprint::{Expert, Ffn, Layer, LayerScalings};
use crate::checkpoint::Checkpoint;
use crate::columns::Columns;
use crate::pieces::ranges;
use crate::sections::{Activity, Bundling, ExpertActivity, Layout, QuantizedPredictor};
use crate::view::Affine;

/// A tenth of the neurons fire, and predictors pick twice as many.
const SPARSE: Profile =
    Profile { firing_rate: 0.1, skew: 0.25, recall: 1.0, density: 0.2, persistence: 0.0 };

/// Guesses the size of each input from the gains of the norm before it.
pub(crate) fn scalings_from_gains(checkpoint: &Checkpoint, layer: &Layer) -> Result<LayerScalings> {
    let guess = |norm: &Affine| -> Result<_> {
        Ok(Columns::guessed(&checkpoint.vectors([&norm.weights])?).scaling())
    };
    let ffn_norm = layer.ffn_norm.as_ref().unwrap_or(&layer.mixer_norm);
    let shared_norm = layer.ffn.shared.as_ref().and_then(|shared| shared.norm.as_ref());
    Ok(LayerScalings {
        input: Some(guess(&layer.mixer_norm)?),
        output: None,
        ffn: guess(ffn_norm)?,
        shared: guess(shared_norm.unwrap_or(ffn_norm))?,
    })
}

pub(crate) struct AssumedActivity {
    bundling: Bundling,
    /// The number of experts that are not shared.
    routed: usize,
    /// The share of tokens that choose each of those.
    usage: f32,
    /// For all of those, and for a shared expert.
    layouts: [Layout; 2],
    /// `None` unless there are predictors.
    predictor_rank: Option<usize>,
}

impl AssumedActivity {
    /// Neurons are in the checkpoint's order. An expert that `bundling` covers has only bundles.
    /// Any predictors have no weights, so they can only be counted.
    pub fn new(ffn: &Ffn, active_experts: usize, bundling: Bundling) -> Self {
        let routed = ffn.routed().len();
        let layouts = [0, routed].map(|index| {
            let neurons = ffn.experts.get(index).map_or(0, |own| padded(own.gate.rows.len()));
            let mut layout = Layout::dense(neurons);
            if bundling.has_bundles {
                layout.hot = 0;
                for (rates, density) in layout.rates.chunks_mut(MAX_ROWS).zip(densities(neurons)) {
                    rates.fill(density * SPARSE.firing_rate / SPARSE.density);
                }
            }
            layout
        });
        // As in the predictors that TurboSparse ships.
        let rank =
            |first: &Expert| padded(padded(first.gate.columns()).min(layouts[0].order.len()) / 4);
        Self {
            bundling,
            routed,
            usage: active_experts.min(routed) as f32 / routed.max(1) as f32,
            predictor_rank: ffn.experts.first().filter(|_| bundling.is_predicted).map(rank),
            layouts,
        }
    }

    /// No neuron is written at all.
    pub fn without_neurons() -> Self {
        Self::new(&Ffn::default(), 0, Bundling::default())
    }
}

/// For each cluster of bundles, a point on a curve that falls from 1 to 0, and whose mean is the
/// profile's density.
fn densities(neurons: usize) -> impl Iterator<Item = f32> {
    ranges(neurons, MAX_ROWS).map(move |cluster| {
        let middle = (cluster.start + cluster.end) as f32 / (2 * neurons) as f32;
        (1.0 - middle).powf(SPARSE.density.recip() - 1.0)
    })
}

impl Activity for AssumedActivity {
    fn bundling(&self) -> Bundling {
        self.bundling
    }

    fn expert(&self, index: usize) -> ExpertActivity<'_> {
        let [routed, shared] = &self.layouts;
        let (usage, layout) =
            if index < self.routed { (self.usage, routed) } else { (1.0, shared) };
        ExpertActivity { usage, layout, down: None, lossy_thresholds: None }
    }

    fn predictor(
        &mut self,
        _: usize,
        _: ClusterFormats,
        _: &[f32],
    ) -> Result<Option<QuantizedPredictor>> {
        Ok(self.predictor_rank.map(|rank| QuantizedPredictor {
            shipped: true,
            rank,
            densities: densities(self.layouts[0].order.len()).collect(),
            ..Default::default()
        }))
    }

    fn profile(&self) -> Profile {
        SPARSE
    }
}
