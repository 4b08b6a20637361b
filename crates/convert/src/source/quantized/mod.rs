//! GGUF's quantized types, as far as a `.pi2` layout holds their values exactly.
//!
//! Each type has one decoder, which unpacks a block into codes and integer factors. An import
//! stores these as they are, and everything that needs floats multiplies them out.

mod codebooks;
mod fields;
mod scalar;
mod types;

use half::f16;
use kernels::{BLOCK, Encoding, RowBlock, SUPERBLOCK};

use self::types::{BlockType, TYPES};
use crate::{Error, Result};

/// A quantized type, ready to decode.
pub struct Quantized {
    kind: &'static BlockType,
    encoding: Encoding,
    /// The level of each code.
    levels: [f32; 256],
    /// The magnitude of the largest level.
    reach: f32,
    /// Empty unless the type has a codebook.
    codebook: Vec<u64>,
}

/// The error for a block whose scale or minimum is NaN, or too large for any real weight.
pub(crate) struct WildScale;

impl Quantized {
    /// From a GGUF file's number for a type. `None` if the type has no decoder here. `grid` is
    /// called only for a type with a codebook, and gives the values of its entries in order.
    pub(super) fn new(
        gguf_type: u32,
        grid: impl FnOnce(&str) -> Result<Vec<i8>>,
    ) -> Result<Option<Self>> {
        let Some(kind) = TYPES.iter().find(|kind| kind.number == gguf_type) else {
            return Ok(None);
        };
        let codebook = match &kind.codebook {
            Some(shape) => shape.entries(&grid(kind.name)?).ok_or_else(|| {
                let name = kind.name;
                Error::Unsupported(format!(
                    "the gguf package has an unexpected codebook for {name}; reinstall that package"
                ))
            })?,
            None => Vec::new(),
        };
        let encoding = kind.layout.encoding();
        let levels: [f32; 256] = std::array::from_fn(|code| f32::from(encoding.level(code as u8)));
        let reach =
            levels[..1 << encoding.bits()].iter().fold(0.0, |most, level| level.abs().max(most));
        Ok(Some(Self { kind, encoding, levels, reach, codebook }))
    }

    /// GGUF's name for the type, such as `Q4_K`.
    pub fn name(&self) -> &'static str {
        self.kind.name
    }

    /// The weights in one of the type's blocks.
    pub fn block_weights(&self) -> usize {
        self.kind.weights
    }

    /// The size of one of the type's blocks.
    pub fn block_bytes(&self) -> usize {
        self.kind.bytes
    }

    /// The narrowest `.pi2` encoding that holds the type's values.
    pub fn encoding(&self) -> Encoding {
        self.encoding
    }

    /// Turns the whole blocks `raw` into as many weights of [`Self::encoding`].
    ///
    /// Every value is kept, except that an MXFP4 block whose scale is below f16's smallest becomes
    /// zeros. Its weights were below 4e-7.
    pub(crate) fn unpack(
        &self,
        raw: &[u8],
        out: &mut [RowBlock],
    ) -> std::result::Result<(), WildScale> {
        let BlockType { weights, bytes, unpack, .. } = *self.kind;
        let has_minimum = self.encoding.scales().has_minimum();
        for (raw, blocks) in raw.chunks_exact(bytes).zip(out.chunks_exact_mut(weights / BLOCK)) {
            let units = unpack(raw, &self.codebook, blocks);
            let scale = f16::from_f32(units.scale);
            let minimum = if has_minimum { f16::from_f32(units.minimum) } else { f16::ZERO };
            let mut most_eighths = 0;
            for block in blocks {
                (block.scale.unit, block.minimum.unit) = (scale, minimum);
                let [front, back] = block.scale.eighths.map(i8::unsigned_abs);
                most_eighths = most_eighths.max(front).max(back);
            }
            // Float weights have this limit too.
            let largest_weight = units.scale.abs() / 8.0 * f32::from(most_eighths) * self.reach;
            if !scale.is_finite() || !minimum.is_finite() || largest_weight > f16::MAX.to_f32() {
                return Err(WildScale);
            }
        }
        Ok(())
    }

    /// Widens the whole blocks `raw` into as many `values`.
    ///
    /// The results equal those of the `gguf` Python package, which depends on the order of the
    /// operations: a group's scale is multiplied out first, and a minimum is applied last.
    pub(super) fn dequantize(&self, raw: &[u8], values: &mut [f32]) {
        let BlockType { weights, bytes, unpack, .. } = *self.kind;
        let blocks = &mut [RowBlock::default(); SUPERBLOCK / BLOCK][..weights / BLOCK];
        for (raw, values) in raw.chunks_exact(bytes).zip(values.chunks_exact_mut(weights)) {
            let units = unpack(raw, &self.codebook, blocks);
            for (index, values) in values.as_chunks_mut::<{ BLOCK / 2 }>().0.iter_mut().enumerate()
            {
                let (block, half) = (&blocks[index / 2], index % 2);
                let scale = units.scale / 8.0 * f32::from(block.scale.eighths[half]);
                let minimum = units.minimum / 8.0 * f32::from(block.minimum.eighths[half]);
                for (value, &code) in values.iter_mut().zip(&block.codes[half * BLOCK / 2..]) {
                    *value = scale * self.levels[usize::from(code)] - minimum;
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use kernels::{LANES, Matrix, MatrixMut};

    use super::*;

    fn noise(seed: u64) -> impl Iterator<Item = u8> {
        let next = |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005) ^ 0x5bd1);
        std::iter::successors(Some(seed), next).skip(2).map(|state| (state >> 56) as u8)
    }

    /// The type, with a made-up codebook if it needs one.
    fn decoder(kind: &BlockType) -> Quantized {
        let grid = |_: &str| {
            let shape = kind.codebook.as_ref().unwrap();
            let value = |byte| shape.values[usize::from(byte) % shape.values.len()];
            Ok(noise(1).take(shape.entries * shape.width).map(value).collect())
        };
        Quantized::new(kind.number, grid).unwrap().unwrap()
    }

    #[test]
    fn any_block_is_stored_with_its_values_or_refused() {
        for kind in &TYPES {
            let (quantized, mut stored_count) = (decoder(kind), 0);
            let (encoding, columns) = (quantized.encoding(), kind.weights);
            let bytes = Vec::from_iter(noise(kind.number.into()).take(500 * kind.bytes));
            for raw in bytes.chunks(kind.bytes) {
                let (mut expected, mut found) = (vec![0.0; columns], vec![0.0; columns]);
                quantized.dequantize(raw, &mut expected);
                let mut blocks = vec![RowBlock::default(); columns / BLOCK];
                if quantized.unpack(raw, &mut blocks).is_err() {
                    continue;
                }
                let mut panel = vec![0; encoding.bytes(LANES, columns)];
                MatrixMut::new(encoding, columns, &mut panel).set(5, 0, &blocks);
                Matrix::new(encoding, columns, &panel).dequantize_row(5, &mut found);
                if kind.name == "MXFP4" && raw[0] < 104 {
                    assert!(expected.iter().all(|value| value.abs() < 4e-7));
                    expected.fill(0.0);
                }
                assert_eq!(found, expected, "{}", kind.name);
                stored_count += 1;
            }
            assert!((200..500).contains(&stored_count), "{}: {stored_count}", kind.name);
        }
    }

    #[test]
    fn a_codebook_of_another_size_or_with_other_values_is_refused() {
        for grid in [vec![8; 2047], vec![8; 2056], vec![9; 2048]] {
            let refusal = Quantized::new(16, |_| Ok(grid)).err().unwrap().to_string();
            assert!(refusal.contains("unexpected codebook for IQ2_XXS"), "{refusal}");
        }
    }
}
