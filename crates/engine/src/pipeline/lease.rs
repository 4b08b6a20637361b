//! A cluster while a compute thread uses it.

use kernels::Matrix;
use platform::{Buffer, lock};

use super::cluster_info::ClusterInfo;
use super::clusters::ClusterPipeline;
use super::page_table::PendingCopy;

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
    pub(super) pipeline: &'a ClusterPipeline,
    pub id: usize,
    pub(super) page: Option<Buffer>,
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
