//! A set of the bundles of one cluster.

use kernels::MAX_ROWS;

/// One bit for each bundle of a cluster.
pub(crate) type Mask = u128;
const _: () = assert!(Mask::BITS as usize == MAX_ROWS);

/// The indices of the bits that are set, in order.
pub(crate) fn members(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let index = (mask != 0).then_some(mask.trailing_zeros() as usize)?;
        mask &= mask - 1;
        Some(index)
    })
}
