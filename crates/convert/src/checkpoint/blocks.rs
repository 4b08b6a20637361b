//! A view's raw blocks, in the model's own order of rows.

use std::ops::Range;
use std::sync::Arc;

use crate::source::{Shard, SourceEncoding, StoredTensor};
use crate::view::View;
use crate::{RangedFile, Result};

/// A view's weights as they are stored: in lines of whole blocks. A line is a row of the view, or
/// a column if the view is transposed.
pub(crate) struct Blocks<'a> {
    pub(super) view: &'a View,
    pub(super) stored: StoredTensor,
    pub(super) shard: Arc<Shard>,
}

impl Blocks<'_> {
    pub fn encoding(&self) -> &SourceEncoding {
        &self.stored.encoding
    }

    /// The weights in a line. Each value of a vector is a line of its own.
    pub fn line_length(&self) -> usize {
        if let [_, .., length] = self.stored.shape[..] { length } else { 1 }
    }

    /// Where the view's `index`-th line is among the tensor's.
    fn stored_line(&self, index: usize) -> usize {
        if !self.view.is_transposed {
            return self.view.row(index);
        }
        let matrix = self.view.rows.start / self.line_length();
        matrix * self.view.columns() + index
    }

    /// The bytes of the weights `span` of each of `lines`, one line after another. `span` must be
    /// whole blocks. The bytes lie in `buffer`, whose type aligns them.
    pub fn read<'b>(
        &self,
        lines: &[usize],
        span: Range<usize>,
        buffer: &'b mut Vec<u32>,
    ) -> Result<&'b [u8]> {
        let (block, length) = (self.encoding().block(), self.line_length());
        let span_bytes = block.bytes_of(span.len());
        buffer.resize((lines.len() * span_bytes).div_ceil(4), 0);
        let raw = &mut bytemuck::cast_slice_mut(buffer)[..lines.len() * span_bytes];
        let mut rest = &mut *raw;
        // Whole lines that follow each other in the file come in one read.
        let adjoin = |&a: &usize, &b: &usize| {
            span.len() == length && self.stored_line(a) + 1 == self.stored_line(b)
        };
        for run in lines.chunk_by(adjoin) {
            let to = rest.split_off_mut(..run.len() * span_bytes).expect("it was sized so");
            let within = block.bytes_of(self.stored_line(run[0]) * length + span.start);
            self.shard.read_at(self.stored.offset + within as u64, to)?;
        }
        Ok(raw)
    }
}
