//! Float kernels, written once for every instruction set.
//!
//! They use plain loops, not iterator closures: a closure that the compiler declines to inline
//! would be built without the instruction set's features.

use half::f16;

use crate::blocks::LANES;
use crate::isa::Isa;

/// Folds the lanes in a fixed tree, so that the result does not depend on the register width.
/// The levels are written out, because the compiler may leave a loop over them scalar.
#[inline(always)]
pub(crate) fn reduce(lanes: [f32; LANES], combine: impl Fn(f32, f32) -> f32) -> f32 {
    let eight = eight!(|i| combine(lanes[i], lanes[i + 8]));
    let four = unrolled!(i, combine(eight[i], eight[i + 4]), 0 1 2 3);
    let two = two!(|i| combine(four[i], four[i + 2]));
    combine(two[0], two[1])
}

#[inline(always)]
pub(crate) fn sum<I: Isa>(isa: I, vector: I::Vector) -> f32 {
    reduce(isa.unload(vector), |a, b| a + b)
}

/// `e^x`. It is exactly 1 at 0 and exactly 0 below -88, which attention's masking relies on.
#[inline(always)]
pub(crate) fn exp<I: Isa>(isa: I, x: I::Vector) -> I::Vector {
    // Adding this rounds to an integer and leaves it, plus the exponent's bias, in the low bits.
    const ROUND: f32 = 12_582_912.0 + 127.0;
    // The Taylor series of 2^f, highest term first. On [-1/2, 1/2] it errs by under 2e-7.
    const SERIES: [f32; 6] =
        [1.333_355_8e-3, 9.618_129e-3, 5.550_411e-2, 0.240_226_5, std::f32::consts::LN_2, 1.0];

    let power = isa.mul(x, isa.splat(std::f32::consts::LOG2_E));
    let power = isa.min(isa.splat(127.0), isa.max(isa.splat(-127.0), power));
    let rounded = isa.add(power, isa.splat(ROUND));
    let fraction = isa.sub(power, isa.sub(rounded, isa.splat(ROUND)));
    let mut series = isa.splat(1.540_353e-4);
    for coefficient in SERIES {
        series = isa.fma(series, fraction, isa.splat(coefficient));
    }
    isa.mul(series, isa.low_bits_to_exponent(rounded))
}

#[inline(always)]
pub(crate) fn exp_shifted(isa: impl Isa, values: &mut [f32], shift: f32, scale: f32) {
    for values in values.as_chunks_mut().0 {
        let x = isa.mul(isa.sub(isa.load(values), isa.splat(shift)), isa.splat(scale));
        *values = isa.unload(exp(isa, x));
    }
}

#[inline(always)]
pub(crate) fn silu(isa: impl Isa, values: &mut [f32]) {
    for values in values.as_chunks_mut().0 {
        let x = isa.load(values);
        let denominator = isa.add(isa.splat(1.0), exp(isa, isa.sub(isa.splat(0.0), x)));
        *values = isa.unload(isa.div(x, denominator));
    }
}

#[inline(always)]
pub(crate) fn sigmoid(isa: impl Isa, values: &mut [f32], slope: f32) {
    for values in values.as_chunks_mut().0 {
        let falling = exp(isa, isa.mul(isa.load(values), isa.splat(-slope)));
        *values = isa.unload(isa.div(isa.splat(1.0), isa.add(isa.splat(1.0), falling)));
    }
}

#[inline(always)]
pub(crate) fn swish(isa: impl Isa, values: &mut [f32], linear: f32, cubic: f32) {
    for values in values.as_chunks_mut().0 {
        let x = isa.load(values);
        let slope = isa.fma(isa.mul(x, x), isa.splat(-cubic), isa.splat(-linear));
        *values = isa.unload(isa.div(x, isa.add(isa.splat(1.0), exp(isa, isa.mul(x, slope)))));
    }
}

#[inline(always)]
pub(crate) fn rms_norm(
    isa: impl Isa,
    x: &[f32],
    gains: &[f32],
    width: usize,
    epsilon: f32,
    out: &mut [f32],
) {
    let x = x.as_chunks().0;
    let mut squares = isa.splat(0.0);
    for x in x {
        squares = isa.fma(isa.load(x), isa.load(x), squares);
    }
    let scale = isa.splat(1.0 / (sum(isa, squares) / width as f32 + epsilon).sqrt());
    for ((out, x), gains) in out.as_chunks_mut().0.iter_mut().zip(x).zip(gains.as_chunks().0) {
        *out = isa.unload(isa.mul(isa.mul(isa.load(x), scale), isa.load(gains)));
    }
}

#[inline(always)]
pub(crate) fn layer_norm(
    isa: impl Isa,
    x: &[f32],
    gains: &[f32],
    biases: &[f32],
    width: usize,
    epsilon: f32,
    out: &mut [f32],
) {
    let (mut total, mut squares) = (isa.splat(0.0), isa.splat(0.0));
    for x in x.as_chunks().0 {
        total = isa.add(total, isa.load(x));
    }
    let mean = isa.splat(sum(isa, total) / width as f32);
    for (out, x) in out.as_chunks_mut().0.iter_mut().zip(x.as_chunks().0) {
        *out = isa.unload(isa.sub(isa.load(x), mean));
    }
    out[width..].fill(0.0);
    let out = out.as_chunks_mut().0;
    for centred in &*out {
        squares = isa.fma(isa.load(centred), isa.load(centred), squares);
    }
    let scale = isa.splat(1.0 / (sum(isa, squares) / width as f32 + epsilon).sqrt());
    for ((out, gains), biases) in out.iter_mut().zip(gains.as_chunks().0).zip(biases.as_chunks().0)
    {
        *out =
            isa.unload(isa.fma(isa.mul(isa.load(out), scale), isa.load(gains), isa.load(biases)));
    }
}

#[inline(always)]
pub(crate) fn gelu(isa: impl Isa, values: &mut [f32]) {
    // The normal distribution's tail, from formula 26.2.17 of Abramowitz and Stegun.
    const SERIES: [f32; 5] = [1.330_274_5, -1.821_256, 1.781_477_9, -0.356_563_78, 0.319_381_53];
    const DENSITY_AT_ZERO: f32 = 0.398_942_3;
    let (zero, one) = (isa.splat(0.0), isa.splat(1.0));
    for values in values.as_chunks_mut().0 {
        let x = isa.load(values);
        let size = isa.max(isa.sub(zero, x), x);
        let t = isa.div(one, isa.fma(size, isa.splat(0.231_641_9), one));
        let mut tail = zero;
        for coefficient in SERIES {
            tail = isa.mul(isa.add(tail, isa.splat(DENSITY_AT_ZERO * coefficient)), t);
        }
        let tail = isa.mul(tail, exp(isa, isa.mul(isa.mul(x, x), isa.splat(-0.5))));
        *values = isa.unload(isa.sub(isa.max(zero, x), isa.mul(size, tail)));
    }
}

#[inline(always)]
pub(crate) fn dot_f16(isa: impl Isa, weights: &[f16], x: &[f32]) -> f32 {
    let weights = weights.as_chunks().0.as_chunks::<2>().0;
    let mut sums = [isa.splat(0.0); 2];
    for (weights, x) in weights.iter().zip(x.as_chunks().0.as_chunks::<2>().0) {
        for i in 0..2 {
            sums[i] = isa.fma(isa.load_f16(&weights[i]), isa.load(&x[i]), sums[i]);
        }
    }
    sum(isa, isa.add(sums[0], sums[1]))
}
