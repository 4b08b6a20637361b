//! Waiting for a condition that usually comes true within microseconds.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::lock;

/// Waking a sleeping core takes about this long, so spinning any less would not pay.
const SPIN: Duration = Duration::from_micros(50);
/// Until this, a waiter stays runnable but lets any other thread have the core. A longer wait is
/// for the disk, and in a virtual machine a runnable thread takes time from whatever serves that.
const YIELD: Duration = Duration::from_micros(200);

/// Spins, then yields, then sleeps. Conditions must read, and be made true, with `SeqCst`.
#[derive(Default)]
pub(crate) struct Signal {
    sleepers: AtomicUsize,
    mutex: Mutex<()>,
    condvar: Condvar,
}

impl Signal {
    /// Pass `spin: false` if threads outnumber cores: a spinner would hold up the one it awaits.
    pub fn wait_until(&self, spin: bool, condition: impl Fn() -> bool) {
        let start = Instant::now();
        while spin && start.elapsed() < YIELD {
            for _ in 0..32 {
                if condition() {
                    return;
                }
                std::hint::spin_loop();
            }
            if start.elapsed() > SPIN {
                std::thread::yield_now();
            }
        }
        let mut guard = lock(&self.mutex);
        self.sleepers.fetch_add(1, SeqCst);
        while !condition() {
            guard = self.condvar.wait(guard).unwrap_or_else(PoisonError::into_inner);
        }
        self.sleepers.fetch_sub(1, SeqCst);
    }

    /// Call after making a condition true. It costs one load unless somebody sleeps.
    pub fn notify(&self) {
        if self.sleepers.load(SeqCst) > 0 {
            drop(lock(&self.mutex));
            self.condvar.notify_all();
        }
    }
}
