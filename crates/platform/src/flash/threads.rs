//! Devices whose reads are issued by threads of their own, and one that needs none.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use super::{Device, FlashFile, Outcome, QUEUE_DEPTH, Transfer};
use crate::cores::affinity;
use crate::lock;

/// They are the depth of the queue, and small reads need a deep one. More only add switches.
pub(super) const THREADS: usize = 16;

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

/// The compute threads' end of the queues.
pub(super) struct Threads {
    shared: Arc<Shared>,
    name: &'static str,
}

impl Threads {
    /// Threads that each block in one `pread` at a time. It works everywhere.
    pub fn pread(file: &Arc<FlashFile>, cores: &[usize], threads: usize) -> io::Result<Self> {
        let this = Self::new("pread");
        for _ in 0..threads {
            let file = Arc::clone(file);
            this.spawn(cores.into(), move |shared| shared.serve(&file))?;
        }
        Ok(this)
    }

    /// One thread that drives `device`, so that `core` pays for its system calls.
    pub fn relay(device: Box<dyn Device>, core: usize) -> io::Result<Self> {
        let this = Self::new(device.name());
        this.spawn(vec![core], |shared| shared.relay(device))?;
        Ok(this)
    }

    fn new(name: &'static str) -> Self {
        let queues = Mutex::new(Queues {
            waiting: VecDeque::with_capacity(QUEUE_DEPTH),
            done: VecDeque::with_capacity(QUEUE_DEPTH),
            closed: false,
        });
        let shared = Shared { queues, submitted: Condvar::new(), completed: Condvar::new() };
        Self { shared: Arc::new(shared), name }
    }

    /// The thread is detached: one that is stuck in a read keeps its buffer, and hangs no drop.
    fn spawn(
        &self,
        cores: Vec<usize>,
        work: impl FnOnce(&Shared) + Send + 'static,
    ) -> io::Result<()> {
        let shared = Arc::clone(&self.shared);
        let start = move || {
            if !cores.is_empty() {
                affinity::pin(&cores);
            }
            work(&shared);
        };
        std::thread::Builder::new().name("pi2-read".into()).spawn(start).map(drop)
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

    fn relay(&self, mut device: Box<dyn Device>) {
        // New transfers wait at most this long, and only while the disk has others to work on.
        const PATIENCE: Duration = Duration::from_micros(100);
        let (mut queues, mut in_flight) = (lock(&self.queues), 0);
        while !queues.closed {
            in_flight += queues.waiting.len();
            queues.waiting.drain(..).for_each(|transfer| device.submit(transfer));
            if in_flight == 0 {
                queues = self.submitted.wait(queues).unwrap_or_else(PoisonError::into_inner);
                continue;
            }
            drop(queues);
            let outcome = device.reap(PATIENCE);
            queues = lock(&self.queues);
            if let Some(outcome) = outcome {
                in_flight -= 1;
                queues.done.push_back(outcome);
                self.completed.notify_one();
            }
        }
    }
}

impl Device for Threads {
    fn name(&self) -> &'static str {
        self.name
    }

    fn submit(&mut self, transfer: Transfer) {
        lock(&self.shared.queues).waiting.push_back(transfer);
        self.shared.submitted.notify_one();
    }

    fn reap(&mut self, patience: Duration) -> Option<Outcome> {
        let queues = lock(&self.shared.queues);
        let waited =
            self.shared.completed.wait_timeout_while(queues, patience, |q| q.done.is_empty());
        waited.unwrap_or_else(PoisonError::into_inner).0.done.pop_front()
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        lock(&self.shared.queues).closed = true;
        self.shared.submitted.notify_all();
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
