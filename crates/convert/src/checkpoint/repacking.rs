//! Moves a view's quantized blocks into a `.pi2` layout, without changing their values.

use std::ops::Range;
use std::sync::Arc;

use kernels::{BLOCK, LANES, MatrixMut, RowBlock, SPAN, SUPERBLOCK};

use super::Checkpoint;
use crate::pieces::ranges;
use crate::source::{Quantized, Shard, SourceEncoding};
use crate::view::View;
use crate::{Error, Result};

/// Some quantized lines of a view, in memory as the checkpoint stores them. Each line becomes a row.
pub(crate) struct Lines {
    quantized: Arc<Quantized>,
    /// The weights `span` of each line that is not padding.
    raw: Vec<u32>,
    span: Range<usize>,
    /// For each line in `raw`, the row that it becomes.
    rows: Vec<usize>,
    /// The number of rows, padding included.
    height: usize,
    /// For an error message.
    shard: Arc<Shard>,
    tensor: String,
}

impl Checkpoint<'_> {
    /// Reads the weights `span` of the lines that `ids` name, which are columns if the view is
    /// transposed. An id beyond the view's edge is padding. The view must have an exact encoding.
    pub fn lines(&self, view: &View, ids: &[usize], span: Range<usize>) -> Result<Lines> {
        let blocks = self.blocks(view)?;
        let SourceEncoding::Quantized(quantized) = blocks.encoding().clone() else {
            unreachable!("blocks are kept only if they have an exact encoding");
        };
        let count = if view.is_transposed { view.columns() } else { view.rows.len() };
        let real = ids.iter().copied().enumerate().filter(|&(_, id)| id < count);
        let (rows, lines): (Vec<_>, Vec<_>) = real.unzip();
        let (span, mut raw) = (whole_blocks(span, quantized.block_weights()), Vec::new());
        blocks.read(&lines, span.clone(), &mut raw)?;
        let (height, tensor) = (ids.len(), view.tensor.clone());
        Ok(Lines { quantized, raw, span, rows, height, shard: blocks.shard, tensor })
    }
}

fn whole_blocks(span: Range<usize>, block_weights: usize) -> Range<usize> {
    span.start / block_weights * block_weights..span.end.next_multiple_of(block_weights)
}

impl Lines {
    /// All that was read, as one matrix.
    pub fn matrix(&self) -> Result<Vec<u8>> {
        Ok(self.matrices(self.span.clone(), self.span.len())?.remove(0))
    }

    /// A matrix for each `step` of the `columns`.
    pub fn matrices(&self, columns: Range<usize>, step: usize) -> Result<Vec<Vec<u8>>> {
        let encoding = self.quantized.encoding();
        let (mut stored, mut widths) = (Vec::new(), Vec::new());
        for part in ranges(columns.len(), step) {
            let within = (columns.start + part.start) % SUPERBLOCK;
            assert!(
                !encoding.scales().is_nested() || within == 0 || within + part.len() <= SUPERBLOCK,
                "a stored superblock has one unit, so it cannot span two of the source's"
            );
            stored.push(vec![0; encoding.bytes(self.height, part.len())]);
            widths.push(part.len());
        }
        let parts = stored.iter_mut().zip(widths);
        let mut matrices =
            Vec::from_iter(parts.map(|(bytes, width)| MatrixMut::new(encoding, width, bytes)));
        self.each_row(columns, |row, blocks| {
            for (matrix, blocks) in matrices.iter_mut().zip(blocks.chunks(step / BLOCK)) {
                matrix.set(row, 0, blocks);
            }
        })?;
        Ok(stored)
    }

    /// All that was read, with each row folded into a panel of its own, as a bundle has it.
    pub fn single_rows(&self) -> Result<Vec<u8>> {
        let (encoding, width) = (self.quantized.encoding(), self.span.len());
        let mut stored = vec![0; self.height * encoding.row_bytes(width)];
        let mut panels = MatrixMut::new(encoding, width.div_ceil(SPAN) * BLOCK, &mut stored);
        self.each_row(self.span.clone(), |row, blocks| {
            for (index, &block) in blocks.iter().enumerate() {
                panels.set(row * LANES + index % LANES, index / LANES, &[block]);
            }
        })?;
        Ok(stored)
    }

    /// Gives `store` the `columns` of each row that is not padding.
    fn each_row(
        &self,
        columns: Range<usize>,
        mut store: impl FnMut(usize, &[RowBlock]),
    ) -> Result<()> {
        let (weights, bytes) = (self.quantized.block_weights(), self.quantized.block_bytes());
        let offset = |column: usize| (column - self.span.start) / weights * bytes;
        let decoded = whole_blocks(columns.clone(), weights);
        let mut blocks = vec![RowBlock::default(); decoded.len() / BLOCK];
        let lines = bytemuck::cast_slice::<_, u8>(&self.raw).chunks(offset(self.span.end));
        for (&row, line) in self.rows.iter().zip(lines) {
            let raw = &line[offset(decoded.start)..offset(decoded.end)];
            self.quantized.unpack(raw, &mut blocks).map_err(|_| self.damaged())?;
            store(row, &blocks[(columns.start - decoded.start) / BLOCK..][..columns.len() / BLOCK]);
        }
        Ok(())
    }

    fn damaged(&self) -> Error {
        let why = format_args!(
            "has a block in {} whose scale is NaN or too large for any real weight; the file is \
             damaged, so download it again",
            self.tensor
        );
        Error::checkpoint(&self.shard.path, why)
    }
}
