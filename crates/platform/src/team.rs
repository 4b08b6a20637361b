//! Compute threads that share out the hundreds of short parallel phases in a token.
//!
//! Rayon's idle workers go to sleep between phases, and waking them costs more than a phase. So
//! the pool is entered once per step: the caller leads, in ordinary sequential code, and the
//! helpers watch one atomic counter for tasks. The leader waits for tasks, never for threads, so
//! a helper that is late or preempted between tasks holds nobody up.

use std::any::Any;
use std::io;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::SeqCst};

use crate::cores::{Cores, affinity};
use crate::lock;
use crate::signal::Signal;

/// A pinned rayon pool, which with the calling thread makes a [`Team`].
pub struct Pool {
    helpers: Option<rayon::ThreadPool>,
    leader_cores: Vec<usize>,
    threads: usize,
    spin: bool,
}

impl Pool {
    /// `threads`, which counts the caller, on the best of `cores`.
    pub fn new(cores: Cores, threads: usize) -> io::Result<Self> {
        assert!(threads > 0);
        let (leader_cores, spin) = (cores.place(0, threads), threads <= cores.usable());
        let builder = rayon::ThreadPoolBuilder::new()
            .num_threads(threads - 1)
            .thread_name(|index| format!("pi2-compute-{}", index + 1))
            .start_handler(move |index| affinity::pin(&cores.place(index + 1, threads)));
        let helpers = (threads > 1).then(|| builder.build()).transpose();
        Ok(Self { helpers: helpers.map_err(io::Error::other)?, leader_cores, threads, spin })
    }

    /// Runs `lead` on the calling thread, pinned for the while, with the helpers standing by.
    pub fn enter<R>(&mut self, lead: impl FnOnce(&Team) -> R) -> R {
        let _affinity = affinity::save();
        affinity::pin(&self.leader_cores);
        let board = Board { spin: self.spin, ..Board::default() };
        let team = Team { board: &board, threads: self.threads, leader_only: PhantomData };
        let Some(helpers) = &self.helpers else { return lead(&team) };
        helpers.in_place_scope(|scope| {
            scope.spawn_broadcast(|_, helper| board.follow(helper.index() + 1));
            // Dropping the team dismisses the helpers, also if `lead` panics.
            let team = team;
            lead(&team)
        })
    }
}

/// Does one task of the current phase, on the worker with the given index.
type Task<'a> = &'a (dyn Fn(usize) + Sync);

/// Where the leader posts a phase.
#[derive(Default)]
struct Board {
    /// Points at the leader's [`Task`] while any task is unfinished.
    task: AtomicPtr<()>,
    unclaimed: AtomicUsize,
    unfinished: AtomicUsize,
    dismissed: AtomicBool,
    posted: Signal,
    finished: Signal,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    spin: bool,
}

impl Board {
    fn follow(&self, worker: usize) {
        while !self.dismissed.load(SeqCst) {
            self.work(worker);
            let called = || self.unclaimed.load(SeqCst) > 0 || self.dismissed.load(SeqCst);
            self.posted.wait_until(self.spin, called);
        }
    }

    fn work(&self, worker: usize) {
        while self.unclaimed.fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1)).is_ok() {
            // SAFETY: the pointer is read after the claim, so it is that of the claim's phase.
            // `Team::run` keeps it valid until `unfinished`, which counts this claim, is zero.
            let task = unsafe { *self.task.load(SeqCst).cast::<Task>() };
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| task(worker))) {
                *lock(&self.panic) = Some(panic);
            }
            if self.unfinished.fetch_sub(1, SeqCst) == 1 {
                self.finished.notify();
            }
        }
    }
}

/// The leader's handle on the threads. Tasks cannot capture it, so phases never nest.
pub struct Team<'a> {
    board: &'a Board,
    threads: usize,
    leader_only: PhantomData<*mut ()>,
}

impl Team<'_> {
    /// The number of workers. Their indices count from 0, the leader.
    pub fn threads(&self) -> usize {
        self.threads
    }

    /// Calls `work(item, worker)` for every item, each on whichever worker is free first.
    pub fn share<I>(&self, items: I, work: impl Fn(I::Item, usize) + Sync)
    where
        I: ExactSizeIterator + Send,
    {
        let count = items.len();
        let items = Mutex::new(items);
        self.run(count, &|worker| {
            let item = lock(&items).next();
            if let Some(item) = item {
                work(item, worker);
            }
        });
    }

    fn run(&self, count: usize, task: Task) {
        let board = self.board;
        // A leader that is inside a task can get here through a thread-local.
        assert_eq!(board.unfinished.load(SeqCst), 0, "phases do not nest");
        if count == 1 || self.threads == 1 {
            return (0..count).for_each(|_| task(0));
        }
        board.task.store(std::ptr::from_ref(&task).cast_mut().cast(), SeqCst);
        board.unfinished.store(count, SeqCst);
        board.unclaimed.store(count, SeqCst);
        board.posted.notify();
        board.work(0);
        board.finished.wait_until(board.spin, || board.unfinished.load(SeqCst) == 0);
        if let Some(panic) = lock(&board.panic).take() {
            resume_unwind(panic);
        }
    }
}

impl Drop for Team<'_> {
    fn drop(&mut self) {
        self.board.dismissed.store(true, SeqCst);
        self.board.posted.notify();
    }
}
