//! The GPU: a third tier, above memory and flash.
//!
//! An [`Offload`] is the planner's choice of what goes there, a [`Split`] says where in its
//! buffers each piece lies, and a [`Gpu`] holds the weights. They never move after loading.

mod choice;
mod resident;
mod split;

pub use choice::Offload;
pub(crate) use choice::ranking;
pub(crate) use resident::Gpu;
pub(crate) use split::{
    GpuPredictor, LayerOnGpu, NeuronTable, PROGRAM_TOKENS, Split, cluster_shape, predictor_shape,
};
