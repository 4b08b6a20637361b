//! Operators on single rows, for neurons that are stored and chosen one at a time.
//!
//! A row is stored as a panel whose 16 lanes are 16 consecutive blocks: a *span* of 512 columns.
//! The matrix kernels then serve unchanged, with an input in the same order and one horizontal sum
//! at the end of the row, and scaling a row needs no broadcast of its scales.

use crate::blocks::{Activation, BLOCK, Block4, Block8, Encoding, LANES, Operand};
use crate::isa::{Isa, sweep};
use crate::vector::reduce;

/// The columns in one block of a row. Rows are padded to it with zeros.
pub const SPAN: usize = LANES * BLOCK;
/// The most rows that one call adds up.
pub const MAX_ROWS: usize = 128;

/// One span of an input to rows.
pub type Interleaved = Operand<LANES>;

impl Encoding {
    /// The size of a row of `width` weights.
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

/// Adds sums of rows, which are in the order that their kernel gives them, to plain columns.
pub fn add_unfolded(sums: &[f32], columns: &mut [f32]) {
    for (sums, columns) in sums.as_chunks::<SPAN>().0.iter().zip(columns.chunks_mut(SPAN)) {
        for (lane, block) in columns.as_chunks_mut::<BLOCK>().0.iter_mut().enumerate() {
            block.iter_mut().enumerate().for_each(|(i, value)| *value += sums[i * LANES + lane]);
        }
    }
}

#[inline(always)]
pub(crate) fn dot(
    isa: impl Isa,
    encoding: Encoding,
    rows: &[&[u8]],
    inputs: &[&[Interleaved]],
    sink: &mut impl FnMut(usize, usize, f32),
) {
    // The rows lie far apart, so each prefetches a later one, and not what follows it in memory.
    let lead = rows.first().map_or(0, |row| 2048usize.div_ceil(row.len()));
    for (line, _) in
        rows.iter().take(lead).flat_map(|row| row.chunks(64)).filter_map(<[u8]>::split_first)
    {
        isa.prefetch(line, 0);
    }
    let panels = rows.iter().enumerate().map(|(index, &row)| {
        let later = rows.get(index + lead).unwrap_or(&row);
        (row, later.as_ptr().addr().wrapping_sub(row.as_ptr().addr()).cast_signed())
    });
    sweep(isa, encoding, panels, inputs, |row, input, sums| {
        sink(row, input, reduce(*sums, |a, b| a + b))
    });
}

/// A stored block that can be widened to floats.
trait Widen: bytemuck::Pod {
    fn scales(&self) -> &[half::f16; LANES];
    fn widen<I: Isa>(&self, isa: I, encoding: Encoding, quad: usize) -> [I::Vector; 4];
}

impl Widen for Block4 {
    #[inline(always)]
    fn scales(&self) -> &[half::f16; LANES] {
        &self.scales
    }

    #[inline(always)]
    fn widen<I: Isa>(&self, isa: I, encoding: Encoding, quad: usize) -> [I::Vector; 4] {
        let Encoding::Q4(table) = encoding else { unreachable!("the encoding chose the block") };
        isa.widen_q4(table, self, quad)
    }
}

impl Widen for Block8 {
    #[inline(always)]
    fn scales(&self) -> &[half::f16; LANES] {
        &self.scales
    }

    #[inline(always)]
    fn widen<I: Isa>(&self, isa: I, _: Encoding, quad: usize) -> [I::Vector; 4] {
        isa.widen_q8(self, quad)
    }
}

#[inline(always)]
pub(crate) fn add(
    isa: impl Isa,
    encoding: Encoding,
    rows: &[&[u8]],
    factors: &[f32],
    sink: &mut impl FnMut(usize, &[f32; LANES]),
) {
    match encoding {
        Encoding::Q4(_) => add_blocks::<_, Block4>(isa, encoding, rows, factors, sink),
        Encoding::Q8 => add_blocks::<_, Block8>(isa, encoding, rows, factors, sink),
    }
}

/// A batched axpy. The sums stay in registers over all the rows, so each is stored only once.
#[inline(always)]
fn add_blocks<I: Isa, B: Widen>(
    isa: I,
    encoding: Encoding,
    rows: &[&[u8]],
    factors: &[f32],
    sink: &mut impl FnMut(usize, &[f32; LANES]),
) {
    const NARROWING: f32 = 1.0 / (1 << 24) as f32;
    let first: &[B] = bytemuck::cast_slice(rows[0]);
    let terms = &mut [(&first[0], isa.splat(0.0)); MAX_ROWS][..rows.len()];
    for (span, ahead) in (0..first.len()).rev().enumerate() {
        for ((term, row), factor) in terms.iter_mut().zip(rows).zip(factors) {
            let block: &B = &bytemuck::cast_slice(row)[span];
            isa.prefetch(block, (ahead.min(1) * size_of::<B>()).cast_signed());
            *term = (block, isa.mul(isa.load_f16(block.scales()), isa.splat(factor * NARROWING)));
        }
        for pair in 0..4 {
            // Two calls, so that which half of a byte each takes is known when compiling.
            add_quad(isa, encoding, terms, span, 2 * pair, sink);
            add_quad(isa, encoding, terms, span, 2 * pair + 1, sink);
        }
    }
}

#[inline(always)]
fn add_quad<I: Isa, B: Widen>(
    isa: I,
    encoding: Encoding,
    terms: &[(&B, I::Vector)],
    span: usize,
    quad: usize,
    sink: &mut impl FnMut(usize, &[f32; LANES]),
) {
    let mut sums = [isa.splat(0.0); 4];
    for &(block, scales) in terms {
        let weights = block.widen(isa, encoding, quad);
        for i in 0..4 {
            sums[i] = isa.fma(weights[i], scales, sums[i]);
        }
    }
    for (i, sums) in sums.into_iter().enumerate() {
        sink(span * SPAN + (4 * quad + i) * LANES, &isa.unload(sums));
    }
}
