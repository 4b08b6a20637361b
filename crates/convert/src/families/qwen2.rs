//! Qwen2: Llama with biases on query, key and value.

use crate::Result;
use crate::blueprint::Blueprint;
use crate::mapping::{Family, GgufSpelling, Scope, UnknownTensors, decoder, windows};
use crate::settings::Settings;

pub(super) const FAMILY: Family = Family {
    gguf: Some(GgufSpelling::new("qwen2")),
    unknown_tensors: UnknownTensors::Notify,
    ..Family::new("qwen2", "Qwen2", blueprint)
};

fn blueprint(config: &Settings, root: &Scope) -> Result<Blueprint> {
    let shape = decoder::architecture(config, decoder::activation(config)?)?;
    let mut blueprint = decoder::dense(config, root, shape)?;
    for (layer, scope) in decoder::layers(&mut blueprint, root) {
        layer.input = decoder::qkv(&scope, shape.hidden, shape.attention_heads(), true);
    }
    set_late_windows(&mut blueprint, config)?;
    Ok(blueprint)
}

/// Qwen's configs have a `sliding_window` even when they do not use it.
pub(super) fn window(config: &Settings) -> Result<Option<usize>> {
    match config.or("use_sliding_window", false)? {
        true => windows::stated_or_default(config),
        false => Ok(None),
    }
}

/// The first layers see everything, unless `layer_types` says which layers do.
pub(super) fn set_late_windows(blueprint: &mut Blueprint, config: &Settings) -> Result<()> {
    let (window, full) = (window(config)?, config.or("max_window_layers", 28)?);
    windows::set_by_layer_type(blueprint, config, window, full)
}
