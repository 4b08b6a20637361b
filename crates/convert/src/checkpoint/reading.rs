//! Parts of checked views, as floats. Whatever lies beyond a view's edges is zero.

use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use kernels::padded;

use super::{Checkpoint, Shard, Stored};
use crate::view::View;
use crate::{Error, Host, Result};

/// The weights that are held at a time while picking a few columns from them.
const AT_ONCE: usize = 1 << 18;

impl Checkpoint<'_> {
    /// Row by row.
    pub fn read(&self, view: &View, rows: Range<usize>, columns: Range<usize>) -> Result<Vec<f32>> {
        self.tensor(view)?.gather(&Vec::from_iter(rows), &Vec::from_iter(columns))
    }

    /// The rows that `ids` name, padded.
    pub fn gather_rows(&self, view: &View, ids: &[usize]) -> Result<Vec<f32>> {
        self.tensor(view)?.gather(ids, &Vec::from_iter(0..padded(view.columns())))
    }

    /// The columns that `ids` name, of every row and of the rows that pad them.
    pub fn gather_columns(&self, view: &View, ids: &[usize]) -> Result<Vec<f32>> {
        self.tensor(view)?.gather(&Vec::from_iter(0..padded(view.rows.len())), ids)
    }

    /// Vectors one after another, each padded.
    pub fn vectors<'v>(&self, views: impl IntoIterator<Item = &'v View>) -> Result<Vec<f32>> {
        let vectors = views.into_iter().map(|view| self.gather_columns(view, &[0]));
        Ok(vectors.collect::<Result<Vec<_>>>()?.concat())
    }

    /// Vectors one after another, with no padding.
    pub fn unpadded_vectors<'v>(
        &self,
        views: impl IntoIterator<Item = &'v View>,
    ) -> Result<Vec<f32>> {
        let vectors = views.into_iter().map(|view| self.read(view, 0..view.rows.len(), 0..1));
        Ok(vectors.collect::<Result<Vec<_>>>()?.concat())
    }
}

pub(super) struct Tensor<'a> {
    pub view: &'a View,
    pub shard: Arc<Shard>,
    pub stored: Stored,
    pub host: Option<&'a dyn Host>,
}

/// A row or a column as the file has it, and where its values go.
#[derive(Clone, Copy)]
struct Line {
    stored: usize,
    place: usize,
}

impl Tensor<'_> {
    fn gather(&self, rows: &[usize], columns: &[usize]) -> Result<Vec<f32>> {
        let (view, mut values) = (self.view, vec![0.0; rows.len() * columns.len()]);
        let real = |ids: &[usize], count, line: &dyn Fn(usize, usize) -> Line| -> Vec<_> {
            (0..ids.len()).filter(|&at| ids[at] < count).map(|at| line(ids[at], at)).collect()
        };
        let row = |id, at| Line { stored: self.stored_row(id), place: at * columns.len() };
        let rows = real(rows, view.rows.len(), &row);
        let columns = real(columns, view.columns(), &|stored, place| Line { stored, place });
        match self.stored.transposed {
            false => self.fill(&rows, &columns, view.columns(), &mut values)?,
            true => self.fill(&columns, &rows, view.shape[0], &mut values)?,
        }
        // A larger weight would overflow a block's f16 scale.
        if !values.iter().fold(true, |sound, x| sound & (x.abs() <= f16::MAX.to_f32_const())) {
            let why = format!("has NaN or a value beyond 65504 in {}", view.tensor);
            return Err(Error::checkpoint(&self.shard.path, why));
        }
        Ok(values)
    }

    fn stored_row(&self, index: usize) -> usize {
        let row = self.view.row(index);
        let Some(head) = self.stored.paired else { return row };
        let (within, half) = (row % head, head / 2);
        row - within + within % half * 2 + within / half
    }

    /// Takes `rows` and `columns` of the file's matrix, whose rows have `length` weights.
    fn fill(&self, rows: &[Line], columns: &[Line], length: usize, out: &mut [f32]) -> Result<()> {
        let ends = || columns.iter().map(|column| column.stored);
        let (Some(first), Some(last)) = (ends().min(), ends().max()) else { return Ok(()) };
        let (weights, bytes) = self.stored.block;
        let span = first / weights * weights..(last + 1).next_multiple_of(weights);
        let is_run = columns
            .windows(2)
            .all(|pair| (pair[1].stored, pair[1].place) == (pair[0].stored + 1, pair[0].place + 1));
        // Neurons in order of firing span the whole matrix, so only the chosen ones are widened.
        let picks_raw = !is_run && bytes == 2 && weights == 1;
        let (mut words, mut picked, mut floats) = (Vec::new(), Vec::<u16>::new(), Vec::new());
        for rows in rows.chunks(AT_ONCE.div_ceil(span.len())) {
            let mut raw = self.read_raw(rows, span.clone(), length, &mut words)?;
            if picks_raw {
                picked.clear();
                for row in bytemuck::cast_slice::<_, u16>(raw).chunks(span.len()) {
                    picked.extend(columns.iter().map(|column| row[column.stored - first]));
                }
                raw = bytemuck::cast_slice(&picked);
            }
            floats.resize(raw.len() / bytes * weights, 0.0);
            self.widen(raw, &mut floats)?;
            for (row, floats) in rows.iter().zip(floats.chunks(floats.len() / rows.len())) {
                let out = &mut out[row.place..];
                if is_run {
                    let run = &floats[first - span.start..][..columns.len()];
                    out[columns[0].place..][..run.len()].copy_from_slice(run);
                    continue;
                }
                for (at, column) in columns.iter().enumerate() {
                    out[column.place] =
                        floats[if picks_raw { at } else { column.stored - span.start }];
                }
            }
        }
        Ok(())
    }

    /// The bytes of the whole blocks `span` of each of `rows`. `words` holds them, aligned.
    fn read_raw<'a>(
        &self,
        rows: &[Line],
        span: Range<usize>,
        length: usize,
        words: &'a mut Vec<u32>,
    ) -> Result<&'a [u8]> {
        let (Stored { block: (weights, bytes), offset, .. }, shard) = (&self.stored, &self.shard);
        let size = |count: usize| count / weights * bytes;
        words.resize((rows.len() * size(span.len())).div_ceil(4), 0);
        let raw = &mut bytemuck::cast_slice_mut(words)[..rows.len() * size(span.len())];
        let mut rest = &mut *raw;
        // Whole rows that follow each other come in one read.
        for run in rows.chunk_by(|a, b| span.len() == length && a.stored + 1 == b.stored) {
            let to = rest.split_off_mut(..run.len() * size(span.len())).expect("it was sized so");
            let within = size(run[0].stored * length + span.start) as u64;
            let read = shard.file.read_exact_at(to, offset + within);
            read.map_err(|error| Error::unreadable(&shard.path, error))?;
        }
        Ok(raw)
    }

    fn widen(&self, raw: &[u8], values: &mut [f32]) -> Result<()> {
        match (self.stored.kind.as_str(), self.host) {
            ("F16", _) => bytemuck::cast_slice::<_, f16>(raw).convert_to_f32_slice(values),
            ("BF16", _) => bytemuck::cast_slice::<_, bf16>(raw).convert_to_f32_slice(values),
            ("F32", _) => values.copy_from_slice(bytemuck::cast_slice(raw)),
            (kind, Some(host)) => host.dequantize(kind, raw, values)?,
            (kind, None) => return Err(Error::Unsupported(format!("it has weights in {kind}"))),
        }
        Ok(())
    }
}
