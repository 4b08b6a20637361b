//! 4-bit codes into a table of 16 values.

use bytemuck::{Pod, Zeroable};
use half::f16;

use super::format::{ByteVector, Format, NARROW_LIMIT, Scales, WeightRange};
use crate::blocks::{BLOCK, LANES, Plane};

/// The 16 values that a 4-bit code can stand for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Table([i8; 16]);

impl Table {
    /// The largest magnitude of an entry.
    pub const LIMIT: i8 = NARROW_LIMIT;

    /// `None` if an entry exceeds [`Self::LIMIT`].
    pub fn new(values: [i8; 16]) -> Option<Self> {
        values.iter().all(|v| (-Self::LIMIT..=Self::LIMIT).contains(v)).then_some(Self(values))
    }

    /// The entries, indexed by code.
    pub fn values(self) -> [i8; 16] {
        self.0
    }
}

/// Byte `4 * row + i` of `planes[j]` holds column `8j + i` low and column `8j + 4 + i` high.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Block {
    scales: [f16; LANES],
    planes: [Plane; 4],
}

const _: () = assert!(size_of::<Block>() == 288);

impl Format for Table {
    type Block = Block;
    const RANGE: WeightRange = WeightRange::Narrow;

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
        let plane = load(strip);
        let codes = if half == 0 { plane.low_nibbles() } else { plane.high_nibbles() };
        codes.look_up(self.0, bias)
    }

    #[inline]
    fn row(self, block: &Block, row: usize) -> [i8; BLOCK] {
        std::array::from_fn(|column| {
            let byte = block.planes[column / 8][4 * row + column % 4];
            self.0[usize::from(byte >> (column & 4) & 15)]
        })
    }

    #[inline]
    fn set_row(self, block: &mut Block, row: usize, scale: f16, codes: &[i8; BLOCK]) {
        block.scales[row] = scale;
        for (plane, codes) in block.planes.iter_mut().zip(codes.as_chunks::<8>().0) {
            for i in 0..4 {
                plane[4 * row + i] = (codes[i] & 15 | codes[4 + i] << 4).cast_unsigned();
            }
        }
    }
}
