//! The header's description of a feed-forward network: experts, clusters, bundles and predictors.

use kernels::{Encoding, Kernels};
use serde::{Deserialize, Serialize};

use super::{Extent, Format, Tensor};

/// What a neuron computes from its gate and up rows.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Activation {
    /// `silu(gate) * up`.
    Swiglu,
    /// `gate * up` where the gate exceeds this threshold, else 0.
    Reglu(f32),
    /// `relu(gate) * relu(up)`.
    Drelu,
    /// `relu(gate)`, with no up row.
    Relu,
    /// `gelu(gate)`, with no up row.
    Gelu,
}

impl Activation {
    /// Whether a neuron has an up row.
    pub fn has_up(self) -> bool {
        !matches!(self, Self::Relu | Self::Gelu)
    }

    /// The input up to which a gate is closed, if it ever is.
    pub fn threshold(self) -> Option<f32> {
        match self {
            Self::Swiglu | Self::Gelu => None,
            Self::Reglu(threshold) => Some(threshold),
            Self::Drelu | Self::Relu => Some(0.0),
        }
    }

    /// Replaces each gate's input by its output, which is 0 if the gate is closed.
    pub fn open(self, kernels: Kernels, gates: &mut [f32]) {
        match (self.threshold(), self) {
            (Some(threshold), _) => {
                gates.iter_mut().for_each(|x| *x = if *x <= threshold { 0.0 } else { *x });
            }
            (None, Self::Gelu) => kernels.gelu(gates),
            (None, _) => kernels.silu(gates),
        }
    }

    /// Multiplies the gates' outputs by their up rows', if they have any.
    pub fn combine(self, gates: &mut [f32], ups: &[f32]) {
        let ups = if self.has_up() { ups } else { &[] };
        let floor = if self == Self::Drelu { 0.0 } else { f32::NEG_INFINITY };
        for (gate, &up) in gates.iter_mut().zip(ups) {
            *gate *= if up < floor { floor } else { up };
        }
    }
}

/// A feed-forward network. A dense one is a mixture of one expert.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Ffn {
    /// `None` if there is only one expert.
    pub router: Option<Router>,
    /// As in a projection, for the gate and up rows of every expert.
    pub column_scales: Option<Extent>,
    /// How each cluster stores its matrices.
    pub formats: ClusterFormats,
    /// The experts.
    pub experts: Vec<Expert>,
    /// f32: added to its output.
    #[serde(default)]
    pub output_biases: Option<Extent>,
    /// What calibration saw, if the neurons are sparse. It informs plans, never results.
    pub profile: Option<Profile>,
}

/// Scores the experts.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Router {
    /// f16, one row per expert.
    pub weights: Extent,
    /// Whether it reads the layer's raw input. If not, it reads the FFN's, without column scales.
    pub early: bool,
    /// How the chosen experts are weighted.
    pub mixing: Mixing,
}

/// How scores give the chosen experts their weights.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mixing {
    /// Their exponentials, scaled to sum to 1.
    Softmax,
    /// Their logistic functions, scaled to sum to 1.
    Sigmoid,
    /// Their shares of a softmax over all the experts.
    SoftmaxOfAll,
}

/// Fills `ranked` with every expert and its score, the best first.
pub fn rank_experts(scores: &[f32], ranked: &mut Vec<(usize, f32)>) {
    ranked.clear();
    ranked.extend(scores.iter().copied().enumerate());
    ranked.sort_unstable_by(|a, b| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0)));
}

impl Mixing {
    /// Keeps the first `count` experts, the best among them, and turns their scores into weights.
    pub fn weigh(self, ranked: &mut Vec<(usize, f32)>, count: usize) {
        if !matches!(self, Self::SoftmaxOfAll) {
            ranked.truncate(count);
        }
        let logarithm = |score: f32| match self {
            Self::Softmax | Self::SoftmaxOfAll => score,
            Self::Sigmoid => score.min(0.0) - (-score.abs()).exp().ln_1p(),
        };
        let best = logarithm(ranked[0].1);
        ranked.iter_mut().for_each(|(_, score)| *score = (logarithm(*score) - best).exp());
        let total: f32 = ranked.iter().map(|(_, odds)| odds).sum();
        ranked.truncate(count);
        ranked.iter_mut().for_each(|(_, odds)| *odds /= total);
    }
}

/// A layer's sparsity on the calibration text, among the neurons of the experts that were chosen.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Profile {
    /// The share of neurons that fire for a token.
    pub firing_rate: f32,
    /// The share of neurons that cause 80% of the firings.
    pub skew: f32,
    /// On held-out text: the share of the firings that decoding computes.
    pub recall: f32,
    /// On held-out text: the share of the neurons that decoding computes, hot ones included.
    pub density: f32,
    /// How much likelier than usual a cold neuron is to be picked just after it was: from 0, if
    /// tokens are independent, to 1.
    pub persistence: f32,
}

/// The formats of gate, up and down, which clusters and bundles store in that order.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct ClusterFormats(pub Format, pub Option<Format>, pub Format);

impl ClusterFormats {
    /// Where there is no up, it has the gate's encoding and no bytes.
    pub fn encodings(self) -> [Encoding; 3] {
        [self.0, self.1.unwrap_or(self.0), self.2].map(|format| format.0)
    }

    fn sizes(self, size: impl Fn(Encoding) -> usize) -> [usize; 3] {
        [Some(self.0), self.1, Some(self.2)].map(|format| format.map_or(0, |format| size(format.0)))
    }

    /// The sizes of the three matrices in a dense cluster.
    pub fn bytes(self, neurons: usize, width: usize) -> [usize; 3] {
        self.sizes(|encoding| encoding.bytes(neurons, width))
    }

    /// Where a bundle's gate, up and down rows start, and where it ends.
    pub fn bundle(self, width: usize) -> [usize; 4] {
        let [gate, up, down] = self.sizes(|encoding| encoding.row_bytes(width));
        [0, gate, gate + up, gate + up + down]
    }
}

/// Neurons that are chosen together. Those that fire most come first.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Expert {
    /// The expected share of tokens that choose it. It seeds the cache.
    pub usage: f32,
    /// Its hot neurons, which are always computed.
    pub clusters: Vec<Cluster>,
    /// The rest.
    pub cold: Option<Cold>,
    /// f32: added to the input of each gate, in the stored order.
    #[serde(default)]
    pub biases: Option<Extent>,
}

impl Expert {
    /// Its dense clusters, and then its clusters of bundles.
    pub fn all_clusters(&self) -> impl Iterator<Item = &Cluster> {
        self.clusters.iter().chain(self.cold.iter().flat_map(|cold| &cold.clusters))
    }

    /// Its predictor, if it has one.
    pub fn predictor(&self) -> Option<&Predictor> {
        self.cold.as_ref()?.predictor.as_ref()
    }
}

/// Neurons that are stored, read, cached and scheduled together.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cluster {
    /// How many, with padding.
    pub neurons: usize,
    /// The share of them that a predictor picks for a token; 1 if there is none.
    pub density: f32,
    /// The share of them that fire for a token which chooses their expert; 1 in a dense model.
    pub firing: f32,
    /// Three matrices, or one bundle after another.
    pub data: Extent,
}

/// Neurons that seldom fire. Each is a bundle: its gate row, up row and transposed down column.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cold {
    /// The bundles, in runs.
    pub clusters: Vec<Cluster>,
    /// u32: for each bundle, the CRC-32 of its gate row and that of the rest.
    pub checksums: Extent,
    /// f32: for each, the magnitude up to which its gate's output counts as 0. This is lossy.
    pub thresholds: Option<Extent>,
    /// Says which of them are worth computing.
    pub predictor: Option<Predictor>,
}

impl Cold {
    /// The number of bundles.
    pub fn neurons(&self) -> usize {
        self.clusters.iter().map(|cluster| cluster.neurons).sum()
    }
}

/// Scores an expert's cold neurons through a narrow middle layer.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Predictor {
    /// The checkpoint's own reads the residual stream, and has a ReLU in the middle. One that was
    /// trained in conversion reads the FFN's input, column scales included, and is linear.
    pub shipped: bool,
    /// The width of the middle, with padding.
    pub rank: usize,
    /// From the input to the middle.
    pub narrow: Tensor,
    /// From there to one score for each cold neuron.
    pub widen: Tensor,
    /// f32: a neuron is computed if its score exceeds this.
    pub thresholds: Extent,
}
