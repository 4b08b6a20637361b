//! The choices that change how fast a model runs, and never what it computes.

use platform::{Cores, Pool};

use crate::error::{Error, Result};
use crate::limits::within;
use crate::pipeline::BundleReads;

/// The most compute threads in a phase.
pub const MAX_THREADS: usize = 256;
/// The prefill chunks to choose from. Each chunk reads the missing weights once.
pub const CHUNKS: [usize; 6] = [16, 32, 64, 128, 256, 512];
/// The limits on a merged read of bundles to choose from.
pub const BUNDLE_REQUESTS: [usize; 5] = [16 << 10, 32 << 10, 64 << 10, 128 << 10, 256 << 10];

/// Where the compute threads of a phase run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ThreadPlacement {
    /// How many there are.
    pub threads: usize,
    /// The cores that they may use, or none for any.
    pub cores: Vec<usize>,
}

impl ThreadPlacement {
    /// Starts the threads.
    pub fn pool(&self) -> Result<Pool> {
        Pool::new(Cores::detect().only(&self.cores), self.threads)
            .map_err(|source| Error::Resource { what: "threads", source })
    }
}

/// What a plan tells the engine. The default needs the least memory.
#[derive(Clone, Debug)]
pub struct Schedule {
    /// For batches.
    pub prefill: ThreadPlacement,
    /// For single tokens.
    pub decode: ThreadPlacement,
    /// The core that issues reads, if the compute threads do not.
    pub io_core: Option<usize>,
    /// The most tokens in one prefill step.
    pub chunk: usize,
    /// The pages that reads of clusters pass through. The KV cache can take all but a few.
    pub staging_bytes: usize,
    /// The pages for single bundles. The hot segment has all that are left.
    pub cold_bytes: usize,
    /// The largest request when reading clusters, if they are to be split.
    pub cluster_request: Option<usize>,
    /// The largest merged read of bundles. It reads through gaps of up to a quarter of this.
    pub bundle_request: usize,
    /// How predicted bundles are read.
    pub bundle_reads: BundleReads,
}

impl Default for Schedule {
    fn default() -> Self {
        let alone = ThreadPlacement { threads: 1, cores: Vec::new() };
        Self {
            prefill: alone.clone(),
            decode: alone,
            io_core: None,
            chunk: CHUNKS[0],
            staging_bytes: 0,
            cold_bytes: 0,
            cluster_request: None,
            bundle_request: BUNDLE_REQUESTS[0],
            bundle_reads: BundleReads::Whole,
        }
    }
}

impl Schedule {
    /// The threads of the phase that has more.
    pub fn threads(&self) -> usize {
        self.prefill.threads.max(self.decode.threads)
    }

    pub(crate) fn validate(&self) -> Result<()> {
        within("threads", self.prefill.threads, 1, MAX_THREADS)?;
        within("threads", self.decode.threads, 1, MAX_THREADS)?;
        within("prefill_chunk", self.chunk, 1, 4096)?;
        within("cluster_request_bytes", self.cluster_request.unwrap_or(4096), 4096, 1 << 30)?;
        within("bundle_request_bytes", self.bundle_request, 4096, 1 << 20)
    }
}
