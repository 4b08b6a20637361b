//! Qwen2 with a mixture of experts, beside a shared expert that has a gate of its own.

use serde_json::{Value, json};

use super::qwen3_moe;
use crate::Result;
use crate::blueprint::{Blueprint, Shared};
use crate::mapping::gguf_keys::Keys;
use crate::mapping::{Family, GgufSpelling, Role, Scope, decoder, ffn, require};
use crate::settings::Settings;
use crate::source::gguf::Gguf;

pub(super) const FAMILY: Family = Family {
    gguf: Some(GgufSpelling { own_keys, ..GgufSpelling::new("qwen2moe") }),
    ..Family::new("qwen2_moe", "Qwen2Moe", blueprint)
};

const SHARED_GATE: Role = Role::new("mlp.shared_expert_gate", "ffn_gate_inp_shexp");
const SHARED_NEURONS: &str = "shared_expert_intermediate_size";

pub(super) fn own_keys(gguf: &Gguf, config: &Settings) -> Result<Value> {
    // Early files state neither width, so those are taken from the tensors.
    let height = |name, axis: usize| gguf.shape(name).and_then(|shape| shape.get(axis).copied());
    let shared = Keys::of(gguf)?.integer("expert_shared_feed_forward_length")?;
    Ok(json!({
        SHARED_NEURONS: shared.map(Value::from).or(height("blk.0.ffn_up_shexp.weight", 0).map(Value::from)),
        "moe_intermediate_size": config.find("moe_intermediate_size")?.or(height("blk.0.ffn_up_exps.weight", 1)),
    }))
}

fn blueprint(config: &Settings, root: &Scope) -> Result<Blueprint> {
    require(config, &[("use_sliding_window", false)])?;
    let defaults =
        json!({"num_experts_per_tok": 4, "num_local_experts": 60, "intermediate_size": 5632});
    let mut blueprint = qwen3_moe::with_mixtures(&config.with_defaults(defaults), root)?;
    let (shape, biased) = (blueprint.architecture, config.or("qkv_bias", true)?);
    for (layer, scope) in decoder::layers(&mut blueprint, root) {
        layer.input = decoder::qkv(&scope, shape.hidden, shape.attention_heads(), biased);
    }
    add_shared_experts(&mut blueprint, config, root)?;
    Ok(blueprint)
}

/// Gives every mixture its shared expert.
pub(super) fn add_shared_experts(
    blueprint: &mut Blueprint,
    config: &Settings,
    root: &Scope,
) -> Result<()> {
    let (hidden, neurons) =
        (blueprint.architecture.hidden, config.size(SHARED_NEURONS, 1..=decoder::MAX_NEURONS)?);
    for (layer, scope) in
        decoder::layers(blueprint, root).filter(|(own, _)| own.ffn.router.is_some())
    {
        let shared =
            Shared { gate: Some(scope.weights(SHARED_GATE, &[1, hidden])), ..Shared::default() };
        layer
            .ffn
            .add_shared(ffn::shared_expert(&scope, "mlp.shared_expert", hidden, neurons), shared);
    }
    Ok(())
}
