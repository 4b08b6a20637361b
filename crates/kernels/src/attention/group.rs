//! How many queries share each load from a tile. Their sums must all stay in registers.

use super::tile::Element;

/// The most queries in a group.
pub(super) const MAX_GROUP: usize = 6;

/// How many of the `remaining` queries the next group takes: 1 to 4, or 6 over an 8-bit tile.
///
/// Widening a code to a float takes twice the instructions that an f16 does, and a larger group
/// makes up for that. But 7 and 8 are faster with a group of 4 than with one of 1 or 2 left over.
#[inline(always)]
pub(super) fn group_size<E: Element>(remaining: usize) -> usize {
    if E::QUANTIZED && matches!(remaining, 6 | 9..) { MAX_GROUP } else { remaining.min(4) }
}

/// Evaluates `$body` with the constant `$size` equal to `$count`, a result of [`group_size`].
macro_rules! with_group_size {
    ($element:ty, $count:expr, $size:ident => $body:expr) => {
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
            // The constant condition keeps this size from being compiled for f16.
            _ => {
                if const { <$element>::QUANTIZED } {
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
