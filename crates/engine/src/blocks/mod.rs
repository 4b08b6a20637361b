//! The kinds of block that a model is made of. Each has its weights, its scratch and its part of
//! the forward pass in one place.

mod assembly;
mod embedding;
mod ffn;
mod head;
mod layer;
mod layer_embeddings;
mod mixer;

pub(crate) use self::assembly::Assembly;
pub(crate) use self::embedding::{Embedding, PanelReader};
pub use self::ffn::NeuronBiases;
pub(crate) use self::ffn::{FedExpert, FfnScratch, FfnSizes};
pub(crate) use self::head::{Head, LogitSink};
pub(crate) use self::layer::{Layer, Workspace};
pub(crate) use self::layer_embeddings::LayerEmbeddings;
pub(crate) use self::mixer::{MixerScratch, MixerSizes};
