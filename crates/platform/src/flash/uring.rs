//! The io_uring device. It has no thread: compute workers submit and reap between clusters.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use io_uring::{IoUring, Probe, opcode, types};
use rustix::event::{PollFd, PollFlags, Timespec};

use super::{DROP_PATIENCE, Device, FlashFile, Outcome, QUEUE_DEPTH, Transfer};

pub(super) struct Uring {
    ring: IoUring,
    file: Arc<FlashFile>,
    /// Indexed by a request's user data. The kernel may be writing to these buffers.
    in_flight: Vec<Option<Transfer>>,
}

impl Uring {
    pub fn new(file: &Arc<FlashFile>) -> io::Result<Self> {
        // Android's seccomp filter answers `io_uring_setup` by killing the process.
        if crate::android::is_android() {
            return Err(io::Error::other("Android forbids it"));
        }
        let ring = IoUring::builder().dontfork().build(QUEUE_DEPTH as u32)?;
        let mut probe = Probe::new();
        ring.submitter().register_probe(&mut probe)?;
        if !probe.is_supported(opcode::Read::CODE) {
            return Err(io::Error::other("it needs Linux 5.6"));
        }
        let in_flight = (0..QUEUE_DEPTH).map(|_| None).collect();
        Ok(Self { ring, file: Arc::clone(file), in_flight })
    }

    fn take_completion(&mut self) -> Option<Outcome> {
        let entry = self.ring.completion().next()?;
        let transfer = self.in_flight[entry.user_data() as usize].take()?;
        self.file.forget(&transfer);
        let code = entry.result();
        Some((transfer, usize::try_from(code).map_err(|_| io::Error::from_raw_os_error(-code))))
    }
}

impl Device for Uring {
    fn name(&self) -> &'static str {
        "io_uring"
    }

    fn submit(&mut self, transfer: Transfer) {
        let slot = self.in_flight.iter().position(Option::is_none).expect("room in the queue");
        let transfer = self.in_flight[slot].insert(transfer);
        let (offset, to) = (transfer.offset(), transfer.destination());
        let file = types::Fd(self.file.file.as_raw_fd());
        let read = opcode::Read::new(file, to.as_mut_ptr(), to.len() as u32).offset(offset);
        // SAFETY: the buffer stays in `in_flight`, untouched, until its completion is taken, and
        // `drop` leaks any that never completes. `self.file` keeps the descriptor open.
        let pushed = unsafe { self.ring.submission().push(&read.build().user_data(slot as u64)) };
        pushed.expect("the ring has an entry for every slot");
    }

    fn reap(&mut self, patience: Duration) -> Option<Outcome> {
        if !self.ring.submission().is_empty() {
            // After an interruption or a passing lack of memory the entries are still queued, and
            // the next call submits them. A lasting failure shows as a read that never ends.
            let _ = self.ring.submit();
        }
        if !patience.is_zero() && self.ring.completion().is_empty() {
            // SAFETY: `self.ring` owns the descriptor and outlives the borrow.
            let ring = unsafe { BorrowedFd::borrow_raw(self.ring.as_raw_fd()) };
            // Unlike a timed `io_uring_enter`, this works on every kernel that has io_uring.
            let timeout = Timespec::try_from(patience).ok();
            let _ = rustix::event::poll(&mut [PollFd::new(&ring, PollFlags::IN)], timeout.as_ref());
        }
        self.take_completion()
    }
}

impl Drop for Uring {
    fn drop(&mut self) {
        let deadline = Instant::now() + DROP_PATIENCE;
        while self.in_flight.iter().any(Option::is_some) && Instant::now() < deadline {
            self.reap(Duration::from_millis(100));
        }
        self.in_flight.drain(..).flatten().for_each(std::mem::forget);
    }
}
