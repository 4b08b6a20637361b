//! Writes vectors and matrices.

use std::ops::Range;

use engine::format::{Architecture, Embedding, Extent, Format, Projection, Tensor};
use half::f16;
use kernels::{Encoding, LANES, padded};

use super::choice::{Arrangement, EncodingChoice, choose};
use super::sink::{MatrixSize, Sink};
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::columns::Scaling;
use crate::job::Weights;
use crate::quantize::{Guidance, quantize};
use crate::view::{Affine, View};

pub(crate) struct Writer<'a, 'm> {
    pub sink: Sink<'a, 'm>,
    pub architecture: Architecture,
    pub weights: Weights,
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

    /// [`Self::unpadded_vectors`] of at least one view.
    pub fn joined_vectors(&mut self, views: &[&View]) -> Result<Extent> {
        Ok(self.unpadded_vectors(views.iter().copied())?.expect("there is a vector"))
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

    /// A matrix with no column scales, in its `wanted` encoding unless it keeps its blocks.
    pub fn plain_matrix(&mut self, view: &View, wanted: Encoding) -> Result<Tensor> {
        self.matrix(view, self.choose_encoding(view, wanted), None, |_| {})
    }

    /// A table with a checksum for each panel, so that it can stay on flash.
    pub fn embedding(&mut self, view: &View, wanted: Encoding) -> Result<Embedding> {
        let (choice, mut crcs) = (self.choose_encoding(view, wanted), Vec::new());
        let panel_bytes = choice.encoding.bytes(LANES, padded(view.columns()));
        let checksum = |bytes: &[u8]| crcs.extend(bytes.chunks(panel_bytes).map(crc32fast::hash));
        let table = self.matrix(view, choice, None, checksum)?;
        let panel_crcs = self.sink.values(table.data.bytes / panel_bytes, |_| Ok(crcs))?;
        Ok(Embedding { table, panel_crcs })
    }

    /// A projection with one matrix.
    pub fn linear(
        &mut self,
        module: &Affine,
        wanted: Encoding,
        scaling: Option<Scaling>,
    ) -> Result<Projection> {
        self.projection(std::slice::from_ref(module), &[wanted], scaling)
            .map(Projection::into_array)
    }

    /// Matrices that share an input, each in its `wanted` encoding unless it keeps its blocks. If
    /// one has biases, all must.
    pub fn projection(
        &mut self,
        modules: &[Affine],
        wanted: &[Encoding],
        scaling: Option<Scaling>,
    ) -> Result<Projection<Vec<Tensor>>> {
        let choice =
            |(module, &wanted): (&Affine, _)| self.choose_encoding(&module.weights, wanted);
        let choices = Vec::from_iter(modules.iter().zip(wanted).map(choice));
        let keeps_any = choices.iter().any(|choice| choice.keeps_blocks);
        let scaling = scaling.map(|scaling| if keeps_any { scaling.unscaled() } else { scaling });
        let scaled = scaling.as_ref().filter(|_| !keeps_any);
        let column_scales = scaled.map(|scaling| self.floats(&scaling.scales)).transpose()?;
        let mut matrices = Vec::new();
        for (module, choice) in modules.iter().zip(choices) {
            matrices.push(self.matrix(&module.weights, choice, scaling.as_ref(), |_| {})?);
        }
        Ok(Projection {
            column_scales,
            matrices,
            biases: self.vectors(modules.iter().flat_map(|module| &module.biases))?,
        })
    }

    fn choose_encoding(&self, view: &View, wanted: Encoding) -> EncodingChoice {
        choose(self.sink.source(), self.weights, [view].into_iter(), wanted, Arrangement::Panels)
    }

    /// `inspect` sees the stored bytes, in whole panels.
    fn matrix(
        &mut self,
        view: &View,
        EncodingChoice { encoding, keeps_blocks }: EncodingChoice,
        scaling: Option<&Scaling>,
        inspect: impl FnMut(&[u8]),
    ) -> Result<Tensor> {
        let (rows, columns) = (padded(view.rows.len()), padded(view.columns()));
        let make = |checkpoint: &Checkpoint, rows: Range<usize>| {
            if keeps_blocks {
                return checkpoint.lines(view, &Vec::from_iter(rows), 0..columns)?.matrix();
            }
            let mut values = checkpoint.read(view, rows, 0..columns)?;
            scaling.inspect(|scaling| scaling.divide(&mut values));
            let guidance = scaling.map_or(Guidance::NONE, Scaling::guidance);
            Ok(quantize(encoding, &values, columns, guidance))
        };
        let size = MatrixSize { rows, columns, bytes: encoding.bytes(rows, columns) };
        Ok(Tensor { format: Format(encoding), data: self.sink.matrix(size, make, inspect)? })
    }
}
