//! A view's raw blocks, in the model's own order of rows.

use std::ops::Range;
use std::sync::Arc;

use crate::source::{BlockSize, ScalesPlace, Shard, SourceEncoding, StoredTensor, mxfp4};
use crate::view::View;
use crate::{RangedFile, Result};

/// Parts of lines are read with the gaps between them if they are at least 1 in this many bytes.
/// A read for each line would cost more than the copying, and would defeat the system's read-ahead.
const LEAST_SHARE: usize = 8;
/// The most bytes in a read that is rearranged afterwards.
const STRETCH_BYTES: usize = 1 << 20;

/// A line to read.
#[derive(Clone, Copy)]
struct WantedLine {
    /// The line's index in the tensor.
    stored: usize,
    /// The line's index in the result.
    place: usize,
}

/// A view's weights as they are stored: in lines of whole blocks. A line is a row of the view, or
/// a column if the view is transposed.
pub(crate) struct Blocks<'a> {
    pub(super) view: &'a View,
    pub(super) stored: StoredTensor,
    pub(super) shard: Arc<Shard>,
    /// `None` unless the blocks' scales are a tensor of their own.
    pub(super) scales: Option<ScalesPlace>,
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
        matrix * self.view.all_columns() + self.view.column_range().start + index
    }

    /// The bytes of the weights `span` of each of `lines`, one line after another. `span` must be
    /// whole blocks. The bytes lie in `buffer`, whose type aligns them.
    pub fn read<'b>(
        &self,
        lines: &[usize],
        span: Range<usize>,
        buffer: &'b mut Vec<u32>,
    ) -> Result<&'b [u8]> {
        let (block, own) = (self.encoding().block(), (&*self.shard, self.stored.offset));
        let bytes = |block: BlockSize| lines.len() * block.bytes_of(span.len());
        buffer.resize(bytes(block).div_ceil(4), 0);
        let raw = &mut bytemuck::cast_slice_mut(buffer)[..bytes(block)];
        let Some(ScalesPlace { shard, offset }) = &self.scales else {
            return self.read_tensor(own, block, lines, &span, raw).map(|()| &*raw);
        };
        let [mut codes, mut scales] =
            [mxfp4::CODES, mxfp4::SCALES].map(|part| vec![0; bytes(part)]);
        self.read_tensor(own, mxfp4::CODES, lines, &span, &mut codes)?;
        self.read_tensor((shard, *offset), mxfp4::SCALES, lines, &span, &mut scales)?;
        mxfp4::join(&codes, &scales, raw);
        Ok(raw)
    }

    /// [`Self::read`] from the tensor of such `block`s that lies at `start` in `shard`.
    fn read_tensor(
        &self,
        (shard, start): (&Shard, u64),
        block: BlockSize,
        lines: &[usize],
        span: &Range<usize>,
        raw: &mut [u8],
    ) -> Result<()> {
        let (line_bytes, span_bytes) =
            (block.bytes_of(self.line_length()), block.bytes_of(span.len()));
        let first_offset = start + block.bytes_of(span.start) as u64;
        let offset = |line: WantedLine| first_offset + line.stored as u64 * line_bytes as u64;

        let wanted = |(place, &line)| WantedLine { stored: self.stored_line(line), place };
        let mut lines = Vec::from_iter(lines.iter().enumerate().map(wanted));
        lines.sort_unstable_by_key(|line| line.stored);
        let reads_gaps = span_bytes * LEAST_SHARE >= line_bytes;
        let mut stretch = Vec::new();
        for neighbours in lines.chunk_by(|a, b| reads_gaps && a.stored + 1 == b.stored) {
            let adjoin = |pair: &[WantedLine]| {
                span_bytes == line_bytes && pair[0].place + 1 == pair[1].place
            };
            if neighbours.windows(2).all(adjoin) {
                let start = neighbours[0].place * span_bytes;
                let to = &mut raw[start..][..neighbours.len() * span_bytes];
                shard.read_at(offset(neighbours[0]), to)?;
                continue;
            }
            for lines in neighbours.chunks(STRETCH_BYTES.div_ceil(line_bytes)) {
                stretch.resize((lines.len() - 1) * line_bytes + span_bytes, 0);
                shard.read_at(offset(lines[0]), &mut stretch)?;
                for (line, from) in lines.iter().zip(stretch.chunks(line_bytes)) {
                    raw[line.place * span_bytes..][..span_bytes]
                        .copy_from_slice(&from[..span_bytes]);
                }
            }
        }
        Ok(())
    }
}
