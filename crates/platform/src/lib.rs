//! Everything that depends on the operating system: cores, threads, memory and flash.

mod android;
mod arena;
mod cores;
pub mod flash;
mod memory;
mod metered;
pub mod page_cache;
mod pressure;
mod shelf;
mod signal;
mod slots;
mod team;

pub use arena::{Arena, Buffer};
pub use cores::{Class, Cores};
pub use memory::{MemoryLimit, available_memory, memory_limit, trim_heap};
pub use metered::{MeteredAllocator, heap_growth};
pub use pressure::{MemoryProbe, MemoryStatus};
pub use shelf::{Shelf, system_page_bytes};
pub use slots::{Slot, Slots};
pub use team::{Pool, Team};

use std::sync::{Mutex, MutexGuard, PoisonError};

/// The processor time that the calling thread has had.
pub fn thread_time() -> std::time::Duration {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
    time.try_into().unwrap_or_default()
}

/// Locks `mutex` even if a holder panicked. That panic is reported where it happened, and
/// raising a second one here would only hide it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
