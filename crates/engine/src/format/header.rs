//! The header: the architecture as data, and where each tensor lies.
//!
//! Unknown fields are refused, so that a build never runs a model whose features it would ignore.
//! A new field takes a default that means what files without it meant, and is not serialized at
//! that default: saved plans know a model by the checksum of its serialized header.

use std::collections::BTreeMap;

use kernels::padded;
use serde::{Deserialize, Serialize};

use super::architecture::Architecture;
use super::bounds::{Checked, MAX_TOKENIZER_BYTES, check_range, check_shares};
use super::embedding::Embedding;
use super::ffn::{Cluster, Expert};
use super::layer::{Layer, Mixer};
use super::layer_embeddings::LayerEmbeddings;
use super::sections::{Home, Part, Section, SectionTable, Stack, check_sections};
use super::tensor::{Extent, Projection, Tensor};
use crate::sampling::Sampling;

/// Everything about a model except its weights and its tokenizer.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Header {
    /// What the file was converted from.
    pub source: Provenance,
    /// The model's shapes and constants.
    pub architecture: Architecture,
    /// How text becomes tokens.
    pub text: Text,
    /// The checkpoint's sampling options.
    pub sampling: Sampling,
    /// The checkpoint's limit on the length of an answer.
    pub max_tokens: Option<usize>,
    /// f32 `[head_dim / 2]`: the radians per position by which RoPE turns each pair of a head's
    /// dimensions, scaling included.
    pub rope: Extent,
    /// The token embeddings. `None` if they are tied to the head.
    pub embedding: Option<Embedding>,
    /// `[context_limit, width]`: learned positions, which are added to the token embeddings.
    #[serde(default)]
    pub positions: Option<Tensor>,
    /// Embeddings for each layer, which the layers' `embedding_gate`s read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub layer_embeddings: Option<LayerEmbeddings>,
    /// The decoder layers.
    pub layers: Vec<Layer>,
    /// The values of the [`Norm`](super::Norm) before the head.
    pub head_norm: Extent,
    /// `[vocabulary, width]`: turns the last hidden state into logits.
    pub head: Projection,
    /// The miss rate in decoding of a cache of the most used FFN weights, at evenly spaced cache
    /// sizes from none to all. Empty if the model was not profiled.
    pub miss_rates: Vec<f32>,
}

/// The origin of a file.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Provenance {
    /// The hub id or the folder's name.
    pub name: String,
    /// The checkpoint's `model_type`. The engine does not look at it.
    pub family: String,
    /// The `weights` that it was converted with. `auto` means that a quantized source was imported.
    pub weights: String,
    /// How many weights a quantized source had in each type, such as `Q4_K`. Empty for floats.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub source_types: BTreeMap<String, u64>,
    /// Changes when the checkpoint or the way of converting it does.
    pub fingerprint: String,
    /// The number of weights, without padding.
    pub parameters: u64,
}

/// The tokenizer and what goes with it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Text {
    /// A `tokenizer.json`.
    pub tokenizer: Extent,
    /// A checksum of the id and the bytes of every token but the added ones. A model and its draft
    /// must agree on it.
    pub vocabulary_crc: u32,
    /// The token that plain text starts with, if any.
    pub bos: Option<u32>,
    /// The tokens that end an answer.
    pub eos: Vec<u32>,
    /// The chat template, as Jinja source.
    pub chat_template: Option<String>,
    /// The template's variables, such as `bos_token`.
    pub named_tokens: BTreeMap<String, String>,
}

impl Header {
    /// The table of the tensors that belong to no layer.
    fn outer_sections(&self) -> SectionTable {
        // The pattern has no `..`, so a new field does not compile until it is listed.
        let Self {
            source: _,
            architecture,
            text,
            sampling: _,
            max_tokens: _,
            rope,
            embedding,
            positions,
            layer_embeddings,
            layers,
            head_norm,
            head,
            miss_rates: _,
        } = self;
        let (width, tokens) = (architecture.width(), padded(architecture.vocabulary));
        let mut table = SectionTable::default();
        table.add("the tokenizer", text.tokenizer, text.tokenizer.bytes, Home::Flash);
        table.floats("the rope table", *rope, architecture.head_dim / 2);
        embedding.iter().for_each(|embedding| embedding.list(architecture, width, &mut table));
        layer_embeddings.iter().for_each(|own| own.list(layers.len(), architecture, &mut table));
        if let Some(Tensor { format, data }) = *positions {
            let bytes = format.0.bytes(padded(architecture.context_limit), width);
            table.add("the table of positions", data, bytes, Home::Fixed);
        }
        table.floats("the head's norm", *head_norm, architecture.norm_values());
        table.ffns_before = layers.len();
        table.projection("the head", head, &[tokens], width, Part::Head);
        table
    }

    /// The rows of the tables of the blocks of layer number `index`.
    fn layer_rows(&self, index: usize) -> impl Iterator<Item = Section> {
        let (layer, architecture) = (&self.layers[index], &self.architecture);
        let tables = [layer.sections(index, architecture), layer.ffn.sections(index, architecture)];
        tables.into_iter().flat_map(|table| table.rows)
    }

    /// The rows of every table.
    fn rows(&self) -> impl Iterator<Item = Section> {
        let layers = (0..self.layers.len()).flat_map(|index| self.layer_rows(index));
        self.outer_sections().rows.into_iter().chain(layers)
    }

    /// Checks that the header is consistent, and that its sections lie before the offset `end`. The
    /// rest of the engine then trusts its shapes and sizes.
    pub fn validate(&self, end: u64) -> Checked {
        let architecture = &self.architecture;
        self.check_shapes()?;
        self.sampling.validate().map_err(|error| error.to_string())?;
        for &id in self.text.bos.iter().chain(&self.text.eos) {
            check_range("a special token's id", id as usize, 0..=architecture.vocabulary - 1)?;
        }
        check_range("the tokenizer's size", self.text.tokenizer.bytes, 1..=MAX_TOKENIZER_BYTES)?;
        check_range("the number of miss rates", self.miss_rates.len(), 0..=1024)?;
        check_shares(self.miss_rates.iter().copied())?;
        check_sections(self.rows(), end)
    }

    /// Checks the shapes of the model and of each layer against the format's limits.
    pub fn check_shapes(&self) -> Checked {
        let architecture = &self.architecture;
        let experts = self.layers.iter().map(|layer| layer.ffn.routed()).max();
        architecture.validate(self.layers.len(), experts.unwrap_or(0))?;
        let embedding_dim = self.layer_embeddings.as_ref().map(|own| own.dim);
        let most_dim = 65_536 / self.layers.len();
        check_range("the size of a layer's embedding", embedding_dim.unwrap_or(1), 1..=most_dim)?;
        for (index, layer) in self.layers.iter().enumerate() {
            layer.check_numbers(architecture, &self.layers[..index])?;
            layer.ffn.check_numbers(architecture)?;
            if layer.embedding_gate.as_ref().map(|gate| gate.dim) != embedding_dim {
                return Err("a layer's gate does not suit the layer embeddings".into());
            }
        }
        Ok(())
    }

    /// Every section, in the order of the file.
    pub fn sections(&self) -> Vec<Extent> {
        self.sections_where(|_| true)
    }

    /// The sections of the fixed segment, in the order of the file. A layer's predictors are among
    /// them if their part is `held`.
    pub fn fixed_sections(&self, held: impl Fn(Part) -> bool) -> Vec<Extent> {
        self.sections_where(|home| match home {
            Home::Fixed => true,
            Home::Planned { part: part @ Part::Predictors(_), .. } => held(part),
            Home::Planned { .. } | Home::Trunk | Home::Flash => false,
        })
    }

    fn sections_where(&self, is_wanted: impl Fn(Home) -> bool) -> Vec<Extent> {
        let wanted = self.rows().filter(|section| is_wanted(section.home));
        let mut extents = Vec::from_iter(wanted.map(|section| section.extent));
        extents.sort_unstable_by_key(|extent| extent.offset);
        extents
    }

    /// Every part, even if it has no matrices.
    pub fn parts(&self) -> impl Iterator<Item = Part> + use<> {
        let of_layer = |layer| [Part::Attention(layer), Part::Predictors(layer)];
        (0..self.layers.len()).flat_map(of_layer).chain([Part::Head])
    }

    /// The matrices of a part, in the order of their use.
    pub fn matrices(&self, wanted: Part) -> Vec<Tensor> {
        let matrix = |Section { extent: data, home, .. }| match home {
            Home::Planned { part, format } if part == wanted => Some(Tensor { format, data }),
            _ => None,
        };
        match wanted {
            Part::Head => self.outer_sections().rows.into_iter().filter_map(matrix).collect(),
            Part::Attention(layer) => {
                let table = self.layers[layer].sections(layer, &self.architecture);
                table.rows.into_iter().filter_map(matrix).collect()
            }
            Part::Predictors(layer) => self.layer_rows(layer).filter_map(matrix).collect(),
        }
    }

    /// The matrices of the trunk, in the order of their use.
    pub(crate) fn stacks(&self) -> Vec<Stack> {
        let of_layer = |(index, layer): (usize, &Layer)| layer.sections(index, &self.architecture);
        let mut stacks = self.outer_sections().stacks;
        let head = stacks.pop();
        stacks.extend(self.layers.iter().enumerate().map(of_layer).flat_map(|table| table.stacks));
        stacks.extend(head);
        stacks
    }

    /// The trunk: the matrices of the mixers and the head, which every token needs.
    pub fn trunk_matrices(&self) -> impl Iterator<Item = Tensor> + use<> {
        self.stacks().into_iter().flat_map(|stack| stack.matrices)
    }

    /// The size of the trunk.
    pub fn trunk_bytes(&self) -> usize {
        self.trunk_matrices().map(|matrix| matrix.data.bytes).sum()
    }

    /// Identifies the converted model: the header has the checksum of every weight. Where those came
    /// from does not matter.
    pub fn checksum(&self) -> u32 {
        let mut header = self.clone();
        (header.source.name, header.source.fingerprint) = Default::default();
        crc32fast::hash(&serde_json::to_vec(&header).expect("a header is JSON"))
    }

    /// Whether any layer has more experts than a token uses.
    pub fn is_mixture(&self) -> bool {
        self.layers.iter().any(|layer| layer.ffn.routed() > self.architecture.active_experts)
    }

    /// Whether a model that is loaded for `context` tokens turns by LongRoPE's other frequencies.
    pub fn has_long_rope(&self, context: usize) -> bool {
        self.layers.iter().any(|layer| {
            let Mixer::Attention(attention) = &layer.mixer else { return false };
            attention.rope.and_then(|rope| rope.long).is_some_and(|long| context > long.beyond)
        })
    }

    /// Whether calibration has measured the experts' `usage`. If not, they all have an equal share.
    pub fn is_calibrated(&self) -> bool {
        !self.miss_rates.is_empty()
    }

    /// The table that embeddings are looked up in.
    pub fn embeddings(&self) -> Tensor {
        self.embedding.as_ref().map_or(self.head.matrices[0], |embedding| embedding.table)
    }

    /// The experts of every layer.
    pub fn experts(&self) -> impl Iterator<Item = &Expert> {
        self.layers.iter().flat_map(|layer| &layer.ffn.experts)
    }

    /// The clusters of every layer, dense and bundled, in the order in which they are used.
    pub fn clusters(&self) -> impl Iterator<Item = &Cluster> {
        self.experts().flat_map(Expert::all_clusters)
    }
}
