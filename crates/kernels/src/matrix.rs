//! Views of stored weights, for reading and for writing.

use std::ops::Range;

use half::f16;

use crate::blocks::{BLOCK, LANES};
use crate::formats::{Encoding, Format, Scales, with_format};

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

    /// Writes one row as floats.
    pub fn dequantize_row(self, row: usize, out: &mut [f32]) {
        assert_eq!(out.len(), self.columns);
        let lane = row % LANES;
        let panel = self.rows(row - lane..row - lane + LANES).bytes;
        with_format!(self.encoding, format => dequantize_lane(format, panel, lane, out));
    }
}

fn dequantize_lane<F: Format>(format: F, panel: &[u8], lane: usize, out: &mut [f32]) {
    for (block, out) in bytemuck::cast_slice(panel).iter().zip(out.as_chunks_mut().0) {
        let Scales::PerRow(scales) = F::scales(block);
        let scale = scales[lane].to_f32();
        *out = format.row(block, lane).map(|weight| f32::from(weight) * scale);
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
    #[inline]
    pub fn new(encoding: Encoding, columns: usize, bytes: &'a mut [u8]) -> Self {
        check_shape(encoding, columns, bytes);
        Self { encoding, columns, bytes }
    }

    /// Stores one block of one row. `codes` are table indices for Q4, and weights for Q8.
    #[inline]
    pub fn set(&mut self, row: usize, block: usize, scale: f16, codes: &[i8; BLOCK]) {
        let (index, lane) = (row / LANES * (self.columns / BLOCK) + block, row % LANES);
        with_format!(self.encoding, format => {
            format.set_row(&mut bytemuck::cast_slice_mut(self.bytes)[index], lane, scale, codes);
        });
    }
}
