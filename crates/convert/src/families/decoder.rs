//! The decoder that most families share, under Llama's config keys and tensor names.

use engine::format::{ActivationFunction, Architecture, Norm};

use super::{require, rope};
use crate::blueprint::{Blueprint, Ffn, Layer};
use crate::settings::Settings;
use crate::view::{Affine, View};
use crate::{Error, Result};

/// All the experts of all the layers, each of which has its own entry in the header.
const MAX_EXPERTS: usize = 1 << 17;
const MAX_NEURONS: usize = 1 << 17;

pub(super) fn activation(config: &Settings) -> Result<ActivationFunction> {
    match config.or("hidden_act", String::from("silu"))?.as_str() {
        "silu" | "swish" => Ok(ActivationFunction::Swiglu),
        "relu" => Ok(ActivationFunction::Reglu(0.0)),
        "fatrelu" => Ok(ActivationFunction::Reglu(config.or("hidden_act_param", 0.01)?)),
        other => Err(Error::Unsupported(format!(
            "its activation is {other:?}, not silu, relu or fatrelu"
        ))),
    }
}

/// That of an FFN with no up matrix, as `key` names it.
pub(super) fn plain_activation(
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

pub(super) fn architecture(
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
    })
}

/// The number of layers, once the shapes are known to be within the limits.
pub(super) fn layers(
    config: &Settings,
    shape: &Architecture,
    (experts, neurons): (usize, usize),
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

/// The embedding table, unless it is tied, and the head.
pub(super) fn tables(shape: &Architecture, embedding: &str, tied: bool) -> (Option<View>, Affine) {
    let table = |name| Affine::module(name, &[shape.vocabulary, shape.hidden], false);
    if tied { (None, table(embedding)) } else { (Some(table(embedding).weights), table("lm_head")) }
}

/// A decoder around the FFN that `ffn(index, prefix)` gives, of up to so many experts and neurons.
pub(super) fn decoder(
    config: &Settings,
    mut architecture: Architecture,
    sizes: (usize, usize),
    ffn: impl Fn(usize, &str) -> Ffn,
) -> Result<Blueprint> {
    require(config, &[("mlp_bias", false)])?;
    let (layers, biased) =
        (layers(config, &architecture, sizes)?, config.or("attention_bias", false)?);
    let Architecture { hidden, heads, kv_heads, head_dim, .. } = architecture;
    let layer = |index| {
        let prefix = format!("model.layers.{index}");
        let norm = |name| Affine::module(&format!("{prefix}.{name}_layernorm"), &[hidden], false);
        let matrix = |name, rows, columns| {
            Affine::module(&format!("{prefix}.self_attn.{name}_proj"), &[rows, columns], biased)
        };
        Layer {
            attention_norm: norm("input"),
            qkv: [("q", heads), ("k", kv_heads), ("v", kv_heads)]
                .map(|(name, heads)| matrix(name, heads * head_dim, hidden)),
            rope: true,
            output: matrix("o", hidden, heads * head_dim),
            ffn_norm: norm("post_attention"),
            ffn: ffn(index, &prefix),
            ..Layer::default()
        }
    };
    let tied = config.or("tie_word_embeddings", false)?;
    let (embedding, head) = tables(&architecture, "model.embed_tokens", tied);
    Ok(Blueprint {
        rope: rope::frequencies(config, &mut architecture)?,
        architecture,
        embedding,
        positions: None,
        layers: (0..layers).map(layer).collect(),
        head_norm: Affine::module("model.norm", &[hidden], false),
        head,
        predictor_threshold: 0.0,
    })
}
