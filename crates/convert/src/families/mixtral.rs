//! Mixtral: Mistral with a mixture of experts.

use engine::format::{ActivationFunction, Architecture, Mixing};

use crate::Result;
use crate::blueprint::Blueprint;
use crate::mapping::ffn::{ExpertNames, FfnSize, Mixture, MixtureNames};
use crate::mapping::{Family, GgufSpelling, Scope, UnknownTensors, decoder, windows};
use crate::settings::Settings;

pub(super) const FAMILY: Family = Family {
    gguf: Some(GgufSpelling { marker: Some("num_local_experts"), ..GgufSpelling::new("llama") }),
    unknown_tensors: UnknownTensors::Notify,
    ..Family::new("mixtral", "Mixtral", blueprint)
};

const NAMES: MixtureNames = MixtureNames {
    block: "block_sparse_moe",
    router: "gate",
    experts: ExpertNames::Separate { gate: "w1", up: "w3", down: "w2" },
};

fn blueprint(config: &Settings, root: &Scope) -> Result<Blueprint> {
    with_activation(config, root, decoder::activation(config)?)
}

pub(super) fn with_activation(
    config: &Settings,
    root: &Scope,
    activation: ActivationFunction,
) -> Result<Blueprint> {
    let config = &config.with_default("rms_norm_eps", 1e-5).with_default("rope_theta", 1e6);
    let mut blueprint = mixture(config, root, decoder::architecture(config, activation)?, NAMES)?;
    windows::set_everywhere(&mut blueprint, windows::stated(config)?);
    Ok(blueprint)
}

/// A decoder whose experts are described by Mixtral's config keys.
pub(super) fn mixture(
    config: &Settings,
    root: &Scope,
    shape: Architecture,
    names: MixtureNames,
) -> Result<Blueprint> {
    let shape = Architecture { active_experts: config.or("num_experts_per_tok", 2)?, ..shape };
    let size = FfnSize {
        experts: config.or("num_local_experts", 8)?,
        neurons: config.get("intermediate_size")?,
    };
    let mixture = Mixture { names, size, early: false, mixing: Mixing::Softmax };
    let mut blueprint = decoder::mixture(config, root, shape, &mixture)?;
    decoder::interleave_gguf_heads(&mut blueprint, root);
    Ok(blueprint)
}
