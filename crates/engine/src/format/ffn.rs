//! The feed-forward block: its fields in the header, and the table of its tensors.
//!
//! An FFN has experts, and an expert has clusters of neurons. In a sparse model, an expert's cold
//! neurons are stored as bundles, and may have a predictor. Shapes are `[rows, columns]`, and
//! `width` is the padded hidden size.

use kernels::{Encoding, MAX_ROWS, f16};
use serde::{Deserialize, Serialize};

use super::architecture::Architecture;
use super::bounds::{Checked, check_blocks, check_range, check_shares};
use super::cluster_layout::ClusterFormats;
use super::router::Router;
use super::sections::{Home, Part, SectionTable};
use super::tensor::{Extent, Format, Tensor};

/// A feed-forward network. A dense one has one expert, and a layer without an FFN has none.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Ffn {
    /// The MoE router. `None` if there is only one expert.
    pub router: Option<Router>,
    /// f32 `[width]`: multiplies the input of every expert's gate and up before it is quantized.
    pub column_scales: Option<Extent>,
    /// How each cluster stores its matrices.
    pub formats: ClusterFormats,
    /// The routed experts and then any shared one, or the one of a dense FFN.
    pub experts: Vec<Expert>,
    /// `None` unless the last expert is a shared one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub shared: Option<Shared>,
    /// The values of a norm of the FFN's output, before that is added to the residual stream.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub post_norm: Option<Extent>,
    /// f32 `[width]`: added to the FFN's output.
    #[serde(default)]
    pub output_biases: Option<Extent>,
    /// What calibration saw, if the neurons are sparse. It informs plans, never results.
    pub profile: Option<Profile>,
}

/// What the shared expert of an MoE layer has of its own. Every token goes through that expert.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Shared {
    /// The values of a norm that it reads through, in place of the FFN's.
    pub norm: Option<Extent>,
    /// f32 `[width]`: takes the place of the FFN's column scales.
    pub column_scales: Option<Extent>,
    /// How each of its clusters stores its matrices.
    pub formats: ClusterFormats,
    /// f16 `[width]`: its weight is the sigmoid of this times the FFN's normalized input, or else 1.
    pub gate: Option<Extent>,
    /// The values of two norms: of the routed experts' sum, and of the shared expert's output.
    pub post_norms: Option<[Extent; 2]>,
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
    /// f32 `[neurons]`: added to the output of each up row. The expert then has no bundles.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub up_biases: Option<Extent>,
    /// f32 `[width]`: added to the expert's output, before the router's weight applies.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output_biases: Option<Extent>,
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

    fn check_numbers(&self, formats: ClusterFormats) -> Checked {
        check_range("the number of clusters in an expert", self.all_clusters().count(), 1..=4096)?;
        check_shares([self.usage])?;
        check_shares(self.all_clusters().flat_map(|cluster| [cluster.density, cluster.firing]))?;
        for cluster in &self.clusters {
            check_blocks("the size of a cluster", cluster.neurons, 4096)?;
        }
        let Some(cold) = &self.cold else { return Ok(()) };
        if self.up_biases.is_some() || !formats.encodings().iter().all(|own| own.suits_rows()) {
            return Err("an FFN has bundles in a format that bundles cannot have".into());
        }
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
    /// What a layer without an FFN has in its place.
    pub fn absent(architecture: &Architecture) -> Self {
        let unused = Format(Encoding::Q8);
        let up = architecture.activation.has_up().then_some(unused);
        Self {
            router: None,
            column_scales: None,
            formats: ClusterFormats { gate: unused, up, down: unused },
            experts: Vec::new(),
            shared: None,
            post_norm: None,
            output_biases: None,
            profile: None,
        }
    }

    /// The number of experts that are not shared.
    pub fn routed(&self) -> usize {
        self.experts.len().saturating_sub(self.shared.is_some().into())
    }

    /// The number of experts that one token goes through, a shared one included.
    pub fn experts_per_token(&self, architecture: &Architecture) -> usize {
        architecture.active_experts.min(self.routed()) + usize::from(self.shared.is_some())
    }

    /// How the clusters of the expert with this index store their matrices.
    pub fn formats_of(&self, expert: usize) -> ClusterFormats {
        self.shared.filter(|_| expert == self.routed()).map_or(self.formats, |own| own.formats)
    }

    /// The table of the tensors of the FFN of layer number `layer`.
    pub(super) fn sections(&self, layer: usize, architecture: &Architecture) -> SectionTable {
        // No pattern here has `..`, so a new field does not compile until it is listed.
        let Self {
            router,
            column_scales,
            formats: _,
            experts,
            shared,
            post_norm,
            output_biases,
            profile: _,
        } = self;
        let (width, mut table) = (architecture.width(), SectionTable::default());
        router.inspect(|router| router.list(self.routed(), architecture, &mut table));
        table.floats("a vector of column scales", *column_scales, width);
        table.floats("a vector of output biases", *output_biases, width);
        table.floats("a norm", *post_norm, architecture.norm_values());
        if let Some(Shared { norm, column_scales, formats: _, gate, post_norms }) = *shared {
            for norm in post_norms.into_iter().flatten().chain(norm) {
                table.floats("a norm", norm, architecture.norm_values());
            }
            table.floats("a vector of column scales", column_scales, width);
            let bytes = width * size_of::<f16>();
            gate.inspect(|&gate| table.add("a shared expert's gate", gate, bytes, Home::Fixed));
        }
        for (index, expert) in experts.iter().enumerate() {
            let Expert { usage: _, clusters, cold, biases, up_biases, output_biases } = expert;
            let (formats, neurons) =
                (self.formats_of(index), expert.all_clusters().map(|own| own.neurons).sum());
            table.floats("a vector of gate biases", *biases, neurons);
            table.floats("a vector of up biases", *up_biases, neurons);
            table.floats("a vector of output biases", *output_biases, width);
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
        let all_formats = [self.formats, self.formats_of(self.routed())];
        if all_formats.iter().any(|own| own.up.is_some() != architecture.activation.has_up()) {
            return Err("an FFN's matrices do not suit its activation".into());
        }
        let counts = match (self.router, self.shared) {
            (Some(_), _) => 1..=usize::MAX,
            (None, None) => 0..=1,
            (None, Some(_)) => return Err("a dense FFN has a shared expert".into()),
        };
        check_range("the number of experts in a layer", self.routed(), counts)?;
        if let Some(shared) = self.shared {
            let has_bundles = self.experts.iter().any(|expert| expert.cold.is_some());
            let has_post_norms = shared.post_norms.is_some();
            if self.experts.iter().any(|expert| expert.predictor().is_some())
                || self.router.is_some_and(|router| router.early)
                || has_post_norms && (has_bundles || self.post_norm.is_none())
            {
                return Err("a shared expert does not suit the rest of its FFN".into());
            }
        }
        if let Some(Profile { firing_rate, skew, recall, density, persistence }) = self.profile {
            check_shares([firing_rate, skew, recall, density, persistence])?;
        }
        let mut experts = self.experts.iter().enumerate();
        experts.try_for_each(|(index, expert)| expert.check_numbers(self.formats_of(index)))
    }
}
