//! Whole reads of any span, on top of a device whose transfers may fall short or fail.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::threads::{self, Inline, Threads};
use super::{Device, FlashFile, QUEUE_DEPTH, Span, Transfer};
use crate::Buffer;

/// Larger reads go in pieces, which bounds what a buffered one holds of the page cache.
const DIRECT_PIECE: usize = 8 << 20;
const BUFFERED_PIECE: usize = 256 << 10;
/// A device that finishes nothing for this long is taken for dead.
pub const STALL_LIMIT: Duration = Duration::from_secs(30);

/// The error for a device that has reached that limit.
pub fn stalled() -> io::Error {
    io::Error::new(ErrorKind::TimedOut, "the storage does not answer")
}

/// Which device to read with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ReaderKind {
    /// The first that is safe and allowed of io_uring, AIO and the pread pool.
    #[default]
    Auto,
    /// io_uring, or an error that says why not.
    IoUring,
    /// Linux's native AIO, or an error that says why not.
    Aio,
    /// A pool of threads that call `pread`.
    Pread,
}

/// How to read.
#[derive(Clone, Copy, Debug, Default)]
pub struct ReaderOptions<'a> {
    /// The device.
    pub kind: ReaderKind,
    /// The core that issues the reads. Without one, whoever polls drives io_uring or AIO.
    pub core: Option<usize>,
    /// Without that core: those that a pread pool may use, or none for any.
    pub shared_cores: &'a [usize],
    /// A longer read goes to the disk in requests of this size, one after another.
    pub request_bytes: Option<usize>,
    /// Whether only one read is ever in flight, so that a pread pool needs only one thread.
    pub one_at_a_time: bool,
    /// Replaces the [`STALL_LIMIT`].
    pub stall_limit: Option<Duration>,
}

/// A read that is over. On success the span is in [`Buffer::filled`].
pub struct Completion {
    /// As given to [`Reader::start`].
    pub tag: usize,
    /// The buffer, which comes back after a failure too.
    pub buffer: Buffer,
    /// `UnexpectedEof` if the file ends before the span does.
    pub result: io::Result<()>,
}

/// Asynchronous reads from one file.
pub struct Reader {
    file: Arc<FlashFile>,
    device: Box<dyn Device>,
    /// The largest request.
    piece: usize,
    in_flight: usize,
    /// How long callers have waited since the device last finished anything.
    waited: Duration,
    stall_limit: Duration,
}

impl Reader {
    /// Starts the device's threads, if it has any.
    pub fn new(file: &Arc<FlashFile>, options: ReaderOptions) -> io::Result<Self> {
        let boxed = |threads: Threads| Box::new(threads) as Box<dyn Device>;
        let cores = options.core.as_ref().map_or(options.shared_cores, std::slice::from_ref);
        let threads = if options.one_at_a_time { 1 } else { threads::THREADS };
        let pool = || Threads::pread(file, cores, threads).map(boxed);
        let on_io_core = |device| match options.core {
            Some(core) => Threads::relay(device, core).map(boxed),
            None => Ok(device),
        };
        let mut this = match options.kind {
            // A pool's few threads bound what buffered reads hold of the page cache.
            ReaderKind::Auto if !file.is_direct() => pool(),
            ReaderKind::Auto => {
                uring(file).or_else(|_| aio(file)).and_then(on_io_core).or_else(|_| pool())
            }
            ReaderKind::IoUring => uring(file).and_then(on_io_core),
            ReaderKind::Aio => aio(file).and_then(on_io_core),
            ReaderKind::Pread => pool(),
        }
        .map(|device| Self::on(file, device))?;
        this.stall_limit = options.stall_limit.unwrap_or(STALL_LIMIT);
        if let Some(bytes) = options.request_bytes {
            this.piece = bytes.clamp(1, this.piece).next_multiple_of(file.alignment());
        }
        Ok(this)
    }

    /// A reader that does its work inside [`Self::poll`], on the calling thread. That blocks
    /// for as long as the storage takes, with no limit.
    pub fn inline(file: &Arc<FlashFile>) -> Self {
        let waiting = VecDeque::with_capacity(1);
        Self::on(file, Box::new(Inline { file: Arc::clone(file), waiting }))
    }

    fn on(file: &Arc<FlashFile>, device: Box<dyn Device>) -> Self {
        let piece = if file.is_direct() { DIRECT_PIECE } else { BUFFERED_PIECE };
        Self {
            file: Arc::clone(file),
            device,
            piece,
            in_flight: 0,
            waited: Duration::ZERO,
            stall_limit: STALL_LIMIT,
        }
    }

    /// Puts another device in front of this one, to watch its transfers or to disturb them.
    pub fn through(self, wrap: impl FnOnce(Box<dyn Device>) -> Box<dyn Device>) -> Self {
        Self { device: wrap(self.device), ..self }
    }

    /// The device's name.
    pub fn name(&self) -> &'static str {
        self.device.name()
    }

    /// The most page cache that reads from `file` hold at one time.
    pub fn page_cache_bytes(file: &FlashFile) -> usize {
        if file.is_direct() { 0 } else { (threads::THREADS + 1) * BUFFERED_PIECE }
    }

    /// Reads that have started and not yet been returned by [`Self::poll`].
    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// Queues a read, which the next [`Self::poll`] starts at the latest.
    ///
    /// Fewer than [`QUEUE_DEPTH`] must be in flight, and `buffer` must have the alignment and the
    /// size that the file asks for.
    pub fn start(&mut self, tag: usize, span: Span, mut buffer: Buffer) {
        assert!(self.in_flight < QUEUE_DEPTH && buffer.len() >= self.file.buffer_bytes(span));
        let lead_in = span.lead_in(self.file.alignment());
        buffer.filled = lead_in..lead_in + span.bytes;
        let base = span.offset - lead_in as u64;
        self.in_flight += 1;
        self.submit(Transfer { tag, buffer, base, part: 0..0, failures: 0 });
    }

    /// Submits the piece that starts at `transfer.part.start`.
    fn submit(&mut self, mut transfer: Transfer) {
        let end = transfer.buffer.filled.end.next_multiple_of(self.file.alignment());
        transfer.part.end = end.min(transfer.part.start + self.piece);
        self.device.submit(transfer);
    }

    /// Returns a finished read, waiting up to `patience` for one. It fails if the device is dead.
    pub fn poll(&mut self, patience: Duration) -> io::Result<Option<Completion>> {
        let start = Instant::now();
        while self.in_flight > 0 {
            let Some((transfer, result)) =
                self.device.reap(patience.saturating_sub(start.elapsed()))
            else {
                self.waited += start.elapsed().min(patience);
                if self.waited > self.stall_limit {
                    self.waited = Duration::ZERO;
                    return Err(stalled());
                }
                break;
            };
            self.waited = Duration::ZERO;
            if let Some(completion) = self.advance(transfer, result) {
                self.in_flight -= 1;
                return Ok(Some(completion));
            }
        }
        Ok(None)
    }

    /// Waits for a read to finish. One must be in flight.
    pub fn wait(&mut self) -> io::Result<Completion> {
        assert!(self.in_flight > 0);
        loop {
            if let Some(completion) = self.poll(Duration::from_secs(1))? {
                return Ok(completion);
            }
        }
    }

    /// Takes in one attempt's result, and either ends the read or submits what is left of it.
    fn advance(&mut self, mut transfer: Transfer, result: io::Result<usize>) -> Option<Completion> {
        let finish =
            |Transfer { tag, buffer, .. }, result| Some(Completion { tag, buffer, result });
        let (start, alignment) = (transfer.part.start, self.file.alignment());
        let error = match result {
            Ok(bytes) if start + bytes >= transfer.buffer.filled.end => {
                return finish(transfer, Ok(()));
            }
            Ok(bytes) if bytes >= alignment => {
                transfer.part.start += bytes - bytes % alignment;
                transfer.failures = 0;
                self.submit(transfer);
                return None;
            }
            Ok(_) => ErrorKind::UnexpectedEof.into(),
            Err(error) => error,
        };
        let passing = matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::WouldBlock);
        transfer.failures += 1;
        if transfer.failures >= if passing { 100 } else { 4 } {
            return finish(transfer, Err(error));
        }
        self.submit(transfer);
        None
    }
}

#[cfg(target_os = "linux")]
fn uring(file: &Arc<FlashFile>) -> io::Result<Box<dyn Device>> {
    Ok(Box::new(super::uring::Uring::new(file)?))
}

#[cfg(not(target_os = "linux"))]
fn uring(_: &Arc<FlashFile>) -> io::Result<Box<dyn Device>> {
    Err(io::Error::other("it is used only on Linux, and never on Android"))
}

#[cfg(any(target_os = "linux", target_os = "android"))]
fn aio(file: &Arc<FlashFile>) -> io::Result<Box<dyn Device>> {
    Ok(Box::new(super::aio::Aio::new(file)?))
}

#[cfg(not(any(target_os = "linux", target_os = "android")))]
fn aio(_: &Arc<FlashFile>) -> io::Result<Box<dyn Device>> {
    Err(io::Error::other("it exists only on Linux and Android"))
}
