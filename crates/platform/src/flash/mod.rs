//! Reading a file from flash without the page cache.
//!
//! A [`Reader`] aligns reads, resumes short ones and retries failed ones. Beneath it a [`Device`]
//! moves the bytes: io_uring, Linux's native AIO, or a pool of threads that call `pread`. A buffer
//! belongs to the device from submission to completion, so nothing can use or free it while it is
//! being filled.

#[cfg(any(target_os = "linux", target_os = "android"))]
mod aio;
mod file;
mod reader;
mod threads;
#[cfg(target_os = "linux")]
mod uring;

use std::io;
use std::ops::Range;
use std::time::Duration;

pub use file::FlashFile;
pub use reader::{Completion, Reader, ReaderKind, ReaderOptions, STALL_LIMIT, stalled};

use crate::Buffer;

/// The most reads that can be in flight.
pub const QUEUE_DEPTH: usize = 64;

/// How long dropping a device waits for the kernel's reads, before it leaks their buffers.
#[cfg(any(target_os = "linux", target_os = "android"))]
const DROP_PATIENCE: Duration = Duration::from_secs(2);

/// A run of bytes in a file.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    /// Where it starts.
    pub offset: u64,
    /// The number of bytes.
    pub bytes: usize,
}

impl Span {
    /// The size of the smallest buffer that it can be read into, in blocks of `alignment`.
    pub fn buffer_bytes(self, alignment: usize) -> usize {
        (self.lead_in(alignment) + self.bytes).next_multiple_of(alignment)
    }

    /// The bytes between the aligned start of a read and its own.
    fn lead_in(self, alignment: usize) -> usize {
        (self.offset % alignment as u64) as usize
    }
}

/// One attempt to fill part of a buffer.
pub struct Transfer {
    tag: usize,
    buffer: Buffer,
    /// The file offset of the buffer's first byte.
    base: u64,
    /// The part of the buffer that this attempt fills.
    part: Range<usize>,
    /// Attempts in a row that brought nothing.
    failures: u32,
}

impl Transfer {
    /// Where in the file to read.
    pub fn offset(&self) -> u64 {
        self.base + self.part.start as u64
    }

    /// Where to put the bytes.
    pub fn destination(&mut self) -> &mut [u8] {
        &mut self.buffer[self.part.clone()]
    }
}

/// A transfer that is over, and how many bytes it brought.
pub type Outcome = (Transfer, io::Result<usize>);

/// Carries out up to [`QUEUE_DEPTH`] transfers at once, finishing them in any order.
pub trait Device: Send {
    /// What to call it in statistics.
    fn name(&self) -> &'static str;
    /// Queues a transfer. It may not start before the next `reap`.
    fn submit(&mut self, transfer: Transfer);
    /// Starts what is queued, and waits up to `patience` for an outcome.
    fn reap(&mut self, patience: Duration) -> Option<Outcome>;
}
