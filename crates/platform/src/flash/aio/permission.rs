//! Finding out whether this process may use AIO, without being killed for asking.
//!
//! A seccomp filter, such as Android's, may answer a system call by killing the caller. A child
//! process inherits the filter, so the child asks.

use std::io;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicI32, Ordering};
use std::time::{Duration, Instant};

use libc::{c_int, c_long, c_ulong, pid_t};
use rustix::mm::{MapFlags, ProtFlags, mmap_anonymous, munmap};

const CALLS: [c_long; 4] =
    [libc::SYS_io_setup, libc::SYS_io_submit, libc::SYS_io_getevents, libc::SYS_io_destroy];
/// How long the child may take to answer, and then to die.
const CHILD_PATIENCE: Duration = Duration::from_secs(2);
/// An argument of a variadic call, which has to fill its register.
const ZERO: c_ulong = 0;

/// Why AIO cannot be used. Those that have a number have an `errno`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Refusal {
    /// One of the calls is forbidden, or the kernel lacks it.
    CallFailed(c_int),
    /// The child was killed, or ran out of time.
    NoAnswer,
    /// The child could not be started.
    NoChild(c_int),
}

/// Succeeds if all four calls may be made. Only the first use in a process tries them.
pub(super) fn check() -> io::Result<()> {
    static VERDICT: OnceLock<Result<(), Refusal>> = OnceLock::new();
    VERDICT.get_or_init(try_safely).map_err(|refusal| match refusal {
        Refusal::CallFailed(errno) => io::Error::from_raw_os_error(errno),
        Refusal::NoAnswer => {
            io::Error::other("a child process that tried it was killed, or timed out")
        }
        Refusal::NoChild(errno) => io::Error::other(format!(
            "no child process could be started to try it: {}",
            io::Error::from_raw_os_error(errno)
        )),
    })
}

/// Tries the calls: in a child if they might be fatal, and otherwise on this thread.
pub(super) fn try_safely() -> Result<(), Refusal> {
    // SAFETY: it only returns the thread's seccomp mode.
    let is_filtered = || unsafe { libc::prctl(libc::PR_GET_SECCOMP, ZERO, ZERO, ZERO, ZERO) } != 0;
    let might_kill = crate::android::is_android() || is_filtered();
    match if might_kill { try_in_child()? } else { try_calls() } {
        0 => Ok(()),
        errno => Err(Refusal::CallFailed(errno)),
    }
}

/// The `errno` of the first call that is refused, or 0. It is async-signal-safe.
///
/// The arguments are invalid, so a call that reaches the kernel's AIO code fails with `EINVAL`. A
/// real context would count against `fs.aio-max-nr`, and take many milliseconds to destroy.
fn try_calls() -> c_int {
    let mut context = ZERO;
    for call in CALLS {
        let second = if call == libc::SYS_io_setup { &raw mut context } else { ptr::null_mut() };
        // SAFETY: `io_setup` is asked for no events, and the others name no context, so none of
        // them does anything.
        let code = unsafe { libc::syscall(call, ZERO, second, ZERO, ZERO, ZERO) };
        if code < 0 && last_errno() != libc::EINVAL {
            return last_errno();
        }
    }
    0
}

/// What [`try_calls`] returns in a child process. The answer comes through shared memory, since
/// another thread could reap the child and take its exit status.
fn try_in_child() -> Result<c_int, Refusal> {
    const UNANSWERED: c_int = -1;
    let (bytes, access) = (size_of::<AtomicI32>(), ProtFlags::READ | ProtFlags::WRITE);
    // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
    let page = unsafe { mmap_anonymous(ptr::null_mut(), bytes, access, MapFlags::SHARED) }
        .map_err(|errno| Refusal::NoChild(errno.raw_os_error()))?;
    // SAFETY: the page is aligned, and is used only through this atomic until it is unmapped.
    let shared = unsafe { AtomicI32::from_ptr(page.cast()) };
    shared.store(UNANSWERED, Ordering::SeqCst);
    let answer = start_child(shared).and_then(|child| {
        if !ends_in_time(child) {
            // SAFETY: it touches no memory. The child is not yet reaped, so the id is still its own.
            unsafe { libc::kill(child, libc::SIGKILL) };
            ends_in_time(child);
        }
        match shared.load(Ordering::SeqCst) {
            UNANSWERED => Err(Refusal::NoAnswer),
            errno => Ok(errno),
        }
    });
    // SAFETY: this is the mapping from above, and `shared` is not used again.
    let _ = unsafe { munmap(page, bytes) };
    answer
}

/// Starts a process that stores the result of [`try_calls`] in `answer`, unless that kills it.
///
/// - A bare `clone` is a `fork` that runs no `pthread_atfork` handlers and sends no `SIGCHLD`, so
///   the host program does not notice it. It is cheap, because arenas are left out of a fork.
/// - `vfork` would be cheaper still, but before Linux 5.16 a signal that dumps core kills every
///   process that shares the memory.
/// - The child has all signals blocked, so none of the host's handlers runs in it. Seccomp's
///   `SIGSYS` then kills it outright, past the handler that writes Android's crash reports.
fn start_child(answer: &AtomicI32) -> Result<pid_t, Refusal> {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each signal set is written before it is read. The child has its own copy of the
    // memory, takes no lock that a vanished thread could hold, allocates nothing and never returns.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
        let child = libc::syscall(libc::SYS_clone, ZERO, ZERO, ZERO, ZERO, ZERO);
        if child == 0 {
            // Being killed is an expected answer, and deserves no core dump.
            libc::prctl(libc::PR_SET_DUMPABLE, ZERO, ZERO, ZERO, ZERO);
            answer.store(try_calls(), Ordering::SeqCst);
            libc::_exit(0);
        }
        let started =
            if child < 0 { Err(Refusal::NoChild(last_errno())) } else { Ok(child as pid_t) };
        libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut());
        started
    }
}

/// Reaps `child` if it ends within [`CHILD_PATIENCE`]. One that is already reaped has ended too.
fn ends_in_time(child: pid_t) -> bool {
    let deadline = Instant::now() + CHILD_PATIENCE;
    // SAFETY: with no status asked for, it writes nothing. `__WALL` finds a child that sends no
    // `SIGCHLD`.
    while unsafe { libc::waitpid(child, ptr::null_mut(), libc::WNOHANG | libc::__WALL) } == 0 {
        if Instant::now() > deadline {
            return false;
        }
        std::thread::sleep(Duration::from_micros(200));
    }
    true
}

fn last_errno() -> c_int {
    io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO)
}
