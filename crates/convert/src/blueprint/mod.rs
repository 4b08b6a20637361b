//! What a family's mapping produces: the architecture, and where the checkpoint keeps each part.
//!
//! A block is described in one file, which lists its tensors and writes them. An optional tensor
//! has a default there, so only the families that have it need to name it.

mod ffn;
mod layer;
mod layer_embeddings;
mod mixer;
mod model;

pub(crate) use self::ffn::{Expert, Ffn, Router, Shared, ShippedPredictor};
pub(crate) use self::layer::{Layer, LayerEncodings, LayerScalings};
pub(crate) use self::layer_embeddings::{EmbeddingGate, LayerEmbeddings};
pub(crate) use self::mixer::{
    Attention, Convolution, Latent, LongRope, Mixer, Rope, Scan, ScanShape,
};
pub(crate) use self::model::{Blueprint, OuterEncodings, Tables};
