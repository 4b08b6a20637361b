//! Qwen3 with a mixture of experts in some or all of its layers.

use engine::format::{Architecture, Mixing};
use serde_json::{Value, json};

use super::qwen2;
use crate::Result;
use crate::blueprint::Blueprint;
use crate::mapping::ffn::{self, FfnSize, Mixture, MixtureNames};
use crate::mapping::{Family, GgufSpelling, Scope, UnknownTensors, decoder, gguf_keys, windows};
use crate::settings::Settings;
use crate::source::Source;
use crate::source::gguf::Gguf;

pub(super) const FAMILY: Family = Family {
    gguf: Some(GgufSpelling { own_keys, ..GgufSpelling::new("qwen3moe") }),
    unknown_tensors: UnknownTensors::Notify,
    ..Family::new("qwen3_moe", "Qwen3Moe", blueprint)
};

fn own_keys(gguf: &Gguf, config: &Settings) -> Result<Value> {
    let is_dense = |index: &usize| gguf.has(&format!("blk.{index}.ffn_gate.weight"));
    let dense = Vec::from_iter(gguf_keys::layer_indices(config)?.filter(is_dense));
    Ok(json!({"norm_topk_prob": true, "mlp_only_layers": dense}))
}

fn blueprint(config: &Settings, root: &Scope) -> Result<Blueprint> {
    let defaults =
        json!({"num_experts_per_tok": 8, "num_local_experts": 128, "intermediate_size": 6144});
    let mut blueprint = with_mixtures(&config.with_defaults(defaults), root)?;
    decoder::add_head_norms(&mut blueprint, root);
    windows::set_everywhere(&mut blueprint, qwen2::window(config)?);
    Ok(blueprint)
}

/// The mixture that a config describes under Qwen's keys.
pub(super) fn mixture(config: &Settings) -> Result<Mixture> {
    let size = FfnSize {
        experts: config.find("num_experts")?.map_or_else(|| config.get("num_local_experts"), Ok)?,
        neurons: config.get("moe_intermediate_size")?,
    };
    let normalizes = config.or("norm_topk_prob", false)?;
    let mixing = if normalizes { Mixing::Softmax } else { Mixing::SoftmaxOfAll };
    Ok(Mixture { names: MixtureNames::USUAL, size, early: false, mixing })
}

/// A decoder with that mixture in the layers that the config does not keep dense.
pub(super) fn with_mixtures(config: &Settings, root: &Scope) -> Result<Blueprint> {
    let shape = Architecture {
        active_experts: config.get("num_experts_per_tok")?,
        ..decoder::architecture(config, decoder::activation(config)?)?
    };
    let mixture = mixture(config)?;
    let step: usize = config.or("decoder_sparse_step", 1)?;
    let dense_layers: Vec<usize> = config.or("mlp_only_layers", Vec::new())?;
    let dense_neurons = config.get("intermediate_size")?;
    decoder::layer_count(config, &shape, FfnSize { neurons: dense_neurons, ..mixture.size })?;
    let ffn = |index: usize, layer: &Scope| {
        if dense_layers.contains(&index) || !(index + 1).is_multiple_of(step) {
            ffn::gated(layer, shape.hidden, dense_neurons)
        } else {
            mixture.ffn(layer, shape.hidden)
        }
    };
    decoder::with_ffn(config, root, shape, mixture.size, ffn)
}
