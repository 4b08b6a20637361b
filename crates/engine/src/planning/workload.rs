//! The work in one token, from a model's shapes and from what calibration saw.

use kernels::Encoding;
use serde::Serialize;

use crate::format::{Ffn, Header, Part, Tensor};
use crate::offload::Offload;
use crate::pipeline::{ClusterInfo, IDLE_DEPTH};

/// Whose work it is.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Side {
    Cpu,
    Gpu,
}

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
    /// The layers whose attention matrices it has, and those whose predictors.
    attention_layers: usize,
    predictor_layers: usize,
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
    /// For each layer, the bytes of clusters and bundles that decode computes.
    layer_bytes: Vec<f64>,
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
    pub fn of(header: &Header, predicts: bool, offload: &Offload, side: Side) -> Self {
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
        let has = |part| offload.has(part) == (side == Side::Gpu);
        this.head.add_tensor(&header.head.matrices[0], has(Part::Head).into());
        let mut needs = Vec::new();
        for (layer, ffn) in ffns().enumerate() {
            if has(Part::Attention(layer)) {
                this.attention_layers += 1;
                let matrices = header.matrices(Part::Attention(layer));
                matrices.iter().for_each(|matrix| this.projections.add_tensor(matrix, 1.0));
            }
            if predicts && has(Part::Predictors(layer)) {
                this.add_predictors(ffn);
            }
            let mut entries = offload.entries(header, layer, predicts);
            entries.retain(|entry| entry.on_gpu == (side == Side::Gpu));
            this.add_ffn(ffn, &entries, shape.width());
            needs.extend(
                entries.iter().map(|e| f64::from(ffn.experts[e.expert].usage * e.density())),
            );
        }
        this.persistence /= layers as f64;
        // Calibration's curve counts what predictors pick, among all the clusters.
        let applies = predicts == header.experts().any(|expert| expert.predictor().is_some())
            && needs.len() == header.clusters().count();
        this.miss_rates = match &header.miss_rates[..] {
            rates @ [_, _, ..] if applies => rates.into(),
            _ => miss_rates(needs),
        };
        this
    }

    fn add_predictors(&mut self, ffn: &Ffn) {
        self.predictor_layers += usize::from(ffn.experts.iter().any(|e| e.predictor().is_some()));
        for (predictor, usage) in ffn.experts.iter().filter_map(|e| Some((e.predictor()?, e.usage)))
        {
            self.narrow.add_tensor(&predictor.narrow, usage.into());
            self.widen.add_tensor(&predictor.widen, usage.into());
        }
    }

    fn add_ffn(&mut self, ffn: &Ffn, entries: &[ClusterInfo], width: usize) {
        let bundle = ffn.formats.bundle(width);
        (self.gate_bytes, self.bundle_bytes) = (bundle.gate.len(), bundle.bytes());
        self.persistence += ffn.profile.map_or(0.0, |profile| profile.persistence.into());
        let before = self.computed();
        entries.iter().for_each(|entry| self.add_cluster(ffn, entry, width));
        let after = self.computed();
        self.layer_bytes.push((after.0 - before.0) + (after.1 - before.1));
    }

    pub fn add_cluster(&mut self, ffn: &Ffn, entry: &ClusterInfo, width: usize) {
        let ([gate, _, down], bundle) = (ffn.formats.encodings(), ffn.formats.bundle(width));
        let (gate_bytes, bundle_bytes) = (bundle.gate.len(), bundle.bytes());
        let usage = f64::from(ffn.experts[entry.expert].usage);
        let (bytes, neurons) = (entry.cluster.data.bytes as f64, entry.cluster.neurons as f64);
        let picked = usage * f64::from(entry.density());
        self.stored_bytes += bytes;
        self.needed_bytes += picked * bytes;
        self.output_bytes += usage * (4 * width) as f64;
        if entry.first_bundle.is_none() {
            return self.dense.add(gate, usage * bytes);
        }
        let fired = entry.firings(ffn).min(picked * neurons);
        self.picked_gates.add(gate, picked * neurons * gate_bytes as f64);
        self.all_gates.add(gate, usage * neurons * gate_bytes as f64);
        self.fired.add(down, fired * (bundle_bytes - gate_bytes) as f64);
    }

    /// The bytes that decode computes: of dense clusters, and of the rows of bundles.
    pub fn computed(&self) -> (f64, f64) {
        (self.dense.bytes, self.picked_gates.bytes + self.fired.bytes)
    }
}

/// The miss curve that follows from the share of each cluster that a token `needs`.
fn miss_rates(mut needs: Vec<f64>) -> Vec<f32> {
    const STEPS: usize = 20;
    needs.sort_by(|a, b| b.total_cmp(a));
    let total = needs.iter().sum::<f64>().max(f64::MIN_POSITIVE);
    let missed = |step: usize| {
        let cached = (step * needs.len()) as f64 / STEPS as f64;
        let uncached = |(rank, need)| need * (rank as f64 + 1.0 - cached).clamp(0.0, 1.0);
        (needs.iter().enumerate().map(uncached).sum::<f64>() / total) as f32
    };
    (0..=STEPS).map(missed).collect()
}
