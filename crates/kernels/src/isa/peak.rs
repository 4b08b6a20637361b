//! Loops of nothing but int8 multiply-adds in registers, whose rate no GEMM can pass.
//!
//! Each function does some rounds, in as many chains as hide an instruction's latency, and returns
//! their multiply-adds. The registers hold whatever they held, and the results are dropped.

use std::arch::asm;

/// Defines a round in which each register of the list, as `\r`, goes through `$instructions`.
macro_rules! round {
    ($(#[$attribute:meta])* $name:ident: $products:literal times [$($register:literal),+],
     $($instructions:literal),+) => {
        $(#[$attribute])*
        #[inline]
        pub(super) fn $name(rounds: usize) -> usize {
            for _ in 0..rounds {
                // SAFETY: it writes only registers that a call may, and the function has its features.
                unsafe {
                    asm!(
                        concat!(".irp r" $(, ",", $register)+),
                        $($instructions,)+
                        ".endr",
                        clobber_abi("C"),
                        options(nomem, nostack, preserves_flags),
                    );
                }
            }
            rounds * $products * [$($register),+].len()
        }
    };
}

#[cfg(target_arch = "x86_64")]
round! {
    /// AVX2 multiplies into pairs, and needs a second instruction to add those up.
    #[target_feature(enable = "avx2")]
    avx2: 32 times [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11],
    "vpmaddubsw ymm13, ymm14, ymm15",
    r"vpaddw ymm\r, ymm\r, ymm13"
}

#[cfg(target_arch = "x86_64")]
round! {
    #[target_feature(enable = "avx512f,avx512vnni")]
    avx512: 64 times [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11],
    r"vpdpbusd zmm\r, zmm14, zmm15"
}

#[cfg(target_arch = "aarch64")]
round! {
    neon: 8 times [16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31],
    r"smlal v\r\().8h, v0.8b, v1.8b"
}

#[cfg(target_arch = "aarch64")]
round! {
    #[target_feature(enable = "dotprod")]
    dotprod: 16 times [16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31],
    r"sdot v\r\().4s, v0.16b, v1.16b"
}

#[cfg(target_arch = "aarch64")]
round! {
    #[target_feature(enable = "i8mm")]
    i8mm: 32 times [16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31],
    r"smmla v\r\().4s, v0.16b, v1.16b"
}
