//! The stored forms of weights and activations.
//!
//! A matrix is cut into panels of 16 rows, and a panel into blocks of 32 columns. Within a block,
//! each row contributes four adjacent bytes in turn. One vector load then gives every 32-bit lane
//! four weights of its own row, which is what `vpdpbusd`, `vpmaddubsw` and `sdot` consume, and
//! no kernel needs a horizontal sum.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use half::f16;

/// Columns that share one scale.
pub const BLOCK: usize = 32;
/// Rows in a panel, and floats in a vector.
pub const LANES: usize = 16;

/// `width` rounded up to whole blocks. Matrices and vectors are padded to it with zeros.
pub const fn padded(width: usize) -> usize {
    width.next_multiple_of(BLOCK)
}

/// The 16 values that a 4-bit code can stand for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Table([i8; 16]);

impl Table {
    /// The largest magnitude of an entry. Eight products with int8 then fit a 16-bit lane
    /// (8 * 32 * 127 = 32512), which saves AVX2 and plain NEON half of their instructions.
    pub const LIMIT: i8 = 32;

    /// `None` if an entry exceeds [`Self::LIMIT`].
    pub fn new(values: [i8; 16]) -> Option<Self> {
        values.iter().all(|v| (-Self::LIMIT..=Self::LIMIT).contains(v)).then_some(Self(values))
    }

    /// The entries, indexed by code.
    pub fn values(self) -> [i8; 16] {
        self.0
    }

    /// The entries plus [`Self::LIMIT`]: x86 multiplies unsigned bytes by signed ones.
    #[cfg(target_arch = "x86_64")]
    pub(crate) fn biased(self) -> [i8; 16] {
        self.0.map(|value| value + Self::LIMIT)
    }
}

/// How a matrix stores its weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// 4.5 bits a weight: a code into the table, times the block's scale.
    Q4(Table),
    /// 8.5 bits a weight: an int8, times the block's scale.
    Q8,
}

impl Encoding {
    /// The size of a matrix whose dimensions are already padded.
    pub fn bytes(self, rows: usize, columns: usize) -> usize {
        let block = match self {
            Self::Q4(_) => size_of::<Block4>(),
            Self::Q8 => size_of::<Block8>(),
        };
        rows / LANES * (columns / BLOCK) * block
    }
}

/// Byte `4 * row + i` of `codes[j]` holds column `8j + i` low and column `8j + 4 + i` high.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Block4 {
    pub scales: [f16; LANES],
    pub codes: [[u8; 64]; 4],
}

/// Byte `4 * row + i` of `codes[j]` holds column `4j + i`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Block8 {
    pub scales: [f16; LANES],
    pub codes: [[i8; 64]; 8],
}

const _: () = assert!(size_of::<Block4>() == 288 && size_of::<Block8>() == 544);

impl Block4 {
    pub fn row(&self, table: Table, row: usize) -> [i8; BLOCK] {
        std::array::from_fn(|column| {
            let byte = self.codes[column / 8][4 * row + column % 4];
            table.0[usize::from(byte >> (column & 4) & 15)]
        })
    }
}

impl Block8 {
    pub fn row(&self, row: usize) -> [i8; BLOCK] {
        std::array::from_fn(|column| self.codes[column / 4][4 * row + column % 4])
    }
}

/// `N` blocks of activations as int8, with the sums that undo the bias of unsigned weights.
///
/// With one block, every lane of a panel reads the same. With 16, each lane has its own.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C, align(16))]
pub struct Operand<const N: usize> {
    /// Four columns at a time. No code is -128.
    pub(crate) quads: [[[i8; 4]; N]; 8],
    pub(crate) scales: [f32; N],
    /// `-Table::LIMIT` times the sum of the codes.
    pub(crate) offsets: [i32; N],
    /// `offsets` in four parts: by half of the block, then by even or odd pair of columns.
    pub(crate) pair_offsets: [[[i16; 2]; N]; 2],
}

/// One block of an input to a matrix.
pub type Activation = Operand<1>;

impl<const N: usize> Default for Operand<N> {
    fn default() -> Self {
        Self {
            quads: [[[0; 4]; N]; 8],
            scales: [0.0; N],
            offsets: [0; N],
            pair_offsets: [[[0; 2]; N]; 2],
        }
    }
}

impl Activation {
    #[inline(always)]
    pub(crate) fn new(codes: [i8; BLOCK], scale: f32, pair_offsets: [[i16; 2]; 2]) -> Self {
        let offset = pair_offsets.as_flattened().iter().map(|&part| i32::from(part)).sum();
        let (quads, pair_offsets) = (bytemuck::cast(codes), bytemuck::cast(pair_offsets));
        Self { quads, scales: [scale], offsets: [offset], pair_offsets }
    }

    /// Its codes, and the scale that they share.
    pub fn parts(&self) -> ([i8; BLOCK], f32) {
        (bytemuck::cast(self.quads), self.scales[0])
    }

    /// The values that the block stands for.
    pub fn values(&self) -> [f32; BLOCK] {
        let (codes, scale) = self.parts();
        codes.map(|code| f32::from(code) * scale)
    }
}

/// A view of quantized weights: one row per output.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub(crate) encoding: Encoding,
    columns: usize,
    pub(crate) bytes: &'a [u8],
}

fn check_shape(encoding: Encoding, columns: usize, bytes: &[u8]) {
    assert!(columns > 0 && columns.is_multiple_of(BLOCK));
    assert!(bytes.len().is_multiple_of(encoding.bytes(LANES, columns)));
}

impl<'a> Matrix<'a> {
    /// `bytes` must be whole panels, aligned to 2 bytes.
    pub fn new(encoding: Encoding, columns: usize, bytes: &'a [u8]) -> Self {
        check_shape(encoding, columns, bytes);
        Self { encoding, columns, bytes }
    }

    /// The length of an input.
    pub fn columns(self) -> usize {
        self.columns
    }

    /// The length of an output.
    pub fn height(self) -> usize {
        self.bytes.len() / self.encoding.bytes(LANES, self.columns) * LANES
    }

    /// The rows in `range`, whose ends must fall between panels.
    pub fn rows(self, range: Range<usize>) -> Self {
        assert!(range.start.is_multiple_of(LANES) && range.end.is_multiple_of(LANES));
        let offset = |row| self.encoding.bytes(row, self.columns);
        Self { bytes: &self.bytes[offset(range.start)..offset(range.end)], ..self }
    }

    /// Writes one row as floats.
    pub fn dequantize_row(self, row: usize, out: &mut [f32]) {
        assert_eq!(out.len(), self.columns);
        let lane = row % LANES;
        let panel = self.rows(row - lane..row - lane + LANES).bytes;
        for (index, out) in out.as_chunks_mut::<BLOCK>().0.iter_mut().enumerate() {
            let (scale, weights) = match self.encoding {
                Encoding::Q4(table) => {
                    let block: &Block4 = &bytemuck::cast_slice(panel)[index];
                    (block.scales[lane], block.row(table, lane))
                }
                Encoding::Q8 => {
                    let block: &Block8 = &bytemuck::cast_slice(panel)[index];
                    (block.scales[lane], block.row(lane))
                }
            };
            let scale = scale.to_f32();
            *out = weights.map(|weight| f32::from(weight) * scale);
        }
    }
}

/// Quantized weights being written.
pub struct MatrixMut<'a> {
    encoding: Encoding,
    columns: usize,
    bytes: &'a mut [u8],
}

impl<'a> MatrixMut<'a> {
    /// `bytes` must be whole panels, aligned to 2 bytes.
    pub fn new(encoding: Encoding, columns: usize, bytes: &'a mut [u8]) -> Self {
        check_shape(encoding, columns, bytes);
        Self { encoding, columns, bytes }
    }

    /// Stores one block of one row. `codes` are table indices for Q4, and weights for Q8.
    pub fn set(&mut self, row: usize, block: usize, scale: f16, codes: &[i8; BLOCK]) {
        let (index, lane) = (row / LANES * (self.columns / BLOCK) + block, row % LANES);
        match self.encoding {
            Encoding::Q4(_) => {
                let block: &mut Block4 = &mut bytemuck::cast_slice_mut(self.bytes)[index];
                block.scales[lane] = scale;
                for (bytes, codes) in block.codes.iter_mut().zip(codes.as_chunks::<8>().0) {
                    for i in 0..4 {
                        bytes[4 * lane + i] = (codes[i] & 15 | codes[4 + i] << 4).cast_unsigned();
                    }
                }
            }
            Encoding::Q8 => {
                let block: &mut Block8 = &mut bytemuck::cast_slice_mut(self.bytes)[index];
                block.scales[lane] = scale;
                for (bytes, codes) in block.codes.iter_mut().zip(codes.as_chunks::<4>().0) {
                    bytes[4 * lane..][..4].copy_from_slice(codes);
                }
            }
        }
    }
}
