//! What an instruction set must provide, and the sweep over a matrix that all of them share.

use half::f16;

use crate::MAX_INPUTS;
use crate::axpy::{Factors, SpanSums, Terms};
use crate::blocks::{Activation, BLOCK, Block4, Block8, Encoding, LANES, Operand, Table};

/// One float for each row of a panel.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub(crate) struct Sums(pub [f32; LANES]);

/// The blocks of a panel, and how far from each to prefetch.
pub(crate) struct Panel<'a, B> {
    pub blocks: &'a [B],
    pub ahead: isize,
}

impl<'a, B: bytemuck::Pod> Panel<'a, B> {
    #[inline(always)]
    fn new(bytes: &'a [u8], ahead: isize) -> Self {
        Self { blocks: bytemuck::cast_slice(bytes), ahead }
    }
}

/// An instruction set. Holding a value proves that the CPU has it.
///
/// The panel methods compute, for each row and input, `sum = fma(dot, weight scale * input scale,
/// sum)` over the blocks in order, starting from zero. Their inputs are as long as the panel.
pub(crate) trait Isa: Copy {
    /// 16 floats, in however many registers that takes.
    type Vector: Copy;
    /// How many vectors a loop can accumulate in without spilling registers.
    const ACCUMULATORS: usize;

    fn name(self) -> &'static str;
    /// Runs `body` with the set's features on. Only code inlined into it gains from them.
    fn enabled<R>(self, body: impl FnOnce() -> R) -> R;

    fn quantize(self, values: &[f32; BLOCK]) -> Activation;
    fn gemv_q4<const N: usize>(
        self,
        table: Table,
        panel: Panel<Block4>,
        input: &[Operand<N>],
    ) -> Sums;
    fn gemv_q8<const N: usize>(self, panel: Panel<Block8>, input: &[Operand<N>]) -> Sums;
    fn gemm_q4<const N: usize>(
        self,
        table: Table,
        panel: Panel<Block4>,
        inputs: &[&[Operand<N>]],
        sums: &mut [Sums],
    );
    fn gemm_q8<const N: usize>(
        self,
        panel: Panel<Block8>,
        inputs: &[&[Operand<N>]],
        sums: &mut [Sums],
    );

    /// As `quantize`, but a block is one lane of all the rows.
    fn quantize_lanes(self, rows: &[[[f32; LANES]; 4]]) -> Factors;
    /// For each lane and each column of one strip: `sum = fma(dot over the rows, scale, sum)`.
    fn axpy_q4(self, table: Table, terms: &Terms<Block4>, strip: usize, sums: &mut SpanSums);
    fn axpy_q8(self, terms: &Terms<Block8>, strip: usize, sums: &mut SpanSums);

    /// Asks for the bytes that lie `distance` beyond `block`. They need not exist.
    fn prefetch<B>(self, block: &B, distance: isize);

    fn splat(self, value: f32) -> Self::Vector;
    fn load(self, values: &[f32; LANES]) -> Self::Vector;
    fn load_f16(self, values: &[f16; LANES]) -> Self::Vector;
    fn unload(self, vector: Self::Vector) -> [f32; LANES];
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn mul(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn div(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `a * b + c`, rounded once.
    fn fma(self, a: Self::Vector, b: Self::Vector, c: Self::Vector) -> Self::Vector;
    /// `b` where either is NaN.
    fn max(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// `b` where either is NaN.
    fn min(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    /// Shifts each lane's bits left by 23, so that its lowest bits become the exponent.
    fn low_bits_to_exponent(self, a: Self::Vector) -> Self::Vector;
}

/// Calls `sink(panel, input, sums)` for each panel, given with its prefetch distance.
#[inline(always)]
pub(crate) fn sweep<'a, const N: usize>(
    isa: impl Isa,
    encoding: Encoding,
    panels: impl Iterator<Item = (&'a [u8], isize)>,
    inputs: &[&[Operand<N>]],
    mut sink: impl FnMut(usize, usize, &[f32; LANES]),
) {
    if let [input] = inputs {
        for (index, (bytes, ahead)) in panels.enumerate() {
            let sums = match encoding {
                Encoding::Q4(table) => isa.gemv_q4(table, Panel::new(bytes, ahead), input),
                Encoding::Q8 => isa.gemv_q8(Panel::new(bytes, ahead), input),
            };
            sink(index, 0, &sums.0);
        }
        return;
    }
    let sums = &mut [Sums::default(); MAX_INPUTS][..inputs.len()];
    for (index, (bytes, ahead)) in panels.enumerate() {
        match encoding {
            Encoding::Q4(table) => isa.gemm_q4(table, Panel::new(bytes, ahead), inputs, sums),
            Encoding::Q8 => isa.gemm_q8(Panel::new(bytes, ahead), inputs, sums),
        }
        for (input, sums) in sums.iter_mut().enumerate() {
            sink(index, input, &sums.0);
            *sums = Sums::default();
        }
    }
}
