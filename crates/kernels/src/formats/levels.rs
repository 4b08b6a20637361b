//! The integers that codes stand for.

use super::vectors::ByteVector;

/// The level of each code of up to 4 bits. Narrower codes use only the first entries.
pub type Table = [i8; 16];

/// Levels within ± this much multiply fastest. Eight products with int8 then fit a 16-bit lane
/// (8 * 32 * 127 = 32512), which saves AVX2 and plain NEON half of their instructions.
pub const NARROW_LIMIT: i8 = 32;

/// How large a format's levels can be. Each instruction set picks its multiply by this.
#[derive(Clone, Copy)]
pub(crate) enum WeightRange {
    /// From 0 to below [`NARROW_LIMIT`], so x86 needs no bias.
    Unsigned,
    /// Within ±[`NARROW_LIMIT`].
    Narrow,
    /// Any int8.
    Full,
}

/// A way of turning codes of `BITS` bits into levels.
pub(crate) trait Levels: Copy {
    const RANGE: WeightRange;

    /// Each code's level plus `bias`, wrapping.
    fn of<const BITS: usize, V: ByteVector>(self, codes: V, bias: u8) -> V;
}

/// A code is its own level. The format's minimum centers it.
#[derive(Clone, Copy)]
pub(crate) struct Unsigned;

/// A level is its code less `2^(BITS - 1)`.
#[derive(Clone, Copy)]
pub(crate) struct Centered;

/// A code is its level in two's complement.
#[derive(Clone, Copy)]
pub(crate) struct Int8;

/// A table whose entries are within ±[`NARROW_LIMIT`].
#[derive(Clone, Copy)]
pub(crate) struct NarrowTable(pub Table);

/// A table of any int8.
#[derive(Clone, Copy)]
pub(crate) struct WideTable(pub Table);

macro_rules! levels {
    ($($name:ident: $range:ident, |$self:ident, $codes:ident, $bias:ident| $value:expr;)+) => {$(
        impl Levels for $name {
            const RANGE: WeightRange = WeightRange::$range;

            #[inline(always)]
            fn of<const BITS: usize, V: ByteVector>($self, $codes: V, $bias: u8) -> V {
                $value
            }
        }
    )+};
}

levels! {
    Unsigned: Unsigned, |self, codes, bias| {
        const { assert!(1 << BITS <= NARROW_LIMIT as usize, "16-bit sums would overflow") };
        codes.plus(bias)
    };
    Centered: Narrow, |self, codes, bias| codes.plus(bias.wrapping_sub(1 << (BITS - 1)));
    Int8: Full, |self, codes, bias| codes.plus(bias);
    NarrowTable: Narrow, |self, codes, bias| codes.look_up(self.0, bias);
    WideTable: Full, |self, codes, bias| codes.look_up(self.0, bias);
}
