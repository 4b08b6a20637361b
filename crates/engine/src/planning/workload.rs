//! The work in one token, from a model's shapes and from what calibration saw.

use kernels::Encoding;
use serde::Serialize;

use crate::format::{Ffn, Header, Tensor};
use crate::pipeline::IDLE_DEPTH;

/// Calibration records the share of hot neurons, but not their rate. This is mid-range.
const HOT_RATE: f64 = 0.7;

/// Weights that a token goes through.
#[derive(Clone, Copy, Default, Serialize)]
struct Mass {
    weights: f64,
    bytes: f64,
}

impl Mass {
    fn add(&mut self, encoding: Encoding, bytes: f64) {
        self.bytes += bytes;
        self.weights += bytes * 512.0 / encoding.bytes(16, 32) as f64;
    }

    fn add_tensor(&mut self, tensor: &Tensor, share: f64) {
        self.add(tensor.format.0, share * tensor.data.bytes as f64);
    }
}

/// How early the reads of a decode step can start.
#[derive(Clone, Copy, Default, Serialize)]
#[serde(rename_all = "snake_case")]
enum Foresight {
    /// At any time: every token needs the same clusters.
    Always,
    /// Before the layer's attention.
    Attention,
    /// After it, or on a guess while the layer before runs.
    Guessed,
    /// Only after it.
    #[default]
    None,
}

#[derive(Default, Serialize)]
pub(super) struct Workload {
    layers: usize,
    foresight: Foresight,
    /// The most guessed reads in flight.
    guesses: usize,
    /// Attention's matrices.
    projections: Mass,
    /// The multiply-adds for each position that is attended to.
    attention: f64,
    head: Mass,
    /// The half of the predictors that runs before any read can start, and the other.
    narrow: Mass,
    widen: Mass,
    /// Dense clusters.
    dense: Mass,
    /// Rows of bundles: the gates that decode computes, those that prefill does, and the rest.
    picked_gates: Mass,
    all_gates: Mass,
    fired: Mass,
    /// The bytes of the clusters' outputs, which are written and then added up.
    output_bytes: f64,
    /// The bytes of all clusters, and of the clusters and bundles that a token needs.
    stored_bytes: f64,
    needed_bytes: f64,
    /// The share of the experts that a token chooses.
    expert_share: f64,
    /// As in the header.
    miss_rates: Vec<f32>,
    /// A bundle's gate, and all of it.
    gate_bytes: usize,
    bundle_bytes: usize,
    /// As in a layer's profile.
    persistence: f64,
}

impl Workload {
    pub fn of(header: &Header, predicts: bool) -> Self {
        let (shape, layers) = (&header.architecture, header.layers.len());
        let ffns = || header.layers.iter().map(|layer| &layer.ffn);
        let foresight = match () {
            () if predicts => Foresight::None,
            () if ffns().all(|ffn| ffn.router.is_none()) => Foresight::Always,
            () if ffns().all(|ffn| ffn.router.is_some_and(|r| r.early)) => Foresight::Attention,
            () => Foresight::Guessed,
        };
        let mut this = Self {
            layers,
            foresight,
            guesses: IDLE_DEPTH,
            attention: (2 * layers * shape.heads * shape.head_dim) as f64,
            expert_share: (layers * shape.active_experts) as f64 / header.experts().count() as f64,
            ..Self::default()
        };
        this.head.add_tensor(&header.head.matrices[0], 1.0);
        for layer in &header.layers {
            let matrices = layer.qkv.matrices.iter().chain(&layer.output.matrices);
            matrices.for_each(|matrix| this.projections.add_tensor(matrix, 1.0));
            this.add_ffn(&layer.ffn, shape.width(), predicts);
        }
        this.persistence /= layers as f64;
        // Calibration's curve counts what predictors pick.
        let applies = predicts == header.experts().any(|expert| expert.predictor().is_some());
        this.miss_rates = match &header.miss_rates[..] {
            rates @ [_, _, ..] if applies => rates.into(),
            _ => miss_rates(header, predicts),
        };
        this
    }

    fn add_ffn(&mut self, ffn: &Ffn, width: usize, predicts: bool) {
        let ([gate, _, down], [_, gate_bytes, _, bundle_bytes]) =
            (ffn.formats.encodings(), ffn.formats.bundle(width));
        (self.gate_bytes, self.bundle_bytes) = (gate_bytes, bundle_bytes);
        self.persistence += ffn.profile.map_or(0.0, |profile| profile.persistence.into());
        for expert in &ffn.experts {
            let usage = f64::from(expert.usage);
            self.stored_bytes += expert.all_clusters().map(|c| c.data.bytes as f64).sum::<f64>();
            self.output_bytes += usage * (expert.all_clusters().count() * 4 * width) as f64;
            for cluster in &expert.clusters {
                self.dense.add(gate, usage * cluster.data.bytes as f64);
                self.needed_bytes += usage * cluster.data.bytes as f64;
            }
            let Some(cold) = &expert.cold else { continue };
            let (hot, bundles) = (
                expert.clusters.iter().map(|c| c.neurons as f64).sum::<f64>(),
                cold.neurons() as f64,
            );
            let mut picked = bundles;
            if let Some(predictor) = cold.predictor.filter(|_| predicts) {
                self.narrow.add_tensor(&predictor.narrow, usage);
                self.widen.add_tensor(&predictor.widen, usage);
                picked =
                    cold.clusters.iter().map(|c| f64::from(c.density) * c.neurons as f64).sum();
            }
            let firings = ffn.profile.map_or(1.0, |p| p.firing_rate.into()) * (hot + bundles);
            let fired = (firings - HOT_RATE * hot).max(firings / 10.0).min(picked);
            self.picked_gates.add(gate, usage * picked * gate_bytes as f64);
            self.all_gates.add(gate, usage * bundles * gate_bytes as f64);
            self.fired.add(down, usage * fired * (bundle_bytes - gate_bytes) as f64);
            self.needed_bytes += usage * picked * bundle_bytes as f64;
        }
    }
}

/// The miss curve that the usage of each expert and the density of each cluster imply.
fn miss_rates(header: &Header, predicts: bool) -> Vec<f32> {
    const STEPS: usize = 20;
    let mut needs = Vec::new();
    for expert in header.experts() {
        let need = |density: f32| f64::from(expert.usage * if predicts { density } else { 1.0 });
        needs.extend(expert.all_clusters().map(|cluster| need(cluster.density)));
    }
    needs.sort_by(|a, b| b.total_cmp(a));
    let total = needs.iter().sum::<f64>().max(f64::MIN_POSITIVE);
    let missed = |step: usize| {
        let cached = (step * needs.len()) as f64 / STEPS as f64;
        let uncached = |(rank, need)| need * (rank as f64 + 1.0 - cached).clamp(0.0, 1.0);
        (needs.iter().enumerate().map(uncached).sum::<f64>() / total) as f32
    };
    (0..=STEPS).map(missed).collect()
}
