//! Lends clusters to the compute threads, and checks and takes them back.

use std::sync::MutexGuard;

use kernels::Matrix;
use platform::{Buffer, lock};

use super::cluster_info::ClusterInfo;
use super::clusters::ClusterPipeline;
use super::page_table::{PageTable, PendingCopy};

impl ClusterPipeline {
    /// Waits for the needed cluster `only`, or else for any needed one. Returns `None` if a read or a
    /// checksum has failed, or if nothing came within [`CHECK_PERIOD`] and the caller must try again.
    /// The caller must [`Self::take_failure`] after the lease ends, before it trusts its results.
    ///
    /// Up to `sharers` threads wait at once, but no more than there are clusters to come. Each wait
    /// counts for its share of those.
    pub fn claim(&self, only: Option<usize>, sharers: usize) -> Option<Lease<'_>> {
        let (page_table, id) = self.wait_for(only, sharers)?;
        Some(self.lend(page_table, id))
    }

    /// Claims the needed cluster `id` without waiting: only if it is in memory, and if with the
    /// `held` clusters it leaves half of staging to reads in flight.
    pub fn claim_beside<'a>(&'a self, id: usize, held: &[Option<Lease>]) -> Option<Lease<'a>> {
        let page_table = lock(&self.page_table);
        let staged = |id| usize::from(!page_table.segment.contains(id));
        let taken: usize = held.iter().flatten().map(|lease| staged(lease.id)).sum();
        page_table
            .available(Some(id))
            .filter(|_| taken + staged(id) <= page_table.staging() / 2)?;
        Some(self.lend(page_table, id))
    }

    fn lend(&self, mut page_table: MutexGuard<PageTable>, id: usize) -> Lease<'_> {
        let (page, is_resident) = (page_table.lend(id), page_table.segment.contains(id));
        Lease { pipeline: self, id, page: Some(page), is_resident }
    }
}

/// The matrices of a dense cluster.
#[derive(Clone, Copy)]
pub(crate) struct ClusterMatrices<'a> {
    /// `neurons` rows of `width` columns.
    pub gate: Matrix<'a>,
    /// `neurons` rows of `width` columns, or no rows if the activation function has no up.
    pub up: Matrix<'a>,
    /// `width` rows of `neurons` columns.
    pub down: Matrix<'a>,
}

/// A cluster in memory, which cannot be evicted until the lease is dropped.
///
/// A cluster that has just been read is compared with its checksum when the lease ends. The kernels
/// are safe on any bytes, they hide the wait for memory behind their arithmetic, and they leave the
/// cluster in the CPU's cache. If it differs, the pipeline has a failure, which ends the pass.
pub(crate) struct Lease<'a> {
    pipeline: &'a ClusterPipeline,
    pub id: usize,
    page: Option<Buffer>,
    pub is_resident: bool,
}

impl Lease<'_> {
    pub fn entry(&self) -> ClusterInfo {
        self.pipeline.entries[self.id]
    }

    fn bytes(&self) -> &[u8] {
        self.page.as_ref().map_or(&[], Buffer::filled)
    }

    /// For a cluster of bundles: a function from a bundle's index to the bytes that start with it.
    pub fn bundles<'a>(&'a self) -> impl Fn(usize) -> &'a [u8] {
        let bytes = self.bytes();
        let size = bytes.len() / self.entry().cluster.neurons;
        move |index| &bytes[index * size..]
    }

    /// A dense cluster's gate, up and down.
    pub fn matrices(&self) -> ClusterMatrices<'_> {
        let ClusterInfo { cluster, formats, .. } = self.entry();
        let width = self.pipeline.width;
        let [gate_bytes, up_bytes, _] = formats.bytes(cluster.neurons, width);
        let (gate, rest) = self.bytes().split_at(gate_bytes);
        let (up, down) = rest.split_at(up_bytes);
        ClusterMatrices {
            gate: Matrix::new(formats.gate.0, width, gate),
            up: Matrix::new(formats.up.unwrap_or(formats.gate).0, width, up),
            down: Matrix::new(formats.down.0, cluster.neurons, down),
        }
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        let Some(page) = self.page.take() else { return };
        let Self { pipeline, id, is_resident, .. } = *self;
        let verify = || pipeline.file.verify(pipeline.extent(id), page.filled()).err();
        let damage = if is_resident { None } else { verify() };
        let mut page_table = lock(&pipeline.page_table);
        let pending = page_table.give_back(id, page, damage.is_none());
        if damage.is_some() {
            page_table.failure = damage;
        }
        drop(page_table);
        if let Some(finished) = pending.map(PendingCopy::carry_out) {
            lock(&pipeline.page_table).finish_copy(finished);
        }
    }
}
