//! MXFP4 in safetensors, as gpt-oss is published: a tensor of codes, and another of their scales.

use std::sync::LazyLock;

use super::{BlockSize, SourceEncoding};
use crate::settings::Settings;

/// A block's part of the tensor of codes. Each byte has two neighbours, the first in its low bits.
pub(crate) const CODES: BlockSize = BlockSize { weights: 32, bytes: 16 };
/// A block's part of the tensor of scales.
pub(crate) const SCALES: BlockSize = BlockSize { weights: 32, bytes: 1 };

static ENCODING: LazyLock<SourceEncoding> = LazyLock::new(|| {
    const GGUF_TYPE: u32 = 39;
    let known = SourceEncoding::from_gguf(GGUF_TYPE, |_| Ok(Vec::new()));
    known.ok().flatten().expect("MXFP4 has a decoder")
});

/// Whether a folder's config says that it has tensors in MXFP4.
pub(crate) fn is_declared(config: &Settings) -> bool {
    let method = config.section("quantization_config").find::<String>("quant_method");
    method.is_ok_and(|method| method.as_deref() == Some("mxfp4"))
}

/// The name of the tensor of scales, if `tensor` is one of codes.
pub(crate) fn scales_of(tensor: &str) -> Option<String> {
    tensor.strip_suffix("_blocks").map(|stem| format!("{stem}_scales"))
}

/// The encoding of [joined](join) blocks, if `tensor` is one of codes.
pub(crate) fn encoding_of(tensor: &str) -> Option<&'static SourceEncoding> {
    tensor.ends_with("_blocks").then(|| &*ENCODING)
}

/// Fills `blocks` in GGUF's form: a scale, and then bytes that each have codes 16 apart.
pub(crate) fn join(codes: &[u8], scales: &[u8], blocks: &mut [u8]) {
    let parts = codes.as_chunks::<16>().0.iter().zip(scales);
    for ([scale, packed @ ..], (codes, &stored)) in
        blocks.as_chunks_mut::<17>().0.iter_mut().zip(parts)
    {
        *scale = stored;
        let (front, back) = codes.split_at(8);
        for (pair, (front, back)) in packed.as_chunks_mut().0.iter_mut().zip(front.iter().zip(back))
        {
            *pair = [front & 15 | back << 4, front >> 4 | back & 240];
        }
    }
}
