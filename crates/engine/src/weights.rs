//! The fixed segment: weights that every token needs, and that never leave memory.

use std::collections::BTreeMap;

use bytemuck::Pod;
use kernels::Matrix;
use platform::Buffer;
use platform::flash::Reader;

use crate::error::{Interrupt, Result};
use crate::format::{Extent, ModelFile, Tensor};

/// The sections in memory, found by the extents that the header gives for them.
pub(crate) struct Fixed(BTreeMap<(u64, usize), Buffer>);

impl Fixed {
    pub fn bytes(sections: &[Extent], alignment: usize) -> usize {
        sections.iter().map(|extent| extent.buffer_bytes(alignment)).sum()
    }

    pub fn load(
        file: &ModelFile,
        reader: &mut Reader,
        sections: &[Extent],
        interrupt: &mut Interrupt,
    ) -> Result<Self> {
        let alignment = file.flash.alignment();
        let mut arena = file.arena(Self::bytes(sections, alignment))?;
        let reads =
            sections.iter().map(|&extent| (extent, arena.take(extent.buffer_bytes(alignment))));
        let mut loaded = BTreeMap::new();
        file.read_all(reader, reads, interrupt, |index, buffer| {
            loaded.insert((sections[index].offset, sections[index].bytes), buffer);
        })?;
        Ok(Self(loaded))
    }

    pub fn holds(&self, extent: Extent) -> bool {
        self.0.contains_key(&(extent.offset, extent.bytes))
    }

    pub fn values<T: Pod>(&self, extent: Extent) -> &[T] {
        bytemuck::cast_slice(self.0[&(extent.offset, extent.bytes)].filled())
    }

    pub fn scales(&self, extent: Option<Extent>) -> Option<&[f32]> {
        extent.map(|extent| self.values(extent))
    }

    pub fn matrix(&self, tensor: Tensor, columns: usize) -> Matrix<'_> {
        Matrix::new(tensor.format.0, columns, self.values(tensor.data))
    }
}
