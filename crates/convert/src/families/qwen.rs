//! Qwen2 has biases on query, key and value. Qwen3 has norms on their heads instead.

use engine::format::{Architecture, Mixing};

use super::decoder::{activation, architecture, decoder};
use super::ffn::{self, Mixture, Names};
use super::{Has, llama};
use crate::Result;
use crate::blueprint::Blueprint;
use crate::settings::Settings;
use crate::view::View;

pub(super) fn qwen2(config: &Settings, has: Has) -> Result<Blueprint> {
    let mut blueprint = llama::llama(config, has)?;
    for module in blueprint.layers.iter_mut().flat_map(|layer| &mut layer.qkv) {
        let View { tensor, shape, .. } = &module.weights;
        module.biases = Some(View::whole(tensor.replace(".weight", ".bias"), &shape[..1]));
    }
    with_late_windows(blueprint, config)
}

pub(super) fn qwen3(config: &Settings, has: Has) -> Result<Blueprint> {
    let blueprint = llama::llama(&config.with_default("head_dim", 128), has)?;
    with_late_windows(with_head_norms(blueprint), config)
}

pub(super) fn qwen3_moe(config: &Settings, has: Has) -> Result<Blueprint> {
    let active_experts = config.or("num_experts_per_tok", 8)?;
    let shape = Architecture { active_experts, ..architecture(config, activation(config)?)? };
    let mixture = Mixture {
        names: Names::USUAL,
        experts: config.or("num_experts", config.or("num_local_experts", 128)?)?,
        neurons: config.get("moe_intermediate_size")?,
        early: false,
        mixing: if config.or("norm_topk_prob", false)? {
            Mixing::Softmax
        } else {
            Mixing::SoftmaxOfAll
        },
    };
    let (step, dense): (usize, Vec<usize>) =
        (config.or("decoder_sparse_step", 1)?, config.or("mlp_only_layers", Vec::new())?);
    let neurons = config.or("intermediate_size", 6144)?;
    let ffn = |index: usize, layer: &str| match dense.contains(&index)
        || !(index + 1).is_multiple_of(step)
    {
        true => ffn::dense(layer, shape.hidden, neurons),
        false => mixture.ffn(layer, shape.hidden, has),
    };
    super::decoder::layers(config, &shape, (mixture.experts, neurons))?;
    let blueprint = with_head_norms(decoder(config, shape, mixture.sizes(), ffn)?);
    Ok(llama::windowed(blueprint, window(config)?))
}

fn with_head_norms(mut blueprint: Blueprint) -> Blueprint {
    let shape = [blueprint.architecture.head_dim];
    for (index, layer) in blueprint.layers.iter_mut().enumerate() {
        let name = |of| format!("model.layers.{index}.self_attn.{of}_norm.weight");
        layer.head_norms = Some(["q", "k"].map(|of| View::whole(name(of), &shape)));
    }
    blueprint
}

fn window(config: &Settings) -> Result<Option<usize>> {
    let default = (!config.mentions("sliding_window")).then_some(4096);
    if config.or("use_sliding_window", false)? {
        Ok(llama::window(config)?.or(default))
    } else {
        Ok(None)
    }
}

/// The first layers see everything, unless `layer_types` says which do.
fn with_late_windows(blueprint: Blueprint, config: &Settings) -> Result<Blueprint> {
    llama::with_layer_types(blueprint, config, window(config)?, config.or("max_window_layers", 28)?)
}
