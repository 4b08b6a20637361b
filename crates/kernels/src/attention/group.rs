//! How many queries share each load from a tile. Their sums must all stay in registers.

use super::tile::Element;
use crate::isa::Isa;

/// The most queries in a group.
pub(super) const MAX_GROUP: usize = 6;

/// Whether groups can have [`MAX_GROUP`] queries, and not only up to 4.
///
/// Widening a code to a float takes twice the instructions that an f16 does, and a larger group makes
/// up for that. Where a vector is several registers, it also saves loads.
pub(super) const fn has_large_groups<I: Isa, E: Element>() -> bool {
    E::QUANTIZED || I::ACCUMULATORS < 8
}

/// How many of the `remaining` queries the next group takes. 7 and 8 are faster with a group of 4
/// than with one of 1 or 2 left over.
#[inline(always)]
pub(super) fn group_size<I: Isa, E: Element>(remaining: usize) -> usize {
    let is_large = has_large_groups::<I, E>() && matches!(remaining, 6 | 9..);
    if is_large { MAX_GROUP } else { remaining.min(4) }
}

/// Evaluates `$body` with the constant `$size` equal to `$count`, a result of [`group_size`].
macro_rules! with_group_size {
    ($isa:ty, $element:ty, $count:expr, $size:ident => $body:expr) => {
        match $count {
            1 => {
                const $size: usize = 1;
                $body
            }
            2 => {
                const $size: usize = 2;
                $body
            }
            3 => {
                const $size: usize = 3;
                $body
            }
            4 => {
                const $size: usize = 4;
                $body
            }
            // The constant condition keeps this size from being compiled where it is not used.
            _ => {
                if const { $crate::attention::group::has_large_groups::<$isa, $element>() } {
                    const $size: usize = $crate::attention::group::MAX_GROUP;
                    $body
                } else {
                    unreachable!()
                }
            }
        }
    };
}
pub(super) use with_group_size;
