//! Devices built on `pread`, which works everywhere.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use super::{Device, FlashFile, Outcome, QUEUE_DEPTH, Transfer};
use crate::lock;

/// Enough reads of a cluster's size to fill a flash device's queue.
pub(super) const THREADS: usize = 4;

struct Queues {
    waiting: VecDeque<Transfer>,
    done: VecDeque<Outcome>,
    closed: bool,
}

struct Shared {
    queues: Mutex<Queues>,
    submitted: Condvar,
    completed: Condvar,
}

/// Threads that each block in one read at a time.
pub(super) struct PreadPool(Arc<Shared>);

impl PreadPool {
    pub fn new(file: &Arc<FlashFile>) -> io::Result<Self> {
        let queues = Mutex::new(Queues {
            waiting: VecDeque::with_capacity(QUEUE_DEPTH),
            done: VecDeque::with_capacity(QUEUE_DEPTH),
            closed: false,
        });
        let pool =
            Self(Arc::new(Shared { queues, submitted: Condvar::new(), completed: Condvar::new() }));
        for index in 0..THREADS {
            let (shared, file) = (Arc::clone(&pool.0), Arc::clone(file));
            // Detached: a thread stuck in a read keeps its buffer, and cannot hang a drop.
            let thread = std::thread::Builder::new().name(format!("pi2-read-{index}"));
            thread.spawn(move || shared.serve(&file))?;
        }
        Ok(pool)
    }
}

impl Shared {
    fn serve(&self, file: &FlashFile) {
        let mut queues = lock(&self.queues);
        while !queues.closed {
            let Some(mut transfer) = queues.waiting.pop_front() else {
                queues = self.submitted.wait(queues).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            drop(queues);
            let result = file.pread(&mut transfer);
            queues = lock(&self.queues);
            queues.done.push_back((transfer, result));
            self.completed.notify_one();
        }
    }
}

impl Device for PreadPool {
    fn name(&self) -> &'static str {
        "pread"
    }

    fn submit(&mut self, transfer: Transfer) {
        lock(&self.0.queues).waiting.push_back(transfer);
        self.0.submitted.notify_one();
    }

    fn reap(&mut self, patience: Duration) -> Option<Outcome> {
        let queues = lock(&self.0.queues);
        let waited = self.0.completed.wait_timeout_while(queues, patience, |q| q.done.is_empty());
        waited.unwrap_or_else(PoisonError::into_inner).0.done.pop_front()
    }
}

impl Drop for PreadPool {
    fn drop(&mut self) {
        lock(&self.0.queues).closed = true;
        self.0.submitted.notify_all();
    }
}

/// Reads on the calling thread, for the odd read that has nothing to overlap with.
pub(super) struct Inline {
    pub file: Arc<FlashFile>,
    pub waiting: VecDeque<Transfer>,
}

impl Device for Inline {
    fn name(&self) -> &'static str {
        "inline"
    }

    fn submit(&mut self, transfer: Transfer) {
        self.waiting.push_back(transfer);
    }

    fn reap(&mut self, _: Duration) -> Option<Outcome> {
        let mut transfer = self.waiting.pop_front()?;
        let result = self.file.pread(&mut transfer);
        Some((transfer, result))
    }
}
