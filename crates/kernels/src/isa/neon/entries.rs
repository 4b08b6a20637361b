//! The functions that the kernels of `products` are compiled into.
//!
//! GEMV and GEMM are never inlined, so the sets that have dotprod share one copy for each format.
//! A copy in every set's sweep would add minutes to a build on a phone.

use super::dots::{Dots, Sdot};
use super::products;
use crate::activation::Operand;
use crate::formats::{Format, RowFormat};
use crate::isa::interface::{Panel, SpanSums, Sums, Terms};

/// # Safety
/// `D` must need no more than plain NEON.
pub(super) mod baseline {
    pub(in crate::isa::neon) use super::products::axpy;
    use super::*;

    #[inline(never)]
    pub(crate) unsafe fn gemv<D: Dots, F: Format, const N: usize>(
        format: F,
        panel: Panel,
        input: &[Operand<N>],
    ) -> Sums {
        // SAFETY: the caller vouches for `D`.
        unsafe { products::gemv::<D, F, N>(format, panel, input) }
    }

    #[inline(never)]
    pub(crate) unsafe fn gemm<D: Dots, F: Format, const N: usize>(
        format: F,
        panel: Panel,
        inputs: &[&[Operand<N>]],
        sums: &mut [Sums],
    ) {
        // SAFETY: the caller vouches for `D`.
        unsafe { products::gemm::<D, F, N>(format, panel, inputs, sums) }
    }
}

pub(super) mod dotprod {
    use super::*;

    #[inline(never)]
    #[target_feature(enable = "dotprod")]
    pub(crate) fn gemv<F: Format, const N: usize>(
        format: F,
        panel: Panel,
        input: &[Operand<N>],
    ) -> Sums {
        // SAFETY: this function has dotprod.
        unsafe { products::gemv::<Sdot, F, N>(format, panel, input) }
    }

    #[inline(never)]
    #[target_feature(enable = "dotprod")]
    pub(crate) fn gemm<F: Format, const N: usize>(
        format: F,
        panel: Panel,
        inputs: &[&[Operand<N>]],
        sums: &mut [Sums],
    ) {
        // SAFETY: this function has dotprod.
        unsafe { products::gemm::<Sdot, F, N>(format, panel, inputs, sums) }
    }

    /// # Safety
    /// The CPU must have dotprod.
    #[inline(always)]
    pub(crate) unsafe fn axpy<F: RowFormat>(
        format: F,
        terms: &Terms<F::Block>,
        strip: usize,
        sums: &mut SpanSums,
    ) {
        // SAFETY: the caller vouches for dotprod.
        unsafe { products::axpy::<Sdot, F>(format, terms, strip, sums) }
    }
}
