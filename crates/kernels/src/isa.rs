//! What an instruction set must provide, and the sweep over a matrix that all of them share.

use half::f16;

use crate::MAX_INPUTS;
use crate::blocks::{Activation, BLOCK, Block4, Block8, Encoding, LANES, Matrix, Table};

/// One float for each row of a panel.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub(crate) struct Sums(pub [f32; LANES]);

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
    fn gemv_q4(self, table: Table, panel: &[Block4], input: &[Activation]) -> Sums;
    fn gemv_q8(self, panel: &[Block8], input: &[Activation]) -> Sums;
    fn gemm_q4(self, table: Table, panel: &[Block4], inputs: &[&[Activation]], sums: &mut [Sums]);
    fn gemm_q8(self, panel: &[Block8], inputs: &[&[Activation]], sums: &mut [Sums]);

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

#[inline(always)]
pub(crate) fn multiply(
    isa: impl Isa,
    weights: Matrix,
    inputs: &[&[Activation]],
    sink: &mut impl FnMut(usize, usize, &[f32; LANES]),
) {
    let panels = weights.bytes.chunks_exact(weights.encoding.bytes(LANES, weights.columns()));
    let rows = (0..).step_by(LANES);
    if let [input] = inputs {
        for (panel, row) in panels.zip(rows) {
            let sums = match weights.encoding {
                Encoding::Q4(table) => isa.gemv_q4(table, bytemuck::cast_slice(panel), input),
                Encoding::Q8 => isa.gemv_q8(bytemuck::cast_slice(panel), input),
            };
            sink(0, row, &sums.0);
        }
        return;
    }
    let sums = &mut [Sums::default(); MAX_INPUTS][..inputs.len()];
    for (panel, row) in panels.zip(rows) {
        match weights.encoding {
            Encoding::Q4(table) => isa.gemm_q4(table, bytemuck::cast_slice(panel), inputs, sums),
            Encoding::Q8 => isa.gemm_q8(bytemuck::cast_slice(panel), inputs, sums),
        }
        for (input, sums) in sums.iter_mut().enumerate() {
            sink(input, row, &sums.0);
            *sums = Sums::default();
        }
    }
}
