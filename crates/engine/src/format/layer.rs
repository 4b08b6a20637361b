//! A decoder layer: its fields in the header, and the table of its tensors.
//!
//! Every mixer reads the residual stream through a norm and an input projection, and adds to it
//! through an output projection. What lies between those two is its [`Mixer`]. Shapes are
//! `[rows, columns]`, and `width` is the padded hidden size.

use kernels::padded;
use serde::{Deserialize, Serialize};

use super::architecture::Architecture;
use super::attention::{Attention, KvSource};
use super::bounds::{Checked, check_range};
use super::ffn::Ffn;
use super::latent::Latent;
use super::layer_embeddings::EmbeddingGate;
use super::recurrent::{Convolution, Mamba, Scan};
use super::sections::{Part, SectionTable};
use super::tensor::{Extent, Projection, Tensor, is_default};

/// One decoder layer: a mixer, through which tokens see each other, and the FFN that goes with it.
///
/// Version 1 has only attention. That explains two of the names in the header, and why three of
/// attention's fields are here.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Layer {
    /// The values of the [`Norm`](super::Norm) before the mixer.
    #[serde(rename = "attention_norm")]
    pub mixer_norm: Extent,
    /// The matrices that read the mixer's input, each with `width` columns. The mixer lists them.
    #[serde(rename = "qkv")]
    pub input: Projection<Vec<Tensor>>,
    /// f32: the gains of attention's RMS norm of each query head, and then of each key head.
    #[serde(default)]
    pub head_norms: Option<Extent>,
    /// Whether attention's queries and keys are rotated by position (RoPE).
    pub rope: bool,
    /// Attention's sliding window: how many positions a token sees, itself included.
    pub window: Option<usize>,
    /// What happens between the two projections.
    #[serde(default, skip_serializing_if = "Mixer::is_plain")]
    pub mixer: Mixer,
    /// `[width, mixed width]`: the mixer's output matrix.
    pub output: Projection,
    /// The values of a norm of the mixer's output, before that is added to the residual stream.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub mixer_post_norm: Option<Extent>,
    /// The values of the norm before the FFN. `None` if the FFN has no experts.
    pub ffn_norm: Option<Extent>,
    /// The feed-forward network.
    pub ffn: Ffn,
    /// Whether the FFN reads the layer's input, without what the mixer adds.
    #[serde(default)]
    pub parallel: bool,
    /// Adds the layer's own embedding of each token, after the FFN.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub embedding_gate: Option<EmbeddingGate>,
    /// f32 `[1]`: multiplies the residual stream at the end of the layer.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output_scale: Option<Extent>,
}

/// The kinds of mixer.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mixer {
    /// Grouped-query attention (GQA).
    Attention(Attention),
    /// Multi-head latent attention (MLA).
    Latent(Latent),
    /// LFM2's gated convolution. Its input matrices each have the hidden size: a gate of the
    /// convolution's input, that input, and a gate of its output.
    Convolution(Convolution),
    /// A gated delta net. Its input matrices give the channels (queries, keys, values), the gates of
    /// the outputs, each head's step, and each head's strength.
    DeltaNet(Scan),
    /// Mamba-2. Its input matrices give the channels (values, keys, queries), the gates of the
    /// outputs, and each head's step.
    Mamba(Mamba),
}

impl Default for Mixer {
    fn default() -> Self {
        Self::Attention(Attention::default())
    }
}

impl Mixer {
    fn is_plain(&self) -> bool {
        matches!(self, Self::Attention(attention) if is_default(attention))
    }

    /// Whether one pass can try two tokens at a position: the mixer is attention with its own cache.
    pub fn can_branch(&self) -> bool {
        matches!(self, Self::Attention(own) if !matches!(own.source, KvSource::Layer(_)))
    }

    /// Whether the mixer remembers a sequence in a state of fixed size, and has no KV cache.
    pub fn is_recurrent(&self) -> bool {
        match self {
            Self::Attention(_) | Self::Latent(_) => false,
            Self::Convolution(_) | Self::DeltaNet(_) | Self::Mamba(_) => true,
        }
    }

    /// The stored heights of the input matrices.
    pub fn input_heights(&self, architecture: &Architecture) -> Vec<usize> {
        let heights = match self {
            Self::Attention(attention) => attention.input_heights(architecture),
            Self::Latent(latent) => vec![latent.query_rank, latent.rank, architecture.head_dim],
            Self::Convolution(_) => vec![architecture.hidden; 3],
            Self::DeltaNet(scan) => vec![scan.channels(), scan.values(), scan.heads, scan.heads],
            Self::Mamba(Mamba { scan, .. }) => vec![scan.channels(), scan.values(), scan.heads],
        };
        heights.into_iter().map(padded).collect()
    }

    /// The stored width of the output matrix.
    pub fn mixed_width(&self, architecture: &Architecture) -> usize {
        padded(match self {
            Self::Attention(attention) => attention.heads(architecture).query_values(),
            Self::Latent(latent) => architecture.heads * latent.value_dim,
            Self::Convolution(_) => architecture.hidden,
            Self::DeltaNet(scan) | Self::Mamba(Mamba { scan, .. }) => scan.values(),
        })
    }
}

impl Layer {
    /// The table of the tensors of layer number `layer`, but for those inside its `ffn`.
    pub(super) fn sections(&self, layer: usize, architecture: &Architecture) -> SectionTable {
        // The pattern has no `..`, so a new field does not compile until it is listed.
        let Self {
            mixer_norm,
            input,
            head_norms,
            rope: _,
            window: _,
            mixer,
            output,
            mixer_post_norm,
            ffn_norm,
            ffn: _,
            parallel,
            embedding_gate,
            output_scale,
        } = self;
        let (width, part) = (architecture.width(), Part::Attention(layer));
        let mut table = SectionTable { ffns_before: layer, ..SectionTable::default() };
        for norm in [Some(*mixer_norm), *mixer_post_norm, *ffn_norm] {
            table.floats("a norm", norm, architecture.norm_values());
        }
        let heights = mixer.input_heights(architecture);
        table.projection("a mixer's input matrix", input, &heights, width, part);
        match mixer {
            Mixer::Attention(attention) => attention.list(*head_norms, architecture, &mut table),
            Mixer::Latent(latent) => latent.list(architecture, &mut table),
            Mixer::Convolution(convolution) => convolution.list(architecture.hidden, &mut table),
            Mixer::DeltaNet(scan) => scan.list(scan.value_dim, &mut table),
            Mixer::Mamba(mamba) => mamba.list(&mut table),
        }
        let mixed_width = mixer.mixed_width(architecture);
        table.ffns_before += usize::from(*parallel);
        table.projection("an output matrix", output, &[width], mixed_width, part);
        table.ffns_before = layer + 1;
        embedding_gate.iter().for_each(|gate| gate.list(architecture, &mut table));
        table.floats("a layer's scale", *output_scale, 1);
        table
    }

    /// Checks the fields that are not tensors. `earlier` are the layers before this one.
    pub(super) fn check_numbers(&self, architecture: &Architecture, earlier: &[Self]) -> Checked {
        check_range("an attention window", self.window.unwrap_or(1), 1..=usize::MAX)?;
        match &self.mixer {
            Mixer::Attention(attention) => attention.check_numbers(architecture, |index| {
                let other = earlier.get(index).filter(|other| other.window == self.window)?;
                let Mixer::Attention(theirs) = &other.mixer else { return None };
                Some(theirs.heads(architecture))
            })?,
            _ if self.head_norms.is_some() || self.window.is_some() => {
                return Err("a mixer has a window or a norm that only attention can have".into());
            }
            Mixer::Latent(latent) => latent.check_numbers(architecture)?,
            Mixer::Convolution(convolution) => convolution.check_numbers()?,
            Mixer::DeltaNet(scan) => scan.check_numbers()?,
            Mixer::Mamba(mamba) => mamba.check_numbers()?,
        }
        let count = self.mixer.input_heights(architecture).len();
        check_range("the number of input matrices", self.input.matrices.len(), count..=count)?;
        if self.ffn_norm.is_some() == self.ffn.experts.is_empty() {
            return Err("an FFN needs both a norm and an expert, or neither".into());
        }
        Ok(())
    }
}
