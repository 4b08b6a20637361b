//! Looking up embeddings: in a table that may stay on flash, or in the head if the two are tied.

use kernels::{Grid, LANES, Matrix};
use platform::Buffer;
use platform::flash::{Completion, Reader};

use crate::error::{Interrupt, Result};
use crate::format::{Extent, Header, ModelFile, Tensor};
use crate::offload::Gpu;
use crate::ops::{Batch, FixedSegment, HeldMatrix, Pass, Values, add_weighted};

pub(crate) struct Embedding {
    table: Table,
    /// A tied head's column scales, which its stored rows were divided by.
    column_scales: Values<f32>,
    /// A learned row for each position, in a model without rope.
    positions: Option<HeldMatrix>,
}

enum Table {
    Memory(HeldMatrix),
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
        let on_flash = || {
            let panel_crcs = match &header.embedding {
                Some(embedding) => fixed.values(embedding.panel_crcs).to_vec(),
                None => gpu.expect("a head that is not in memory is on the GPU").head_crcs.clone(),
            };
            Table::Flash(FlashTable { tensor, panel_crcs })
        };
        let column_scales = header.head.column_scales.filter(|_| header.embedding.is_none());
        Self {
            table: fixed.matrix(tensor, width).map_or_else(on_flash, Table::Memory),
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
        pass: Pass,
        batch: &Batch,
        residual: &mut Grid<f32>,
        mut reader: Option<&mut PanelReader>,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        let rows = residual.rows_mut(0..batch.rows()).zip(batch.tokens()).zip(batch.positions());
        for ((row, &token), position) in rows {
            let token = token as usize;
            match &self.table {
                Table::Memory(table) => table.view().dequantize_row(token, row),
                Table::Flash(table) => {
                    let reader = reader.as_deref_mut().expect("the table is on flash");
                    table.read_row(token, row, reader, interrupt)?;
                }
            }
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

/// Reads one panel of a table at a time.
pub(crate) struct PanelReader {
    file: ModelFile,
    reader: Reader,
    /// `None` before the first read, and while the reader has it.
    buffer: Option<Buffer>,
    pub flash_bytes: u64,
}

impl PanelReader {
    pub fn new(file: &ModelFile, reader: Reader) -> Self {
        Self { file: file.clone(), reader, buffer: None, flash_bytes: 0 }
    }

    fn read(&mut self, panel: Extent, interrupt: &mut Interrupt) -> Result<&[u8]> {
        let Self { file, reader, buffer, flash_bytes } = self;
        if reader.in_flight() > 0 {
            // A pass that ended early has left its read behind.
            *buffer = Some(file.wait(reader, interrupt)?.buffer);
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
