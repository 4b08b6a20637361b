//! The work in one token, from a model's shapes and from how its experts and neurons are used.

use super::mass::Mass;
use super::miss_curve::{ClusterNeed, miss_rates};
use super::state_work::StateWork;
use crate::format::{Ffn, Header, Part};
use crate::offload::Offload;
use crate::pipeline::ClusterInfo;
use crate::usage::ExpertUsage;

/// The processor that does some work.
#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    /// The compute threads.
    Cpu,
    /// The GPU, for what a plan has placed there.
    Gpu,
}

/// How early the reads of a decode step can start.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Foresight {
    /// At any time: every token needs the same clusters.
    Always,
    /// Before the layer's attention, because the router reads the layer's input.
    Attention,
    /// After the layer's attention, or on a guess while the layer before runs.
    Guessed,
    /// Only after the layer's attention.
    #[default]
    None,
}

/// What one side does for the average token, over all layers.
#[derive(Default)]
pub struct Workload {
    /// The number of the model's layers.
    pub layers: usize,
    /// How early reads can start.
    pub foresight: Foresight,
    /// The number of layers whose attention matrices this side has.
    pub attention_layers: usize,
    /// The number of layers whose predictors this side has.
    pub predictor_layers: usize,
    /// The mixers' matrices.
    pub projections: Mass,
    /// What the mixers do with a sequence's state.
    pub state: StateWork,
    /// The head's matrix.
    pub head: Mass,
    /// The half of the predictors that runs before any read can start.
    pub narrow: Mass,
    /// The half of the predictors that runs cluster by cluster, while reads are in flight.
    pub widen: Mass,
    /// Dense clusters.
    pub dense: Mass,
    /// The gate rows of bundles that predictors pick, which decode computes.
    pub picked_gates: Mass,
    /// The gate rows of all bundles, which prefill computes.
    pub all_gates: Mass,
    /// The up and down rows of the bundles whose gates open.
    pub fired: Mass,
    /// For each layer, the bytes of clusters and bundles that decode computes.
    pub layer_bytes: Vec<f64>,
    /// The bytes of the clusters' outputs, which are written and then added up.
    pub output_bytes: f64,
    /// The bytes of all clusters.
    pub stored_bytes: f64,
    /// The bytes of the clusters and bundles that a token needs.
    pub needed_bytes: f64,
    /// The share of the experts that a token chooses.
    pub expert_share: f64,
    /// The share of `needed_bytes` that a cache of the most used clusters would miss, at two or
    /// more evenly spaced cache sizes from none to all.
    pub miss_rates: Vec<f64>,
    /// The size of one bundle's gate row.
    pub gate_bytes: usize,
    /// The size of one bundle.
    pub bundle_bytes: usize,
    /// How much a neuron that fired tends to fire for the next token too, from 0 to 1.
    pub persistence: f64,
}

impl Workload {
    /// The work of `side`, once `offload` has divided the model. `predicts` uses the predictors.
    pub fn of(
        header: &Header,
        usage: &ExpertUsage,
        predicts: bool,
        offload: &Offload,
        side: Side,
    ) -> Self {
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
            state: StateWork::of(header),
            expert_share: ffns().map(|ffn| ffn.experts_per_token(shape)).sum::<usize>() as f64
                / header.experts().count() as f64,
            ..Self::default()
        };
        let has = |part| offload.has(part) == (side == Side::Gpu);
        this.head.add_tensor(&header.head.matrices[0], has(Part::Head).into());
        for stack in header.stacks().iter().filter(|own| own.part.is_none() && side == Side::Cpu) {
            stack.matrices.iter().for_each(|matrix| this.projections.add_tensor(matrix, 1.0));
        }
        let mut needs = Vec::new();
        for (layer, ffn) in ffns().enumerate() {
            let shares = usage.of_layer(layer);
            if has(Part::Attention(layer)) {
                this.attention_layers += 1;
                let matrices = header.matrices(Part::Attention(layer));
                matrices.iter().for_each(|matrix| this.projections.add_tensor(matrix, 1.0));
            }
            if predicts && has(Part::Predictors(layer)) {
                this.add_predictors(ffn, shares);
            }
            let mut entries = offload.entries(header, layer, predicts);
            entries.retain(|entry| entry.on_gpu == (side == Side::Gpu));
            this.add_ffn(ffn, shares, &entries, shape.width());
            needs.extend(entries.iter().map(|entry| ClusterNeed {
                share: f64::from(shares[entry.expert] * entry.density()),
                bytes: entry.cluster.data.bytes as f64,
            }));
        }
        this.persistence /= layers as f64;
        // Calibration's curve counts what predictors pick, among all the clusters. Without
        // predictors it follows from the experts' usage alone, and learning has that more up to date.
        let applies = predicts == header.experts().any(|expert| expert.predictor().is_some())
            && needs.len() == header.clusters().count()
            && (predicts || usage.learned_tokens() == 0);
        this.miss_rates = match &header.miss_rates[..] {
            rates @ [_, _, ..] if applies => rates.iter().map(|&rate| rate.into()).collect(),
            _ => miss_rates(needs),
        };
        this
    }

    fn add_predictors(&mut self, ffn: &Ffn, usage: &[f32]) {
        self.predictor_layers += usize::from(ffn.experts.iter().any(|e| e.predictor().is_some()));
        for (expert, &share) in ffn.experts.iter().zip(usage) {
            if let Some(predictor) = expert.predictor() {
                self.narrow.add_tensor(&predictor.narrow, share.into());
                self.widen.add_tensor(&predictor.widen, share.into());
            }
        }
    }

    fn add_ffn(&mut self, ffn: &Ffn, usage: &[f32], entries: &[ClusterInfo], width: usize) {
        let bundle = ffn.formats.bundle(width);
        (self.gate_bytes, self.bundle_bytes) = (bundle.gate.len(), bundle.bytes());
        self.persistence += ffn.profile.map_or(0.0, |profile| profile.persistence.into());
        let before = self.dense.bytes + self.row_bytes();
        entries.iter().for_each(|entry| self.add_cluster(usage, entry, width));
        self.layer_bytes.push(self.dense.bytes + self.row_bytes() - before);
    }

    pub(super) fn add_cluster(&mut self, usage: &[f32], entry: &ClusterInfo, width: usize) {
        let (encodings @ [gate, _, down], bundle) =
            (entry.formats.encodings(), entry.formats.bundle(width));
        let (gate_bytes, bundle_bytes) = (bundle.gate.len(), bundle.bytes());
        let share = f64::from(usage[entry.expert]);
        let (bytes, neurons) = (entry.cluster.data.bytes as f64, entry.cluster.neurons as f64);
        let picked = share * f64::from(entry.density());
        self.stored_bytes += bytes;
        self.needed_bytes += picked * bytes;
        self.output_bytes += share * (4 * width) as f64;
        if entry.first_bundle.is_none() {
            let sizes = entry.formats.bytes(entry.cluster.neurons, width);
            // An absent up has no bytes.
            for (encoding, bytes) in
                encodings.into_iter().zip(sizes).filter(|&(_, bytes)| bytes > 0)
            {
                self.dense.add(encoding, share * neurons * width as f64, share * bytes as f64);
            }
            return;
        }
        let fired = entry.firings(usage).min(picked * neurons);
        self.picked_gates.add_bytes(gate, picked * neurons * gate_bytes as f64);
        self.all_gates.add_bytes(gate, share * neurons * gate_bytes as f64);
        self.fired.add_bytes(down, fired * (bundle_bytes - gate_bytes) as f64);
    }

    /// The bytes of weights and state that a decode step at `position` goes through.
    pub fn step_bytes(&self, position: usize) -> f64 {
        let matrices = [self.projections, self.head, self.narrow, self.widen, self.dense];
        let matrix_bytes: f64 = matrices.iter().map(|mass| mass.bytes).sum();
        matrix_bytes + self.row_bytes() + self.state.at(position).bytes
    }

    /// The int8 multiply-adds for each token of a long prompt, which skips the last layer's FFN.
    pub fn prefill_products(&self) -> f64 {
        let ffn = self.dense.weights + self.all_gates.weights + self.fired.weights;
        self.projections.weights + ffn * (1.0 - 1.0 / self.layers as f64)
    }

    /// The bytes of the rows of bundles that decode computes.
    pub fn row_bytes(&self) -> f64 {
        self.picked_gates.bytes + self.fired.bytes
    }
}
