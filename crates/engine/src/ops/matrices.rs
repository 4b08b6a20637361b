//! A stack of matrices on the CPU, whose rows are numbered through. Its weights come in waves.

use std::ops::Range;

use kernels::{Encoding, LANES, Matrix};
use platform::Team;

use super::pass::Pass;
use super::tensors::{FixedSegment, Values};
use crate::error::{Interrupt, Result};
use crate::format::Tensor;
use crate::pipeline::Wave;

pub(crate) struct Matrices {
    pub columns: usize,
    /// In the order of their rows.
    slices: Vec<Slice>,
    source: Source,
}

/// Rows that lie together in memory: a piece of the trunk, or a whole matrix.
struct Slice {
    encoding: Encoding,
    rows: Range<usize>,
}

enum Source {
    /// The slices are the trunk's pieces from this index on.
    Trunk { first_piece: usize },
    /// The bytes of each slice. Calibration has no cache, and holds its one layer so.
    Held(Vec<Values<u8>>),
}

/// Some consecutive rows of a stack, while they are in memory.
pub(crate) struct RowsInMemory<'a> {
    matrices: &'a Matrices,
    slices: Range<usize>,
    wave: Option<&'a Wave<'a>>,
}

impl Matrices {
    /// Finds a stack that is not on the GPU.
    pub fn new(tensors: &[Tensor], columns: usize, fixed: &FixedSegment) -> Self {
        if let Some(pieces) = fixed.trunk.find(tensors, columns) {
            let source = Source::Trunk { first_piece: pieces.start };
            let slices = (fixed.trunk.pieces[pieces].iter())
                .map(|piece| Slice { encoding: piece.encoding, rows: piece.rows.clone() });
            return Self { columns, slices: slices.collect(), source };
        }
        let slices = tensors.iter().scan(0, |top, Tensor { format, data }| {
            let rows = *top..*top + data.bytes / format.0.bytes(LANES, columns) * LANES;
            *top = rows.end;
            Some(Slice { encoding: format.0, rows })
        });
        let source = Source::Held(tensors.iter().map(|own| fixed.values(own.data)).collect());
        Self { columns, slices: slices.collect(), source }
    }

    /// The number of rows.
    pub fn height(&self) -> usize {
        self.slices.last().map_or(0, |last| last.rows.end)
    }

    /// Passes `work` all the rows in order, as they come to be in memory.
    pub fn sweep(
        &self,
        team: &Team,
        pass: Pass,
        interrupt: &mut Interrupt,
        work: impl FnMut(&RowsInMemory),
    ) -> Result<()> {
        if let (&Source::Trunk { first_piece }, Some(pipeline)) = (&self.source, pass.pipeline) {
            pipeline.reach_pieces(first_piece..first_piece + self.slices.len());
        }
        self.visit(0..self.slices.len(), team, pass, interrupt, work)
    }

    /// The rows that are read from flash together with `row`.
    pub fn rows_beside(&self, row: usize) -> Range<usize> {
        self.slices[self.slice_of(row)].rows.clone()
    }

    /// Passes `work` the [`Self::rows_beside`] `row`, and leaves reading ahead as it is.
    pub fn look_up(
        &self,
        row: usize,
        team: &Team,
        pass: Pass,
        interrupt: &mut Interrupt,
        work: impl FnMut(&RowsInMemory),
    ) -> Result<()> {
        let slice = self.slice_of(row);
        self.visit(slice..slice + 1, team, pass, interrupt, work)
    }

    fn slice_of(&self, row: usize) -> usize {
        self.slices.partition_point(|slice| slice.rows.end <= row)
    }

    fn visit(
        &self,
        slices: Range<usize>,
        team: &Team,
        pass: Pass,
        interrupt: &mut Interrupt,
        mut work: impl FnMut(&RowsInMemory),
    ) -> Result<()> {
        let Source::Trunk { first_piece: first } = self.source else {
            work(&RowsInMemory { matrices: self, slices, wave: None });
            return Ok(());
        };
        let pipeline = pass.pipeline.expect("a model with a trunk has a pipeline");
        pipeline.for_each_wave(first + slices.start..first + slices.end, team, interrupt, |wave| {
            let slices = wave.pieces().start - first..wave.pieces().end - first;
            work(&RowsInMemory { matrices: self, slices, wave: Some(wave) });
        })
    }
}

impl RowsInMemory<'_> {
    /// The rows' numbers in the stack.
    pub fn rows(&self) -> Range<usize> {
        let slices = &self.matrices.slices;
        slices[self.slices.start].rows.start..slices[self.slices.end - 1].rows.end
    }

    /// Some of [`Self::rows`], in whole panels, as matrices. Each comes with the number of its top row.
    pub fn parts(&self, rows: Range<usize>) -> impl Iterator<Item = (usize, Matrix<'_>)> {
        let Matrices { columns, slices, source } = self.matrices;
        (self.matrices.slice_of(rows.start)..=self.matrices.slice_of(rows.end - 1)).map(
            move |index| {
                let bytes = match source {
                    Source::Trunk { first_piece } => {
                        self.wave.expect("pieces come in waves").bytes(first_piece + index)
                    }
                    Source::Held(held) => &held[index],
                };
                let Slice { encoding, rows: own } = &slices[index];
                let (top, bottom) = (rows.start.max(own.start), rows.end.min(own.end));
                (
                    top,
                    Matrix::new(*encoding, *columns, bytes)
                        .rows(top - own.start..bottom - own.start),
                )
            },
        )
    }
}
