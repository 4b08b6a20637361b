//! Llama. ReluLLaMA and ProSparse differ from it only in their activation.

use crate::Result;
use crate::blueprint::Blueprint;
use crate::mapping::{Family, GgufSpelling, Scope, UnknownTensors, decoder};
use crate::settings::Settings;

pub(super) const FAMILY: Family = Family {
    gguf: Some(GgufSpelling::new("llama")),
    unknown_tensors: UnknownTensors::Notify,
    ..Family::new("llama", "Llama", blueprint)
};

/// ProSparse's own `model_type`. Its GGUF files say `llama`.
pub(super) const SPARSE_FAMILY: Family =
    Family { name: "sparsellama", class: "SparseLlama", gguf: None, ..FAMILY };

pub(super) fn blueprint(config: &Settings, root: &Scope) -> Result<Blueprint> {
    let shape = decoder::architecture(config, decoder::activation(config)?)?;
    let mut blueprint = decoder::dense(config, root, shape)?;
    decoder::interleave_gguf_heads(&mut blueprint, root);
    Ok(blueprint)
}
