//! Sliding windows: how far back the attention of each layer sees.

use std::num::NonZero;

use serde::Deserialize;

use crate::Result;
use crate::blueprint::Blueprint;
use crate::settings::Settings;

/// The window that transformers gives a config which has no `sliding_window`, not even `null`.
const DEFAULT_WINDOW: usize = 4096;

#[derive(Clone, Deserialize, PartialEq)]
enum LayerType {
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
