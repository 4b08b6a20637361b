//! The policies of the segments that can evict. They do no I/O, and hold no weights.

mod cold;
mod hot;

pub(crate) use cold::ColdSegment;
pub(crate) use hot::{ClusterUse, HotSegment};
