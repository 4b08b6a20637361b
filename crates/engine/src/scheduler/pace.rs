//! Times plain decode steps, by which the planner corrects its predictions.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use platform::lock;

/// A step that takes this many times the mean was suspended, or held up by a signal handler.
const OUTLIER: u32 = 20;

/// Totals over the passes that took one drawn token through the model, as its plan foresaw.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Pace {
    /// The number of passes.
    pub steps: usize,
    /// The sum of the positions of the passes' tokens.
    pub positions: usize,
    /// The time of the passes, sampling included.
    pub time: Duration,
    /// The part of `time` for which compute waited for flash.
    pub waited: Duration,
}

/// A model's [`Pace`]. A clone can still be read once the model is gone.
#[derive(Clone, Default)]
pub struct PaceMeter(Arc<Mutex<Pace>>);

impl PaceMeter {
    /// The totals so far.
    pub fn read(&self) -> Pace {
        *lock(&self.0)
    }

    pub(super) fn add_step(&self, position: usize, time: Duration, waited: Duration) {
        let pace = &mut *lock(&self.0);
        if pace.steps > 0 && time > OUTLIER * pace.time.div_f64(pace.steps as f64) {
            return;
        }
        pace.steps += 1;
        pace.positions += position;
        pace.time += time;
        pace.waited += waited;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_suspended_step_does_not_count() {
        let meter = PaceMeter::default();
        for seconds in [1, 3, 600, 2] {
            meter.add_step(10, Duration::from_secs(seconds), Duration::ZERO);
        }
        let time = Duration::from_secs(6);
        assert_eq!(meter.read(), Pace { steps: 3, positions: 30, time, waited: Duration::ZERO });
    }
}
