//! TurboSparse-Mixtral. Its config says `relu`, and means it for up as well as for the gate.

use engine::format::ActivationFunction;

use super::mixtral;
use crate::Result;
use crate::blueprint::Blueprint;
use crate::mapping::{Family, Scope, UnknownTensors};
use crate::settings::Settings;

pub(super) const FAMILY: Family = Family {
    unknown_tensors: UnknownTensors::Notify,
    ..Family::new("turbosparsemixtral", "TurboSparseMixtral", blueprint)
};

fn blueprint(config: &Settings, root: &Scope) -> Result<Blueprint> {
    mixtral::with_activation(config, root, ActivationFunction::Drelu)
}
