//! The fixed segment: the small tensors that every token needs, and that never leave memory.

use std::collections::BTreeMap;
use std::marker::PhantomData;
use std::ops::Deref;
use std::sync::Arc;

use bytemuck::Pod;
use kernels::{Encoding, Matrix};
use platform::flash::Reader;
use platform::{Arena, Buffer};

use crate::error::{Error, Interrupt, Result};
use crate::format::{Extent, ModelFile, Tensor};
use crate::pipeline::Trunk;

/// A vector in memory. An optional vector that the model lacks is empty.
#[derive(Clone, Default)]
pub(crate) struct Values<T> {
    section: Option<Arc<Buffer>>,
    element: PhantomData<T>,
}

impl<T: Pod> Deref for Values<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.section.as_ref().map_or(&[], |section| bytemuck::cast_slice(section.filled()))
    }
}

/// A quantized matrix in memory.
pub(crate) struct HeldMatrix {
    encoding: Encoding,
    columns: usize,
    bytes: Values<u8>,
}

impl HeldMatrix {
    pub fn view(&self) -> Matrix<'_> {
        Matrix::new(self.encoding, self.columns, &self.bytes)
    }
}

/// Blocks take their tensors from this once, as they are built.
pub(crate) struct FixedSegment {
    /// The sections that have been read, by offset and size.
    sections: BTreeMap<(u64, usize), Arc<Buffer>>,
    /// Where to find the matrices that are left to the cache.
    pub trunk: Trunk,
}

impl FixedSegment {
    /// The memory that `sections` take.
    pub fn bytes(sections: &[Extent], alignment: usize) -> usize {
        sections.iter().map(|extent| extent.buffer_bytes(alignment)).sum()
    }

    pub fn load(
        file: &ModelFile,
        reader: &mut Reader,
        sections: &[Extent],
        trunk: Trunk,
        interrupt: &mut Interrupt,
    ) -> Result<Self> {
        let alignment = file.flash.alignment();
        let mut arena = file.arena(Self::bytes(sections, alignment))?;
        let reads =
            sections.iter().map(|&extent| (extent, arena.take(extent.buffer_bytes(alignment))));
        let mut loaded = BTreeMap::new();
        file.read_all(reader, reads, interrupt, |index, buffer| {
            loaded.insert((sections[index].offset, sections[index].bytes), Arc::new(buffer));
        })?;
        Ok(Self { sections: loaded, trunk })
    }

    /// Sections that come from no file. Each is freed as soon as it has been copied.
    pub fn hold(sections: Vec<(Extent, Vec<u8>)>) -> Result<Self> {
        const ALIGNMENT: usize = 64;
        let room = |contents: &[u8]| contents.len().next_multiple_of(ALIGNMENT);
        let bytes = sections.iter().map(|(_, contents)| room(contents)).sum();
        let mut arena = Arena::new(bytes, ALIGNMENT)
            .map_err(|source| Error::Resource { what: "memory for a layer", source })?;
        let hold = |(extent, contents): (Extent, Vec<u8>)| {
            let mut buffer = arena.take(room(&contents));
            buffer.fill_with_copy(&contents);
            ((extent.offset, extent.bytes), Arc::new(buffer))
        };
        Ok(Self { sections: sections.into_iter().map(hold).collect(), trunk: Trunk::default() })
    }

    /// The vector at `extent`, which is empty for `None`. Vectors are always held.
    pub fn values<T>(&self, extent: impl Into<Option<Extent>>) -> Values<T> {
        let section =
            extent.into().map(|extent| Arc::clone(&self.sections[&(extent.offset, extent.bytes)]));
        Values { section, element: PhantomData }
    }

    /// `None` if the matrix was left on flash or went to the GPU.
    pub fn matrix(&self, Tensor { format, data }: Tensor, columns: usize) -> Option<HeldMatrix> {
        let is_held = self.sections.contains_key(&(data.offset, data.bytes));
        is_held.then(|| HeldMatrix { encoding: format.0, columns, bytes: self.values(data) })
    }
}
