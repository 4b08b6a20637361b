//! Where sections go. Each comes as its size and a closure that makes its contents, so a sink that
//! only counts needs no weights.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::mpsc;

use bytemuck::Pod;
use engine::format::{Extent, SECTION_ALIGNMENT};
use kernels::BLOCK;

use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::pieces::{PIECE_WEIGHTS, ranges};
use crate::progress::Meter;
use crate::source::Source;

/// Keeps the bytes of sections, one section after another.
pub(crate) trait Storage {
    /// Adds to the open section.
    fn append(&mut self, bytes: &[u8]) -> Result<()>;
    /// Ends the open section, and opens the next.
    fn close_section(&mut self) -> Extent;
}

/// What it takes to make the contents of sections.
#[derive(Clone, Copy)]
pub(crate) struct Workshop<'a, 'm> {
    pub checkpoint: &'a Checkpoint<'a>,
    pub pool: &'a rayon::ThreadPool,
    pub meter: &'a Meter<'m>,
}

pub(crate) enum Sink<'a, 'm> {
    /// Gives each section its place in a file that has `file_bytes` so far, and a checksum of 0.
    /// `source` is `None` unless the checkpoint's tensors are known without fetching.
    Counting { file_bytes: &'a mut u64, source: Option<&'a dyn Source> },
    /// Makes each section's contents, and stores them.
    Storing { workshop: Workshop<'a, 'm>, storage: &'a mut dyn Storage },
}

/// Work for one thread, which gives one or more whole sections.
pub(super) trait SectionBatch: Sync {
    /// The checkpoint's weights that it covers.
    fn weights(&self) -> usize;
    /// The bytes of each section.
    fn sizes(&self) -> impl Iterator<Item = usize>;
    fn make(&self, checkpoint: &Checkpoint) -> Result<Vec<Vec<u8>>>;
}

/// The shape of a matrix, padding included, and its size once it is quantized.
pub(super) struct MatrixSize {
    pub rows: usize,
    pub columns: usize,
    pub bytes: usize,
}

impl<'a> Sink<'a, '_> {
    /// The checkpoint's tensors, if they are known.
    pub(super) fn source(&self) -> Option<&'a dyn Source> {
        match self {
            Self::Counting { source, .. } => *source,
            Self::Storing { workshop, .. } => Some(&*workshop.checkpoint.source),
        }
    }

    /// A section of `count` values, which are made at once.
    pub fn values<T: Pod, Values: AsRef<[T]>>(
        &mut self,
        count: usize,
        make: impl FnOnce(&Checkpoint) -> Result<Values>,
    ) -> Result<Extent> {
        let bytes = count * size_of::<T>();
        match self {
            Self::Counting { file_bytes, .. } => Ok(place(file_bytes, bytes)),
            Self::Storing { workshop, storage } => {
                storage.append(bytemuck::cast_slice(make(workshop.checkpoint)?.as_ref()))?;
                Ok(close(*storage, bytes))
            }
        }
    }

    /// The section of a matrix. `make` quantizes a range of rows, on any thread. `inspect` sees the
    /// stored bytes in order, in whole panels.
    pub(super) fn matrix(
        &mut self,
        MatrixSize { rows, columns, bytes }: MatrixSize,
        make: impl Fn(&Checkpoint, Range<usize>) -> Result<Vec<u8>> + Sync,
        mut inspect: impl FnMut(&[u8]),
    ) -> Result<Extent> {
        let (workshop, storage) = match self {
            Self::Counting { file_bytes, .. } => return Ok(place(file_bytes, bytes)),
            Self::Storing { workshop, storage } => (workshop, storage),
        };
        let rows_per_thread = rows.div_ceil(workshop.pool.current_num_threads());
        let step = (PIECE_WEIGHTS / columns).min(rows_per_thread).next_multiple_of(BLOCK);
        let pieces: Vec<_> = ranges(rows, step).collect();
        let make = |checkpoint: &Checkpoint, rows: &Range<usize>| make(checkpoint, rows.clone());
        workshop.make_in_order(&pieces, make, |rows, contents| {
            inspect(&contents);
            storage.append(&contents)?;
            Ok(rows.len() * columns)
        })?;
        Ok(close(*storage, bytes))
    }

    /// The sections of `batches`, in order. `placed` is given each section's batch, its place, and
    /// its contents, which are empty if the sink only counts.
    pub(super) fn batches<Batch: SectionBatch>(
        &mut self,
        batches: &[Batch],
        mut placed: impl FnMut(&Batch, Extent, &[u8]),
    ) -> Result<()> {
        match self {
            Self::Counting { file_bytes, .. } => {
                for batch in batches {
                    batch.sizes().for_each(|bytes| placed(batch, place(file_bytes, bytes), &[]));
                }
                Ok(())
            }
            Self::Storing { workshop, storage } => {
                let make = |checkpoint: &Checkpoint, batch: &Batch| batch.make(checkpoint);
                workshop.make_in_order(batches, make, |batch, sections| {
                    for (contents, bytes) in sections.iter().zip(batch.sizes()) {
                        storage.append(contents)?;
                        placed(batch, close(*storage, bytes), contents);
                    }
                    Ok(batch.weights())
                })
            }
        }
    }
}

impl Workshop<'_, '_> {
    /// The pool makes the pieces, while this thread stores them in order. The pool is never more
    /// than two pieces ahead for each of its threads. `store` returns the weights in its piece.
    fn make_in_order<Piece: Sync, Made: Send>(
        &self,
        pieces: &[Piece],
        make: impl Fn(&Checkpoint, &Piece) -> Result<Made> + Sync,
        mut store: impl FnMut(&Piece, Made) -> Result<usize>,
    ) -> Result<()> {
        let Self { checkpoint, pool, meter } = *self;
        let (make, ahead) = (&make, 2 * pool.current_num_threads());
        pool.in_place_scope_fifo(|scope| {
            let (mut unstarted, mut started) = (pieces.iter(), VecDeque::new());
            for piece in pieces {
                for next in unstarted.by_ref().take(ahead - started.len()) {
                    let (sender, receiver) = mpsc::sync_channel(1);
                    // After an error, nobody receives the pieces that were under way.
                    scope.spawn_fifo(move |_| drop(sender.send(make(checkpoint, next))));
                    started.push_back(receiver);
                }
                // Nothing arrives from a thread that panics. The scope then passes the panic on.
                let Some(Ok(made)) = started.pop_front().map(|oldest| oldest.recv()) else { break };
                meter.advance(store(piece, made?)?)?;
            }
            Ok(())
        })
    }
}

fn place(file_bytes: &mut u64, bytes: usize) -> Extent {
    let offset = *file_bytes;
    *file_bytes += (bytes as u64).next_multiple_of(SECTION_ALIGNMENT);
    Extent { offset, bytes, crc: 0 }
}

/// Every conversion checks here that the sizes which a projection counts are the real ones.
fn close(storage: &mut dyn Storage, announced_bytes: usize) -> Extent {
    let extent = storage.close_section();
    assert_eq!(extent.bytes, announced_bytes, "a section is not of the size that was announced");
    extent
}
