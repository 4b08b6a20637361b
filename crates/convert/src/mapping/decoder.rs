//! The decoder that most families share, under Llama's config keys and tensor names.

use engine::format::{ActivationFunction, Architecture, Heads, Norm};

use super::ffn::{self, FfnSize, Mixture};
use super::{Role, Scope, require, rope};
use crate::blueprint::{Blueprint, Ffn, Layer, Tables};
use crate::settings::Settings;
use crate::view::Affine;
use crate::{Error, Result};

const EMBEDDING: Role = Role::new("model.embed_tokens", "token_embd");
const ATTENTION_NORM: Role = Role::new("input_layernorm", "attn_norm");
const QKV: [Role; 3] = [
    Role::new("self_attn.q_proj", "attn_q"),
    Role::new("self_attn.k_proj", "attn_k"),
    Role::new("self_attn.v_proj", "attn_v"),
];
const FUSED_QKV: Role = Role::new("self_attn.qkv_proj", "attn_qkv");
pub(crate) const OUTPUT: Role = Role::new("self_attn.o_proj", "attn_output");
const FFN_NORM: Role = Role::new("post_attention_layernorm", "ffn_norm");
pub(crate) const HEAD_NORMS: [Role; 2] =
    [Role::new("self_attn.q_norm", "attn_q_norm"), Role::new("self_attn.k_norm", "attn_k_norm")];
/// The norm before the FFN, in the families whose GGUF files name it as transformers does.
pub(crate) const POST_ATTENTION_NORM: Role =
    Role::new("post_attention_layernorm", "post_attention_norm");
const HEAD_NORM: Role = Role::new("model.norm", "output_norm");
const HEAD: Role = Role::new("lm_head", "output");

/// All the experts of all the layers, each of which has its own entry in the header.
const MAX_EXPERTS: usize = 1 << 17;
pub(crate) const MAX_NEURONS: usize = 1 << 17;

/// The activation of a gated FFN.
pub(crate) fn activation(config: &Settings) -> Result<ActivationFunction> {
    match config.or("hidden_act", String::from("silu"))?.as_str() {
        "silu" | "swish" => Ok(ActivationFunction::Swiglu),
        "relu" => Ok(ActivationFunction::Reglu(0.0)),
        "fatrelu" => Ok(ActivationFunction::Reglu(config.or("hidden_act_param", 0.01)?)),
        other => Err(Error::Unsupported(format!(
            "its activation is {other:?}, not silu, relu or fatrelu"
        ))),
    }
}

/// The activation of an FFN with no up matrix, as the config's `key` names it.
pub(crate) fn plain_activation(
    config: &Settings,
    key: &str,
    default: &str,
) -> Result<ActivationFunction> {
    match config.or(key, String::from(default))?.as_str() {
        "relu" => Ok(ActivationFunction::Relu),
        "gelu" => Ok(ActivationFunction::Gelu),
        other => Err(Error::Unsupported(format!("its activation is {other:?}, not relu or gelu"))),
    }
}

/// The shapes under Llama's config keys, with RMS norms and no scaling.
pub(crate) fn architecture(
    config: &Settings,
    activation: ActivationFunction,
) -> Result<Architecture> {
    let (hidden, heads): (usize, usize) =
        (config.get("hidden_size")?, config.get("num_attention_heads")?);
    let head_dim = config.or("head_dim", hidden / heads.max(1))?;
    Ok(Architecture {
        hidden,
        heads,
        kv_heads: config.or("num_key_value_heads", heads)?,
        head_dim,
        vocabulary: config.get("vocab_size")?,
        context_limit: config.or("max_position_embeddings", 2048)?,
        active_experts: 1,
        activation,
        norm: Norm::Rms,
        norm_epsilon: config.or("rms_norm_eps", 1e-6)?,
        embedding_scale: 1.0,
        attention_scale: (head_dim as f32).sqrt().recip(),
        residual_scale: 1.0,
        logit_scale: 1.0,
        logit_cap: None,
    })
}

/// The number of layers, once the shapes are known to be within the limits.
pub(crate) fn layer_count(
    config: &Settings,
    shape: &Architecture,
    FfnSize { experts, neurons }: FfnSize,
) -> Result<usize> {
    let layers = config.get("num_hidden_layers")?;
    let impossible = |why| config.error(format_args!("describes an impossible model: {why}"));
    shape.validate(layers, experts).map_err(impossible)?;
    if layers * experts > MAX_EXPERTS || !(1..=MAX_NEURONS).contains(&neurons) {
        let limits = format!("{MAX_EXPERTS} experts in all, of 1 to {MAX_NEURONS} neurons");
        return Err(impossible(format!("it may have {limits}")));
    }
    Ok(layers)
}

impl Tables {
    /// `embedding` is the table's role in the scope `model`. The head is in the scope `root`.
    pub fn new(
        root: &Scope,
        model: &Scope,
        embedding: Role,
        shape: &Architecture,
        tied: bool,
    ) -> Self {
        let shape = [shape.vocabulary, shape.hidden];
        let table = model.module(embedding, &shape, false);
        match tied {
            true => Self { embedding: None, head: table },
            false => {
                Self { embedding: Some(table.weights), head: root.module(HEAD, &shape, false) }
            }
        }
    }
}

/// A layer's query, key and value projections.
pub(crate) fn qkv(layer: &Scope, hidden: usize, heads: Heads, biased: bool) -> Vec<Affine> {
    let heights = [heads.query_values(), heads.key_values(), heads.key_values()];
    projections(layer, hidden, heights, biased).into()
}

/// The query, key and value projections of these `heights`. A checkpoint may have their weights one
/// below another in one tensor, and their biases too.
pub(crate) fn projections(
    layer: &Scope,
    hidden: usize,
    heights: [usize; 3],
    biased: bool,
) -> [Affine; 3] {
    let is_there = |part: &str| layer.has(&format!("{}.{part}", layer.name(FUSED_QKV)));
    let fused = layer.module(FUSED_QKV, &[heights.iter().sum(), hidden], biased).split(heights);
    std::array::from_fn(|index| {
        let apart = layer.module(QKV[index], &[heights[index], hidden], biased);
        let Affine { weights, biases } = fused[index].clone();
        Affine {
            weights: if is_there("weight") { weights } else { apart.weights },
            biases: if is_there("bias") { biases } else { apart.biases },
        }
    })
}

/// Gives every layer an RMS norm of each head of its queries and of its keys.
pub(crate) fn add_head_norms(blueprint: &mut Blueprint, root: &Scope) {
    let shape = [blueprint.architecture.head_dim];
    for (layer, scope) in layers(blueprint, root) {
        layer.head_norms = HEAD_NORMS.map(|role| scope.weights(role, &shape)).into();
    }
}

/// For the families whose rope llama.cpp applies to neighbouring dimensions. Their GGUF files have
/// the rows of each query and key head reordered to match.
pub(crate) fn interleave_gguf_heads(blueprint: &mut Blueprint, root: &Scope) {
    let head = root.is_gguf().then_some(blueprint.architecture.head_dim);
    for module in blueprint.layers.iter_mut().flat_map(|layer| &mut layer.input[..2]) {
        module.weights.interleaved_head = head;
        module.biases.iter_mut().for_each(|biases| biases.interleaved_head = head);
    }
}

/// Each layer of a blueprint that was built here, with the scope of its tensors.
pub(crate) fn layers<'b, 's>(
    blueprint: &'b mut Blueprint,
    root: &Scope<'s>,
) -> impl Iterator<Item = (&'b mut Layer, Scope<'s>)> {
    blueprint.layers.iter_mut().enumerate().map(|(index, layer)| (layer, layer_scope(root, index)))
}

pub(crate) fn layer_scope<'s>(root: &Scope<'s>, index: usize) -> Scope<'s> {
    root.layer("model.layers", index)
}

/// A decoder with Llama's FFN in every layer.
pub(crate) fn dense(config: &Settings, root: &Scope, shape: Architecture) -> Result<Blueprint> {
    let neurons = config.get("intermediate_size")?;
    let ffn = |_, layer: &Scope| ffn::gated(layer, shape.hidden, neurons);
    with_ffn(config, root, shape, FfnSize::dense(neurons), ffn)
}

/// A decoder with the same mixture of experts in every layer.
pub(crate) fn mixture(
    config: &Settings,
    root: &Scope,
    shape: Architecture,
    mixture: &Mixture,
) -> Result<Blueprint> {
    with_ffn(config, root, shape, mixture.size, |_, layer| mixture.ffn(layer, shape.hidden))
}

/// A decoder around the FFN that `ffn(index, layer)` gives, which is no larger than `size`.
pub(crate) fn with_ffn(
    config: &Settings,
    root: &Scope,
    shape: Architecture,
    size: FfnSize,
    ffn: impl Fn(usize, &Scope) -> Ffn,
) -> Result<Blueprint> {
    let mut blueprint = without_rope(config, root, shape, size, ffn)?;
    blueprint.rope = rope::frequencies(config, &mut blueprint.architecture)?;
    Ok(blueprint)
}

/// [`with_ffn`] for a family that gives each layer a rope of its own.
pub(crate) fn without_rope(
    config: &Settings,
    root: &Scope,
    shape: Architecture,
    size: FfnSize,
    ffn: impl Fn(usize, &Scope) -> Ffn,
) -> Result<Blueprint> {
    require(config, &[("mlp_bias", false)])?;
    let layers = layer_count(config, &shape, size)?;
    let biased = config.or("attention_bias", false)?;
    let (hidden, heads) = (shape.hidden, shape.attention_heads());
    let layer = |index| {
        let layer = &layer_scope(root, index);
        Layer {
            mixer_norm: layer.module(ATTENTION_NORM, &[hidden], false),
            input: qkv(layer, hidden, heads, biased),
            rope: true,
            output: layer.module(OUTPUT, &[hidden, heads.query_values()], biased),
            ffn_norm: Some(layer.module(FFN_NORM, &[hidden], false)),
            ffn: ffn(index, layer),
            ..Layer::default()
        }
    };
    let tables =
        Tables::new(root, root, EMBEDDING, &shape, config.or("tie_word_embeddings", false)?);
    let head_norm = root.module(HEAD_NORM, &[hidden], false);
    Ok(Blueprint::new(shape, tables, (0..layers).map(layer).collect(), head_norm))
}
