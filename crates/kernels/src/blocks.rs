//! The shape that every weight format shares.
//!
//! A matrix is cut into panels of 16 rows, and a panel into blocks of 32 columns. A block's codes
//! lie in *planes* of 64 bytes, to which each row contributes four adjacent bytes in turn. One
//! vector load then gives every 32-bit lane four weights of its own row, which is what `vpdpbusd`,
//! `vpmaddubsw` and `sdot` consume, and no kernel needs a horizontal sum.

/// Columns in a block.
pub const BLOCK: usize = 32;
/// Rows in a panel, and floats in a vector.
pub const LANES: usize = 16;
/// Columns in a *superblock*: the blocks of a panel that share units in a nested layout.
pub const SUPERBLOCK: usize = 8 * BLOCK;
/// Runs of four columns in a block. Each *quad* unpacks to one register.
pub(crate) const QUADS: usize = BLOCK / 4;
/// Columns in a *strip*, which is two quads.
pub(crate) const STRIP: usize = 8;
/// Strips in a block.
pub(crate) const STRIPS: usize = BLOCK / STRIP;

/// Bytes `4 * row..4 * row + 4` belong to `row` of the block.
pub(crate) type Plane = [u8; 4 * LANES];

/// `width` rounded up to whole blocks. Matrices and vectors are padded to it with zeros.
pub const fn padded(width: usize) -> usize {
    width.next_multiple_of(BLOCK)
}
