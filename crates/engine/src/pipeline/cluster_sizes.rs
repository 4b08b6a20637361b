//! The memory that each cluster takes while it is resident, from a header alone.

use std::collections::BTreeMap;

use crate::format::{Cluster, Header};

/// The size of a page, and of each of a model's clusters in memory.
pub(crate) struct ClusterSizes {
    /// The size of a page, which any cluster can be read into.
    pub page_bytes: usize,
    /// The size in memory for each size in the file. Clusters that are alike in the file are alike
    /// in memory, even if a read's alignment gives only some of them a margin.
    held_bytes: BTreeMap<usize, usize>,
}

impl ClusterSizes {
    /// Reads start and end at multiples of `alignment`. A page has `least_page_bytes` or more.
    pub fn new(header: &Header, alignment: usize, least_page_bytes: usize) -> Self {
        let mut held_bytes = BTreeMap::new();
        for Cluster { data, .. } in header.clusters() {
            let held = held_bytes.entry(data.bytes).or_insert(0);
            *held = data.buffer_bytes(alignment).max(*held);
        }
        let largest = held_bytes.values().copied().fold(least_page_bytes, usize::max);
        let mut page_bytes = largest.next_multiple_of(alignment);
        // Memory passes from one size to another through the system, and so in the system's pages.
        let unit = alignment.max(platform::system_page_bytes());
        if held_bytes.values().any(|held| held.next_multiple_of(unit) < page_bytes) {
            page_bytes = page_bytes.next_multiple_of(unit);
        }
        held_bytes
            .values_mut()
            .for_each(|held| *held = held.next_multiple_of(unit).min(page_bytes));
        Self { page_bytes, held_bytes }
    }

    /// The memory that one of the model's clusters takes while it is resident.
    pub fn held_bytes(&self, cluster: &Cluster) -> usize {
        self.held_bytes[&cluster.data.bytes]
    }
}
