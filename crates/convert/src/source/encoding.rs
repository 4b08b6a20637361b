//! The ways in which a checkpoint can store weights: as floats, or in GGUF's quantized blocks.

use std::fmt;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::dequantize as block;
use crate::{Error, Host, HostEncoding, Result};

/// The encoding of a tensor in a checkpoint. The variants have GGUF's names.
#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(missing_docs, non_camel_case_types, reason = "GGUF defines and names them")]
pub enum SourceEncoding {
    F32,
    F16,
    BF16,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q2_K,
    Q3_K,
    Q4_K,
    Q5_K,
    Q6_K,
    IQ4_NL,
    IQ4_XS,
    MXFP4,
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
}

impl SourceEncoding {
    /// From a GGUF file's number for a type. `None` for a type that is left to the host.
    pub fn from_gguf(gguf_type: u32) -> Option<Self> {
        Some(match gguf_type {
            0 => Self::F32,
            1 => Self::F16,
            2 => Self::Q4_0,
            3 => Self::Q4_1,
            6 => Self::Q5_0,
            7 => Self::Q5_1,
            8 => Self::Q8_0,
            10 => Self::Q2_K,
            11 => Self::Q3_K,
            12 => Self::Q4_K,
            13 => Self::Q5_K,
            14 => Self::Q6_K,
            20 => Self::IQ4_NL,
            23 => Self::IQ4_XS,
            30 => Self::BF16,
            39 => Self::MXFP4,
            _ => return None,
        })
    }

    /// The size of one block.
    pub fn block(&self) -> BlockSize {
        let (weights, bytes) = match self {
            Self::F32 => (1, 4),
            Self::F16 | Self::BF16 => (1, 2),
            Self::Q4_0 | Self::IQ4_NL => (32, 18),
            Self::Q4_1 => (32, 20),
            Self::Q5_0 => (32, 22),
            Self::Q5_1 => (32, 24),
            Self::Q8_0 => (32, 34),
            Self::Q2_K => (256, 84),
            Self::Q3_K => (256, 110),
            Self::Q4_K => (256, 144),
            Self::Q5_K => (256, 176),
            Self::Q6_K => (256, 210),
            Self::IQ4_XS => (256, 136),
            Self::MXFP4 => (32, 17),
            Self::Hosted(hosted) => (hosted.block_weights, hosted.block_bytes),
        };
        BlockSize { weights, bytes }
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
            Self::Q4_0 => each_block(raw, values, block::q4_0),
            Self::Q4_1 => each_block(raw, values, block::q4_1),
            Self::Q5_0 => each_block(raw, values, block::q5_0),
            Self::Q5_1 => each_block(raw, values, block::q5_1),
            Self::Q8_0 => each_block(raw, values, block::q8_0),
            Self::Q2_K => each_block(raw, values, block::q2_k),
            Self::Q3_K => each_block(raw, values, block::q3_k),
            Self::Q4_K => each_block(raw, values, block::q4_k),
            Self::Q5_K => each_block(raw, values, block::q5_k),
            Self::Q6_K => each_block(raw, values, block::q6_k),
            Self::IQ4_NL => each_block(raw, values, block::iq4_nl),
            Self::IQ4_XS => each_block(raw, values, block::iq4_xs),
            Self::MXFP4 => each_block(raw, values, block::mxfp4),
            Self::Hosted(hosted) => {
                let unreadable = || Error::Unsupported(format!("it has weights in {self}"));
                host.ok_or_else(unreadable)?.dequantize(hosted.gguf_type, raw, values)?;
            }
        }
        Ok(())
    }
}

fn each_block<const BYTES: usize, const WEIGHTS: usize>(
    raw: &[u8],
    values: &mut [f32],
    decode: impl Fn(&[u8; BYTES], &mut [f32; WEIGHTS]),
) {
    for (block, values) in raw.as_chunks().0.iter().zip(values.as_chunks_mut().0) {
        decode(block, values);
    }
}

impl fmt::Display for SourceEncoding {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Hosted(hosted) => formatter.write_str(&hosted.name),
            own => write!(formatter, "{own:?}"),
        }
    }
}
