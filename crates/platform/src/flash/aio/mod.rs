//! The device on Linux's native AIO, for Android and for containers that forbid io_uring. It has
//! no thread: compute workers submit and reap between clusters.

mod context;
mod permission;
#[cfg(all(test, target_os = "linux"))]
mod tests;

use std::io::{self, ErrorKind};
use std::mem::ManuallyDrop;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use context::{Context, Iocb};

use super::{DROP_PATIENCE, Device, FlashFile, Outcome, QUEUE_DEPTH, Transfer};

/// How soon to offer reads again that the kernel had no room for.
const RESUBMIT_AFTER: Duration = Duration::from_millis(1);

pub(super) struct Aio {
    /// Dropping a context waits for all of its reads, so one on dead storage is leaked.
    context: ManuallyDrop<Context>,
    file: Arc<FlashFile>,
    /// Indexed by a request's slot. The kernel may be writing to these buffers.
    in_flight: Vec<Option<Transfer>>,
    /// The requests for those of `in_flight` that the kernel has not yet accepted.
    queued: Vec<Iocb>,
}

impl Aio {
    pub fn new(file: &Arc<FlashFile>) -> io::Result<Self> {
        // A buffered read would be carried out inside `io_submit`, and block a compute worker.
        if !file.is_direct() {
            return Err(io::Error::other("it needs direct I/O, which does not work on this file"));
        }
        permission::check()?;
        Ok(Self {
            context: ManuallyDrop::new(Context::new()?),
            file: Arc::clone(file),
            in_flight: (0..QUEUE_DEPTH).map(|_| None).collect(),
            queued: Vec::with_capacity(QUEUE_DEPTH),
        })
    }

    /// Hands the queued requests to the kernel. It stops at one that the kernel rejects, and
    /// returns that one's outcome.
    fn start_queued(&mut self) -> Option<Outcome> {
        while !self.queued.is_empty() {
            // SAFETY: each buffer stays in `in_flight`, untouched, until its event is taken, and
            // `drop` leaks any that never gets one. `self.file` keeps the descriptor open.
            match unsafe { self.context.submit(&mut self.queued) } {
                Ok(0) => break,
                Ok(accepted) => drop(self.queued.drain(..accepted)),
                Err(error) => match error.kind() {
                    // The next `reap` tries again. A lasting shortage shows as stalled storage.
                    ErrorKind::WouldBlock | ErrorKind::Interrupted => break,
                    _ => {
                        let rejected = self.queued.remove(0);
                        return Some((self.in_flight[rejected.slot()].take()?, Err(error)));
                    }
                },
            }
        }
        None
    }

    fn is_idle(&self) -> bool {
        self.in_flight.iter().all(Option::is_none)
    }
}

impl Device for Aio {
    fn name(&self) -> &'static str {
        "aio"
    }

    fn submit(&mut self, transfer: Transfer) {
        let slot = self.in_flight.iter().position(Option::is_none).expect("room in the queue");
        let transfer = self.in_flight[slot].insert(transfer);
        let (file, offset) = (self.file.file.as_raw_fd(), transfer.offset());
        self.queued.push(Iocb::read(slot, file, offset, transfer.destination()));
    }

    fn reap(&mut self, patience: Duration) -> Option<Outcome> {
        if let Some(rejected) = self.start_queued() {
            return Some(rejected);
        }
        let patience = if self.queued.is_empty() { patience } else { patience.min(RESUBMIT_AFTER) };
        let event = self.context.next_event(patience)?;
        Some((self.in_flight[event.slot()].take()?, event.result()))
    }
}

impl Drop for Aio {
    fn drop(&mut self) {
        for never_started in self.queued.drain(..) {
            self.in_flight[never_started.slot()] = None;
        }
        let deadline = Instant::now() + DROP_PATIENCE;
        while !self.is_idle() && Instant::now() < deadline {
            self.reap(Duration::from_millis(100));
        }
        if self.is_idle() {
            // SAFETY: this is the last use of the context.
            unsafe { ManuallyDrop::drop(&mut self.context) };
        }
        self.in_flight.drain(..).flatten().for_each(std::mem::forget);
    }
}
