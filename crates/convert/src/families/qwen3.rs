//! Qwen3: Llama with a norm on each head of the queries and of the keys.

use super::qwen2;
use crate::Result;
use crate::blueprint::Blueprint;
use crate::mapping::{Family, GgufSpelling, Role, Scope, UnknownTensors, decoder};
use crate::settings::Settings;

pub(super) const FAMILY: Family = Family {
    gguf: Some(GgufSpelling::new("qwen3")),
    unknown_tensors: UnknownTensors::Notify,
    ..Family::new("qwen3", "Qwen3", blueprint)
};

const HEAD_NORMS: [Role; 2] =
    [Role::new("self_attn.q_norm", "attn_q_norm"), Role::new("self_attn.k_norm", "attn_k_norm")];

fn blueprint(config: &Settings, root: &Scope) -> Result<Blueprint> {
    let config = &config.with_default("head_dim", 128);
    let shape = decoder::architecture(config, decoder::activation(config)?)?;
    let mut blueprint = decoder::dense(config, root, shape)?;
    add_head_norms(&mut blueprint, root);
    qwen2::set_late_windows(&mut blueprint, config)?;
    Ok(blueprint)
}

pub(super) fn add_head_norms(blueprint: &mut Blueprint, root: &Scope) {
    let shape = [blueprint.architecture.head_dim];
    for (layer, scope) in decoder::layers(blueprint, root) {
        layer.head_norms = Some(HEAD_NORMS.map(|role| scope.weights(role, &shape)));
    }
}
