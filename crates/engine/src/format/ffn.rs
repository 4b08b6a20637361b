//! The feed-forward block: its fields in the header, and the table of its tensors.
//!
//! An FFN has experts, and an expert has clusters of neurons. In a sparse model, an expert's cold
//! neurons are stored as bundles, and may have a predictor. Shapes are `[rows, columns]`, and
//! `width` is the padded hidden size.

use kernels::{MAX_ROWS, f16};
use serde::{Deserialize, Serialize};

use super::architecture::Architecture;
use super::bounds::{Checked, check_blocks, check_range, check_shares};
use super::cluster_layout::ClusterFormats;
use super::mixing::Mixing;
use super::sections::{Home, Part, SectionTable};
use super::tensor::{Extent, Tensor};

/// A feed-forward network. A dense one is a mixture of one expert.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Ffn {
    /// The MoE router. `None` if there is only one expert.
    pub router: Option<Router>,
    /// f32 `[width]`: multiplies the input of every expert's gate and up before it is quantized.
    pub column_scales: Option<Extent>,
    /// How each cluster stores its matrices.
    pub formats: ClusterFormats,
    /// The routed experts, or the one of a dense FFN.
    pub experts: Vec<Expert>,
    /// f32 `[width]`: added to the FFN's output.
    #[serde(default)]
    pub output_biases: Option<Extent>,
    /// What calibration saw, if the neurons are sparse. It informs plans, never results.
    pub profile: Option<Profile>,
}

/// Scores the experts of an MoE layer for each token.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Router {
    /// f16 `[experts, width]`.
    pub weights: Extent,
    /// Whether the router reads the layer's raw input, before attention. If not, it reads the
    /// FFN's normalized input, without column scales.
    pub early: bool,
    /// How the chosen experts are weighted.
    pub mixing: Mixing,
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

/// Neurons that a router chooses together, stored in falling order of how often they fire.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Expert {
    /// The expected share of tokens that choose this expert. It seeds the cache.
    pub usage: f32,
    /// The dense clusters of hot neurons, which are always computed.
    pub clusters: Vec<Cluster>,
    /// The neurons that seldom fire, if the model is sparse.
    pub cold: Option<Cold>,
    /// f32 `[neurons]`: added to the input of each gate, in the stored order.
    #[serde(default)]
    pub biases: Option<Extent>,
}

impl Expert {
    /// The expert's dense clusters, and then its clusters of bundles.
    pub fn all_clusters(&self) -> impl Iterator<Item = &Cluster> {
        self.clusters.iter().chain(self.cold.iter().flat_map(|cold| &cold.clusters))
    }

    /// The predictor of the expert's cold neurons, if there is one.
    pub fn predictor(&self) -> Option<&Predictor> {
        self.cold.as_ref()?.predictor.as_ref()
    }

    fn check_numbers(&self) -> Checked {
        check_range("the number of clusters in an expert", self.all_clusters().count(), 1..=4096)?;
        check_shares([self.usage])?;
        check_shares(self.all_clusters().flat_map(|cluster| [cluster.density, cluster.firing]))?;
        for cluster in &self.clusters {
            check_blocks("the size of a cluster", cluster.neurons, 4096)?;
        }
        let Some(cold) = &self.cold else { return Ok(()) };
        check_range("the number of clusters of bundles", cold.clusters.len(), 1..=4096)?;
        for cluster in &cold.clusters {
            check_blocks("the number of bundles in a cluster", cluster.neurons, MAX_ROWS)?;
        }
        let check_rank =
            |predictor: Predictor| check_blocks("a predictor's rank", predictor.rank, 65_536);
        cold.predictor.map_or(Ok(()), check_rank)
    }
}

/// Neurons that are stored, read, cached and scheduled together.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cluster {
    /// The number of neurons, with padding.
    pub neurons: usize,
    /// The share of the neurons that a predictor picks for a token; 1 without a predictor.
    pub density: f32,
    /// The share of the neurons that fire for a token which chooses their expert; 1 in a dense
    /// model.
    pub firing: f32,
    /// The gate, up and down matrices, or one bundle after another.
    pub data: Extent,
}

/// Neurons that seldom fire. Each is a bundle: its gate row, up row and transposed down column.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Cold {
    /// The bundles, in runs of up to [`MAX_ROWS`].
    pub clusters: Vec<Cluster>,
    /// u32 `[bundles, 2]`: the CRC-32 of a bundle's gate row, and the CRC-32 of its up and down.
    pub checksums: Extent,
    /// f32 `[bundles]`: the magnitude up to which a gate's output counts as 0. This is lossy.
    pub thresholds: Option<Extent>,
    /// Says which bundles are worth computing for a token.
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
    /// Whether the predictor came with the checkpoint. A shipped one reads the residual stream, and
    /// has a ReLU in the middle. One that was trained in conversion reads the FFN's input, column
    /// scales included, and is linear.
    pub shipped: bool,
    /// The width of the middle, with padding.
    pub rank: usize,
    /// `[rank, width]`: from the input to the middle.
    pub narrow: Tensor,
    /// `[bundles, rank]`: from the middle to one score for each cold neuron.
    pub widen: Tensor,
    /// f32 `[bundles]`: a neuron is computed if its score exceeds its threshold.
    pub thresholds: Extent,
}

impl Ffn {
    /// The table of the tensors of the FFN of layer number `layer`.
    pub(super) fn sections(&self, layer: usize, architecture: &Architecture) -> SectionTable {
        // No pattern here has `..`, so a new field does not compile until it is listed.
        let Self { router, column_scales, formats, experts, output_biases, profile: _ } = self;
        let (width, mut table) = (architecture.width(), SectionTable::default());
        if let Some(Router { weights, early: _, mixing: _ }) = *router {
            table.add("a router", weights, experts.len() * width * size_of::<f16>(), Home::Fixed);
        }
        table.floats("a vector of column scales", *column_scales, width);
        table.floats("a vector of output biases", *output_biases, width);
        for expert @ Expert { usage: _, clusters, cold, biases } in experts {
            let neurons = expert.all_clusters().map(|cluster| cluster.neurons).sum();
            table.floats("a vector of gate biases", *biases, neurons);
            for cluster in clusters {
                let bytes = formats.bytes(cluster.neurons, width).iter().sum();
                table.add("a cluster", cluster.data, bytes, Home::Flash);
            }

            let Some(cold @ Cold { clusters, checksums, thresholds, predictor }) = cold else {
                continue;
            };
            let (bundles, bundle_bytes) = (cold.neurons(), formats.bundle(width).bytes());
            for cluster in clusters {
                let bytes = cluster.neurons * bundle_bytes;
                table.add("a cluster of bundles", cluster.data, bytes, Home::Flash);
            }
            table.add(
                "a list of checksums",
                *checksums,
                bundles * size_of::<[u32; 2]>(),
                Home::Flash,
            );
            table.floats("a vector of thresholds", *thresholds, bundles);
            if let Some(Predictor { shipped: _, rank, narrow, widen, thresholds }) = *predictor {
                table.matrix("a predictor", narrow, rank, width, Part::Predictors(layer));
                table.matrix("a predictor", widen, bundles, rank, Part::Predictors(layer));
                table.floats("a vector of thresholds", thresholds, bundles);
            }
        }
        table
    }

    /// Checks the counts and shares. Once they have passed, no size in the table can overflow.
    pub(super) fn check_numbers(&self, architecture: &Architecture) -> Checked {
        if self.formats.up.is_some() != architecture.activation.has_up() {
            return Err("an FFN's matrices do not suit its activation".into());
        }
        let has_bundles = self.experts.iter().any(|expert| expert.cold.is_some());
        if has_bundles && !self.formats.encodings().iter().all(|encoding| encoding.suits_rows()) {
            return Err("an FFN has bundles in a format that bundles cannot have".into());
        }
        let most = if self.router.is_some() { usize::MAX } else { 1 };
        check_range("the number of experts in a layer", self.experts.len(), 1..=most)?;
        if let Some(Profile { firing_rate, skew, recall, density, persistence }) = self.profile {
            check_shares([firing_rate, skew, recall, density, persistence])?;
        }
        self.experts.iter().try_for_each(Expert::check_numbers)
    }
}
