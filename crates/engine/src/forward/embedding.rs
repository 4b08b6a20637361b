//! Looking up embeddings: in the head if they are tied, else in a table that may stay on flash.

use kernels::{LANES, Matrix};
use platform::flash::{Completion, Reader};
use platform::{Buffer, lock};

use super::{Place, Scratch, add_weighted};
use crate::Result;
use crate::format::{Embedding, Extent, Header, ModelFile};
use crate::weights::Fixed;

pub(crate) struct Embedder {
    file: ModelFile,
    reader: Reader,
    /// Holds one panel of the table. It is made on first use.
    buffer: Option<Buffer>,
    pub flash_bytes: u64,
}

impl Embedder {
    pub fn new(file: &ModelFile) -> Self {
        Self {
            file: file.clone(),
            reader: Reader::inline(&file.flash),
            buffer: None,
            flash_bytes: 0,
        }
    }

    pub fn embed(
        &mut self,
        header: &Header,
        fixed: &Fixed,
        (tokens, place): (&[u32], Place),
        Scratch { residual, workers, .. }: &mut Scratch,
    ) -> Result<()> {
        let shape = &header.architecture;
        for (index, (row, &token)) in residual.rows_mut(0..tokens.len()).zip(tokens).enumerate() {
            let token = token as usize;
            match &header.embedding {
                Some(Embedding { table, .. }) if fixed.holds(table.data) => {
                    fixed.matrix(*table, row.len()).dequantize_row(token, row);
                }
                Some(embedding) => self.read_row(embedding, fixed, token, row)?,
                None => {
                    fixed.matrix(header.head.matrices[0], row.len()).dequantize_row(token, row);
                    let scales = fixed.scales(header.head.column_scales).unwrap_or_default();
                    row.iter_mut().zip(scales).for_each(|(value, scale)| *value *= scale);
                }
            }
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
        embedding: &Embedding,
        fixed: &Fixed,
        token: usize,
        row: &mut [f32],
    ) -> Result<()> {
        let Self { file, reader, .. } = self;
        let (encoding, panel) = (embedding.table.format.0, token / LANES);
        let bytes = encoding.bytes(LANES, row.len());
        let offset = embedding.table.data.offset + (panel * bytes) as u64;
        let extent = Extent { offset, bytes, crc: fixed.values(embedding.panel_crcs)[panel] };

        let room = bytes + 2 * file.flash.alignment();
        let buffer =
            self.buffer.take().map_or_else(|| file.arena(room).map(|mut a| a.take(room)), Ok)?;
        reader.start(0, extent.span(), buffer);
        let Completion { buffer, result, .. } = file.wait(reader)?;
        let panel = self.buffer.insert(buffer).filled();
        result.map_err(|error| file.unreadable(error))?;
        file.verify(extent, panel)?;
        self.flash_bytes += bytes as u64;
        Matrix::new(encoding, row.len(), panel).dequantize_row(token % LANES, row);
        Ok(())
    }
}
