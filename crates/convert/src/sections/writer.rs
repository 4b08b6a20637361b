//! Writes vectors and matrices, and chooses how each matrix is encoded.

use engine::format::{Architecture, Embedding, Extent, Format, Projection, Tensor};
use half::f16;
use kernels::{BLOCK, Encoding, LANES, padded};

use super::sink::{MatrixSize, Sink};
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::columns::Scaling;
use crate::job::Weights;
use crate::quantize::quantize_weighted;
use crate::view::{Affine, View};

pub(crate) struct Writer<'a, 'm> {
    pub sink: Sink<'a, 'm>,
    pub architecture: Architecture,
    pub weights: Weights,
}

/// How a matrix will be stored.
#[derive(Clone, Copy)]
pub(super) struct EncodingChoice {
    pub encoding: Encoding,
    /// Whether the checkpoint's blocks keep their values. Such a matrix must not be scaled.
    pub keeps_blocks: bool,
}

impl Writer<'_, '_> {
    pub fn floats(&mut self, values: &[f32]) -> Result<Extent> {
        self.sink.values(values.len(), |_| Ok(values))
    }

    /// f32: vectors one after another, each padded. `None` if there are no `views`.
    pub fn vectors<'v>(
        &mut self,
        views: impl IntoIterator<Item = &'v View>,
    ) -> Result<Option<Extent>> {
        let views = Vec::from_iter(views);
        let count = views.iter().map(|view| padded(view.rows.len())).sum();
        (count > 0).then(|| self.sink.values(count, |source| source.vectors(views))).transpose()
    }

    /// f32: vectors one after another, with no padding. `None` if there are no `views`.
    pub fn unpadded_vectors<'v>(
        &mut self,
        views: impl IntoIterator<Item = &'v View>,
    ) -> Result<Option<Extent>> {
        let views = Vec::from_iter(views);
        let count = views.iter().map(|view| view.rows.len()).sum();
        let read = |checkpoint: &Checkpoint| checkpoint.unpadded_vectors(views);
        (count > 0).then(|| self.sink.values(count, read)).transpose()
    }

    /// f32: a norm's gains, and then any biases.
    pub fn norm(&mut self, norm: &Affine) -> Result<Extent> {
        Ok(self.vectors(norm.views())?.expect("a norm has gains"))
    }

    /// f16: a small matrix, row by row, with its columns padded.
    pub fn half_matrix(&mut self, view: &View) -> Result<Extent> {
        let (rows, columns) = (view.rows.len(), padded(view.columns()));
        self.sink.values(rows * columns, |checkpoint| {
            let values = checkpoint.read(view, 0..rows, 0..columns)?;
            Ok(Vec::from_iter(values.into_iter().map(f16::from_f32)))
        })
    }

    /// A table whose rows are looked up, in 8 bits.
    pub fn table(&mut self, view: &View) -> Result<Tensor> {
        self.matrix(view, Encoding::Q8, None, |_| {})
    }

    /// A table with a checksum for each panel, so that it can stay on flash.
    pub fn embedding(&mut self, view: &View) -> Result<Embedding> {
        let encoding = self.choose_encoding(view, Encoding::Q8, false)?.encoding;
        let (panel_bytes, mut crcs) = (encoding.bytes(LANES, padded(view.columns())), Vec::new());
        let checksum = |bytes: &[u8]| crcs.extend(bytes.chunks(panel_bytes).map(crc32fast::hash));
        let table = self.matrix(view, encoding, None, checksum)?;
        let panel_crcs = self.sink.values(table.data.bytes / panel_bytes, |_| Ok(crcs))?;
        Ok(Embedding { table, panel_crcs })
    }

    /// Matrices that share an input, each in its `wanted` encoding unless it keeps its blocks.
    pub fn projection<const N: usize>(
        &mut self,
        modules: [&Affine; N],
        wanted: [Encoding; N],
        mut scaling: Option<Scaling>,
    ) -> Result<Projection<N>> {
        let mut encodings = wanted;
        for (module, encoding) in modules.iter().zip(&mut encodings) {
            let choice = self.choose_encoding(&module.weights, *encoding, false)?;
            *encoding = choice.encoding;
            if choice.keeps_blocks {
                scaling = scaling.as_ref().map(Scaling::unscaled);
            }
        }
        let scaling = scaling.as_ref();
        let column_scales = scaling.map(|scaling| self.floats(&scaling.scales)).transpose()?;
        let mut matrices = Vec::new();
        for (module, encoding) in modules.iter().zip(encodings) {
            matrices.push(self.matrix(&module.weights, encoding, scaling, |_| {})?);
        }
        Ok(Projection {
            column_scales,
            matrices: std::array::from_fn(|index| matrices[index]),
            biases: self.vectors(modules.iter().flat_map(|module| &module.biases))?,
        })
    }

    /// The checkpoint's blocks are kept if the file can hold them, unless they are wider than
    /// `wanted`. With `by_column`, the file's blocks run down the view's columns.
    pub(super) fn choose_encoding(
        &self,
        view: &View,
        wanted: Encoding,
        by_column: bool,
    ) -> Result<EncodingChoice> {
        let exact = match self.sink.checkpoint() {
            Some(checkpoint) => checkpoint.exact_encoding(view, by_column)?,
            None => None,
        };
        let kept = exact.filter(|&exact| exact != Encoding::Q8 || wanted == Encoding::Q8);
        Ok(EncodingChoice { encoding: kept.unwrap_or(wanted), keeps_blocks: kept.is_some() })
    }

    /// `inspect` sees the stored bytes, in whole panels.
    fn matrix(
        &mut self,
        view: &View,
        encoding: Encoding,
        scaling: Option<&Scaling>,
        inspect: impl FnMut(&[u8]),
    ) -> Result<Tensor> {
        let (rows, columns) = (padded(view.rows.len()), padded(view.columns()));
        let quantize = |checkpoint: &Checkpoint, rows| {
            let mut values = checkpoint.read(view, rows, 0..columns)?;
            scaling.inspect(|scaling| scaling.divide(&mut values));
            let importance = scaling.map_or(&[1.0; BLOCK][..], |scaling| &scaling.importance);
            Ok(quantize_weighted(encoding, &values, columns, importance))
        };
        let size = MatrixSize { rows, columns, bytes: encoding.bytes(rows, columns) };
        Ok(Tensor { format: Format(encoding), data: self.sink.matrix(size, quantize, inspect)? })
    }
}
