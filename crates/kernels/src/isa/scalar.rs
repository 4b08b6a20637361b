//! The portable reference. The other instruction sets must match it bit for bit.

use std::array::from_fn;

use half::f16;

use super::interface::{Factors, Isa, Panel, SpanSums, Sums, Terms};
use crate::activation::{Activation, Operand, Rounding};
use crate::blocks::{BLOCK, LANES, STRIP};
use crate::formats::{BlockProducts, Format, Lanes, NARROW_LIMIT, RowFormat, Superblock};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Scalar;

/// Magnitudes order as their bits do, and a NaN beats them all, so it reaches the scale.
fn peak(values: impl Iterator<Item = f32>) -> f32 {
    f32::from_bits(values.map(|value| value.abs().to_bits()).fold(0, u32::max))
}

type Vector = [f32; LANES];

/// The exact sums of one row of a block times an input.
#[inline(never)]
fn products<const N: usize>(
    levels: [i8; BLOCK],
    input: &Operand<N>,
    lane: usize,
    by_half: bool,
) -> BlockProducts<f32> {
    let (mut dots, mut offsets) = ([0; 2], [0; 2]);
    for (column, level) in levels.into_iter().enumerate() {
        let code = i32::from(input.quads[column / 4][lane][column % 4]);
        let part = if by_half { column / (BLOCK / 2) } else { 0 };
        dots[part] += i32::from(level) * code;
        offsets[part] -= i32::from(NARROW_LIMIT) * code;
    }
    let floats = |sums: [i32; 2]| sums.map(|sum| sum as f32);
    BlockProducts { dots: floats(dots), offsets: floats(offsets), input_scale: input.scales[lane] }
}

impl Lanes for Scalar {
    type Vector = Vector;

    fn splat(self, value: f32) -> Vector {
        [value; LANES]
    }

    // Inlined, these 16 conversions would be copied into every unrolled loop, and slow the build.
    #[inline(never)]
    fn load_f16(self, values: &[f16; LANES]) -> Vector {
        values.map(f16::to_f32)
    }

    fn load_i8(self, values: &[i8; LANES]) -> Vector {
        values.map(f32::from)
    }

    fn mul(self, a: Vector, b: Vector) -> Vector {
        from_fn(|i| a[i] * b[i])
    }
}

impl Isa for Scalar {
    const ACCUMULATORS: usize = 4;

    fn bare_products(self, _: usize) -> usize {
        0
    }

    fn name(self) -> &'static str {
        "scalar"
    }

    fn enabled<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    fn quantize(self, values: &[f32; BLOCK]) -> Activation {
        let Rounding { scale, factor } = Rounding::for_peak(peak(values.iter().copied()));
        let codes = values.map(|value| (value * factor).round_ties_even() as i8);
        let mut pair_offsets = [[0; 2]; 2];
        for (column, &code) in codes.iter().enumerate() {
            pair_offsets[column / 16][column / 2 % 2] -= i16::from(NARROW_LIMIT) * i16::from(code);
        }
        Activation::new(codes, scale, pair_offsets)
    }

    #[inline(never)]
    fn gemv<F: Format, const N: usize>(
        self,
        format: F,
        panels: &[Panel],
        input: &[Operand<N>],
        sums: &mut [Sums],
    ) {
        let (panel, sums) = (panels[0], &mut sums[0]);
        for Superblock { first, units, blocks } in F::superblocks(panel.bytes, panel.blocks) {
            for (block, input) in blocks.iter().zip(&input[first..]) {
                let scales = F::scales(self, units, block);
                for (row, sum) in sums.0.iter_mut().enumerate() {
                    let levels = format.levels(block, row);
                    let products = products(levels, input, row % N, F::SCALES.has_halves());
                    *sum = scales.select(|all| all[row]).add(F::SCALES, products, *sum);
                }
            }
        }
    }

    fn gemm<F: Format, const N: usize>(
        self,
        format: F,
        panel: Panel,
        inputs: &[&[Operand<N>]],
        sums: &mut [Sums],
    ) {
        for (input, sums) in inputs.iter().zip(sums) {
            self.gemv(format, &[panel], input, std::slice::from_mut(sums));
        }
    }

    fn quantize_lanes(self, rows: &[[[f32; LANES]; 4]]) -> Factors {
        let mut factors = Factors::default();
        for lane in 0..LANES {
            let Rounding { scale, factor } =
                Rounding::for_peak(peak(rows.iter().flatten().map(|row| row[lane])));
            factors.scales[lane] = scale;
            for (codes, four) in factors.codes.iter_mut().zip(rows) {
                codes[lane] = four.map(|row| (row[lane] * factor).round_ties_even() as i8);
            }
        }
        factors
    }

    fn axpy<F: RowFormat>(
        self,
        format: F,
        terms: &Terms<F::Block>,
        strip: usize,
        sums: &mut SpanSums,
    ) {
        for (lane, sums) in sums.iter_mut().enumerate() {
            let mut dots = [0; STRIP];
            let factors = terms.factors.codes.iter().flat_map(|four| four[lane]);
            for (block, factor) in terms.blocks.as_flattened().iter().zip(factors) {
                for (dot, &weight) in
                    dots.iter_mut().zip(&format.levels(block, lane)[strip * STRIP..])
                {
                    *dot += i32::from(weight) * i32::from(factor);
                }
            }
            for (sum, dot) in sums[strip * STRIP..].iter_mut().zip(dots) {
                *sum = (dot as f32).mul_add(terms.factors.scales[lane], *sum);
            }
        }
    }

    fn prefetch<B>(self, _: &B, _: isize) {}

    fn load(self, values: &Vector) -> Vector {
        *values
    }

    fn unload(self, vector: Vector) -> Vector {
        vector
    }

    fn add(self, a: Vector, b: Vector) -> Vector {
        from_fn(|i| a[i] + b[i])
    }

    fn sub(self, a: Vector, b: Vector) -> Vector {
        from_fn(|i| a[i] - b[i])
    }

    fn div(self, a: Vector, b: Vector) -> Vector {
        from_fn(|i| a[i] / b[i])
    }

    // On x86 this is 16 calls into libm, so one more call costs little and saves much code.
    #[inline(never)]
    fn fma(self, a: Vector, b: Vector, c: Vector) -> Vector {
        from_fn(|i| a[i].mul_add(b[i], c[i]))
    }

    fn max(self, a: Vector, b: Vector) -> Vector {
        from_fn(|i| if a[i] > b[i] { a[i] } else { b[i] })
    }

    fn min(self, a: Vector, b: Vector) -> Vector {
        from_fn(|i| if a[i] < b[i] { a[i] } else { b[i] })
    }

    fn low_bits_to_exponent(self, a: Vector) -> Vector {
        a.map(|lane| f32::from_bits(lane.to_bits() << 23))
    }
}
