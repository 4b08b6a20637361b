//! Granite: Llama with four scales of its own.

use engine::format::Architecture;
use serde_json::{Value, json};

use crate::Result;
use crate::blueprint::Blueprint;
use crate::mapping::gguf_keys::Keys;
use crate::mapping::{Family, GgufSpelling, Scope, decoder};
use crate::settings::Settings;
use crate::source::gguf::Gguf;

pub(super) const FAMILY: Family = Family {
    gguf: Some(GgufSpelling { own_keys, ..GgufSpelling::new("granite") }),
    ..Family::new("granite", "Granite", blueprint)
};

pub(super) fn own_keys(gguf: &Gguf, _: &Settings) -> Result<Value> {
    let keys = Keys::of(gguf)?;
    Ok(json!({
        "embedding_multiplier": keys.real("embedding_scale")?,
        "attention_multiplier": keys.real("attention.scale")?,
        "residual_multiplier": keys.real("residual_scale")?,
        "logits_scaling": keys.real("logit_scale")?,
    }))
}

pub(super) fn architecture(config: &Settings) -> Result<Architecture> {
    Ok(Architecture {
        embedding_scale: config.or("embedding_multiplier", 1.0)?,
        attention_scale: config.or("attention_multiplier", 1.0)?,
        residual_scale: config.or("residual_multiplier", 1.0)?,
        logit_scale: config.or("logits_scaling", 1.0f32)?.recip(),
        ..decoder::architecture(config, decoder::activation(config)?)?
    })
}

fn blueprint(config: &Settings, root: &Scope) -> Result<Blueprint> {
    let mut blueprint = decoder::dense(config, root, architecture(config)?)?;
    decoder::interleave_gguf_heads(&mut blueprint, root);
    Ok(blueprint)
}
