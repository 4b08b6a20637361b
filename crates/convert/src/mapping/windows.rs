//! Sliding windows: how far back the attention of each layer sees.

use std::num::NonZero;

use serde::Deserialize;

use crate::Result;
use crate::blueprint::Blueprint;
use crate::settings::Settings;

/// The window that transformers gives a config which has no `sliding_window`, not even `null`.
const DEFAULT_WINDOW: usize = 4096;

#[derive(Clone, Copy, Deserialize, PartialEq)]
pub(crate) enum LayerType {
    #[serde(rename = "full_attention")]
    Full,
    #[serde(rename = "sliding_attention")]
    Sliding,
}

/// The config's `sliding_window`.
pub(crate) fn stated(config: &Settings) -> Result<Option<usize>> {
    Ok(config.find("sliding_window")?.map(NonZero::get))
}

/// The config's `sliding_window`, for a family whose config class has a window by default.
pub(crate) fn stated_or_default(config: &Settings) -> Result<Option<usize>> {
    Ok(stated(config)?.or((!config.mentions("sliding_window")).then_some(DEFAULT_WINDOW)))
}

pub(crate) fn set_everywhere(blueprint: &mut Blueprint, window: Option<usize>) {
    blueprint.layers.iter_mut().for_each(|layer| layer.window = window);
}

/// Gives `window` to the layers that `layer_types` names, or else to all but the first `full`.
pub(crate) fn set_by_layer_type(
    blueprint: &mut Blueprint,
    config: &Settings,
    window: Option<usize>,
    full: usize,
) -> Result<()> {
    let usual = |index| if index < full { LayerType::Full } else { LayerType::Sliding };
    let types = config.list("layer_types", (0..blueprint.layers.len()).map(usual).collect())?;
    for (layer, layer_type) in blueprint.layers.iter_mut().zip(types) {
        layer.window = window.filter(|_| layer_type == LayerType::Sliding);
    }
    Ok(())
}

/// The config's `layer_types`, or else a full layer at the end of every `period` layers.
pub(crate) fn layer_types(
    config: &Settings,
    layers: usize,
    period: usize,
) -> Result<Vec<LayerType>> {
    let usual = |index: usize| {
        if (index + 1).is_multiple_of(period) { LayerType::Full } else { LayerType::Sliding }
    };
    config.list("layer_types", (0..layers).map(usual).collect())
}

/// `layer_types` from a GGUF file's flags for the layers that have a window.
pub(crate) fn layer_type_names(is_windowed: &[i64]) -> Vec<&'static str> {
    is_windowed
        .iter()
        .map(|&flag| if flag == 0 { "full_attention" } else { "sliding_attention" })
        .collect()
}
