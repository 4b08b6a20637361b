//! Waiting for storage that may never answer. Every wait lets Ctrl-C through, and has a limit.

use std::io;
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use platform::flash::{STALL_LIMIT, stalled};

use crate::error::{Error, Interrupt, Result};

/// The longest that a wait goes without asking whether it has been interrupted.
pub(crate) const CHECK_PERIOD: Duration = Duration::from_millis(50);

/// Runs `work`, which makes a few blocking calls on the file at `path`, on a thread of its own.
///
/// A call that is stuck in the kernel cannot be ended, so its thread is left behind.
pub fn patiently<T: Send + 'static>(
    path: &Path,
    interrupt: &mut Interrupt,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    within(STALL_LIMIT, interrupt, work)?
        .ok_or_else(|| Error::Read { path: path.into(), source: stalled() })
}

/// `None` if `work` has not ended after `limit`.
pub(crate) fn within<T: Send + 'static>(
    limit: Duration,
    interrupt: &mut Interrupt,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<Option<T>> {
    let (running, ended) = mpsc::channel::<()>();
    let thread = std::thread::Builder::new().name("pi2-file".into()).spawn(move || {
        let _running = running;
        work()
    });
    let thread =
        thread.map_err(|source: io::Error| Error::Resource { what: "a thread", source })?;
    // Counting only the waits keeps a process that was suspended from blaming its storage.
    let mut waited = Duration::ZERO;
    while ended.recv_timeout(CHECK_PERIOD) == Err(RecvTimeoutError::Timeout) {
        interrupt()?;
        waited += CHECK_PERIOD;
        if waited >= limit {
            return Ok(None);
        }
    }
    thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).map(Some)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stuck_work_is_interrupted_or_given_up() {
        let wait = |limit, interrupt: &mut Interrupt| {
            let (_never_sends, stuck) = mpsc::channel::<()>();
            within(limit, interrupt, move || Ok(stuck.recv()))
        };
        assert!(matches!(wait(2 * CHECK_PERIOD, &mut || Ok(())), Ok(None)));
        let interrupted = wait(Duration::MAX, &mut || Err(Error::Interrupted));
        assert!(matches!(interrupted, Err(Error::Interrupted)));
    }
}
