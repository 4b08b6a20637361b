//! Neuron-aware shaders, and the GPU that runs them.
//!
//! A [`Layout`] says where weights lie in the GPU's buffers, which hold them as the file does. A
//! [`Program`] is the work for a few tokens, and a [`Device`] runs it while the caller does
//! something else. Every output is summed in a fixed order, whatever else is in its batch.

#![forbid(unsafe_code)]

#[cfg_attr(not(feature = "wgpu"), path = "absent.rs")]
mod device;
mod layout;
mod probe;
#[cfg_attr(not(feature = "wgpu"), expect(dead_code, reason = "nothing runs a program"))]
mod program;

pub use device::{Adapter, Device};
pub use layout::{Form, Function, Gate, Layout, Matrix, Place, Shape, Slab};
pub use probe::Profile;
pub use program::{Program, Room, Visit};

/// What an adapter is, in the order of preference.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize,
)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// It has memory of its own.
    Discrete,
    /// It shares the RAM.
    Integrated,
    /// The CPU stands in for a GPU.
    Software,
}

/// The GPU's result.
pub type Result<T> = std::result::Result<T, Error>;

/// What can go wrong, each with its cause and the way out.
#[derive(Clone, Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error(
        "this build of powerinfer2 has no GPU support; leave `gpu_memory` out, or build it with \
         the cargo feature `gpu`"
    )]
    NotBuilt,

    #[error(
        "`gpu_memory` needs a GPU, but no usable Vulkan or Metal adapter was found; install the \
         GPU's driver and the Vulkan loader, or leave `gpu_memory` out"
    )]
    NoAdapter,

    #[error("`POWERINFER2_GPU` is {wanted:?}, but the adapters are {}; give a part of one's name", .found.join(", "))]
    NoSuchAdapter { wanted: String, found: Vec<String> },

    #[error(
        "the model needs a buffer of {bytes} bytes, but the GPU allows {limit}; leave \
         `gpu_memory` out"
    )]
    TooLarge { bytes: usize, limit: usize },

    #[error(
        "the GPU could not be opened ({0}); close what else uses it, or leave `gpu_memory` out"
    )]
    Refused(String),

    #[error("the GPU is out of memory; lower `gpu_memory`, or close what else uses it")]
    OutOfMemory,

    #[error("the GPU was lost ({0}); load the model again, if need be without `gpu_memory`")]
    Lost(String),
}
