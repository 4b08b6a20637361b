//! Stands in for calibration, in a projection and where calibration has little to tell.
//!
//! All experts are used alike, and a sparse FFN has the sparsity that the PowerInfer papers report
//! for ReLU models.

use engine::format::{ClusterFormats, Profile};
use kernels::{MAX_ROWS, padded};

use crate::Result;
use crate::blueprint::{Ffn, Layer, LayerScalings};
use crate::checkpoint::Checkpoint;
use crate::columns::Columns;
use crate::pieces::ranges;
use crate::sections::{Activity, ExpertActivity, Layout, QuantizedPredictor};
use crate::view::Affine;

/// A tenth of the neurons fire, and predictors pick twice as many.
const SPARSE: Profile =
    Profile { firing_rate: 0.1, skew: 0.25, recall: 1.0, density: 0.2, persistence: 0.0 };

/// Guesses the size of each input from the gains of the norm before it.
pub(crate) fn scalings_from_gains(checkpoint: &Checkpoint, layer: &Layer) -> Result<LayerScalings> {
    let guess = |norm: &Affine| -> Result<_> {
        Ok(Columns::guessed(&checkpoint.vectors([&norm.weights])?).scaling())
    };
    let (qkv, ffn) = (guess(&layer.attention_norm)?, guess(&layer.ffn_norm)?);
    Ok(LayerScalings { qkv: Some(qkv), output: None, ffn })
}

pub(crate) struct AssumedActivity {
    usage: f32,
    /// Shared by all the experts.
    layout: Layout,
    /// `None` unless the FFN is sparse.
    predictor_rank: Option<usize>,
}

impl AssumedActivity {
    /// Every neuron is in a dense cluster, in the checkpoint's order.
    pub fn dense(ffn: &Ffn, active_experts: usize) -> Self {
        Self {
            usage: active_experts.min(ffn.experts.len()) as f32 / ffn.experts.len() as f32,
            layout: Layout::dense(padded(ffn.experts[0].gate.rows.len())),
            predictor_rank: None,
        }
    }

    /// No neuron is written at all.
    pub fn without_neurons() -> Self {
        Self { usage: 0.0, layout: Layout::dense(0), predictor_rank: None }
    }

    /// Every neuron is a bundle. The predictors have no weights, so they can only be counted.
    pub fn sparse(ffn: &Ffn, active_experts: usize) -> Self {
        let Self { usage, mut layout, .. } = Self::dense(ffn, active_experts);
        let neurons = layout.order.len();
        layout.hot = 0;
        for (rates, density) in layout.rates.chunks_mut(MAX_ROWS).zip(densities(neurons)) {
            rates.fill(density * SPARSE.firing_rate / SPARSE.density);
        }
        // As in the predictors that TurboSparse ships.
        let rank = padded(padded(ffn.experts[0].gate.columns()).min(neurons) / 4);
        Self { usage, layout, predictor_rank: Some(rank) }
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
    fn is_sparse(&self) -> bool {
        self.predictor_rank.is_some()
    }

    fn expert(&self, _: usize) -> ExpertActivity<'_> {
        let Self { usage, ref layout, .. } = *self;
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
            densities: densities(self.layout.order.len()).collect(),
            ..Default::default()
        }))
    }

    fn profile(&self) -> Profile {
        SPARSE
    }
}
