//! Granite MoE: Mixtral with stacked experts, and with Granite's four scales.

use super::{granite, mixtral};
use crate::Result;
use crate::blueprint::Blueprint;
use crate::mapping::ffn::{ExpertNames, MixtureNames};
use crate::mapping::{Family, GgufSpelling, Scope, UnknownTensors};
use crate::settings::Settings;

pub(super) const FAMILY: Family = Family {
    gguf: Some(GgufSpelling { own_keys: granite::own_keys, ..GgufSpelling::new("granitemoe") }),
    unknown_tensors: UnknownTensors::Notify,
    ..Family::new("granitemoe", "GraniteMoe", blueprint)
};

const NAMES: MixtureNames = MixtureNames {
    block: "block_sparse_moe",
    router: "router.layer",
    experts: ExpertNames::Stacked { gate_up: "input_linear.weight", down: "output_linear.weight" },
};

fn blueprint(config: &Settings, root: &Scope) -> Result<Blueprint> {
    mixtral::mixture(config, root, granite::architecture(config)?, NAMES)
}
