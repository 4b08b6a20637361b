//! The memory that each cluster or piece takes while it is resident, from a header alone.

use std::collections::BTreeMap;

use crate::format::{Extent, Header};

/// The size in memory of each of a model's clusters and pieces.
pub(crate) struct HeldSizes {
    /// The size in memory for each size in the file. Clusters that are alike in the file are alike
    /// in memory, even if a read's alignment gives only some of them a margin.
    held_bytes: BTreeMap<usize, usize>,
}

/// Memory passes from one size to another through the system, and so in the system's pages.
fn rounded(bytes: usize, alignment: usize) -> usize {
    bytes.next_multiple_of(alignment.max(platform::system_page_bytes()))
}

/// The size of a page, which any cluster can be read into. Reads start and end at multiples of
/// `alignment`. A page has `least_bytes` or more.
pub(crate) fn page_bytes(header: &Header, alignment: usize, least_bytes: usize) -> usize {
    let buffers = header.clusters().map(|cluster| cluster.data.buffer_bytes(alignment));
    rounded(buffers.fold(least_bytes, usize::max), alignment)
}

impl HeldSizes {
    pub fn new(extents: impl Iterator<Item = Extent>, alignment: usize) -> Self {
        let mut held_bytes = BTreeMap::new();
        for data in extents {
            let held = held_bytes.entry(data.bytes).or_insert(0);
            *held = rounded(data.buffer_bytes(alignment), alignment).max(*held);
        }
        Self { held_bytes }
    }

    /// The memory that one of the extents takes while it is resident.
    pub fn of(&self, data: Extent) -> usize {
        self.held_bytes[&data.bytes]
    }
}
