//! What a model file's header says, as far as the command line shows it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use engine::format::{
    ActivationFunction, BundleLayout, Cluster, Cold, Embedding, Expert, Ffn, Format, Mixer,
};
use pyo3::prelude::*;

use crate::boundary::{Failure, detached};

/// A summary of an [`engine::format::Header`]. Sizes are those in the file.
#[pyclass(frozen, get_all, module = "powerinfer2._core")]
pub struct Header {
    name: String,
    family: String,
    weights: String,
    /// The weights that a quantized source had in each type.
    source_types: BTreeMap<String, u64>,
    /// The bytes of the matrices in each layout, by the layout's name. Predictors are left out.
    layout_bytes: BTreeMap<String, usize>,
    parameters: u64,
    layers: usize,
    hidden: usize,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    vocabulary: usize,
    context_limit: usize,
    has_chat_template: bool,
    activation: &'static str,
    /// How many layers have each kind of mixer, by its name.
    mixers: BTreeMap<&'static str, usize>,
    /// The most routed experts in a layer; 1 for a dense model.
    experts: usize,
    active_experts: usize,
    /// The neurons in each of those.
    expert_neurons: usize,
    /// The neurons in that layer's shared expert; 0 if it has none.
    shared_neurons: usize,
    /// The KV cache's growth for each token, in f16.
    kv_bytes: usize,
    /// What a sequence's sliding windows and recurrences take besides.
    state_bytes: usize,
    /// What is always in memory: norms, routers, predictors and the like.
    fixed_bytes: usize,
    /// The mixers' matrices and the head, which are the last to leave memory.
    trunk_bytes: usize,
    clusters: usize,
    /// All clusters together.
    cluster_bytes: usize,
    largest_cluster_neurons: usize,
    largest_cluster_bytes: usize,
    /// The tables of embeddings. `None` if the only one is tied to the head.
    embedding_bytes: Option<usize>,
    miss_rates: Vec<f32>,
    /// One for each layer that calibration found to be sparse.
    sparsity: Vec<LayerSparsity>,
}

/// See [`engine::format::Profile`].
#[pyclass(frozen, get_all, module = "powerinfer2._core")]
#[derive(Clone)]
pub struct LayerSparsity {
    layer: usize,
    firing_rate: f32,
    skew: f32,
    recall: f32,
    density: f32,
    /// The share of the neurons that are in dense clusters.
    hot_share: f64,
    /// 0 if the layer has no predictors.
    predictor_bytes: usize,
}

fn neurons<'a>(clusters: impl Iterator<Item = &'a Cluster>) -> usize {
    clusters.map(|cluster| cluster.neurons).sum()
}

fn sparsity((layer, ffn): (usize, &Ffn)) -> Option<LayerSparsity> {
    let (profile, experts) = (ffn.profile?, || ffn.experts.iter());
    let hot = neurons(experts().flat_map(|expert| &expert.clusters));
    let predictors = experts().filter_map(Expert::predictor);
    let sections = predictors.flat_map(|own| [own.narrow.data, own.widen.data, own.thresholds]);
    Some(LayerSparsity {
        layer,
        firing_rate: profile.firing_rate,
        skew: profile.skew,
        recall: profile.recall,
        density: profile.density,
        hot_share: hot as f64 / neurons(experts().flat_map(Expert::all_clusters)) as f64,
        predictor_bytes: sections.map(|section| section.bytes).sum(),
    })
}

fn layout_bytes(header: &engine::format::Header) -> BTreeMap<String, usize> {
    let (width, mut totals) = (header.architecture.width(), BTreeMap::new());
    let mut add = |format: Format, bytes| *totals.entry(format.0.to_string()).or_default() += bytes;
    let tables = tables(header).map(|own| own.table).chain(header.positions);
    for matrix in tables.chain(header.trunk_matrices()) {
        add(matrix.format, matrix.data.bytes);
    }
    for ffn in header.layers.iter().map(|layer| &layer.ffn) {
        for (index, expert) in ffn.experts.iter().enumerate() {
            let formats = ffn.formats_of(index);
            let dense = expert.clusters.iter().map(|cluster| formats.bytes(cluster.neurons, width));
            let bundles = expert.cold.as_ref().map_or(0, Cold::neurons);
            let BundleLayout { gate, up, down } = formats.bundle(width);
            for sizes in dense.chain([[gate, up, down].map(|row| bundles * row.len())]) {
                formats
                    .encodings()
                    .into_iter()
                    .zip(sizes)
                    .for_each(|(own, bytes)| add(Format(own), bytes));
            }
        }
    }
    totals
}

fn tables(header: &engine::format::Header) -> impl Iterator<Item = &Embedding> {
    header.embedding.iter().chain(header.layer_embeddings.iter().map(|own| &own.table))
}

fn mixers(header: &engine::format::Header) -> BTreeMap<&'static str, usize> {
    let mut counts = BTreeMap::new();
    for layer in &header.layers {
        let name = match layer.mixer {
            Mixer::Attention(_) if layer.window.is_some() => "windowed attention",
            Mixer::Attention(_) => "attention",
            Mixer::Latent(_) => "latent attention",
            Mixer::Convolution(_) => "convolution",
            Mixer::DeltaNet(_) => "delta net",
            Mixer::Mamba(_) => "Mamba-2",
        };
        *counts.entry(name).or_default() += 1;
    }
    counts
}

impl From<engine::format::Header> for Header {
    fn from(header: engine::format::Header) -> Self {
        let (shape, ffns) = (header.architecture, || header.layers.iter().map(|own| &own.ffn));
        let widest =
            ffns().min_by_key(|ffn| std::cmp::Reverse(ffn.routed())).expect("a model has layers");
        let neurons_of = |index: usize| {
            neurons(widest.experts.get(index).into_iter().flat_map(Expert::all_clusters))
        };
        let state = engine::memory::StateSize::of(&header);
        let largest = header.clusters().min_by_key(|own| std::cmp::Reverse(own.data.bytes));
        let table_bytes = tables(&header).map(|own| own.table.data.bytes + own.panel_crcs.bytes);
        Self {
            name: header.source.name.clone(),
            family: header.source.family.clone(),
            weights: header.source.weights.clone(),
            source_types: header.source.source_types.clone(),
            layout_bytes: layout_bytes(&header),
            parameters: header.source.parameters,
            layers: header.layers.len(),
            hidden: shape.hidden,
            heads: shape.heads,
            kv_heads: shape.kv_heads,
            head_dim: shape.head_dim,
            vocabulary: shape.vocabulary,
            context_limit: shape.context_limit,
            has_chat_template: header.text.chat_template.as_ref().is_some_and(|t| !t.is_empty()),
            activation: match shape.activation {
                ActivationFunction::Swiglu => "swiglu",
                ActivationFunction::Reglu(_) => "reglu",
                ActivationFunction::Drelu => "drelu",
                ActivationFunction::Relu => "relu",
                ActivationFunction::Gelu => "gelu",
                ActivationFunction::SquaredRelu => "squared relu",
                ActivationFunction::Geglu => "geglu",
                ActivationFunction::ClampedSwiglu { .. } => "clamped swiglu",
            },
            mixers: mixers(&header),
            experts: widest.routed(),
            active_experts: shape.active_experts,
            expert_neurons: neurons_of(0),
            shared_neurons: neurons_of(widest.routed()),
            kv_bytes: state.per_token,
            state_bytes: state.fixed,
            fixed_bytes: header.fixed_sections(|_| true).iter().map(|own| own.bytes).sum(),
            trunk_bytes: header.trunk_bytes(),
            clusters: header.clusters().count(),
            cluster_bytes: header.clusters().map(|cluster| cluster.data.bytes).sum(),
            largest_cluster_neurons: largest.map_or(0, |cluster| cluster.neurons),
            largest_cluster_bytes: largest.map_or(0, |cluster| cluster.data.bytes),
            embedding_bytes: table_bytes.reduce(|a, b| a + b),
            miss_rates: header.miss_rates.clone(),
            sparsity: ffns().enumerate().filter_map(sparsity).collect(),
        }
    }
}

/// Reads a model file's header, and checks it.
#[pyfunction]
pub fn read_header(py: Python, path: PathBuf) -> PyResult<Header> {
    detached(py, |caller| Ok(caller.with_file(&path, |file| file.header())?.into()))
}

/// All of the checked header, as the file spells it.
#[pyfunction]
pub fn read_header_json(py: Python, path: PathBuf) -> PyResult<String> {
    detached(py, |caller| {
        let header = caller.with_file(&path, |file| file.header())?;
        serde_json::to_string(&header).map_err(|error| Failure::internal(&error.to_string()))
    })
}
