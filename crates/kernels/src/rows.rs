//! Single rows and their dot products, for neurons that are stored and chosen one at a time.
//!
//! A row is stored as a panel whose 16 lanes are 16 consecutive blocks: a *span* of 512 columns.
//! The matrix kernels then serve unchanged, with an input in the same order and one horizontal sum
//! at the end of the row.

use crate::activation::{Activation, Operand};
use crate::blocks::{BLOCK, LANES};
use crate::formats::{Encoding, RowFormat};
use crate::isa::{Isa, Panel, Sums};
use crate::matmul::{MAX_INPUTS, PanelSink, Streams, sweep_many, sweep_one};
use crate::vector::sum;

/// The columns in one block of a row. Rows are padded to it with zeros.
pub const SPAN: usize = LANES * BLOCK;
/// The most rows in a cluster of bundles.
pub const MAX_ROWS: usize = 128;

/// One span of an input to rows.
pub type Interleaved = Operand<LANES>;

impl Encoding {
    /// The size of a row of `width` weights.
    #[inline]
    pub fn row_bytes(self, width: usize) -> usize {
        self.bytes(LANES, width.div_ceil(SPAN) * BLOCK)
    }
}

/// Reorders an input to matrices into an input to rows.
pub fn interleave(blocks: &[Activation], spans: &mut [Interleaved]) {
    assert_eq!(spans.len(), blocks.len().div_ceil(LANES));
    for (span, blocks) in spans.iter_mut().zip(blocks.chunks(LANES)) {
        *span = Interleaved::default();
        for (lane, block) in blocks.iter().enumerate() {
            span.quads.iter_mut().zip(block.quads).for_each(|(to, [quad])| to[lane] = quad);
            span.pair_offsets
                .iter_mut()
                .zip(block.pair_offsets)
                .for_each(|(to, [pair])| to[lane] = pair);
            (span.scales[lane], span.offsets[lane]) = (block.scales[0], block.offsets[0]);
        }
    }
}

/// The 16 rows of the panel that stores `row`, one after another.
pub fn fold_row(row: &[f32]) -> Vec<f32> {
    let spans = row.len().div_ceil(SPAN);
    let mut panel = vec![0.0; spans * SPAN];
    for (index, block) in row.chunks(BLOCK).enumerate() {
        panel[(index % LANES * spans + index / LANES) * BLOCK..][..block.len()]
            .copy_from_slice(block);
    }
    panel
}

/// Passes `sink` the dot product of each row with each input.
#[inline(always)]
pub(crate) fn dot<I: Isa>(
    isa: I,
    format: impl RowFormat,
    rows: &[&[u8]],
    inputs: &[&[Interleaved]],
    sink: PanelSink<f32>,
) {
    // The rows lie far apart, so each prefetches a later one, and not what follows it in memory.
    let row_bytes = rows.first().map_or(1, |row| row.len());
    let streams = Streams::new::<I>(rows.len(), row_bytes, inputs.len());
    let lead = streams.prefetch_bytes.div_ceil(row_bytes);
    for row in rows.chunks(streams.length).flat_map(|stream| stream.iter().take(lead)) {
        row.chunks(64).for_each(|line| isa.prefetch(&line[0], 0));
    }
    let panel = |index: usize| {
        let (row, later) = (rows[index], rows.get(index + lead).unwrap_or(&rows[index]));
        let ahead = later.as_ptr().addr().wrapping_sub(row.as_ptr().addr()).cast_signed();
        Panel { bytes: row, blocks: inputs[0].len(), ahead }
    };
    let total = |sums: Sums| sum(isa, isa.load(&sums.0));
    if let [input] = inputs {
        return sweep_one(isa, format, streams, panel, input, total, sink);
    }
    let products = &mut [0.0; MAX_INPUTS][..inputs.len()];
    sweep_many(
        isa,
        format,
        (0..rows.len()).map(panel),
        inputs,
        #[inline(always)]
        |row, sums| {
            for (product, &sums) in products.iter_mut().zip(sums) {
                *product = total(sums);
            }
            sink(row, products);
        },
    );
}
