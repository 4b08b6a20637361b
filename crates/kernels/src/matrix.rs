//! Views of stored weights, for reading and for writing.

use std::ops::Range;

use crate::blocks::{BLOCK, LANES, SUPERBLOCK};
use crate::formats::{Encoding, Format, RowBlock, with_format};

/// A view of quantized weights: one row per output.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub(crate) encoding: Encoding,
    columns: usize,
    pub(crate) bytes: &'a [u8],
}

#[inline]
fn check_shape(encoding: Encoding, columns: usize, bytes: &[u8]) {
    assert!(columns > 0 && columns.is_multiple_of(BLOCK));
    assert!(bytes.len().is_multiple_of(encoding.bytes(LANES, columns)));
}

impl<'a> Matrix<'a> {
    /// `bytes` must be whole panels, aligned to 2 bytes.
    #[inline]
    pub fn new(encoding: Encoding, columns: usize, bytes: &'a [u8]) -> Self {
        check_shape(encoding, columns, bytes);
        Self { encoding, columns, bytes }
    }

    /// The length of an input.
    #[inline]
    pub fn columns(self) -> usize {
        self.columns
    }

    /// The length of an output.
    #[inline]
    pub fn height(self) -> usize {
        self.bytes.len() / self.encoding.bytes(LANES, self.columns) * LANES
    }

    /// The rows in `range`, whose ends must fall between panels.
    #[inline]
    pub fn rows(self, range: Range<usize>) -> Self {
        assert!(range.start.is_multiple_of(LANES) && range.end.is_multiple_of(LANES));
        let offset = |row| self.encoding.bytes(row, self.columns);
        Self { bytes: &self.bytes[offset(range.start)..offset(range.end)], ..self }
    }

    /// The `block`-th block of one row.
    pub fn get(self, row: usize, block: usize) -> RowBlock {
        let BlockBytes { units, block } = BlockBytes::of(self.encoding, self.columns, row, block);
        let (units, block) = (&self.bytes[units], &self.bytes[block]);
        with_format!(self.encoding, format => read(format, units, block, row % LANES))
    }

    /// Writes one row as floats.
    pub fn dequantize_row(self, row: usize, out: &mut [f32]) {
        assert_eq!(out.len(), self.columns);
        for (block, out) in out.as_chunks_mut().0.iter_mut().enumerate() {
            *out = self.encoding.values(&self.get(row, block));
        }
    }
}

/// Where a block and its superblock's units are among a matrix's bytes.
struct BlockBytes {
    units: Range<usize>,
    block: Range<usize>,
}

impl BlockBytes {
    #[inline(always)]
    fn of(encoding: Encoding, columns: usize, row: usize, block: usize) -> Self {
        assert!(block < columns / BLOCK);
        let (unit_bytes, block_bytes) = (encoding.unit_bytes(), encoding.block_bytes());
        let superblock_column = block * BLOCK / SUPERBLOCK * SUPERBLOCK;
        let units = encoding.bytes(row, columns) + encoding.bytes(LANES, superblock_column);
        let block = units + unit_bytes + block % (SUPERBLOCK / BLOCK) * block_bytes;
        Self { units: units..units + unit_bytes, block: block..block + block_bytes }
    }
}

fn read<F: Format>(_: F, units: &[u8], block: &[u8], lane: usize) -> RowBlock {
    F::read(bytemuck::from_bytes(units), bytemuck::from_bytes(block), lane)
}

/// Quantized weights being written.
pub struct MatrixMut<'a> {
    encoding: Encoding,
    columns: usize,
    bytes: &'a mut [u8],
}

impl<'a> MatrixMut<'a> {
    /// `bytes` must be whole panels, aligned to 2 bytes.
    #[inline]
    pub fn new(encoding: Encoding, columns: usize, bytes: &'a mut [u8]) -> Self {
        check_shape(encoding, columns, bytes);
        Self { encoding, columns, bytes }
    }

    /// Stores consecutive `blocks` of one row, from its `first` block on.
    pub fn set(&mut self, row: usize, first: usize, blocks: &[RowBlock]) {
        with_format!(self.encoding, format => self.write(format, row, first, blocks));
    }

    fn write<F: Format>(&mut self, _: F, row: usize, first: usize, blocks: &[RowBlock]) {
        for (index, contents) in (first..).zip(blocks) {
            let BlockBytes { units, block } =
                BlockBytes::of(self.encoding, self.columns, row, index);
            let (before, rest) = self.bytes.split_at_mut(block.start);
            let units = bytemuck::from_bytes_mut(&mut before[units]);
            F::write(
                units,
                bytemuck::from_bytes_mut(&mut rest[..block.len()]),
                row % LANES,
                contents,
            );
        }
    }
}
