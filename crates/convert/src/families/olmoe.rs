//! OLMoE: a mixture in every layer, with one norm over all the queries and one over all the keys.

use engine::format::{self, Architecture};
use serde_json::{Value, json};

use super::qwen3_moe;
use crate::Result;
use crate::blueprint::{Attention, Blueprint, Mixer};
use crate::mapping::gguf_keys::Keys;
use crate::mapping::{Family, GgufSpelling, Scope, decoder};
use crate::settings::Settings;
use crate::source::gguf::Gguf;

pub(super) const FAMILY: Family = Family {
    gguf: Some(GgufSpelling { own_keys, ..GgufSpelling::new("olmoe") }),
    ..Family::new("olmoe", "Olmoe", blueprint)
};

fn own_keys(gguf: &Gguf, _: &Settings) -> Result<Value> {
    Ok(json!({"clip_qkv": Keys::of(gguf)?.real("attention.clamp_kqv")?}))
}

fn blueprint(config: &Settings, root: &Scope) -> Result<Blueprint> {
    let config = &config.with_defaults(json!({
        "rms_norm_eps": 1e-5,
        "num_local_experts": 64,
        "moe_intermediate_size": config.get::<usize>("intermediate_size")?,
    }));
    let shape = Architecture {
        active_experts: config.or("num_experts_per_tok", 8)?,
        ..decoder::architecture(config, decoder::activation(config)?)?
    };
    let mut blueprint = decoder::mixture(config, root, shape, &qwen3_moe::mixture(config)?)?;
    let clamp = config.find("clip_qkv")?;
    let options = format::Attention { norms_span_heads: true, clamp, ..Default::default() };
    for (layer, scope) in decoder::layers(&mut blueprint, root) {
        let norms = decoder::HEAD_NORMS.into_iter().zip(options.norm_widths(&shape));
        layer.head_norms = norms.map(|(role, width)| scope.weights(role, &[width])).collect();
        layer.mixer = Mixer::Attention(Attention { options, ..Attention::default() });
    }
    Ok(blueprint)
}
