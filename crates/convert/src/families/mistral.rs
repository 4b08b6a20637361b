//! Mistral: Llama with a sliding window.

use super::llama;
use crate::Result;
use crate::blueprint::Blueprint;
use crate::mapping::{Family, GgufSpelling, Scope, UnknownTensors, windows};
use crate::settings::Settings;

pub(super) const FAMILY: Family = Family {
    gguf: Some(GgufSpelling { marker: Some("sliding_window"), ..GgufSpelling::new("llama") }),
    unknown_tensors: UnknownTensors::Notify,
    ..Family::new("mistral", "Mistral", blueprint)
};

fn blueprint(config: &Settings, root: &Scope) -> Result<Blueprint> {
    let mut blueprint = llama::blueprint(config, root)?;
    windows::set_by_layer_type(&mut blueprint, config, windows::stated_or_default(config)?, 0)?;
    Ok(blueprint)
}
