//! The header's description of a feed-forward network: experts, clusters, bundles and predictors.

use std::ops::Range;

use kernels::{Encoding, Kernels};
use serde::{Deserialize, Serialize};

use super::{Extent, Format, Tensor};

/// What a neuron computes from its gate and up rows.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ActivationFunction {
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

impl ActivationFunction {
    /// Whether a neuron has an up row.
    pub fn has_up(self) -> bool {
        match self {
            Self::Swiglu | Self::Reglu(_) | Self::Drelu => true,
            Self::Relu | Self::Gelu => false,
        }
    }

    /// Whether a negative output of the up row counts as 0.
    pub fn rectifies_up(self) -> bool {
        match self {
            Self::Drelu => true,
            Self::Swiglu | Self::Reglu(_) | Self::Relu | Self::Gelu => false,
        }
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
        let mut close_up_to = |threshold: f32| {
            gates.iter_mut().for_each(|x| *x = if *x <= threshold { 0.0 } else { *x });
        };
        match self {
            Self::Swiglu => kernels.silu(gates),
            Self::Gelu => kernels.gelu(gates),
            Self::Reglu(threshold) => close_up_to(threshold),
            Self::Drelu | Self::Relu => close_up_to(0.0),
        }
    }

    /// Multiplies the gates' outputs by their up rows', if they have any.
    pub fn combine(self, gates: &mut [f32], ups: &[f32]) {
        let ups = if self.has_up() { ups } else { &[] };
        let floor = if self.rectifies_up() { 0.0 } else { f32::NEG_INFINITY };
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

/// An expert, and what the router thinks of it for one token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ExpertScore {
    /// The expert's index in its layer.
    pub expert: usize,
    /// The router's logit or, after [`Mixing::weigh`], the weight of the expert's output.
    pub score: f32,
}

/// Fills `ranked` with every expert and its score, the best first. A tie goes to the lower index.
pub fn rank_experts(scores: &[f32], ranked: &mut Vec<ExpertScore>) {
    ranked.clear();
    ranked.extend(scores.iter().enumerate().map(|(expert, &score)| ExpertScore { expert, score }));
    ranked.sort_unstable_by(|a, b| b.score.total_cmp(&a.score).then(a.expert.cmp(&b.expert)));
}

impl Mixing {
    /// Keeps the first `count` (top-k) of the `ranked` experts, and turns their scores into weights.
    /// The first expert must have the best score.
    pub fn weigh(self, ranked: &mut Vec<ExpertScore>, count: usize) {
        match self {
            Self::Softmax | Self::Sigmoid => ranked.truncate(count),
            Self::SoftmaxOfAll => {}
        }
        let logarithm = |score: f32| match self {
            Self::Softmax | Self::SoftmaxOfAll => score,
            Self::Sigmoid => score.min(0.0) - (-score.abs()).exp().ln_1p(),
        };
        let best = logarithm(ranked[0].score);
        ranked.iter_mut().for_each(|choice| choice.score = (logarithm(choice.score) - best).exp());
        let total: f32 = ranked.iter().map(|choice| choice.score).sum();
        ranked.truncate(count);
        ranked.iter_mut().for_each(|choice| choice.score /= total);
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

/// The formats of a cluster's matrices. Clusters and bundles store them in this order.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(from = "FormatsArray", into = "FormatsArray")]
pub struct ClusterFormats {
    /// The format of the gate rows.
    pub gate: Format,
    /// The format of the up rows, if the activation function has any.
    pub up: Option<Format>,
    /// The format of the down matrix.
    pub down: Format,
}

/// [`ClusterFormats`] as the header spells it: `[gate, up, down]`.
type FormatsArray = (Format, Option<Format>, Format);

impl From<FormatsArray> for ClusterFormats {
    fn from((gate, up, down): FormatsArray) -> Self {
        Self { gate, up, down }
    }
}

impl From<ClusterFormats> for FormatsArray {
    fn from(ClusterFormats { gate, up, down }: ClusterFormats) -> Self {
        (gate, up, down)
    }
}

impl ClusterFormats {
    /// The encodings of gate, up and down. An absent up has the gate's encoding, and no bytes.
    pub fn encodings(self) -> [Encoding; 3] {
        [self.gate, self.up.unwrap_or(self.gate), self.down].map(|format| format.0)
    }

    fn sizes(self, size: impl Fn(Encoding) -> usize) -> [usize; 3] {
        [size(self.gate.0), self.up.map_or(0, |up| size(up.0)), size(self.down.0)]
    }

    /// The bytes of gate, up and down in a dense cluster of `neurons` rows of `width` weights.
    pub fn bytes(self, neurons: usize, width: usize) -> [usize; 3] {
        self.sizes(|encoding| encoding.bytes(neurons, width))
    }

    /// The layout of a bundle whose rows have `width` weights.
    pub fn bundle(self, width: usize) -> BundleLayout {
        let [gate, up, down] = self.sizes(|encoding| encoding.row_bytes(width));
        BundleLayout { gate: 0..gate, up: gate..gate + up, down: gate + up..gate + up + down }
    }
}

/// Where one neuron's three rows lie in its bundle, in bytes from the bundle's start.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BundleLayout {
    /// The gate row.
    pub gate: Range<usize>,
    /// The up row. Empty if the activation function has none.
    pub up: Range<usize>,
    /// The neuron's column of the down matrix, stored as a row.
    pub down: Range<usize>,
}

impl BundleLayout {
    /// The size of the whole bundle.
    pub fn bytes(&self) -> usize {
        self.down.end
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
