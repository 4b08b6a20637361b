//! Where an automatic ceiling should be, from the system's figures. It does no I/O.
//!
//! The ceiling aims at what loading would choose if the model's own memory were free. It falls at
//! once, and further than it must, to stay ahead of a program that is still growing. It rises only
//! after a quiet spell, and in steps.

use std::time::Duration;

use platform::MemoryStatus;

use crate::memory::margin_of;

/// How long after a fall the ceiling may rise again.
const QUIET_SPELL: Duration = Duration::from_secs(2);
const STEP_PERIOD: Duration = Duration::from_millis(250);
/// A step adds a sixteenth of the ceiling, or this many bytes if that is more.
const LEAST_STEP_BYTES: usize = 16 << 20;
/// The system is short of memory if its tasks stall on it for more than this share of the time.
const MOST_STALL_SHARE: f64 = 0.1;
/// Stalls and swapping are judged over periods of this length.
const STALL_PERIOD: Duration = Duration::from_secs(1);
/// Systems swap out a few idle pages now and then. Less than this in one period means nothing.
const LEAST_SWAPPED_BYTES: usize = 8 << 20;
/// A model that leaves this much of its ceiling unclaimed has no use for more.
const UNCLAIMED_BYTES: usize = 64 << 20;

/// The bounds of a ceiling that follows the system's free memory.
#[derive(Clone, Copy, Debug)]
pub struct Automatic {
    /// The bytes to leave free for the caller, beside the margin.
    pub reserved: usize,
    /// The most that the model and `reserved` may come to together.
    pub most: usize,
}

/// The model's memory, in bytes.
#[derive(Clone, Copy)]
pub(super) struct ModelMemory {
    /// What it could take under its present budget.
    pub claimed: usize,
    /// `claimed`, and an embedding table that the budget has no room for.
    pub wanted: usize,
    /// What it has really taken.
    pub resident: usize,
}

/// What would be spare if the model gave up all that it holds.
fn within_reach(status: MemoryStatus, model: ModelMemory) -> usize {
    model.resident.saturating_add(status.spare).min(status.most)
}

impl Automatic {
    /// The highest ceiling, whatever the system has.
    pub(crate) fn allowed(self) -> usize {
        self.most.saturating_sub(self.reserved)
    }

    /// The ceiling that loading would choose, if the model's own memory were free.
    pub(super) fn affordable(self, status: MemoryStatus, model: ModelMemory) -> usize {
        let reach = within_reach(status, model);
        reach.saturating_sub(margin_of(reach)).saturating_sub(self.reserved).min(self.allowed())
    }
}

/// The system's figures at some time since the watch began.
#[derive(Clone, Copy)]
struct Mark {
    time: Duration,
    status: MemoryStatus,
}

pub(super) struct Policy {
    bounds: Automatic,
    ceiling: usize,
    next_rise: Duration,
    /// The start of the period over which stalls and swapping are measured.
    period_start: Option<Mark>,
}

impl Policy {
    pub fn new(bounds: Automatic, ceiling: usize) -> Self {
        Self { bounds, ceiling, next_rise: QUIET_SPELL, period_start: None }
    }

    /// The ceiling to move to at `time`, if it should move.
    pub fn next(
        &mut self,
        time: Duration,
        status: MemoryStatus,
        model: ModelMemory,
    ) -> Option<usize> {
        let (margin, allowed) = (margin_of(within_reach(status, model)), self.bounds.allowed());
        let affordable = self.bounds.affordable(status, model);
        let strain = self.strain(Mark { time, status }, model);
        // The figures are never the same twice, and the process has costs that a ceiling leaves out.
        let tolerance = margin / 3;
        let taken = model.claimed.min(self.ceiling);
        let target = if affordable + tolerance < taken {
            self.next_rise = time + QUIET_SPELL;
            affordable.saturating_sub(margin / 2)
        } else if strain > 0 {
            self.next_rise = time + QUIET_SPELL;
            model.resident.min(taken).saturating_sub(strain)
        } else if taken > allowed {
            allowed
        } else if time >= self.next_rise
            && affordable > self.ceiling + tolerance
            && model.wanted + UNCLAIMED_BYTES > self.ceiling
        {
            self.next_rise = time + STEP_PERIOD;
            affordable.min(self.ceiling + LEAST_STEP_BYTES.max(self.ceiling / 16))
        } else {
            return None;
        };
        (std::mem::replace(&mut self.ceiling, target) != target).then_some(target)
    }

    /// The bytes to give up although the system says that it has some: as many as it has swapped out
    /// of this process, or an eighth of the model for a period of stalls.
    fn strain(&mut self, now: Mark, model: ModelMemory) -> usize {
        let start = *self.period_start.get_or_insert(now);
        if now.time < start.time + STALL_PERIOD {
            return 0;
        }
        self.period_start = Some(now);
        let stalled = now.status.stalled.zip(start.status.stalled);
        let stalled = stalled.map_or(Duration::ZERO, |(now, start)| now.saturating_sub(start));
        let is_stalling = stalled.div_duration_f64(now.time - start.time) > MOST_STALL_SHARE;
        let swapped = now.status.swapped.saturating_sub(start.status.swapped);
        let is_swapping = now.status.is_scarce && swapped >= LEAST_SWAPPED_BYTES;
        match () {
            () if is_stalling => swapped.max(model.resident / 8),
            () if is_swapping => swapped,
            () => 0,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;
    const TICK: Duration = Duration::from_millis(25);
    const UNBOUNDED: Automatic = Automatic { reserved: 0, most: usize::MAX };

    /// A model that always fills its ceiling, on a device that others share.
    struct Device {
        total: usize,
        status: MemoryStatus,
        policy: Policy,
        time: Duration,
        moves: usize,
    }

    impl Device {
        fn new(total: usize, bounds: Automatic) -> Self {
            let policy = Policy::new(bounds, (total - margin_of(total)).min(bounds.most));
            let status = MemoryStatus { most: usize::MAX, ..MemoryStatus::default() };
            Self { total, status, policy, time: Duration::ZERO, moves: 0 }
        }

        /// Fails if the model and the `others` do not fit together.
        fn tick(&mut self, others: usize) -> usize {
            let held = self.policy.ceiling;
            self.status.spare = self.total.checked_sub(held + others).expect("one was killed");
            self.time += TICK;
            let model = ModelMemory { claimed: held, wanted: held, resident: held };
            self.moves += usize::from(self.policy.next(self.time, self.status, model).is_some());
            self.policy.ceiling
        }

        fn wait(&mut self, seconds: usize, others: usize) -> usize {
            (0..seconds * 40).map(|_| self.tick(others)).last().unwrap()
        }
    }

    #[test]
    fn it_keeps_ahead_of_a_growing_program_and_comes_back_slowly() {
        let mut device = Device::new(700 * MIB, UNBOUNDED);
        let before = device.wait(5, MIB);
        assert_eq!(device.moves, 0);
        (0..=35).for_each(|tick| _ = device.tick(tick * 10 * MIB));
        let squeezed = device.wait(10, 350 * MIB);
        assert!((300 * MIB..350 * MIB).contains(&squeezed));
        assert!(device.wait(1, 0) < squeezed + 100 * MIB);
        assert!(device.wait(6, 0) > before - 16 * MIB);
    }

    #[test]
    fn noise_moves_nothing_and_a_given_memory_is_never_exceeded() {
        let mut device = Device::new(4000 * MIB, UNBOUNDED);
        (0..400).for_each(|tick| _ = device.tick(tick * 7 % 40 * MIB));
        assert_eq!(device.moves, 0);
        let mut device = Device::new(4000 * MIB, Automatic { reserved: 50 * MIB, most: 500 * MIB });
        assert_eq!([device.tick(0), device.wait(10, 0)], [450 * MIB; 2]);
    }

    #[test]
    fn stalls_and_swapping_lower_it_while_memory_seems_free() {
        let mut device = Device::new(4000 * MIB, UNBOUNDED);
        device.status.stalled = Some(Duration::ZERO);
        let before = device.wait(2, 0);
        device.status.stalled = Some(Duration::from_millis(20));
        assert_eq!(device.wait(2, 0), before);
        device.status.stalled = Some(Duration::from_millis(300));
        assert_eq!(device.wait(1, 0), before - before / 8);
        let before = device.wait(10, 0);
        device.status.swapped = 100 * MIB;
        assert_eq!(device.wait(2, 0), before, "memory is not scarce");
        (device.status.swapped, device.status.is_scarce) = (101 * MIB, true);
        assert_eq!(device.wait(2, 0), before, "a few pages mean nothing");
        device.status.swapped += 1000 * MIB;
        assert!(device.wait(1, 0) <= before - 1000 * MIB);
    }
}
