//! Taking turns on the engine. There is no engine thread: whichever caller waits for a token runs
//! the next pass, for everybody.

use std::ops::{Deref, DerefMut};
use std::sync::{Condvar, Mutex, PoisonError};
use std::thread::{self, ThreadId};

use platform::lock;

use crate::error::{Error, Interrupt, Result};
use crate::waiting::CHECK_PERIOD;

/// A lock whose waiters can be interrupted, or find that they no longer need it.
pub(crate) struct Turns<T> {
    custody: Mutex<Custody<T>>,
    changed: Condvar,
}

/// Who has the engine, and who must have it next.
struct Custody<T> {
    holding: Holding<T>,
    /// How many wait to do something other than a shared pass. They go first.
    urgent_waiters: usize,
}

enum Holding<T> {
    Free(Box<T>),
    TakenBy(ThreadId),
    Closed,
}

/// One caller's use of the engine. If the caller panics, the engine is closed.
pub(crate) struct Turn<'a, T> {
    turns: &'a Turns<T>,
    item: Option<Box<T>>,
}

impl<T> Turns<T> {
    pub fn new(item: T) -> Self {
        let custody = Custody { holding: Holding::Free(Box::new(item)), urgent_waiters: 0 };
        Self { custody: Mutex::new(custody), changed: Condvar::new() }
    }

    /// Waits for the running pass to end, and goes before the next.
    pub fn take(&self, interrupt: &mut Interrupt) -> Result<Turn<'_, T>> {
        let turn = self.wait(true, || false, interrupt)?;
        Ok(turn.expect("the wait ends only with a turn"))
    }

    /// Waits for a turn, or returns `None` as soon as another's turn has left this caller `served`.
    pub fn take_unless(
        &self,
        served: impl Fn() -> bool,
        interrupt: &mut Interrupt,
    ) -> Result<Option<Turn<'_, T>>> {
        self.wait(false, served, interrupt)
    }

    fn wait(
        &self,
        is_urgent: bool,
        served: impl Fn() -> bool,
        interrupt: &mut Interrupt,
    ) -> Result<Option<Turn<'_, T>>> {
        let (caller, mut custody) = (thread::current().id(), lock(&self.custody));
        let mut is_polled = false;
        loop {
            if served() {
                return Ok(None);
            }
            match custody.holding {
                Holding::Closed => return Err(Error::Closed),
                Holding::TakenBy(holder) if holder == caller => return Err(Error::Reentered),
                Holding::Free(_) if is_urgent || custody.urgent_waiters == 0 => {
                    let taken = std::mem::replace(&mut custody.holding, Holding::TakenBy(caller));
                    let Holding::Free(item) = taken else { unreachable!("it was free") };
                    return Ok(Some(Turn { turns: self, item: Some(item) }));
                }
                _ => {}
            }
            if is_polled {
                custody.urgent_waiters += usize::from(is_urgent);
                let woken = self.changed.wait_timeout(custody, CHECK_PERIOD);
                custody = woken.unwrap_or_else(PoisonError::into_inner).0;
                custody.urgent_waiters -= usize::from(is_urgent);
            } else {
                // An interrupt can run a signal handler, which may call the model.
                drop(custody);
                interrupt()?;
                custody = lock(&self.custody);
            }
            is_polled = !is_polled;
        }
    }
}

impl<T> Turn<'_, T> {
    /// Drops the engine. Everybody who waits for it, now or later, gets an error.
    pub fn close(mut self) {
        self.item = None;
    }
}

impl<T> Deref for Turn<'_, T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.item.as_ref().expect("only closing takes it")
    }
}

impl<T> DerefMut for Turn<'_, T> {
    fn deref_mut(&mut self) -> &mut T {
        self.item.as_mut().expect("only closing takes it")
    }
}

impl<T> Drop for Turn<'_, T> {
    fn drop(&mut self) {
        let item = self.item.take().filter(|_| !thread::panicking());
        lock(&self.turns.custody).holding = item.map_or(Holding::Closed, Holding::Free);
        self.turns.changed.notify_all();
    }
}
