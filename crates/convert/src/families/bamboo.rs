//! Bamboo and TurboSparse-Mistral. Their configs say `relu`, and mean it for up as well as for the
//! gate.

use engine::format::ActivationFunction;

use crate::Result;
use crate::blueprint::Blueprint;
use crate::mapping::{Family, GgufSpelling, Scope, UnknownTensors, decoder, windows};
use crate::settings::Settings;

pub(super) const FAMILY: Family = Family {
    gguf: Some(GgufSpelling::new("bamboo")),
    unknown_tensors: UnknownTensors::Notify,
    ..Family::new("bamboo", "Bamboo", blueprint)
};

fn blueprint(config: &Settings, root: &Scope) -> Result<Blueprint> {
    let shape = decoder::architecture(config, ActivationFunction::Drelu)?;
    let mut blueprint = decoder::dense(config, root, shape)?;
    decoder::interleave_gguf_heads(&mut blueprint, root);
    windows::set_everywhere(&mut blueprint, windows::stated(config)?);
    Ok(blueprint)
}
