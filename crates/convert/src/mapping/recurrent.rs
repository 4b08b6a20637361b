//! What the families with a scan spell alike.

use engine::format;
use serde_json::{Value, json};

use super::gguf_keys::Keys;
use super::{Role, Scope};
use crate::Result;
use crate::blueprint::{Convolution, Scan, ScanShape};
use crate::settings::Settings;
use crate::view::{Values, View};

/// A family's config keys for the heads of its scan.
pub(crate) struct ScanKeys {
    pub heads: &'static str,
    pub key_heads: &'static str,
    pub key_dim: &'static str,
    pub value_dim: &'static str,
}

impl ScanKeys {
    /// The shape, in which neighbouring value heads share a key head.
    pub fn shape(&self, config: &Settings) -> Result<ScanShape> {
        let heads = config.size(self.heads, 1..=format::Scan::MAX_HEADS)?;
        Ok(ScanShape {
            heads,
            key_heads: config.size(self.key_heads, 1..=heads)?,
            key_dim: config.size(self.key_dim, 1..=format::Scan::MAX_DIM)?,
            value_dim: config.size(self.value_dim, 1..=format::Scan::MAX_DIM)?,
            alternates: false,
        })
    }

    /// The config keys, from a GGUF file's.
    pub fn gguf_keys(&self, keys: &Keys) -> Result<Value> {
        let (heads, values) =
            (keys.integer("ssm.time_step_rank")?, keys.integer("ssm.inner_size")?);
        Ok(json!({
            self.heads: heads,
            self.key_heads: keys.integer("ssm.group_count")?,
            self.key_dim: keys.integer("ssm.state_size")?,
            self.value_dim: values.zip(heads).and_then(|(values, heads)| values.checked_div(heads)),
        }))
    }
}

/// The number of a convolution's taps, under this `key`.
pub(crate) fn taps(config: &Settings, key: &str) -> Result<usize> {
    config.size(key, 2..=format::Convolution::MAX_TAPS)
}

/// The scan whose tensors are in `mixer`, with the gains of its `norm`.
pub(crate) fn scan(
    mixer: &Scope,
    shape: ScanShape,
    taps: usize,
    biased: bool,
    norm: View,
) -> Box<Scan> {
    let convolution =
        mixer.module(Role::new("conv1d", "ssm_conv1d"), &[shape.channels(), taps], biased);
    // llama.cpp's converter has already turned the logarithms into rates.
    let values = if mixer.is_gguf() { Values::AsStored } else { Values::NegatedExp };
    Box::new(Scan {
        shape,
        convolution: Convolution(convolution),
        step_biases: mixer.tensor(Role::new("dt_bias", "ssm_dt.bias"), &[shape.heads]),
        decay_rates: mixer.tensor(Role::new("A_log", "ssm_a"), &[shape.heads]).with_values(values),
        norm,
    })
}
