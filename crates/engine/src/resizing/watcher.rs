//! The thread that keeps an automatic ceiling in step with the system's free memory.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use platform::{MemoryProbe, MemoryStatus, lock};

use super::policy::{Automatic, ModelMemory, Policy};
use super::resizer::Resizer;
use crate::error::{Error, Result};
use crate::scheduler::Scheduler;
use crate::turns::Turns;

/// The thread sleeps for as long as a program that takes this many bytes a second would need for all
/// of the spare memory, within the two bounds.
const FASTEST_GROWTH: f64 = (2u64 << 30) as f64;
const SHORTEST_SLEEP: Duration = Duration::from_millis(25);
const LONGEST_SLEEP: Duration = Duration::from_millis(250);

/// The model that a [`Watcher`] looks after.
#[derive(Clone)]
pub(crate) struct WatchedModel {
    pub scheduler: Weak<Turns<Scheduler>>,
    pub resizer: Arc<Resizer>,
    /// Where to say, once, that memory was given back.
    pub notices: Arc<Mutex<Vec<String>>>,
    pub has_told: Arc<AtomicBool>,
    pub probe: MemoryProbe,
    /// The resident size of the process before the model was loaded.
    pub resident_before: usize,
}

impl WatchedModel {
    /// The ceiling that the system can afford now. `None` if it gives no figures.
    pub fn affordable(&self, bounds: Automatic) -> Option<usize> {
        self.probe.status().map(|status| bounds.affordable(status, self.memory(status)))
    }

    /// The bytes that the model really takes. `None` if the system gives no figures.
    pub fn resident_bytes(&self) -> Option<usize> {
        self.probe.status().map(|status| self.memory(status).resident)
    }

    /// The budget has parts that were never touched, and the process's growth may be the caller's.
    /// So the model holds no more than the lesser of the two, and no less than its cache.
    fn memory(&self, status: MemoryStatus) -> ModelMemory {
        let (resizer, budget) = (&self.resizer, self.resizer.budget());
        let cached = resizer.gauge.used_bytes.load(Relaxed);
        let growth = status.resident.saturating_sub(self.resident_before + resizer.gpu_ram());
        let resident = growth.clamp(cached, cached + budget.unshared_bytes());
        let wanted = budget.claimed_bytes
            + if budget.holds_embedding { 0 } else { resizer.embedding_bytes() };
        ModelMemory { claimed: budget.claimed_bytes, wanted, resident }
    }
}

/// Dropping it ends the thread, which changes nothing from then on.
pub(crate) struct Watcher(Arc<Stop>);

#[derive(Default)]
struct Stop {
    is_asked: Mutex<bool>,
    changed: Condvar,
}

impl Watcher {
    /// Starts from `ceiling`. Where the system gives no figures, the thread ends at once.
    pub fn start(model: WatchedModel, bounds: Automatic, ceiling: usize) -> Result<Self> {
        let stop = Arc::new(Stop::default());
        let watch = WatchLoop {
            model,
            stop: Arc::clone(&stop),
            policy: Policy::new(bounds, ceiling),
            began: Instant::now(),
            pending: None,
            peak_resident: 0,
        };
        let thread = std::thread::Builder::new().name("pi2-memory".into());
        (thread.spawn(move || watch.run()).map(|_| Self(stop)))
            .map_err(|source| Error::Resource { what: "a thread", source })
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        *lock(&self.0.is_asked) = true;
        self.0.changed.notify_all();
    }
}

struct WatchLoop {
    model: WatchedModel,
    stop: Arc<Stop>,
    policy: Policy,
    began: Instant,
    /// A ceiling that the model has yet to get.
    pending: Option<usize>,
    peak_resident: usize,
}

impl WatchLoop {
    fn run(mut self) {
        if self.model.probe.status().is_none() {
            return;
        }
        while let Some(spare) = self.look() {
            // Storage that fails now is the next pass's to report, and the move is tried again.
            if self.pending.is_some() && matches!(self.move_ceiling(), Err(Error::Closed)) {
                return;
            }
            let sleep = Duration::from_secs_f64(spare as f64 / FASTEST_GROWTH);
            let (sleep, is_asked) =
                (sleep.clamp(SHORTEST_SLEEP, LONGEST_SLEEP), &self.stop.is_asked);
            let woken =
                self.stop.changed.wait_timeout_while(lock(is_asked), sleep, |asked| !*asked);
            drop(woken.unwrap_or_else(PoisonError::into_inner));
        }
    }

    /// Reads the system's figures, and decides. A running pass learns of a lower ceiling at once.
    /// Returns the spare bytes, or `None` if the watch is over.
    fn look(&mut self) -> Option<usize> {
        let (status, resizer) = (self.model.probe.status(), &self.model.resizer);
        let is_asked = lock(&self.stop.is_asked);
        if *is_asked {
            return None;
        }
        // A reading can fail for a while, as when the process is out of file descriptors.
        let Some(status) = status else { return Some(usize::MAX) };
        let model = self.model.memory(status);
        self.peak_resident = self.peak_resident.max(model.resident);
        if let Some(ceiling) = self.policy.next(self.began.elapsed(), status, model) {
            self.pending = Some(ceiling);
        }
        if let Some(ceiling) = self.pending {
            let limit = ceiling.saturating_sub(resizer.budget().unshared_bytes());
            resizer.gauge.limit_bytes.store(limit, Relaxed);
        }
        Some(status.spare)
    }

    /// Waits for the running pass, and goes on looking meanwhile.
    fn move_ceiling(&mut self) -> Result<()> {
        let turns = self.model.scheduler.upgrade().ok_or(Error::Closed)?;
        let mut scheduler = turns.take(&mut || self.look().map(drop).ok_or(Error::Closed))?;
        let mut is_wanted = || if *lock(&self.stop.is_asked) { Err(Error::Closed) } else { Ok(()) };
        is_wanted()?;
        let Some(ceiling) = self.pending else { return Ok(()) };
        let outcome = self.model.resizer.follow_system(ceiling, &mut scheduler, &mut is_wanted);
        if self.model.resizer.budget().ceiling != ceiling {
            return outcome;
        }
        self.pending = None;
        if ceiling < self.peak_resident / 10 * 9 && !self.model.has_told.swap(true, Relaxed) {
            lock(&self.model.notices).push(
                "the system is short of memory, so the model is giving some back, and may be slower \
                 until there is more; pass `memory` to fix its size"
                    .into(),
            );
        }
        Ok(())
    }
}
