//! SmolLM3: Llama with no rope in every fourth layer.

use serde_json::{Value, json};

use crate::Result;
use crate::blueprint::Blueprint;
use crate::mapping::gguf_keys::{self, Keys};
use crate::mapping::{Family, GgufSpelling, Scope, decoder, require};
use crate::settings::Settings;
use crate::source::gguf::Gguf;

pub(super) const FAMILY: Family = Family {
    gguf: Some(GgufSpelling { own_keys, ..GgufSpelling::new("smollm3") }),
    ..Family::new("smollm3", "SmolLM3", blueprint)
};

fn own_keys(gguf: &Gguf, config: &Settings) -> Result<Value> {
    let layers = gguf_keys::layer_indices(config)?.len();
    Ok(json!({"no_rope_layers": Keys::of(gguf)?.by_layer("attention.rope_pattern", layers)?}))
}

fn blueprint(config: &Settings, root: &Scope) -> Result<Blueprint> {
    require(config, &[("use_sliding_window", false)])?;
    let config = &config.with_defaults(json!({"tie_word_embeddings": true, "rope_theta": 2e6}));
    let shape = decoder::architecture(config, decoder::activation(config)?)?;
    let mut blueprint = decoder::dense(config, root, shape)?;
    decoder::interleave_gguf_heads(&mut blueprint, root);

    let period = config.or("no_rope_layer_interval", 4)?;
    let usual = (1..=blueprint.layers.len()).map(|count| u8::from(!count.is_multiple_of(period)));
    // Despite its name, the list has 1 for each layer with rope.
    let flags = config.list("no_rope_layers", usual.collect())?;
    blueprint.layers.iter_mut().zip(flags).for_each(|(layer, flag)| layer.rope = flag != 0);
    Ok(blueprint)
}
