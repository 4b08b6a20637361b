//! The ways in which a checkpoint can store weights: as floats, or in GGUF's quantized blocks.

use std::fmt;
use std::sync::Arc;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::quantized::Quantized;
use crate::{Error, Host, HostEncoding, Result};

/// The encoding of a tensor in a checkpoint.
#[derive(Clone)]
pub enum SourceEncoding {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// The upper half of an F32.
    BF16,
    /// A type whose values an import keeps.
    Quantized(Arc<Quantized>),
    /// Any other type that the [`Host`] can dequantize.
    Hosted(HostEncoding),
}

/// The smallest run of weights that can be decoded alone. A float is a block of one weight.
#[derive(Clone, Copy)]
pub struct BlockSize {
    /// The weights in the block.
    pub weights: usize,
    /// The bytes that the block takes.
    pub bytes: usize,
}

impl BlockSize {
    /// The size of so many weights, which must be whole blocks.
    pub fn bytes_of(self, weights: usize) -> usize {
        weights / self.weights * self.bytes
    }

    /// Whether a weight takes fewer than `bits`, its share of the scales included.
    pub(crate) fn is_under(self, bits: usize) -> bool {
        8 * self.bytes < bits * self.weights
    }
}

impl SourceEncoding {
    /// From a GGUF file's number for a type. `None` for a type that is left to the host.
    /// `codebook` is called only for a type that has one, with that type's name.
    pub fn from_gguf(
        gguf_type: u32,
        codebook: impl FnOnce(&str) -> Result<Vec<i8>>,
    ) -> Result<Option<Self>> {
        Ok(match gguf_type {
            0 => Some(Self::F32),
            1 => Some(Self::F16),
            30 => Some(Self::BF16),
            _ => Quantized::new(gguf_type, codebook)?.map(|own| Self::Quantized(Arc::new(own))),
        })
    }

    /// GGUF's name for the type.
    pub fn name(&self) -> &str {
        match self {
            Self::F32 => "F32",
            Self::F16 => "F16",
            Self::BF16 => "BF16",
            Self::Quantized(quantized) => quantized.name(),
            Self::Hosted(hosted) => &hosted.name,
        }
    }

    /// The size of one block.
    pub fn block(&self) -> BlockSize {
        let (weights, bytes) = match self {
            Self::F32 => (1, 4),
            Self::F16 | Self::BF16 => (1, 2),
            Self::Quantized(quantized) => (quantized.block_weights(), quantized.block_bytes()),
            Self::Hosted(hosted) => (hosted.block_weights, hosted.block_bytes),
        };
        BlockSize { weights, bytes }
    }

    pub(crate) fn is_float(&self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16)
    }

    /// The `.pi2` encoding that holds the blocks as they are, if there is one.
    pub(crate) fn exact_encoding(&self) -> Option<kernels::Encoding> {
        if let Self::Quantized(quantized) = self { Some(quantized.encoding()) } else { None }
    }

    /// Widens the whole blocks `raw`, which are aligned to 4 bytes, into as many `values`.
    pub fn dequantize(
        &self,
        raw: &[u8],
        values: &mut [f32],
        host: Option<&dyn Host>,
    ) -> Result<()> {
        match self {
            Self::F32 => values.copy_from_slice(bytemuck::cast_slice(raw)),
            Self::F16 => bytemuck::cast_slice::<_, f16>(raw).convert_to_f32_slice(values),
            Self::BF16 => bytemuck::cast_slice::<_, bf16>(raw).convert_to_f32_slice(values),
            Self::Quantized(quantized) => quantized.dequantize(raw, values),
            Self::Hosted(hosted) => {
                let unreadable = || Error::Unsupported(format!("it has weights in {self}"));
                host.ok_or_else(unreadable)?.dequantize(hosted.gguf_type, raw, values)?;
            }
        }
        Ok(())
    }
}

impl fmt::Display for SourceEncoding {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.name())
    }
}
