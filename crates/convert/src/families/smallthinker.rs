//! SmallThinker: ReLU experts, whose router runs before the attention.

use std::num::NonZero;

use engine::format::{ActivationFunction, Architecture, Mixing};
use serde_json::{Value, json};

use crate::Result;
use crate::blueprint::Blueprint;
use crate::mapping::ffn::{ExpertNames, FfnSize, Mixture, MixtureNames};
use crate::mapping::gguf_keys::{self, Keys};
use crate::mapping::{Family, GgufSpelling, Scope, UnknownTensors, decoder, require};
use crate::settings::Settings;
use crate::source::gguf::Gguf;

pub(super) const FAMILY: Family = Family {
    gguf: Some(GgufSpelling { own_keys, ..GgufSpelling::new("smallthinker") }),
    // The profiler only guesses which logits could be skipped.
    ignored: &["lm_head_profiler"],
    unknown_tensors: UnknownTensors::Notify,
    ..Family::new("smallthinker", "SmallThinker", blueprint)
};

const NAMES: MixtureNames = MixtureNames {
    block: "block_sparse_moe",
    router: "primary_router",
    experts: ExpertNames::Separate { gate: "gate", up: "up", down: "down" },
};
/// The value of GGUF's `expert_gating_func` that stands for softmax.
const SOFTMAX: i64 = 1;

fn own_keys(gguf: &Gguf, config: &Settings) -> Result<Value> {
    let size = |key| config.find::<usize>(key);
    let window = size("sliding_window")?;
    // In a model with a window, every fourth layer has neither the window nor rope.
    let is_windowed = |index: usize| u8::from(window.is_some() && !index.is_multiple_of(4));
    let windowed = Vec::from_iter(gguf_keys::layer_indices(config)?.map(is_windowed));
    let gating = Keys::of(gguf)?.integer("expert_gating_func")?;
    Ok(json!({
        "moe_num_primary_experts": size("num_local_experts")?,
        "moe_num_active_primary_experts": size("num_experts_per_tok")?,
        "moe_ffn_hidden_size": size("moe_intermediate_size")?.or(size("intermediate_size")?),
        "moe_primary_router_apply_softmax": gating == Some(SOFTMAX),
        "sliding_window_size": window,
        "sliding_window_layout": windowed,
        "rope_layout": window.map(|_| &windowed),
    }))
}

fn blueprint(config: &Settings, root: &Scope) -> Result<Blueprint> {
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
    let shape = Architecture {
        active_experts: config.get("moe_num_active_primary_experts")?,
        ..decoder::architecture(config, ActivationFunction::Reglu(0.0))?
    };
    let softmax = config.or("moe_primary_router_apply_softmax", false)?;
    let mixing = if softmax { Mixing::Softmax } else { Mixing::Sigmoid };
    let size = FfnSize {
        experts: config.get("moe_num_primary_experts")?,
        neurons: config.get("moe_ffn_hidden_size")?,
    };
    let mixture = Mixture { names: NAMES, size, early: true, mixing };
    let mut blueprint = decoder::mixture(config, root, shape, &mixture)?;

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
