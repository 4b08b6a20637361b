//! Seeded inputs, and ways to compare the kernels' results.

use pi2_kernels::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

pub fn config() -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(1);
    ProptestConfig { cases: 48, rng_seed, failure_persistence: None, ..Default::default() }
}

pub struct Noise(pub u64);

impl Noise {
    pub fn bits(&mut self) -> u32 {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 32) as u32
    }

    pub fn floats(&mut self, count: usize, scale: f32) -> Vec<f32> {
        (0..count).map(|_| self.bits().cast_signed() as f32 / i32::MAX as f32 * scale).collect()
    }
}

pub fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

pub fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

/// Runs `kernel` on every instruction set, and returns the result on which they all agree.
pub fn agreed(kernel: impl Fn(Kernels) -> Vec<f32>) -> Vec<f32> {
    let reference = kernel(Kernels::scalar());
    for kernels in Kernels::available() {
        assert_eq!(bits(&kernel(kernels)), bits(&reference), "{}", kernels.name());
    }
    reference
}

pub fn quantized(kernels: Kernels, values: &[f32]) -> Vec<Activation> {
    let mut blocks = vec![Activation::default(); values.len() / BLOCK];
    kernels.quantize(values, &mut blocks);
    blocks
}
