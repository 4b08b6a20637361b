//! What a healthy system never shows: refused calls, rejected requests and reads that never end.

use std::sync::atomic::{AtomicBool, Ordering};

use libc::{SECCOMP_RET_ERRNO, SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_TRAP, c_long, c_ulong};

use super::permission::{Refusal, try_safely};
use super::*;
use crate::Arena;

/// Each block of the test file is filled with its own index.
const BLOCK: usize = 64 << 10;
const LONG: Duration = Duration::from_secs(20);

/// `None` where there is no AIO or no direct I/O, as under QEMU.
fn device() -> Option<Aio> {
    let temporary = tempfile::NamedTempFile::new_in(std::env::current_dir().unwrap()).unwrap();
    std::fs::write(&temporary, [[0; BLOCK], [1; BLOCK], [2; BLOCK]].as_flattened()).unwrap();
    let file = Arc::new(FlashFile::open(temporary.path()).unwrap());
    (file.is_direct() && try_safely().is_ok()).then(|| Aio::new(&file).unwrap())
}

fn read_of(block: usize) -> Transfer {
    let buffer = Arena::new(BLOCK, BLOCK).unwrap().take(BLOCK);
    Transfer { tag: block, buffer, base: (block * BLOCK) as u64, part: 0..BLOCK, failures: 0 }
}

/// The next block to finish, with its `errno` if it failed. One that succeeded is checked.
fn next(device: &mut Aio) -> (usize, Option<i32>) {
    let (transfer, result) = device.reap(LONG).unwrap();
    if let Ok(bytes) = result {
        assert!(bytes == BLOCK && *transfer.buffer == [transfer.tag as u8; BLOCK]);
    }
    (transfer.tag, result.err().and_then(|error| error.raw_os_error()))
}

/// Runs `work` on a new thread, whose seccomp filter answers `call` with `action`.
fn filtered<T: Send>(call: c_long, action: u32, work: impl FnOnce() -> T + Send) -> T {
    let step = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ, 1, call as u32),
        step(libc::BPF_RET, 0, action),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let run = || {
        let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
        rustix::thread::set_no_new_privs(true).unwrap();
        let mode = c_ulong::from(libc::SECCOMP_MODE_FILTER);
        // SAFETY: the kernel only copies the program, which outlives the call.
        assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const program) }, 0);
        work()
    };
    std::thread::scope(|scope| scope.spawn(run).join().unwrap())
}

#[test]
fn a_filter_on_any_one_call_is_found_and_survived() {
    if try_safely().is_err() {
        return;
    }
    for call in
        [libc::SYS_io_setup, libc::SYS_io_submit, libc::SYS_io_getevents, libc::SYS_io_destroy]
    {
        for (action, refusal) in [
            (SECCOMP_RET_TRAP, Refusal::NoAnswer),
            (SECCOMP_RET_KILL_PROCESS, Refusal::NoAnswer),
            (SECCOMP_RET_ERRNO | libc::EPERM as u32, Refusal::CallFailed(libc::EPERM)),
        ] {
            assert_eq!(filtered(call, action, try_safely), Err(refusal));
        }
    }
    assert_eq!(filtered(libc::SYS_mlock, SECCOMP_RET_TRAP, try_safely), Ok(()));
    let no_child = filtered(libc::SYS_clone, SECCOMP_RET_ERRNO | libc::EAGAIN as u32, try_safely);
    assert_eq!(no_child, Err(Refusal::NoChild(libc::EAGAIN)));
}

#[test]
fn the_answer_arrives_when_another_thread_reaps_the_child() {
    if try_safely().is_err() {
        return;
    }
    let done = AtomicBool::new(false);
    let verdicts = std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Ordering::Relaxed) {
                // SAFETY: with no status asked for, it writes nothing.
                unsafe { libc::waitpid(-1, std::ptr::null_mut(), libc::WNOHANG | libc::__WCLONE) };
            }
        });
        let verdicts =
            filtered(libc::SYS_mlock, SECCOMP_RET_TRAP, || [(); 20].map(|()| try_safely()));
        done.store(true, Ordering::Relaxed);
        verdicts
    });
    assert_eq!(verdicts, [Ok(()); 20]);
}

#[test]
fn a_rejected_request_fails_alone() {
    for use_ring in [true, false] {
        let Some(mut device) = device() else { return };
        device.context.ring_is_known &= use_ring;
        (0..3).for_each(|block| device.submit(read_of(block)));
        device.queued[1].file = -1;
        let mut outcomes = [(); 3].map(|()| next(&mut device));
        outcomes.sort();
        assert_eq!(outcomes, [(0, None), (1, Some(libc::EBADF)), (2, None)]);
        assert!(device.reap(Duration::ZERO).is_none());
    }
}

#[test]
fn a_read_that_fails_in_the_file_system_brings_its_error() {
    let Some(mut device) = device() else { return };
    device.submit(Transfer { base: 1, ..read_of(0) });
    assert_eq!(next(&mut device), (0, Some(libc::EINVAL)));
}

#[test]
fn requests_stay_queued_while_the_kernel_cannot_take_them() {
    let Some(mut device) = device() else { return };
    for errno in [libc::EAGAIN, libc::EINTR] {
        device.submit(read_of(2));
        let (start, action) = (Instant::now(), SECCOMP_RET_ERRNO | errno as u32);
        assert!(filtered(libc::SYS_io_submit, action, || device.reap(LONG)).is_none());
        assert!(start.elapsed() < LONG / 2);
        assert_eq!(next(&mut device), (2, None));
    }
}

#[test]
fn polling_needs_no_system_call() {
    let Some(mut device) = device() else { return };
    device.submit(read_of(1));
    filtered(libc::SYS_io_getevents, SECCOMP_RET_KILL_PROCESS, || {
        let start = Instant::now();
        while device.reap(Duration::ZERO).is_none() {
            assert!(start.elapsed() < LONG);
        }
        assert!(device.reap(Duration::ZERO).is_none());
    });
}

#[test]
fn a_drop_on_dead_storage_returns_and_keeps_the_buffer() {
    let Some(mut device) = device() else { return };
    let mut transfer = read_of(0);
    transfer.buffer[0] = 7;
    let first_byte = transfer.buffer.start;
    device.submit(transfer);
    // To the device, this is a request that the kernel has accepted and never finishes.
    device.queued.clear();
    filtered(libc::SYS_io_destroy, SECCOMP_RET_KILL_PROCESS, || drop(device));
    // SAFETY: the buffer has been leaked, so it is still mapped.
    assert_eq!(unsafe { first_byte.read() }, 7);
}
