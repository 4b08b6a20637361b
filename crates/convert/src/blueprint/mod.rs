//! What a family's mapping produces: the architecture, and where the checkpoint keeps each part.
//!
//! A block is described in one file, which lists its tensors and writes them. An optional tensor
//! has a default there, so only the families that have it need to name it.

mod ffn;
mod layer;
mod model;

pub(crate) use self::ffn::{Expert, Ffn, Router, ShippedPredictor};
pub(crate) use self::layer::{Layer, LayerEncodings, LayerScalings};
pub(crate) use self::model::{Blueprint, OuterEncodings};
