//! Granite MoE: Mixtral with stacked experts, and with four scales of its own.

use engine::format::Architecture;
use serde_json::{Value, json};

use super::mixtral;
use crate::Result;
use crate::blueprint::Blueprint;
use crate::mapping::ffn::{ExpertNames, MixtureNames};
use crate::mapping::gguf_keys::Keys;
use crate::mapping::{Family, GgufSpelling, Scope, UnknownTensors, decoder};
use crate::settings::Settings;
use crate::source::gguf::Gguf;

pub(super) const FAMILY: Family = Family {
    gguf: Some(GgufSpelling { own_keys, ..GgufSpelling::new("granitemoe") }),
    unknown_tensors: UnknownTensors::Notify,
    ..Family::new("granitemoe", "GraniteMoe", blueprint)
};

const NAMES: MixtureNames = MixtureNames {
    block: "block_sparse_moe",
    router: "router.layer",
    experts: ExpertNames::Stacked { gate_up: "input_linear.weight", down: "output_linear.weight" },
};

fn own_keys(gguf: &Gguf, _: &Settings) -> Result<Value> {
    let keys = Keys::of(gguf)?;
    Ok(json!({
        "embedding_multiplier": keys.real("embedding_scale")?,
        "attention_multiplier": keys.real("attention.scale")?,
        "residual_multiplier": keys.real("residual_scale")?,
        "logits_scaling": keys.real("logit_scale")?,
    }))
}

fn blueprint(config: &Settings, root: &Scope) -> Result<Blueprint> {
    let shape = Architecture {
        embedding_scale: config.or("embedding_multiplier", 1.0)?,
        attention_scale: config.or("attention_multiplier", 1.0)?,
        residual_scale: config.or("residual_multiplier", 1.0)?,
        logit_scale: config.or("logits_scaling", 1.0f32)?.recip(),
        ..decoder::architecture(config, decoder::activation(config)?)?
    };
    mixtral::mixture(config, root, shape, NAMES)
}
