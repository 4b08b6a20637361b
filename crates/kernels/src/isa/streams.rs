//! GEMV's loop on x86, which reads two panels side by side.

use super::interface::{Isa, MAX_STREAMS, Panel, Sums};
use crate::activation::Operand;
use crate::formats::Format;

/// Calls `add(units, block, operand, sums)` for a block of each of the first
/// `STREAMS` panels in turn.
#[inline(always)]
pub(super) fn interleave_blocks<F: Format, const N: usize, const STREAMS: usize>(
    isa: impl Isa,
    panels: &[Panel],
    input: &[Operand<N>],
    results: &mut [Sums],
    add: impl Fn(&F::Units, &F::Block, &Operand<N>, &mut Sums),
) {
    let (panels, mut sums) = ([panels[0], panels[STREAMS - 1]], [Sums::default(); MAX_STREAMS]);
    let [first, last] = two!(|s| F::superblocks(panels[s].bytes, panels[0].blocks));
    for (first, last) in first.zip(last) {
        two!(|s| if s < STREAMS {
            isa.prefetch([first.units, last.units][s], panels[s].ahead);
        });
        for (blocks, operand) in first.blocks.iter().zip(last.blocks).zip(&input[first.first..]) {
            two!(|s| if s < STREAMS {
                let (units, block) = [(first.units, blocks.0), (last.units, blocks.1)][s];
                isa.prefetch(block, panels[s].ahead);
                add(units, block, operand, &mut sums[s]);
            });
        }
    }
    results[..STREAMS].copy_from_slice(&sums[..STREAMS]);
}
