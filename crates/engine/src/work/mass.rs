//! The bytes and the arithmetic of the weights that a token goes through, in any mix of encodings.
//!
//! A device profile times the kernels of flat 4-bit codes with a narrow table. The *effort* of some
//! weights is the number of those that would take as long. The surcharges here were fitted to
//! AVX2's kernels, with weights in the cache.

use kernels::{Encoding, LANES, SUPERBLOCK, ScaleLayout};

use crate::format::Tensor;

/// Unpacking codes of 3, 5 or 6 bits, of which some are split over several bytes. Many inputs share
/// one unpacking, so only GEMV pays it.
const SPLIT_CODES: f64 = 0.35;
/// Multiplying levels that are too large for 16-bit sums, without a dot-product instruction.
const FULL_RANGE: f64 = 0.55;

/// Weights that a token goes through.
#[derive(Clone, Copy, Default)]
pub struct Mass {
    /// The number of weights, which is the number of multiply-adds.
    pub weights: f64,
    /// The size of the weights.
    pub bytes: f64,
    /// The effort of applying further scales and minimums to the blocks' sums.
    scaling: f64,
    /// The number of the weights that have 3, 5 or 6 bits.
    split_weights: f64,
    /// The number of the weights that have a wide table.
    wide_weights: f64,
    /// The number of the weights that have 8 bits.
    int8_weights: f64,
}

impl Mass {
    /// The effort in decode, with the instruction set that is named `kernels`. Codes of 8 bits need
    /// no unpacking, which makes up for their range.
    pub fn gemv_effort(&self, kernels: &str) -> f64 {
        let unpacking = SPLIT_CODES * self.split_weights;
        self.weights + self.scaling + unpacking + range_surcharge(kernels) * self.wide_weights
    }

    /// The effort for each token of a prompt, with the instruction set that is named `kernels`.
    pub fn gemm_effort(&self, kernels: &str) -> f64 {
        let full_range_weights = self.wide_weights + self.int8_weights;
        self.weights + self.scaling + range_surcharge(kernels) * full_range_weights
    }

    /// Adds so many `weights`, which take so many `bytes`.
    pub(super) fn add(&mut self, encoding: Encoding, weights: f64, bytes: f64) {
        let scaling = match encoding.scales() {
            ScaleLayout::Flat | ScaleLayout::Nested => 0.0,
            ScaleLayout::FlatMinimum | ScaleLayout::NestedMinimum => 0.05,
            ScaleLayout::Halves => 0.1,
            ScaleLayout::HalvesMinimum => 0.4,
        };
        let weights_if = |applies: bool| if applies { weights } else { 0.0 };
        self.weights += weights;
        self.bytes += bytes;
        self.scaling += scaling * weights;
        self.split_weights += weights_if(!encoding.bits().is_power_of_two());
        self.wide_weights += weights_if(encoding.is_wide());
        self.int8_weights += weights_if(encoding.bits() == 8);
    }

    /// Adds the weights in so many `bytes`. Where rows end in a short superblock, it counts up to a
    /// few percent too many.
    pub(super) fn add_bytes(&mut self, encoding: Encoding, bytes: f64) {
        let weights =
            bytes * (LANES * SUPERBLOCK) as f64 / encoding.bytes(LANES, SUPERBLOCK) as f64;
        self.add(encoding, weights, bytes);
    }

    /// Adds a tensor that a `share` of the tokens go through.
    pub(super) fn add_tensor(&mut self, tensor: &Tensor, share: f64) {
        self.add_bytes(tensor.format.0, share * tensor.data.bytes as f64);
    }
}

fn range_surcharge(kernels: &str) -> f64 {
    if matches!(kernels, "avx2" | "neon") { FULL_RANGE } else { 0.0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matrix(encoding: Encoding) -> Mass {
        let mut mass = Mass::default();
        mass.add_bytes(encoding, encoding.bytes(64, 1024) as f64);
        mass
    }

    #[test]
    fn a_matrix_has_the_same_weights_in_every_encoding() {
        for encoding in Encoding::examples() {
            assert_eq!(matrix(encoding).weights, 64.0 * 1024.0, "{encoding}");
        }
    }

    #[test]
    fn the_encoding_that_profiles_time_is_the_unit() {
        let mass = matrix(Encoding::q4([1; 16]));
        assert_eq!([mass.gemv_effort("avx2"), mass.gemm_effort("avx2")], [mass.weights; 2]);
    }

    #[test]
    fn narrower_codes_save_bytes_but_no_arithmetic() {
        let q4 = matrix(Encoding::q4([1; 16]));
        for narrow in Encoding::examples().filter(|encoding| encoding.bits() < 4).map(matrix) {
            assert!(narrow.bytes < q4.bytes && narrow.gemv_effort("neon-i8mm") > q4.weights);
        }
    }

    #[test]
    fn large_levels_cost_more_only_without_a_dot_product_instruction() {
        for mass in [Encoding::Q8, Encoding::q4([100; 16])].map(matrix) {
            assert!(mass.gemm_effort("avx2").min(mass.gemm_effort("neon")) > 1.3 * mass.weights);
            assert_eq!(mass.gemm_effort("avx512-vnni"), mass.weights);
        }
    }
}
