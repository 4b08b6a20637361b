//! Llama, and the families that differ from it only in their FFN, their windows or their scales.

use std::num::NonZero;

use engine::format::{ActivationFunction, Architecture, Mixing};
use serde::Deserialize;

use super::decoder::{activation, architecture, decoder};
use super::ffn::{self, Mixture, Names};
use super::{Has, require};
use crate::Result;
use crate::blueprint::Blueprint;
use crate::settings::Settings;

#[derive(Clone, Deserialize, PartialEq)]
enum Attention {
    #[serde(rename = "full_attention")]
    Full,
    #[serde(rename = "sliding_attention")]
    Sliding,
}

/// Also ReluLLaMA and ProSparse, which differ only in their activation.
pub(super) fn llama(config: &Settings, _: Has) -> Result<Blueprint> {
    dense(config, architecture(config, activation(config)?)?)
}

pub(super) fn mistral(config: &Settings, has: Has) -> Result<Blueprint> {
    let default = (!config.mentions("sliding_window")).then_some(4096);
    with_layer_types(llama(config, has)?, config, window(config)?.or(default), 0)
}

/// Bamboo and TurboSparse-Mistral. Their configs say `relu`, and mean it for up as well.
pub(super) fn bamboo(config: &Settings, _: Has) -> Result<Blueprint> {
    Ok(windowed(dense(config, architecture(config, ActivationFunction::Drelu)?)?, window(config)?))
}

pub(super) fn mixtral(config: &Settings, has: Has) -> Result<Blueprint> {
    like_mixtral(config, activation(config)?, has)
}

pub(super) fn turbosparsemixtral(config: &Settings, has: Has) -> Result<Blueprint> {
    like_mixtral(config, ActivationFunction::Drelu, has)
}

fn like_mixtral(config: &Settings, activation: ActivationFunction, has: Has) -> Result<Blueprint> {
    let shape = Architecture {
        norm_epsilon: config.or("rms_norm_eps", 1e-5)?,
        ..architecture(config, activation)?
    };
    let names = Names::Separate("block_sparse_moe", "gate", ["w1", "w3", "w2"]);
    let blueprint = mixture(&config.with_default("rope_theta", 1e6), shape, names, has)?;
    Ok(windowed(blueprint, window(config)?))
}

pub(super) fn granitemoe(config: &Settings, has: Has) -> Result<Blueprint> {
    let shape = Architecture {
        embedding_scale: config.or("embedding_multiplier", 1.0)?,
        attention_scale: config.or("attention_multiplier", 1.0)?,
        residual_scale: config.or("residual_multiplier", 1.0)?,
        logit_scale: config.or("logits_scaling", 1.0f32)?.recip(),
        ..architecture(config, activation(config)?)?
    };
    let tensors = ["input_linear.weight", "output_linear.weight"];
    mixture(config, shape, Names::Fused("block_sparse_moe", "router.layer", tensors), has)
}

pub(super) fn smallthinker(config: &Settings, has: Has) -> Result<Blueprint> {
    require(
        config,
        &[
            ("moe_enable_early_router", true),
            ("moe_enable_secondary_experts", false),
            ("use_qk_norm", false),
        ],
    )?;
    let config = &config
        .with_default("tie_word_embeddings", true)
        .with_default("head_dim", 128)
        .with_default("rope_theta", 1e6)
        .with_default("sliding_window_size", 4096);
    let active_experts = config.get("moe_num_active_primary_experts")?;
    let shape =
        Architecture { active_experts, ..architecture(config, ActivationFunction::Reglu(0.0))? };
    let softmax = config.or("moe_primary_router_apply_softmax", false)?;
    let mixture = Mixture {
        names: Names::Separate("block_sparse_moe", "primary_router", ["gate", "up", "down"]),
        experts: config.get("moe_num_primary_experts")?,
        neurons: config.get("moe_ffn_hidden_size")?,
        early: true,
        mixing: if softmax { Mixing::Softmax } else { Mixing::Sigmoid },
    };
    let ffn = |_, layer: &str| mixture.ffn(layer, shape.hidden, has);
    let mut blueprint = decoder(config, shape, mixture.sizes(), ffn)?;

    let layers = blueprint.layers.len();
    let layout = |key, default| config.list(key, vec![default; layers]);
    let flags = layout("rope_layout", 1u8)?.into_iter().zip(layout("sliding_window_layout", 0)?);
    for (layer, (rope, windowed)) in blueprint.layers.iter_mut().zip(flags) {
        layer.rope = rope != 0;
        layer.window = (windowed != 0)
            .then(|| config.get("sliding_window_size").map(NonZero::get))
            .transpose()?;
    }
    Ok(blueprint)
}

pub(super) fn dense(config: &Settings, shape: Architecture) -> Result<Blueprint> {
    let neurons = config.get("intermediate_size")?;
    decoder(config, shape, (1, neurons), |_, layer| ffn::dense(layer, shape.hidden, neurons))
}

/// Under Mixtral's config keys.
fn mixture(config: &Settings, shape: Architecture, names: Names, has: Has) -> Result<Blueprint> {
    let shape = Architecture { active_experts: config.or("num_experts_per_tok", 2)?, ..shape };
    let (experts, neurons) = (config.or("num_local_experts", 8)?, config.get("intermediate_size")?);
    let mixture = Mixture { names, experts, neurons, early: false, mixing: Mixing::Softmax };
    decoder(config, shape, mixture.sizes(), |_, layer| mixture.ffn(layer, shape.hidden, has))
}

pub(super) fn window(config: &Settings) -> Result<Option<usize>> {
    Ok(config.find("sliding_window")?.map(NonZero::get))
}

pub(super) fn windowed(mut blueprint: Blueprint, window: Option<usize>) -> Blueprint {
    blueprint.layers.iter_mut().for_each(|layer| layer.window = window);
    blueprint
}

/// Gives `window` to the layers that `layer_types` names, or else to all but the first `full`.
pub(super) fn with_layer_types(
    mut blueprint: Blueprint,
    config: &Settings,
    window: Option<usize>,
    full: usize,
) -> Result<Blueprint> {
    let usual = |index| if index < full { Attention::Full } else { Attention::Sliding };
    let kinds = config.list("layer_types", (0..blueprint.layers.len()).map(usual).collect())?;
    for (layer, kind) in blueprint.layers.iter_mut().zip(kinds) {
        layer.window = window.filter(|_| kind == Attention::Sliding);
    }
    Ok(blueprint)
}
