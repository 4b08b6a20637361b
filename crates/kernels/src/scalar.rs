//! The portable reference. The other instruction sets must match it bit for bit.

use std::array::from_fn;

use half::f16;

use crate::blocks::{Activation, BLOCK, Block4, Block8, LANES, Table};
use crate::isa::{Isa, Sums};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Scalar;

/// The scale of a block whose largest magnitude is `peak`, and the factor that quantizes it.
#[inline(always)]
pub(crate) fn activation_scale(peak: f32) -> (f32, f32) {
    // Below this the factor would overflow; such a block counts as zero.
    const SMALLEST: f32 = 1e-30;
    (peak / 127.0, if peak > SMALLEST { 127.0 / peak } else { 0.0 })
}

fn accumulate(sum: &mut f32, scale: f16, weights: [i8; BLOCK], input: &Activation) {
    let products = weights.iter().zip(input.codes).map(|(&w, a)| i32::from(w) * i32::from(a));
    *sum = (products.sum::<i32>() as f32).mul_add(scale.to_f32() * input.scale, *sum);
}

type Vector = [f32; LANES];

impl Isa for Scalar {
    type Vector = Vector;
    const ACCUMULATORS: usize = 4;

    fn name(self) -> &'static str {
        "scalar"
    }

    fn enabled<R>(self, body: impl FnOnce() -> R) -> R {
        body()
    }

    fn quantize(self, values: &[f32; BLOCK]) -> Activation {
        // Magnitudes order as their bits do, and a NaN beats them all, so it reaches the scale.
        let peak = values.iter().map(|value| value.abs().to_bits()).fold(0, u32::max);
        let (scale, factor) = activation_scale(f32::from_bits(peak));
        let codes = values.map(|value| (value * factor).round_ties_even() as i8);
        let mut pair_offsets = [[0; 2]; 2];
        for (column, &code) in codes.iter().enumerate() {
            pair_offsets[column / 16][column / 2 % 2] -= i16::from(Table::LIMIT) * i16::from(code);
        }
        let offset = pair_offsets.as_flattened().iter().map(|&part| i32::from(part)).sum();
        Activation { codes, scale, offset, pair_offsets }
    }

    fn gemv_q4(self, table: Table, panel: &[Block4], input: &[Activation]) -> Sums {
        let mut sums = Sums::default();
        for (block, input) in panel.iter().zip(input) {
            for (row, sum) in sums.0.iter_mut().enumerate() {
                accumulate(sum, block.scales[row], block.row(table, row), input);
            }
        }
        sums
    }

    fn gemv_q8(self, panel: &[Block8], input: &[Activation]) -> Sums {
        let mut sums = Sums::default();
        for (block, input) in panel.iter().zip(input) {
            for (row, sum) in sums.0.iter_mut().enumerate() {
                accumulate(sum, block.scales[row], block.row(row), input);
            }
        }
        sums
    }

    fn gemm_q4(self, table: Table, panel: &[Block4], inputs: &[&[Activation]], sums: &mut [Sums]) {
        for (input, sums) in inputs.iter().zip(sums) {
            *sums = self.gemv_q4(table, panel, input);
        }
    }

    fn gemm_q8(self, panel: &[Block8], inputs: &[&[Activation]], sums: &mut [Sums]) {
        for (input, sums) in inputs.iter().zip(sums) {
            *sums = self.gemv_q8(panel, input);
        }
    }

    fn splat(self, value: f32) -> Vector {
        [value; LANES]
    }

    fn load(self, values: &Vector) -> Vector {
        *values
    }

    fn load_f16(self, values: &[f16; LANES]) -> Vector {
        values.map(f16::to_f32)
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

    fn mul(self, a: Vector, b: Vector) -> Vector {
        from_fn(|i| a[i] * b[i])
    }

    fn div(self, a: Vector, b: Vector) -> Vector {
        from_fn(|i| a[i] / b[i])
    }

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
