//! Instructions that stable Rust has no intrinsic for, or that the compiler would replace.

use std::arch::aarch64::*;
use std::arch::asm;

/// Defines a function that is one instruction on vector registers.
macro_rules! instruction {
    ($(#[$attribute:meta])* $name:ident$(<$lane:ident>)?($($argument:ident: $kind:ty),+) -> $result:ty,
     $text:literal, $direction:ident($($start:ident)?), $($input:ident),+) => {
        $(#[$attribute])*
        #[inline]
        pub(super) fn $name$(<const $lane: i32>)?($($argument: $kind),+) -> $result {
            let result;
            // SAFETY: it touches only the registers named, and the function has its feature.
            unsafe {
                asm!(
                    $text,
                    $direction(vreg) $($start =>)? result,
                    $(in(vreg) $input,)+
                    $(const $lane,)?
                    options(pure, nomem, nostack, preserves_flags),
                );
            }
            result
        }
    };
}

instruction! {
    /// Adds to each 32-bit lane the dot product of its four bytes in `a` and in `b`.
    #[target_feature(enable = "dotprod")]
    sdot(sums: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t,
    "sdot {:v}.4s, {:v}.16b, {:v}.16b", inout(sums), a, b
}

instruction! {
    /// `sdot` with one lane of `b` for all.
    #[target_feature(enable = "dotprod")]
    sdot_lane<LANE>(sums: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t,
    "sdot {:v}.4s, {:v}.16b, {:v}.4b[{}]", inout(sums), a, b
}

instruction! {
    /// Adds to lane `2 * i + j` the dot product of half `i` of `a` and half `j` of `b`.
    #[target_feature(enable = "i8mm")]
    smmla(sums: int32x4_t, a: int8x16_t, b: int8x16_t) -> int32x4_t,
    "smmla {:v}.4s, {:v}.16b, {:v}.16b", inout(sums), a, b
}

// As intrinsics, these two have their high halves moved out of loops, into registers of their own.
// GEMM then spills.
instruction! {
    /// The products of the high eight bytes.
    smull2(a: int8x16_t, b: int8x16_t) -> int16x8_t,
    "smull2 {:v}.8h, {:v}.16b, {:v}.16b", lateout(), a, b
}

instruction! {
    /// The products of the high eight bytes, added to `sums`.
    smlal2(sums: int16x8_t, a: int8x16_t, b: int8x16_t) -> int16x8_t,
    "smlal2 {:v}.8h, {:v}.16b, {:v}.16b", inout(sums), a, b
}

instruction! {
    /// The first four of eight f16 values.
    widen_low(halves: uint16x8_t) -> float32x4_t,
    "fcvtl {:v}.4s, {:v}.4h", lateout(), halves
}

instruction! {
    /// The last four of eight f16 values.
    widen_high(halves: uint16x8_t) -> float32x4_t,
    "fcvtl2 {:v}.4s, {:v}.8h", lateout(), halves
}

instruction! {
    /// Four values as f16.
    narrow(values: float32x4_t) -> uint16x4_t,
    "fcvtn {:v}.4h, {:v}.4s", lateout(), values
}

#[inline(always)]
pub(super) fn prefetch<B>(block: &B, distance: isize) {
    let ahead = std::ptr::from_ref(block).cast::<u8>().wrapping_offset(distance);
    macro_rules! lines {
        ($($line:literal)+) => {$(
            if 64 * $line < size_of::<B>() {
                // SAFETY: a prefetch is a hint, and does not fault at any address.
                unsafe {
                    asm!(
                        "prfm pldl1keep, [{}, #{}]",
                        in(reg) ahead,
                        const 64 * $line,
                        options(readonly, nostack, preserves_flags),
                    );
                }
            }
        )+};
    }
    lines!(0 1 2 3 4 5 6 7 8);
}
