//! The parts that [families](crate::families) are made of.

pub(crate) mod decoder;
mod family;
pub(crate) mod ffn;
pub(crate) mod gguf_keys;
pub(crate) mod recurrent;
mod roles;
pub(crate) mod rope;
pub(crate) mod routing;
pub(crate) mod windows;

pub(crate) use self::family::{Family, GgufSpelling, UnknownTensors, require};
pub(crate) use self::roles::{Role, Scope};
