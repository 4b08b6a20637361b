//! The compute threads. A model and its draft take turns on them.

use platform::{Pool, Team};

use crate::error::Result;
use crate::format::Header;
use crate::limits::MAX_DECODE_ROWS;
use crate::memory::Schedule;

/// Decoding is limited by reads, and is often fastest with a core left free for them. Once each FFN
/// weight serves this many rows, compute is the limit, as in prefill.
const COMPUTE_BOUND_ROWS_PER_WEIGHT: f32 = 4.0;

pub(crate) struct Threads {
    decode: Pool,
    /// `None` if prefill runs on the same cores as decode.
    prefill: Option<Pool>,
    /// A pass of fewer rows runs on the threads of `decode`.
    least_prefill_rows: usize,
}

impl Threads {
    pub fn new(Schedule { decode, prefill, .. }: &Schedule, header: &Header) -> Result<Self> {
        let usage = header.experts().map(|expert| expert.usage);
        let mean_usage = usage.sum::<f32>() / header.experts().count() as f32;
        let compute_bound_rows = (COMPUTE_BOUND_ROWS_PER_WEIGHT / mean_usage) as usize;
        let least_prefill_rows = compute_bound_rows.clamp(2, MAX_DECODE_ROWS + 1);
        let prefill = (prefill != decode).then(|| prefill.pool()).transpose()?;
        Ok(Self { decode: decode.pool()?, prefill, least_prefill_rows })
    }

    /// Runs `lead` on the calling thread, with the team that suits a pass of `rows`.
    pub fn enter<R>(&mut self, rows: usize, lead: impl FnOnce(&Team) -> R) -> R {
        let prefill = self.prefill.as_mut().filter(|_| rows >= self.least_prefill_rows);
        prefill.unwrap_or(&mut self.decode).enter(lead)
    }
}
