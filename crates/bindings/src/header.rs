//! What a model file's header says, as far as the command line shows it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use engine::format::{ActivationFunction, BundleLayout, Cluster, Cold, Expert, Ffn, Format, Part};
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
    /// The experts in the first layer; 1 for a dense model.
    experts: usize,
    active_experts: usize,
    /// The neurons in the first layer's first expert.
    expert_neurons: usize,
    /// The KV cache's growth for each token.
    kv_bytes: usize,
    /// The fixed segment, which is always in memory.
    fixed_bytes: usize,
    clusters: usize,
    /// All clusters together.
    cluster_bytes: usize,
    largest_cluster_neurons: usize,
    largest_cluster_bytes: usize,
    /// `None` if the embeddings are tied to the head.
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
    let tables = header.embedding.iter().map(|own| own.table).chain(header.positions);
    let parts = header.parts().filter(|part| !matches!(part, Part::Predictors(_)));
    for matrix in tables.chain(parts.flat_map(|part| header.matrices(part))) {
        add(matrix.format, matrix.data.bytes);
    }
    for Ffn { formats, experts, .. } in header.layers.iter().map(|layer| &layer.ffn) {
        let dense = experts.iter().flat_map(|expert| &expert.clusters);
        let dense = dense.map(|cluster| formats.bytes(cluster.neurons, width));
        let bundles =
            experts.iter().flat_map(|expert| &expert.cold).map(Cold::neurons).sum::<usize>();
        let BundleLayout { gate, up, down } = formats.bundle(width);
        for sizes in dense.chain([[gate, up, down].map(|row| bundles * row.len())]) {
            formats
                .encodings()
                .into_iter()
                .zip(sizes)
                .for_each(|(own, bytes)| add(Format(own), bytes));
        }
    }
    totals
}

impl From<engine::format::Header> for Header {
    fn from(header: engine::format::Header) -> Self {
        let (shape, ffns) = (header.architecture, || header.layers.iter().map(|own| &own.ffn));
        let experts = &header.layers[0].ffn.experts;
        let largest = header.clusters().min_by_key(|own| std::cmp::Reverse(own.data.bytes));
        let embedding = header.embedding.as_ref();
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
            },
            experts: experts.len(),
            active_experts: shape.active_experts,
            expert_neurons: neurons(experts[0].all_clusters()),
            kv_bytes: engine::memory::kv_bytes_per_token(&header),
            fixed_bytes: header.fixed_sections(|_| true).iter().map(|own| own.bytes).sum(),
            clusters: header.clusters().count(),
            cluster_bytes: header.clusters().map(|cluster| cluster.data.bytes).sum(),
            largest_cluster_neurons: largest.map_or(0, |cluster| cluster.neurons),
            largest_cluster_bytes: largest.map_or(0, |cluster| cluster.data.bytes),
            embedding_bytes: embedding.map(|own| own.table.data.bytes + own.panel_crcs.bytes),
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
