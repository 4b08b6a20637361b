//! Who decides a loaded model's ceiling: the user, or a watcher.

use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;

use platform::lock;

use super::policy::Automatic;
use super::watcher::{WatchedModel, Watcher};
use crate::error::{Interrupt, Result};
use crate::memory::{Budget, automatic_ceiling};
use crate::scheduler::Scheduler;

pub(crate) struct CeilingControl {
    model: WatchedModel,
    /// `None` while the ceiling is a given one.
    watcher: Mutex<Option<Watcher>>,
}

impl CeilingControl {
    pub fn new(model: WatchedModel) -> Self {
        Self { model, watcher: Mutex::default() }
    }

    pub fn budget(&self) -> Budget {
        self.model.resizer.budget()
    }

    pub fn resident_bytes(&self) -> Option<usize> {
        self.model.resident_bytes()
    }

    /// The budget for a given `memory`, of which the caller gets `reserved` bytes as far as the model
    /// can do without them.
    pub fn budget_for(
        &self,
        memory: usize,
        reserved: usize,
        scheduler: &Scheduler,
    ) -> Result<Budget> {
        let resizer = &self.model.resizer;
        let bytes = memory - reserved.min(memory.saturating_sub(resizer.minimum()));
        let spare = self.model.affordable(Automatic { reserved, most: usize::MAX });
        resizer.given_budget(bytes, spare.unwrap_or(usize::MAX), scheduler)
    }

    /// Moves to a budget from [`Self::budget_for`], and stays there.
    pub fn fix(
        &self,
        budget: Budget,
        scheduler: &mut Scheduler,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        let ceiling = budget.ceiling;
        let outcome = self.model.resizer.apply(budget, scheduler, interrupt);
        if self.budget().ceiling == ceiling {
            self.stop_watching();
        }
        outcome
    }

    /// Moves to what the system can spare within `bounds`, and follows that from then on.
    pub fn follow_system(
        &self,
        bounds: Automatic,
        scheduler: &mut Scheduler,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        let ceiling = match self.model.affordable(bounds) {
            Some(affordable) => affordable,
            None => automatic_ceiling()?.saturating_sub(bounds.reserved).min(bounds.allowed()),
        };
        self.model.resizer.follow_system(ceiling, scheduler, interrupt)?;
        self.watch(bounds, ceiling)
    }

    /// Starts a watcher, in place of any other, from `ceiling`.
    pub fn watch(&self, bounds: Automatic, ceiling: usize) -> Result<()> {
        self.stop_watching();
        *lock(&self.watcher) = Some(Watcher::start(self.model.clone(), bounds, ceiling)?);
        Ok(())
    }

    pub fn stop_watching(&self) {
        *lock(&self.watcher) = None;
        self.model.resizer.gauge.limit_bytes.store(usize::MAX, Relaxed);
    }
}
