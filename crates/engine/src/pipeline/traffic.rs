//! Counters of what the store has read, and of how often it did not have to.

use std::time::Duration;

/// Running totals since the model was loaded.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Traffic {
    pub flash_bytes: u64,
    /// The neurons that layers have needed.
    pub uses: u64,
    /// The needed neurons that were resident.
    pub hits: u64,
    /// Time that compute stood still, as an average over the threads.
    pub waited: Duration,
    /// The neurons that have fired. They are counted only if there is a GPU.
    pub firings: u64,
    /// The neurons that have fired on the GPU.
    pub gpu_firings: u64,
}

impl std::ops::Add for Traffic {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            flash_bytes: self.flash_bytes + other.flash_bytes,
            uses: self.uses + other.uses,
            hits: self.hits + other.hits,
            waited: self.waited + other.waited,
            firings: self.firings + other.firings,
            gpu_firings: self.gpu_firings + other.gpu_firings,
        }
    }
}
