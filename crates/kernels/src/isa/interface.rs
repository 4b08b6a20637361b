//! What an instruction set must provide, and the arguments of its kernels.

use crate::activation::{Activation, Operand};
use crate::blocks::{BLOCK, LANES};
use crate::formats::{Format, Lanes, RowFormat};

/// One float for each row of a panel.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub(crate) struct Sums(pub [f32; LANES]);

/// The stored form of 16 rows.
#[derive(Clone, Copy)]
pub(crate) struct Panel<'a> {
    pub bytes: &'a [u8],
    /// How many blocks `bytes` has.
    pub blocks: usize,
    /// How far from each block to prefetch, in bytes.
    pub ahead: isize,
}

/// The most panels that GEMV reads side by side. The x86 kernels are written out for one and two.
pub(crate) const MAX_STREAMS: usize = 2;

/// The rows of an axpy whose factors share a scale. Sums of narrow weights then fit 16-bit lanes.
pub(crate) const GROUP: usize = 16;

/// One span of a group of rows, which is padded to whole fours with factors of zero.
pub(crate) struct Terms<'a, B> {
    pub blocks: &'a [[&'a B; 4]],
    pub factors: &'a Factors,
}

/// A group's factors for one span. No code is -128.
#[derive(Default)]
pub(crate) struct Factors {
    /// For each four rows and each lane.
    pub codes: [[[i8; 4]; LANES]; GROUP / 4],
    pub scales: [f32; LANES],
}

/// One span of the sum, by lane.
pub(crate) type SpanSums = [[f32; BLOCK]; LANES];

/// An instruction set. Holding a value proves that the CPU has it.
///
/// For each row and input, GEMV and GEMM start from zero and take the blocks in order, each through
/// `BlockScales::add`. An input must be as long as the panel.
pub(crate) trait Isa: Lanes {
    /// How many vectors a loop can accumulate in without spilling registers.
    const ACCUMULATORS: usize;
    /// How many places in memory GEMV reads side by side, up to [`MAX_STREAMS`]. An x86 core keeps
    /// more cache misses in flight for two streams than for one, whatever is prefetched.
    const STREAMS: usize = 1;

    fn name(self) -> &'static str;
    /// Runs `body` with the set's features on. Only code inlined into it gains from them.
    fn enabled<R>(self, body: impl FnOnce() -> R) -> R;

    /// Does `rounds` of bare int8 multiply-adds, and returns their number. 0 without SIMD.
    fn bare_products(self, rounds: usize) -> usize;

    fn quantize(self, values: &[f32; BLOCK]) -> Activation;
    /// `panels` are up to [`Self::STREAMS`] of one length. Each has an entry in `sums`, which is zero.
    fn gemv<F: Format, const N: usize>(
        self,
        format: F,
        panels: &[Panel],
        input: &[Operand<N>],
        sums: &mut [Sums],
    );
    /// `sums` has one entry for each input, and must be zero. Each input must be as long as the
    /// panel, because it is read unchecked: every caller goes through `dispatch.rs`, which checks.
    fn gemm<F: Format, const N: usize>(
        self,
        format: F,
        panel: Panel,
        inputs: &[&[Operand<N>]],
        sums: &mut [Sums],
    );

    /// As `quantize`, but a block is one lane of all the rows.
    fn quantize_lanes(self, rows: &[[[f32; LANES]; 4]]) -> Factors;
    /// For each lane and each column of one strip: `sum = fma(dot over the rows, scale, sum)`.
    fn axpy<F: RowFormat>(
        self,
        format: F,
        terms: &Terms<F::Block>,
        strip: usize,
        sums: &mut SpanSums,
    );

    /// Asks for the bytes that lie `distance` beyond `block`. They need not exist.
    fn prefetch<B>(self, block: &B, distance: isize);

    fn load(self, values: &[f32; LANES]) -> Self::Vector;
    fn unload(self, vector: Self::Vector) -> [f32; LANES];
    fn add(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
    fn sub(self, a: Self::Vector, b: Self::Vector) -> Self::Vector;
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
