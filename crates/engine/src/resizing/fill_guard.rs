//! Ends the filling of the cache at loading if the memory that was free has gone meanwhile, as when
//! two models load at once.

use platform::MemoryProbe;

use crate::memory::margin_of;

/// The system's figures are read once for so many bytes.
const STRIDE_BYTES: usize = 8 << 20;

pub(crate) struct FillGuard<'a> {
    /// `None` if the ceiling was given.
    probe: Option<&'a MemoryProbe>,
    /// The bytes to leave free.
    margin_bytes: usize,
    filled_bytes: usize,
    /// The system has been found to have room up to here.
    cleared_bytes: usize,
    has_stopped: bool,
}

impl<'a> FillGuard<'a> {
    pub fn new(probe: Option<&'a MemoryProbe>, claimed_bytes: usize) -> Self {
        let margin_bytes = margin_of(claimed_bytes);
        Self { probe, margin_bytes, filled_bytes: 0, cleared_bytes: 0, has_stopped: false }
    }

    /// Whether `bytes` more may be filled. After a no, it stays at no.
    pub fn has_room(&mut self, bytes: usize) -> bool {
        if let Some(probe) = self.probe
            && !self.has_stopped
            && self.filled_bytes + bytes > self.cleared_bytes
        {
            let stride = bytes.max(STRIDE_BYTES);
            self.cleared_bytes = self.filled_bytes + stride;
            self.has_stopped =
                probe.status().is_some_and(|status| status.spare < self.margin_bytes + stride);
        }
        self.filled_bytes += if self.has_stopped { 0 } else { bytes };
        !self.has_stopped
    }

    /// The bytes that were filled, if that ended early.
    pub fn stopped_at(&self) -> Option<usize> {
        self.has_stopped.then_some(self.filled_bytes)
    }
}
