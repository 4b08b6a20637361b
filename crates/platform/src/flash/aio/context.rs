//! The kernel's AIO interface: its structures, its four system calls and its completion ring.
//!
//! The structures follow `linux/aio_abi.h` and `fs/aio.c`. The `libc` crate has only `iocb` of
//! them, and that only for glibc.

use std::io;
use std::os::fd::RawFd;
use std::ptr;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use libc::{c_long, c_ulong};

use crate::flash::QUEUE_DEPTH;

const IOCB_CMD_PREAD: u16 = 0;
const AIO_RING_MAGIC: u32 = 0xa10a_10a1;

/// A request: the kernel's `struct iocb`.
#[repr(C)]
#[derive(Default)]
pub(super) struct Iocb {
    /// Comes back in the request's event.
    data: u64,
    key_and_rw_flags: [u32; 2],
    opcode: u16,
    priority: i16,
    pub file: RawFd,
    buffer: u64,
    bytes: u64,
    offset: u64,
    reserved: u64,
    flags: u32,
    eventfd: u32,
}

impl Iocb {
    /// A read into `to`, whose event will carry `slot`.
    pub fn read(slot: usize, file: RawFd, offset: u64, to: &mut [u8]) -> Self {
        let (buffer, bytes) = (to.as_mut_ptr().expose_provenance() as u64, to.len() as u64);
        let (data, opcode) = (slot as u64, IOCB_CMD_PREAD);
        Self { data, opcode, file, buffer, bytes, offset, ..Self::default() }
    }

    pub fn slot(&self) -> usize {
        self.data as usize
    }
}

/// A finished request: the kernel's `struct io_event`.
#[repr(C)]
#[derive(Default)]
pub(super) struct Event {
    data: u64,
    iocb_address: u64,
    /// The bytes read, or a negated error number.
    result: i64,
    second_result: i64,
}

impl Event {
    pub fn slot(&self) -> usize {
        self.data as usize
    }

    pub fn result(&self) -> io::Result<usize> {
        usize::try_from(self.result).map_err(|_| io::Error::from_raw_os_error(-self.result as i32))
    }
}

/// The start of the completion ring: the kernel's `struct aio_ring`. The events follow it.
#[repr(C)]
struct RingHeader {
    id: u32,
    capacity: u32,
    /// The index of the oldest event. Whoever takes an event advances it.
    head: AtomicU32,
    /// The index after the newest event. The kernel advances it once that event is written.
    tail: AtomicU32,
    magic: u32,
    compat_features: u32,
    incompat_features: u32,
    header_bytes: u32,
}

const _: () = assert!(size_of::<Iocb>() == 64 && size_of::<Event>() == 32);

/// A kernel queue for [`QUEUE_DEPTH`] requests. Dropping it blocks until all of them are over,
/// and then for some tens of milliseconds, while the kernel waits out an RCU grace period.
pub(super) struct Context {
    /// The kernel's name for the context, which is also the address of its completion ring.
    id: c_ulong,
    /// Whether the ring is laid out as [`RingHeader`] says. If not, every poll is a system call.
    pub ring_is_known: bool,
}

impl Context {
    pub fn new() -> io::Result<Self> {
        let mut id: c_ulong = 0;
        // SAFETY: the kernel writes only to `id`.
        let code = unsafe { libc::syscall(libc::SYS_io_setup, QUEUE_DEPTH as c_long, &raw mut id) };
        checked(code).map_err(|error| match error.kind() {
            io::ErrorKind::WouldBlock => {
                io::Error::other("the system's limit, fs.aio-max-nr, has been reached")
            }
            _ => error,
        })?;
        let mut this = Self { id, ring_is_known: false };
        let ring = this.ring();
        this.ring_is_known = (ring.magic, ring.incompat_features) == (AIO_RING_MAGIC, 0)
            && ring.header_bytes as usize == size_of::<RingHeader>();
        Ok(this)
    }

    /// Starts the first of `requests`, as many as the kernel accepts, and returns their number.
    /// An error is about the very first, and means that none has started.
    ///
    /// # Safety
    /// An accepted request's buffer must stay mapped and untouched until its event is taken.
    pub unsafe fn submit(&mut self, requests: &mut [Iocb]) -> io::Result<usize> {
        let count = requests.len().min(QUEUE_DEPTH) as c_long;
        let mut pointers = [ptr::null_mut::<Iocb>(); QUEUE_DEPTH];
        pointers.iter_mut().zip(requests).for_each(|(pointer, request)| *pointer = request);
        // SAFETY: the first `count` pointers are valid. The kernel copies each request before it
        // returns, and the caller answers for the buffers.
        checked(unsafe { libc::syscall(libc::SYS_io_submit, self.id, count, pointers.as_ptr()) })
    }

    /// Takes one event, waiting up to `patience` for it. A signal ends the wait early.
    pub fn next_event(&mut self, patience: Duration) -> Option<Event> {
        if self.ring_is_known {
            let event = self.take_from_ring();
            if event.is_some() || patience.is_zero() {
                return event;
            }
        }
        // This call's `timespec` is two longs, even where the C library's has 64-bit seconds.
        let seconds = c_long::try_from(patience.as_secs()).unwrap_or(c_long::MAX);
        let timeout = [seconds, patience.subsec_nanos() as c_long];
        let (mut event, one): (_, c_long) = (Event::default(), 1);
        // SAFETY: the kernel reads `timeout`, and writes at most one event to `event`.
        let taken = unsafe {
            libc::syscall(libc::SYS_io_getevents, self.id, one, one, &raw mut event, &timeout)
        };
        (taken == 1).then_some(event)
    }

    /// Takes the oldest event without a system call. The kernel allows for that: it reads `head`
    /// back to learn how much room the ring has.
    fn take_from_ring(&mut self) -> Option<Event> {
        let ring = self.ring();
        let head = ring.head.load(Ordering::Relaxed);
        if head == ring.tail.load(Ordering::Acquire) {
            return None;
        }
        let events = ptr::with_exposed_provenance::<RingHeader>(self.id as usize).wrapping_add(1);
        // SAFETY: `capacity` events follow the header, and `head` is always below that. The kernel
        // wrote this one before it advanced `tail`, and leaves it alone until `head` has passed.
        let event = unsafe { events.cast::<Event>().add(head as usize).read() };
        ring.head.store((head + 1) % ring.capacity, Ordering::Release);
        Some(event)
    }

    fn ring(&self) -> &RingHeader {
        // SAFETY: the kernel maps at least a page at `id` until `io_destroy`, which libaio relies
        // on too. After `io_setup` it changes only the header's atomic fields.
        unsafe { &*ptr::with_exposed_provenance(self.id as usize) }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: it unmaps the ring, to which no reference outlives `self`.
        unsafe { libc::syscall(libc::SYS_io_destroy, self.id) };
    }
}

/// A system call's result, or the error that it left in `errno`.
fn checked(code: c_long) -> io::Result<usize> {
    usize::try_from(code).map_err(|_| io::Error::last_os_error())
}
