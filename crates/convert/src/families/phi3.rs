//! Phi-3 and Phi-4-mini: Llama with fused matrices, and with LongRoPE on a part of each head.

use serde_json::json;

use crate::Result;
use crate::blueprint::{Attention, Blueprint, Mixer};
use crate::mapping::ffn::{self, FfnSize};
use crate::mapping::{Family, GgufSpelling, Scope, decoder, rope, windows};
use crate::settings::Settings;

pub(super) const FAMILY: Family = Family {
    gguf: Some(GgufSpelling { rotates_part: true, ..GgufSpelling::new("phi3") }),
    ..Family::new("phi3", "Phi3", blueprint)
};

fn blueprint(config: &Settings, root: &Scope) -> Result<Blueprint> {
    let config =
        &config.with_defaults(json!({"rms_norm_eps": 1e-5, "max_position_embeddings": 4096}));
    let shape = decoder::architecture(config, decoder::activation(config)?)?;
    let neurons = config.get("intermediate_size")?;
    let ffn = |_, layer: &Scope| ffn::gated(layer, shape.hidden, neurons);
    let mut blueprint = decoder::without_rope(config, root, shape, FfnSize::dense(neurons), ffn)?;
    windows::set_everywhere(&mut blueprint, windows::stated(config)?);

    let mut parameters = rope::parameters(config);
    // Early configs have two other names for LongRoPE, and list its factors all the same.
    if parameters.mentions("long_factor") {
        parameters.extend(json!({"rope_type": "longrope"}));
    }
    let rope = rope::partial(config, &parameters, &mut blueprint.architecture)?;
    for layer in &mut blueprint.layers {
        layer.mixer =
            Mixer::Attention(Attention { rope: Some(rope.clone()), ..Attention::default() });
    }
    Ok(blueprint)
}
