//! The compute threads. A model and its draft take turns on them.

use platform::{Pool, Team};

use crate::error::Result;
use crate::limits::MAX_DECODE_ROWS;
use crate::memory::Schedule;

pub(crate) struct Threads {
    decode: Pool,
    /// `None` if prefill runs on the same cores as decode.
    prefill: Option<Pool>,
}

impl Threads {
    pub fn new(Schedule { decode, prefill, .. }: &Schedule) -> Result<Self> {
        let prefill = (prefill != decode).then(|| prefill.pool()).transpose()?;
        Ok(Self { decode: decode.pool()?, prefill })
    }

    /// Runs `lead` on the calling thread, with the team that suits a pass of `rows`.
    pub fn enter<R>(&mut self, rows: usize, lead: impl FnOnce(&Team) -> R) -> R {
        let prefill = self.prefill.as_mut().filter(|_| rows > MAX_DECODE_ROWS);
        prefill.unwrap_or(&mut self.decode).enter(lead)
    }
}
