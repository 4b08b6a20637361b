//! The instruction sets. Each has one GEMV, one GEMM and one axpy, for any weight format.

/// Runs instructions of the x86 set whose method this appears in.
#[cfg(target_arch = "x86_64")]
macro_rules! detected {
    ($instructions:expr) => {
        // SAFETY: the method's `self` is made only after `detect` has found the instructions.
        unsafe { $instructions }
    };
}

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod interface;
#[cfg(target_arch = "aarch64")]
mod neon;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod peak;
mod scalar;
#[cfg(target_arch = "x86_64")]
mod streams;

pub(crate) use interface::{GROUP, Isa, MAX_STREAMS, Panel, SpanSums, Sums, Terms};
#[cfg(target_arch = "aarch64")]
pub(crate) use neon::{Dotprod, I8mm, Neon, to_f16};
pub(crate) use scalar::Scalar;
#[cfg(target_arch = "x86_64")]
pub(crate) use {avx2::Avx2, avx512::Avx512};
