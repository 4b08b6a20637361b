//! Qwen3: Llama with a norm on each head of the queries and of the keys.

use super::qwen2;
use crate::Result;
use crate::blueprint::Blueprint;
use crate::mapping::{Family, GgufSpelling, Scope, UnknownTensors, decoder};
use crate::settings::Settings;

pub(super) const FAMILY: Family = Family {
    gguf: Some(GgufSpelling::new("qwen3")),
    unknown_tensors: UnknownTensors::Notify,
    ..Family::new("qwen3", "Qwen3", blueprint)
};

fn blueprint(config: &Settings, root: &Scope) -> Result<Blueprint> {
    let config = &config.with_default("head_dim", 128);
    let shape = decoder::architecture(config, decoder::activation(config)?)?;
    let mut blueprint = decoder::dense(config, root, shape)?;
    decoder::add_head_norms(&mut blueprint, root);
    qwen2::set_late_windows(&mut blueprint, config)?;
    Ok(blueprint)
}
