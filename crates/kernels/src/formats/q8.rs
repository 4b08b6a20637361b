//! Weights that are stored as int8.

use bytemuck::{Pod, Zeroable};
use half::f16;

use super::format::{ByteVector, Format, Scales, WeightRange};
use crate::blocks::{BLOCK, LANES, Plane};

#[derive(Clone, Copy)]
pub(crate) struct Int8;

/// Byte `4 * row + i` of `planes[j]` holds column `4j + i`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Block {
    scales: [f16; LANES],
    planes: [Plane; 8],
}

const _: () = assert!(size_of::<Block>() == 544);

impl Format for Int8 {
    type Block = Block;
    const RANGE: WeightRange = WeightRange::Full;

    #[inline(always)]
    fn scales(block: &Block) -> Scales<'_> {
        Scales::PerRow(&block.scales)
    }

    #[inline(always)]
    fn planes(block: &Block) -> &[Plane] {
        &block.planes
    }

    #[inline(always)]
    fn unpack<V: ByteVector>(
        self,
        load: impl Fn(usize) -> V,
        strip: usize,
        half: usize,
        bias: u8,
    ) -> V {
        load(2 * strip + half).plus(bias)
    }

    #[inline]
    fn row(self, block: &Block, row: usize) -> [i8; BLOCK] {
        std::array::from_fn(|column| block.planes[column / 4][4 * row + column % 4].cast_signed())
    }

    #[inline]
    fn set_row(self, block: &mut Block, row: usize, scale: f16, codes: &[i8; BLOCK]) {
        block.scales[row] = scale;
        for (plane, codes) in block.planes.iter_mut().zip(codes.as_chunks::<4>().0) {
            plane[4 * row..][..4].copy_from_slice(&codes.map(i8::cast_unsigned));
        }
    }
}
