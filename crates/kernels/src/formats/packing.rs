//! Where the bits of each code lie in a block's planes.
//!
//! A block of `BITS`-bit codes has `BITS` planes. A *quad* is four adjacent columns, and byte
//! `4 * row + i` of a plane only ever holds bits of column `i` of some quads. Most codes lie whole
//! in one byte, where a mask finds them. The others are put together from the bits that are left
//! over, which takes fewer instructions than giving every code a low part and a high part.

use super::vectors::ByteVector;
use crate::blocks::{BLOCK, Plane, QUADS};

/// Some adjacent bits of a code, and where they are in a plane's byte.
#[derive(Clone, Copy)]
struct Field {
    plane: usize,
    lowest_bit: u8,
    /// 0 for a field that the code does not need.
    width: u8,
}

const fn field(plane: usize, lowest_bit: u8, width: u8) -> Field {
    Field { plane, lowest_bit, width }
}

/// The fields of the codes of one quad, from a code's lowest bits to its highest.
#[inline(always)]
const fn fields(bits: usize, quad: usize) -> [Field; 3] {
    const NONE: Field = field(0, 0, 0);
    match (bits, quad) {
        (2, _) => [field(quad / 4, 2 * (quad % 4) as u8, 2), NONE, NONE],
        (3, 0..6) => [field(quad / 2, 3 * (quad % 2) as u8, 3), NONE, NONE],
        (3, _) => [field(quad - 6, 6, 2), field(2, quad as u8, 1), NONE],
        (4, _) => [field(quad / 2, 4 * (quad % 2) as u8, 4), NONE, NONE],
        (5, 0..5) => [field(quad, 0, 5), NONE, NONE],
        (5, 5..7) => [field(quad - 5, 5, 3), field(quad - 2, 5, 2), NONE],
        (5, _) => [field(2, 5, 3), field(3, 7, 1), field(4, 7, 1)],
        (6, 0..3) => [field(quad, 0, 6), NONE, NONE],
        (6, 3) => [field(0, 6, 2), field(1, 6, 2), field(2, 6, 2)],
        (6, 4..7) => [field(quad - 1, 0, 6), NONE, NONE],
        (6, _) => [field(3, 6, 2), field(4, 6, 2), field(5, 6, 2)],
        (8, _) => [field(quad, 0, 8), NONE, NONE],
        _ => panic!("codes of this width have no packing"),
    }
}

impl Field {
    #[inline(always)]
    fn mask(self) -> u8 {
        ((1u32 << self.width) - 1) as u8
    }

    /// The field's bits of every byte, moved to start at bit `to`.
    #[inline(always)]
    fn extract<V: ByteVector>(self, load: &impl Fn(usize) -> V, to: u8) -> V {
        load(self.plane).bits(self.lowest_bit - to, self.mask() << to)
    }
}

/// The codes of one quad. `load(n)` gives plane `n`, for as many rows as a register holds.
#[inline(always)]
pub(super) fn unpack<const BITS: usize, V: ByteVector>(
    load: impl Fn(usize) -> V,
    quad: usize,
) -> V {
    let [low, middle, high] = fields(BITS, quad);
    let mut codes = low.extract(&load, 0);
    if middle.width > 0 {
        codes = codes.or(middle.extract(&load, low.width));
    }
    if high.width > 0 {
        codes = codes.or(high.extract(&load, low.width + middle.width));
    }
    codes
}

/// A byte, four times over: the mask of one field in all the columns of a quad.
const EACH_BYTE: u32 = 0x0101_0101;

/// The codes of one row, in plain code. It is the reference that [`unpack`] is tested against.
#[inline]
pub(super) fn read_row<const BITS: usize>(planes: &[Plane; BITS], row: usize) -> [u8; BLOCK] {
    let mut quads = [0u32; QUADS];
    for (quad, codes) in quads.iter_mut().enumerate() {
        let mut filled = 0;
        for field in fields(BITS, quad).into_iter().filter(|field| field.width > 0) {
            let word = u32::from_le_bytes(planes[field.plane].as_chunks().0[row]);
            *codes |=
                ((word >> field.lowest_bit) & (u32::from(field.mask()) * EACH_BYTE)) << filled;
            filled += field.width;
        }
    }
    bytemuck::cast(quads.map(u32::to_le_bytes))
}

/// Stores the codes of one row. Their bits beyond `BITS` are ignored.
#[inline(always)]
pub(super) fn write_row<const BITS: usize>(
    planes: &mut [Plane; BITS],
    row: usize,
    codes: &[u8; BLOCK],
) {
    let mut words = [0u32; BITS];
    eight!(|quad| {
        let mut rest = u32::from_le_bytes(codes.as_chunks().0[quad]);
        for field in fields(BITS, quad) {
            words[field.plane] |=
                (rest & (u32::from(field.mask()) * EACH_BYTE)) << field.lowest_bit;
            rest >>= field.width;
        }
    });
    for (plane, word) in planes.iter_mut().zip(words) {
        plane.as_chunks_mut().0[row] = word.to_le_bytes();
    }
}
