//! The sweep over panels that GEMV, GEMM and the dot products of single rows all share.

use crate::activation::{Activation, Operand};
use crate::blocks::BLOCK;
use crate::formats::Format;
use crate::isa::{Isa, Panel, Sums};
use crate::matrix::Matrix;

/// The most inputs that one sweep of a matrix serves. The sums of that many stay in the L1 cache.
pub const MAX_INPUTS: usize = 32;
/// How far ahead of a block to prefetch, in bytes. The hardware's own prefetcher stops at the end
/// of a page, and starts late on a stream.
pub(crate) const PREFETCH_BYTES: usize = 2048;
/// The panels that GEMV finishes for each call of its sink: enough to hide the cost of the call,
/// and few enough that the sink returns before the prefetches run out.
const GEMV_PANELS: usize = 8;

/// Receives `(panel, results)`. GEMM gives that panel's result for each input. GEMV gives its one
/// input's results for several panels, starting at `panel`.
///
/// It is `dyn` so that each kernel is compiled once, and not again for each caller's closure.
pub(crate) type PanelSink<'a, T> = &'a mut dyn FnMut(usize, &[T]);

/// Takes apart the arguments of a [`PanelSink`], and calls `sink(panel, input, result)`.
#[inline(always)]
pub(crate) fn for_each_result<T>(
    input_count: usize,
    panel: usize,
    results: &[T],
    mut sink: impl FnMut(usize, usize, &T),
) {
    let (panel_step, input_step) = if input_count == 1 { (1, 0) } else { (0, 1) };
    for (index, result) in results.iter().enumerate() {
        sink(panel + index * panel_step, index * input_step, result);
    }
}

/// GEMV: passes `sink` the `finish`ed product of each panel with `input`.
#[inline(always)]
pub(crate) fn sweep_one<'a, F: Format, T: Copy + Default, const N: usize>(
    isa: impl Isa,
    format: F,
    mut panels: impl ExactSizeIterator<Item = Panel<'a>>,
    input: &[Operand<N>],
    finish: impl Fn(Sums) -> T,
    sink: PanelSink<T>,
) {
    let (mut results, panel_count) = ([T::default(); GEMV_PANELS], panels.len());
    for first in (0..panel_count).step_by(GEMV_PANELS) {
        let results = &mut results[..GEMV_PANELS.min(panel_count - first)];
        for (result, panel) in results.iter_mut().zip(&mut panels) {
            *result = finish(isa.gemv(format, panel, input));
        }
        sink(first, results);
    }
}

/// GEMM: calls `sink(panel, sums)` with each panel's sums for each of `inputs`.
#[inline(always)]
pub(crate) fn sweep_many<'a, F: Format, const N: usize>(
    isa: impl Isa,
    format: F,
    panels: impl Iterator<Item = Panel<'a>>,
    inputs: &[&[Operand<N>]],
    mut sink: impl FnMut(usize, &[Sums]),
) {
    let sums = &mut [Sums::default(); MAX_INPUTS][..inputs.len()];
    for (index, panel) in panels.enumerate() {
        isa.gemm(format, panel, inputs, sums);
        sink(index, sums);
        sums.fill(Sums::default());
    }
}

/// Multiplies `weights`, which are in `format`, by each of `inputs`.
#[inline(always)]
pub(crate) fn multiply<F: Format>(
    isa: impl Isa,
    format: F,
    weights: Matrix,
    inputs: &[&[Activation]],
    sink: PanelSink<Sums>,
) {
    let (blocks, ahead) = (weights.columns() / BLOCK, PREFETCH_BYTES.cast_signed());
    let panels = weights.panels().map(|bytes| Panel { bytes, blocks, ahead });
    match inputs {
        [input] => sweep_one(isa, format, panels, input, |sums| sums, sink),
        _ => sweep_many(isa, format, panels, inputs, sink),
    }
}
