//! The sweep over panels that GEMV, GEMM and the dot products of single rows all share.

use crate::activation::{Activation, Operand};
use crate::blocks::{BLOCK, LANES};
use crate::formats::Format;
use crate::isa::{Isa, MAX_STREAMS, Panel, Sums};
use crate::matrix::Matrix;

/// The most inputs that one sweep of a matrix serves. The sums of that many stay in the L1 cache.
pub const MAX_INPUTS: usize = 32;
/// How far ahead of a block to prefetch, in bytes. The hardware's own prefetcher stops at the end
/// of a page, and starts late on a stream.
const PREFETCH_BYTES: usize = 2048;
/// In bytes. A shorter stream of GEMV loses more by its cold start than it gains.
const SHORTEST_STREAM: usize = 16 << 10;
/// The panels of a stream that GEMV finishes for each call of its sink: enough to hide the cost of the call,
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

/// How a sweep goes through its panels: in runs of consecutive ones, which are read side by side.
#[derive(Clone, Copy)]
pub(crate) struct Streams {
    pub panels: usize,
    /// The panels in each stream. The last may have fewer.
    pub length: usize,
    /// How far ahead of a block to prefetch.
    pub prefetch_bytes: usize,
}

impl Streams {
    /// GEMM has one stream, because it is bound by arithmetic.
    #[inline(always)]
    pub fn new<I: Isa>(panels: usize, panel_bytes: usize, inputs: usize) -> Self {
        let most = if inputs == 1 { I::STREAMS } else { 1 };
        let count = (panels * panel_bytes / SHORTEST_STREAM).clamp(1, most);
        let prefetch_bytes = PREFETCH_BYTES / count;
        Self { panels, length: panels.div_ceil(count).max(1), prefetch_bytes }
    }
}

/// GEMV: passes `sink` the `finish`ed product of each panel with `input`, in any order.
#[inline(always)]
pub(crate) fn sweep_one<'a, I: Isa, F: Format, T: Copy + Default, const N: usize>(
    isa: I,
    format: F,
    Streams { panels: count, length, .. }: Streams,
    panel: impl Fn(usize) -> Panel<'a>,
    input: &[Operand<N>],
    finish: impl Fn(Sums) -> T,
    sink: PanelSink<T>,
) {
    let mut results = [[T::default(); GEMV_PANELS]; MAX_STREAMS];
    let mut panels = [Panel { bytes: &[], blocks: 0, ahead: 0 }; MAX_STREAMS];
    for first in (0..length).step_by(GEMV_PANELS) {
        let steps = GEMV_PANELS.min(length - first);
        #[expect(clippy::needless_range_loop, reason = "`step` indexes every one of `results`")]
        for step in 0..steps {
            let (mut sums, mut streams) = ([Sums::default(); MAX_STREAMS], 0);
            while streams < I::STREAMS && streams * length + first + step < count {
                panels[streams] = panel(streams * length + first + step);
                streams += 1;
            }
            if streams > 0 {
                isa.gemv(format, &panels[..streams], input, &mut sums[..streams]);
            }
            for stream in 0..streams {
                results[stream][step] = finish(sums[stream]);
            }
        }
        for (results, start) in results.iter().zip((first..count).step_by(length)) {
            sink(start, &results[..steps.min(count - start)]);
        }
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
pub(crate) fn multiply<I: Isa, F: Format>(
    isa: I,
    format: F,
    weights: Matrix,
    inputs: &[&[Activation]],
    sink: PanelSink<Sums>,
) {
    let (blocks, size) =
        (weights.columns() / BLOCK, weights.encoding.bytes(LANES, weights.columns()));
    let streams = Streams::new::<I>(weights.bytes.len() / size, size, inputs.len());
    let ahead = streams.prefetch_bytes.cast_signed();
    let panel =
        |index: usize| Panel { bytes: &weights.bytes[index * size..][..size], blocks, ahead };
    match inputs {
        [input] => sweep_one(isa, format, streams, panel, input, |sums| sums, sink),
        _ => sweep_many(isa, format, (0..streams.panels).map(panel), inputs, sink),
    }
}
