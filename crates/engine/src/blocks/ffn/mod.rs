//! The feed-forward block: a dense FFN or a mixture of experts (MoE), whose clusters may be on flash.
//!
//! It is polymorphic. `decode` computes each cluster whole, in whatever order they arrive, and
//! `prefill` sweeps waves of clusters with GEMM. Both add the clusters' outputs in the stored order,
//! so a row's result does not depend on the batch, the threads or the budget. `hybrid` runs the
//! GPU's share meanwhile. `fed` runs `prefill`'s steps on clusters that calibration hands over.

mod decode;
mod fed;
mod hybrid;
mod neurons;
mod predictor;
mod prefill;
mod router;
mod routing;
mod scratch;
mod stages;
mod weights;

pub(crate) use self::fed::FedExpert;
pub(crate) use self::scratch::{FfnScratch, FfnSizes};
pub(super) use self::stages::{add_clusters, finish, read_input, route_early};
pub(super) use self::weights::Ffn;
pub use self::weights::NeuronBiases;
