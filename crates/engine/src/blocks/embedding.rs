//! Looking up embeddings: in a table that may stay on flash, or in the head if the two are tied.

use kernels::{Grid, LANES, Matrix};
use platform::flash::{Completion, Reader};
use platform::{Buffer, Team};

use crate::error::{Interrupt, Result};
use crate::format::{Extent, Header, ModelFile, Tensor};
use crate::offload::Gpu;
use crate::ops::{Batch, FixedSegment, HeldMatrix, Matrices, Pass, Values, add_weighted};

pub(crate) struct Embedding {
    table: Table,
    /// A tied head's column scales, which its stored rows were divided by.
    column_scales: Values<f32>,
    /// A learned row for each position, in a model without rope.
    positions: Option<HeldMatrix>,
}

enum Table {
    /// The head, on the CPU.
    Tied(Matrices),
    Flash(FlashTable),
}

/// Each panel of 16 rows has a checksum, so that it can be read alone.
pub(super) struct FlashTable {
    pub tensor: Tensor,
    pub panel_crcs: Vec<u32>,
}

impl FlashTable {
    pub fn read_row(
        &self,
        token: usize,
        row: &mut [f32],
        reader: &mut PanelReader,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        let Tensor { format, data } = self.tensor;
        let (index, bytes) = (token / LANES, format.0.bytes(LANES, row.len()));
        let offset = data.offset + (index * bytes) as u64;
        let panel =
            reader.read(Extent { offset, bytes, crc: self.panel_crcs[index] }, interrupt)?;
        Matrix::new(format.0, row.len(), panel).dequantize_row(token % LANES, row);
        Ok(())
    }
}

impl Embedding {
    pub fn new(header: &Header, fixed: &FixedSegment, gpu: Option<&Gpu>) -> Self {
        let (tensor, width) = (header.embeddings(), header.architecture.width());
        let on_flash = |panel_crcs| Table::Flash(FlashTable { tensor, panel_crcs });
        let table = match (&header.embedding, gpu.filter(|gpu| !gpu.split.head.is_empty())) {
            (Some(embedding), _) => on_flash(fixed.values(embedding.panel_crcs).to_vec()),
            (None, Some(gpu)) => on_flash(gpu.head_crcs.clone()),
            (None, None) => Table::Tied(Matrices::new(&[tensor], width, fixed)),
        };
        let column_scales = header.head.column_scales.filter(|_| header.embedding.is_none());
        Self {
            table,
            column_scales: fixed.values(column_scales),
            positions: header.positions.and_then(|table| fixed.matrix(table, width)),
        }
    }

    pub fn is_on_flash(&self) -> bool {
        matches!(self.table, Table::Flash(_))
    }

    /// Starts the residual stream of each row of the batch. A table on flash needs a `reader`.
    pub fn embed(
        &self,
        team: &Team,
        pass: Pass,
        batch: &Batch,
        residual: &mut Grid<f32>,
        reader: Option<&mut PanelReader>,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        match &self.table {
            Table::Tied(head) => {
                look_up_in_head(head, team, pass, batch.tokens(), residual, interrupt)?
            }
            Table::Flash(table) => {
                let reader = reader.expect("the table is on flash");
                for (row, &token) in residual.rows_mut(0..batch.rows()).zip(batch.tokens()) {
                    table.read_row(token as usize, row, reader, interrupt)?;
                }
            }
        }
        for (row, position) in residual.rows_mut(0..batch.rows()).zip(batch.positions()) {
            row.iter_mut().zip(&*self.column_scales).for_each(|(value, scale)| *value *= scale);
            row.iter_mut().for_each(|value| *value *= pass.shape.embedding_scale);
            if let Some(positions) = &self.positions {
                let learned = &mut pass.worker(0).floats[..row.len()];
                positions.view().dequantize_row(position, learned);
                add_weighted(row, 1.0, learned);
            }
        }
        Ok(())
    }
}

/// Fills a row of `residual` for each of `tokens`. Each piece of the head is claimed once, because it
/// may have to be read.
fn look_up_in_head(
    head: &Matrices,
    team: &Team,
    pass: Pass,
    tokens: &[u32],
    residual: &mut Grid<f32>,
    interrupt: &mut Interrupt,
) -> Result<()> {
    for (first, &token) in tokens.iter().enumerate() {
        let beside = head.rows_beside(token as usize);
        let is_beside = |token: u32| beside.contains(&(token as usize));
        if tokens[..first].iter().copied().any(is_beside) {
            continue;
        }
        head.look_up(token as usize, team, pass, interrupt, |piece| {
            for (top, matrix) in piece.parts(piece.rows()) {
                let rows = residual.rows_mut(first..tokens.len()).zip(&tokens[first..]);
                for (row, &token) in rows.filter(|&(_, &token)| is_beside(token)) {
                    matrix.dequantize_row(token as usize - top, row);
                }
            }
        })?;
    }
    Ok(())
}

/// A table that there is memory to spare for.
struct HeldTable {
    offset: u64,
    buffer: Buffer,
}

/// Reads one panel of a table at a time.
pub(crate) struct PanelReader {
    file: ModelFile,
    reader: Reader,
    /// `None` before the first read, and while the reader has it.
    buffer: Option<Buffer>,
    held: Option<HeldTable>,
    pub flash_bytes: u64,
}

impl PanelReader {
    pub fn new(file: &ModelFile, reader: Reader) -> Self {
        Self { file: file.clone(), reader, buffer: None, held: None, flash_bytes: 0 }
    }

    /// Keeps a whole `table` in memory from now on, or none.
    pub fn hold(&mut self, table: Option<Extent>, interrupt: &mut Interrupt) -> Result<()> {
        let Some(table) = table else {
            self.held = None;
            return Ok(());
        };
        if self.held.is_none() {
            self.recover(interrupt)?;
            let bytes = table.buffer_bytes(self.file.alignment());
            let read = std::iter::once((table, self.file.arena(bytes)?.take(bytes)));
            let keep = |_, buffer| self.held = Some(HeldTable { offset: table.offset, buffer });
            self.file.read_all(&mut self.reader, read, interrupt, keep)?;
        }
        Ok(())
    }

    /// Waits for a read that was left behind when its caller ended early.
    fn recover(&mut self, interrupt: &mut Interrupt) -> Result<()> {
        if self.reader.in_flight() > 0 {
            self.file.wait(&mut self.reader, interrupt)?;
        }
        Ok(())
    }

    fn read(&mut self, panel: Extent, interrupt: &mut Interrupt) -> Result<&[u8]> {
        self.recover(interrupt)?;
        let Self { file, reader, buffer, held, flash_bytes } = self;
        if let Some(HeldTable { offset, buffer }) = held
            && let Some(start) = panel.offset.checked_sub(*offset)
            && let Some(bytes) = buffer.filled().get(start as usize..start as usize + panel.bytes)
        {
            return Ok(bytes);
        }
        let room = panel.bytes + 2 * file.flash.alignment();
        let allocate = || file.arena(room).map(|mut arena| arena.take(room));
        reader.start(
            0,
            panel.span(),
            buffer.take().filter(|own| own.len() >= room).map_or_else(allocate, Ok)?,
        );
        let Completion { buffer: filled, result, .. } = file.wait(reader, interrupt)?;
        let bytes = buffer.insert(filled).filled();
        result.map_err(|error| file.unreadable(error))?;
        file.verify(panel, bytes)?;
        *flash_bytes += panel.bytes as u64;
        Ok(bytes)
    }
}
