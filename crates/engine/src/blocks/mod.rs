//! The kinds of block that a model is made of. Each has its weights, its scratch and its part of
//! the forward pass in one place.

mod attention;
mod embedding;
mod ffn;
mod head;
mod layer;

pub(crate) use self::attention::AttentionScratch;
pub(crate) use self::embedding::{Embedding, PanelReader};
pub(crate) use self::ffn::{FedExpert, FfnScratch, FfnSizes};
pub(crate) use self::head::{Head, LogitSink};
pub(crate) use self::layer::{Layer, Workspace};
