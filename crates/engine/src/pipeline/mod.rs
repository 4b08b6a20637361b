//! Brings FFN weights to the compute threads, from memory or from flash, while they compute.
//!
//! An [`FfnStore`] has two pipelines. The [`ClusterPipeline`] reads whole clusters into pages, and
//! keeps its books in a `PageTable`, whose memory lies on `Shelves`. The [`BundlePipeline`] reads the single neurons that a
//! predictor picks, and keeps its books in `BundleFetches`. The books do no I/O, and `cache` decides
//! what stays in memory.

mod bundles;
mod cluster_info;
mod cluster_sizes;
mod clusters;
mod cold_shape;
mod demand;
mod fetches;
mod jobs;
mod mask;
mod page_table;
mod shares;
mod shelves;
mod store;
#[cfg(test)]
mod tests;
mod traffic;

pub use bundles::BundleReads;
pub(crate) use bundles::{BundleOptions, BundlePipeline};
pub(crate) use cluster_info::ClusterInfo;
pub(crate) use cluster_sizes::ClusterSizes;
pub(crate) use clusters::{ClusterMatrices, ClusterPipeline, Lease};
pub(crate) use cold_shape::ColdShape;
pub(crate) use demand::{LayerDemand, NeededClusters, ReadAhead};
pub(crate) use fetches::{BundleFetch, FetchProgress};
pub use fetches::{MAX_MERGED_BUNDLES, longest_merged_gap};
pub(crate) use jobs::BundleJob;
pub(crate) use mask::{Mask, members};
pub use page_table::IDLE_DEPTH;
pub(crate) use page_table::MIN_STAGING;
pub(crate) use shares::{MIN_COLD, PageShares};
pub(crate) use store::FfnStore;
pub(crate) use traffic::Traffic;
