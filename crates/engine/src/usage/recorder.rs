//! Saves the router's choices, as seldom as will do, because flash wears.

use std::path::Path;
use std::time::{Duration, Instant};

use super::counts::{ChoiceCounts, counted_tokens};
use super::file::UsageFile;
use crate::format::Header;

/// Fewer tokens than this are not worth a write.
const LEAST_TOKENS: usize = 32;
/// A history of more tokens than this gains little from an early write.
const MOST_DOUBLED_TOKENS: usize = 2048;
/// The time between the writes of a model that stays in use.
const PERIOD: Duration = Duration::from_secs(15 * 60);

/// Counts for one loaded model. It saves what is left when it is dropped.
pub(crate) struct UsageRecorder {
    pub counts: ChoiceCounts,
    file: UsageFile,
    schedule: WriteSchedule,
}

impl UsageRecorder {
    /// `known_tokens` is what the file at `path` holds already. `None` if there is nothing to learn.
    pub fn new(header: &Header, path: &Path, known_tokens: usize) -> Option<Self> {
        let file = UsageFile::of(header, path)?;
        let schedule = WriteSchedule::new(known_tokens, Instant::now());
        Some(Self { counts: ChoiceCounts::new(&file.experts), file, schedule })
    }

    /// Notes that a pass of `rows` has added to the counts, and saves them if that is due.
    pub fn passed(&mut self, rows: usize) {
        self.schedule.unsaved_tokens += counted_tokens(rows);
        if self.schedule.is_due(Instant::now()) {
            self.save();
        }
    }

    /// Counts that cannot be stored are lost.
    fn save(&mut self) {
        let is_stored = self.file.add(self.counts.take());
        self.schedule.note_write(is_stored, Instant::now());
    }
}

impl Drop for UsageRecorder {
    fn drop(&mut self) {
        if self.schedule.unsaved_tokens >= LEAST_TOKENS {
            self.save();
        }
    }
}

/// While little is known, a write is due whenever it would double that, so that even a process that
/// is killed has left most of what it learned. Later it is due once in each [`PERIOD`].
struct WriteSchedule {
    unsaved_tokens: usize,
    /// The tokens that the file holds. `None` once a write has failed.
    known_tokens: Option<usize>,
    last_write: Instant,
}

impl WriteSchedule {
    fn new(known_tokens: usize, now: Instant) -> Self {
        Self { unsaved_tokens: 0, known_tokens: Some(known_tokens), last_write: now }
    }

    fn note_write(&mut self, is_stored: bool, now: Instant) {
        let tokens = std::mem::take(&mut self.unsaved_tokens);
        self.known_tokens = self.known_tokens.filter(|_| is_stored).map(|known| known + tokens);
        self.last_write = now;
    }

    fn is_due(&self, now: Instant) -> bool {
        let doubles = (self.known_tokens)
            .is_some_and(|known| known <= self.unsaved_tokens.min(MOST_DOUBLED_TOKENS));
        self.unsaved_tokens >= LEAST_TOKENS && (doubles || now >= self.last_write + PERIOD)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The seconds at which a day of 10 tokens a second writes.
    fn writes(known_tokens: usize, succeed: bool) -> Vec<u64> {
        let start = Instant::now();
        let mut schedule = WriteSchedule::new(known_tokens, start);
        let is_written = |&second: &u64| {
            let now = start + Duration::from_secs(second);
            schedule.unsaved_tokens += 10;
            let is_due = schedule.is_due(now);
            if is_due {
                schedule.note_write(succeed, now);
            }
            is_due
        };
        (1..=24 * 60 * 60).filter(is_written).collect()
    }

    #[test]
    fn writes_come_early_for_a_new_model_and_then_four_times_an_hour() {
        assert_eq!(writes(0, true)[..9], [4, 8, 16, 32, 64, 128, 256, 1156, 2056]);
        assert_eq!(writes(10_000, true).len(), 96);
    }

    #[test]
    fn a_write_that_failed_is_not_tried_again_soon() {
        assert_eq!(writes(0, false)[..3], [4, 904, 1804]);
    }

    #[test]
    fn an_almost_idle_model_writes_nothing() {
        let start = Instant::now();
        let mut schedule = WriteSchedule::new(0, start);
        schedule.unsaved_tokens = LEAST_TOKENS - 1;
        assert!(!schedule.is_due(start + 100 * PERIOD));
    }
}
