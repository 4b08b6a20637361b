//! Brings weights to the compute threads, from memory or from flash, while they compute.
//!
//! A [`WeightStore`] has two pipelines. The [`ClusterPipeline`] reads whole clusters, and the pieces
//! of the [`Trunk`], into pages. It keeps its books in a `PageTable`, whose memory lies on `Shelves`
//! and whose `ReadOrder` says what to read next.
//! The [`BundlePipeline`] reads the single neurons that a predictor picks, and keeps its books in
//! `BundleFetches`. The books do no I/O, and `cache` decides what stays in memory.

mod bundles;
mod cluster_info;
mod clusters;
mod cold_shape;
mod demand;
mod fetches;
mod filling;
mod jobs;
mod lease;
mod mask;
mod page_table;
mod read_order;
mod shares;
mod shelves;
mod sizes;
mod store;
#[cfg(test)]
mod tests;
mod traffic;
mod trunk;
mod trunk_cursor;
mod wave;

pub use bundles::BundleReads;
pub(crate) use bundles::{BundleOptions, BundlePipeline};
pub(crate) use cluster_info::ClusterInfo;
pub(crate) use clusters::ClusterPipeline;
pub(crate) use cold_shape::ColdShape;
pub(crate) use demand::{LayerDemand, NeededClusters, ReadAhead};
pub(crate) use fetches::{BundleFetch, FetchProgress};
pub use fetches::{MAX_MERGED_BUNDLES, longest_merged_gap};
pub(crate) use filling::{HasRoom, PipelineParts};
pub(crate) use jobs::BundleJob;
pub(crate) use lease::{ClusterMatrices, Lease};
pub(crate) use mask::{Mask, members};
pub(crate) use page_table::MIN_STAGING;
pub(crate) use shares::{DEFAULT_STAGING, MIN_COLD, PageShares};
pub(crate) use sizes::{HeldSizes, page_bytes};
pub(crate) use store::{CacheGauge, WeightStore};
pub(crate) use traffic::Traffic;
pub(crate) use trunk::Trunk;
pub(crate) use wave::Wave;
