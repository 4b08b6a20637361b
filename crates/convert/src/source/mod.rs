//! A checkpoint's tensors as its files store them, whichever format those files have.
//!
//! A [`Source`] knows nothing of models. A family says which tensor plays which role, and
//! [`Checkpoint`](crate::checkpoint::Checkpoint) reads a role's raw blocks or its floats.

mod encoding;
pub(crate) mod gguf;
pub(crate) mod mxfp4;
mod quantized;
pub(crate) mod safetensors;
mod shards;

pub use self::encoding::{BlockSize, SourceEncoding};
pub use self::quantized::Quantized;
pub(crate) use self::shards::{Shard, Shards};
use crate::{Error, Origin, Result};

/// Where a file keeps a tensor, and how.
#[derive(Clone)]
pub(crate) struct StoredTensor {
    pub shard: String,
    /// Where the tensor's first block is in the shard.
    pub offset: u64,
    /// The outermost dimension first. The last dimension is a whole number of blocks.
    pub shape: Vec<usize>,
    pub encoding: SourceEncoding,
}

/// Where the scales of an [`mxfp4`] tensor start.
pub(crate) struct ScalesPlace {
    pub shard: std::sync::Arc<Shard>,
    pub offset: u64,
}

/// A folder of safetensors, or a GGUF file. Tensors go by the names that the files give them.
pub(crate) trait Source: Sync {
    /// The files that hold the tensors.
    fn shards(&self) -> &Shards<'_>;

    /// The names of all the tensors, sorted. This fetches no shard.
    fn names(&self) -> Box<dyn Iterator<Item = &str> + '_>;

    /// `None` if there is no such tensor. This fetches no shard.
    fn shard_of(&self, tensor: &str) -> Option<&str>;

    /// Fails if the tensor is missing, or its encoding cannot be read. This may fetch its shard.
    fn describe(&self, tensor: &str) -> Result<StoredTensor>;

    /// A tensor's encoding, unless it is missing or in floats. This fetches no shard.
    fn quantized_encoding(&self, _tensor: &str) -> Option<&SourceEncoding> {
        None
    }

    /// Where a shard has the scales of a tensor whose blocks lack them. This may fetch that shard.
    fn scales(&self, _tensor: &str) -> Result<Option<ScalesPlace>> {
        Ok(None)
    }

    fn has(&self, tensor: &str) -> bool {
        self.shard_of(tensor).is_some()
    }

    fn origin(&self) -> &Origin<'_> {
        &self.shards().origin
    }

    /// The error for a tensor that is missing.
    fn lacks(&self, tensor: &str) -> Error {
        Error::checkpoint(self.origin().path, format_args!("lacks the tensor {tensor}"))
    }
}
