//! Looking up embeddings: in a table that may stay on flash, or in the head if they are tied.

use kernels::{LANES, Matrix};
use platform::flash::{Completion, Reader};
use platform::{Buffer, lock};

use super::{Place, Scratch, add_weighted};
use crate::error::{Interrupt, Result};
use crate::format::{Extent, Header, ModelFile, Tensor};
use crate::offload::Gpu;
use crate::weights::Fixed;

pub(crate) struct Embedder {
    file: ModelFile,
    /// `None` if the table is in memory.
    reader: Option<Reader>,
    /// Holds one panel of the table. It is made on first use.
    buffer: Option<Buffer>,
    pub flash_bytes: u64,
}

impl Embedder {
    pub fn new(file: &ModelFile, reader: Option<Reader>) -> Self {
        Self { file: file.clone(), reader, buffer: None, flash_bytes: 0 }
    }

    pub fn embed(
        &mut self,
        header: &Header,
        (fixed, gpu): (&Fixed, Option<&Gpu>),
        (tokens, place): (&[u32], Place),
        Scratch { residual, workers, .. }: &mut Scratch,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        let (shape, table) = (&header.architecture, header.embeddings());
        let (crcs, scales) = match &header.embedding {
            Some(embedding) => (fixed.values(embedding.panel_crcs), None),
            None => {
                (gpu.map_or(&[][..], |gpu| &gpu.head_crcs), fixed.scales(header.head.column_scales))
            }
        };
        for (index, (row, &token)) in residual.rows_mut(0..tokens.len()).zip(tokens).enumerate() {
            if fixed.holds(table.data) {
                fixed.matrix(table, row.len()).dequantize_row(token as usize, row);
            } else {
                self.read_row(table, crcs, token as usize, row, interrupt)?;
            }
            row.iter_mut()
                .zip(scales.unwrap_or_default())
                .for_each(|(value, scale)| *value *= scale);
            row.iter_mut().for_each(|value| *value *= shape.embedding_scale);
            if let Some(table) = header.positions {
                let learned = &mut lock(&workers[0]).row[..row.len()];
                fixed.matrix(table, row.len()).dequantize_row(place.position(index), learned);
                add_weighted(row, 1.0, learned);
            }
        }
        Ok(())
    }

    fn read_row(
        &mut self,
        table: Tensor,
        crcs: &[u32],
        token: usize,
        row: &mut [f32],
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        let (file, reader) = (&self.file, self.reader.as_mut().expect("the table is on flash"));
        if reader.in_flight() > 0 {
            // A step that ended early has left its read behind.
            self.buffer = Some(file.wait(reader, interrupt)?.buffer);
        }
        let (encoding, panel) = (table.format.0, token / LANES);
        let bytes = encoding.bytes(LANES, row.len());
        let offset = table.data.offset + (panel * bytes) as u64;
        let extent = Extent { offset, bytes, crc: crcs[panel] };

        let room = bytes + 2 * file.flash.alignment();
        let buffer =
            self.buffer.take().map_or_else(|| file.arena(room).map(|mut a| a.take(room)), Ok)?;
        reader.start(0, extent.span(), buffer);
        let Completion { buffer, result, .. } = file.wait(reader, interrupt)?;
        let panel = self.buffer.insert(buffer).filled();
        result.map_err(|error| file.unreadable(error))?;
        file.verify(extent, panel)?;
        self.flash_bytes += bytes as u64;
        Matrix::new(encoding, row.len(), panel).dequantize_row(token % LANES, row);
        Ok(())
    }
}
