//! An open model file, whose every read is checked against a checksum.

use std::cell::Cell;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use platform::flash::{
    Completion, FlashFile, QUEUE_DEPTH, Reader, ReaderKind, ReaderOptions, Span,
};
use platform::{Arena, Buffer};

use super::header::Header;
use super::preamble::Preamble;
use super::tensor::Extent;
use crate::error::{Error, Interrupt, Result};
use crate::waiting::{CHECK_PERIOD, patiently};

/// A `.pi2` file.
#[derive(Clone)]
pub struct ModelFile {
    path: PathBuf,
    pub(crate) flash: Arc<FlashFile>,
}

impl ModelFile {
    /// Opens the file. This and [`Self::header`] block for as long as the storage takes, unless they
    /// are run [`patiently`].
    pub fn open(path: &Path) -> Result<Self> {
        let flash =
            FlashFile::open(path).map_err(|source| Error::Read { path: path.into(), source })?;
        Ok(Self::new(path, flash))
    }

    /// Uses a file that is already open. `path` is for messages.
    pub fn new(path: &Path, flash: FlashFile) -> Self {
        Self { path: path.into(), flash: Arc::new(flash) }
    }

    /// The size of the file.
    pub fn bytes(&self) -> Result<u64> {
        Ok(self.flash.metadata().map_err(|error| self.unreadable(error))?.len())
    }

    /// The multiple of bytes that reads of this file start and end at.
    pub fn alignment(&self) -> usize {
        self.flash.alignment()
    }

    /// Reads the header, and checks it.
    pub fn header(&self) -> Result<Header> {
        let length = self.bytes()?;
        let preamble = Span { offset: 0, bytes: length.min(Preamble::BYTES as u64) as usize };
        let start = self.read(preamble, self.buffer_for(preamble)?)?;
        let extent = Preamble::decode(start.filled(), length).map_err(|why| self.damaged(why))?;
        let json = self.read(extent.span(), self.buffer_for(extent.span())?)?;
        self.verify(extent, json.filled())?;
        let header: Header = serde_json::from_slice(json.filled())
            .map_err(|error| self.damaged(format!("its header is not understood ({error})")))?;
        header.validate(extent.offset).map_err(|why| self.damaged(why))?;
        Ok(header)
    }

    /// Checks the `header`'s sections against their checksums. `progress` is told the bytes done,
    /// and the bytes in all.
    pub fn verify_all(
        &self,
        header: &Header,
        progress: &mut dyn FnMut(u64, u64) -> Result<()>,
    ) -> Result<()> {
        let sections = header.sections();
        let total = sections.iter().map(|extent| extent.bytes as u64).sum();
        let (mut scanner, done) = (Scanner::new(self), Cell::new(0));
        sections.into_iter().try_for_each(|extent| {
            scanner.scan(extent, 1, &mut || progress(done.get(), total), |_, piece| {
                done.update(|done| done + piece.len() as u64);
                Ok(())
            })
        })
    }

    /// Runs blocking `work` on this file [`patiently`].
    pub(crate) fn patiently<T: Send + 'static>(
        &self,
        interrupt: &mut Interrupt,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let file = self.clone();
        patiently(&self.path, interrupt, move || work(&file))
    }

    /// Reads one section into a new buffer, and checks it.
    pub(crate) fn section(&self, extent: Extent, interrupt: &mut Interrupt) -> Result<Buffer> {
        let buffer = self.buffer_for(extent.span())?;
        let buffer = self.patiently(interrupt, move |file| file.read(extent.span(), buffer))?;
        self.verify(extent, buffer.filled())?;
        Ok(buffer)
    }

    /// Reads each extent into its buffer, with many reads in flight. Once a buffer is checked,
    /// `deliver` gets it with its index in `reads`.
    pub(crate) fn read_all(
        &self,
        reader: &mut Reader,
        mut reads: impl Iterator<Item = (Extent, Buffer)>,
        interrupt: &mut Interrupt,
        mut deliver: impl FnMut(usize, Buffer),
    ) -> Result<()> {
        let mut started = Vec::new();
        loop {
            for (extent, buffer) in reads.by_ref().take(QUEUE_DEPTH / 4 - reader.in_flight()) {
                reader.start(started.len(), extent.span(), buffer);
                started.push(extent);
            }
            if reader.in_flight() == 0 {
                return Ok(());
            }
            let Completion { tag, buffer, result } = self.wait(reader, interrupt)?;
            result.map_err(|error| self.unreadable(error))?;
            self.verify(started[tag], buffer.filled())?;
            deliver(tag, buffer);
            interrupt()?;
        }
    }

    fn buffer_for(&self, span: Span) -> Result<Buffer> {
        let bytes = self.flash.buffer_bytes(span);
        Ok(self.arena(bytes)?.take(bytes))
    }

    /// Blocks until `span` is in `buffer`.
    fn read(&self, span: Span, buffer: Buffer) -> Result<Buffer> {
        let mut reader = Reader::inline(&self.flash);
        reader.start(0, span, buffer);
        let Completion { buffer, result, .. } = self.wait(&mut reader, &mut || Ok(()))?;
        result.map_err(|error| self.unreadable(error))?;
        Ok(buffer)
    }

    /// Waits for one of the reads that are in flight. After an error, all of them remain in flight.
    pub fn wait(&self, reader: &mut Reader, interrupt: &mut Interrupt) -> Result<Completion> {
        assert!(reader.in_flight() > 0);
        loop {
            match reader.poll(CHECK_PERIOD).map_err(|error| self.unreadable(error))? {
                Some(completion) => return Ok(completion),
                None => interrupt()?,
            }
        }
    }

    /// Memory that this file can be read into.
    pub(crate) fn arena(&self, bytes: usize) -> Result<Arena> {
        Arena::new(bytes, self.flash.alignment())
            .map_err(|source| Error::Resource { what: "memory for the model", source })
    }

    /// Memory in whole huge pages, for buffers that many small reads pass through.
    pub fn huge_arena(&self, bytes: usize) -> Result<Arena> {
        Arena::new(bytes.next_multiple_of(Arena::HUGE_PAGE), Arena::HUGE_PAGE)
            .map_err(|source| Error::Resource { what: "memory for reading", source })
    }

    /// A reader of this file, which keeps many reads in flight.
    pub fn reader(&self, options: ReaderOptions) -> Result<Reader> {
        Reader::new(&self.flash, options).map_err(|source| {
            let name = match options.kind {
                ReaderKind::IoUring => "io_uring",
                ReaderKind::Aio => "aio",
                _ => return Error::Resource { what: "threads for reading", source },
            };
            let way_out = "leave `reader` out, or choose \"pread\"";
            Error::Argument(format!("{name} cannot be used: {source}; {way_out}"))
        })
    }

    pub(crate) fn verify(&self, extent: Extent, contents: &[u8]) -> Result<()> {
        self.compare(extent, crc32fast::hash(contents))
    }

    pub(crate) fn compare(&self, Extent { offset, bytes, crc }: Extent, found: u32) -> Result<()> {
        let complaint = || format!("the {bytes} bytes at offset {offset} fail their checksum");
        (found == crc).then_some(()).ok_or_else(|| self.damaged(complaint()))
    }

    pub(crate) fn damaged(&self, why: impl Into<String>) -> Error {
        Error::Damaged { path: self.path.clone(), why: why.into() }
    }

    /// The error for a read of this file that failed.
    pub fn unreadable(&self, source: io::Error) -> Error {
        match source.kind() {
            io::ErrorKind::UnexpectedEof => self.damaged("it was truncated while in use"),
            _ => Error::Read { path: self.path.clone(), source },
        }
    }
}

/// Reads sections of any size through one buffer.
pub(crate) struct Scanner<'a> {
    file: &'a ModelFile,
    buffer: Option<Buffer>,
}

impl<'a> Scanner<'a> {
    /// The most bytes in one read: more than a panel of the widest matrix.
    pub const PIECE: usize = 2 << 20;

    pub fn new(file: &'a ModelFile) -> Self {
        Self { file, buffer: None }
    }

    /// Passes each piece of `extent` to `take`, with its offset in the section. A piece is a multiple
    /// of `unit` bytes. The checksum is compared only after the last piece.
    pub fn scan(
        &mut self,
        extent: Extent,
        unit: usize,
        interrupt: &mut Interrupt,
        mut take: impl FnMut(usize, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let (file, step) = (self.file, Self::PIECE / unit * unit);
        let (room, mut hasher) =
            (Self::PIECE + 2 * file.flash.alignment(), crc32fast::Hasher::new());
        for start in (0..extent.bytes).step_by(step) {
            let (offset, bytes) = (extent.offset + start as u64, step.min(extent.bytes - start));
            let buffer = self
                .buffer
                .take()
                .map_or_else(|| file.arena(room).map(|mut a| a.take(room)), Ok)?;
            let read = move |file: &ModelFile| file.read(Span { offset, bytes }, buffer);
            let buffer = file.patiently(interrupt, read)?;
            let piece = self.buffer.insert(buffer).filled();
            hasher.update(piece);
            take(start, piece)?;
            interrupt()?;
        }
        file.compare(extent, hasher.finalize())
    }
}
