//! Parts of views, as floats. Whatever lies beyond a view's edges is zero.

use std::ops::Range;

use half::f16;
use kernels::padded;

use super::Checkpoint;
use super::blocks::Blocks;
use crate::view::{Values, View};
use crate::{Error, Result};

/// The weights that are held at a time while picking a few columns from them.
const AT_ONCE: usize = 1 << 18;

/// Some of a view's rows or columns, and where their values go.
struct Selection {
    indices: Vec<usize>,
    /// For each index, what it adds to the place of a value in the result.
    places: Vec<usize>,
}

impl Selection {
    /// The `ids` that are below `count`. Neighbours in `ids` lie `stride` apart in the result.
    fn new(ids: &[usize], count: usize, stride: usize) -> Self {
        let real = ids.iter().enumerate().filter(|&(_, &id)| id < count);
        let (indices, places) = real.map(|(at, &id)| (id, at * stride)).unzip();
        Self { indices, places }
    }

    /// Whether the values are neighbours both in the view and in the result.
    fn is_run(&self) -> bool {
        let is_consecutive = |list: &[usize]| list.windows(2).all(|pair| pair[1] == pair[0] + 1);
        is_consecutive(&self.indices) && is_consecutive(&self.places)
    }
}

impl Checkpoint<'_> {
    /// A rectangle of a view, row by row.
    pub fn read(&self, view: &View, rows: Range<usize>, columns: Range<usize>) -> Result<Vec<f32>> {
        self.gather(view, &Vec::from_iter(rows), &Vec::from_iter(columns))
    }

    /// The rows that `ids` name, padded.
    pub fn gather_rows(&self, view: &View, ids: &[usize]) -> Result<Vec<f32>> {
        self.gather(view, ids, &Vec::from_iter(0..padded(view.columns())))
    }

    /// The columns that `ids` name, of every row and of the rows that pad them.
    pub fn gather_columns(&self, view: &View, ids: &[usize]) -> Result<Vec<f32>> {
        self.gather(view, &Vec::from_iter(0..padded(view.rows.len())), ids)
    }

    /// Vectors one after another, each padded.
    pub fn vectors<'v>(&self, views: impl IntoIterator<Item = &'v View>) -> Result<Vec<f32>> {
        let vectors = views.into_iter().map(|view| self.gather_columns(view, &[0]));
        Ok(vectors.collect::<Result<Vec<_>>>()?.concat())
    }

    /// Vectors one after another, with no padding. They stay floats, so any finite value will do.
    pub fn unpadded_vectors<'v>(
        &self,
        views: impl IntoIterator<Item = &'v View>,
    ) -> Result<Vec<f32>> {
        let read =
            |view: &View| self.within(f32::MAX, view, &Vec::from_iter(0..view.rows.len()), &[0]);
        let vectors = views.into_iter().map(read);
        Ok(vectors.collect::<Result<Vec<_>>>()?.concat())
    }

    fn gather(&self, view: &View, rows: &[usize], columns: &[usize]) -> Result<Vec<f32>> {
        // A larger weight would overflow a block's f16 scale.
        self.within(f16::MAX.to_f32(), view, rows, columns)
    }

    /// The chosen values of a view, none of which may be further than `limit` from zero.
    fn within(
        &self,
        limit: f32,
        view: &View,
        rows: &[usize],
        columns: &[usize],
    ) -> Result<Vec<f32>> {
        let (blocks, mut values) = (self.blocks(view)?, vec![0.0; rows.len() * columns.len()]);
        let mut rows = Selection::new(rows, view.rows.len(), columns.len());
        let columns = Selection::new(columns, view.columns(), 1);
        if view.is_transposed {
            rows.indices.iter_mut().for_each(|row| *row = view.row(*row) % blocks.line_length());
            self.fill(&blocks, &columns, &rows, &mut values)?;
        } else {
            self.fill(&blocks, &rows, &columns, &mut values)?;
        }
        if view.values != Values::AsStored {
            for place in rows
                .places
                .iter()
                .flat_map(|row| columns.places.iter().map(move |column| row + column))
            {
                values[place] = view.values.of(values[place]);
            }
        }
        if !values.iter().fold(true, |sound, x| sound & (x.abs() <= limit)) {
            let why = format!("has NaN or a value beyond {limit:?} in {}", view.tensor);
            return Err(Error::checkpoint(&blocks.shard.path, why));
        }
        Ok(values)
    }

    /// Widens the weights at `positions` in each of the stored `lines`, and puts them in `out`.
    fn fill(
        &self,
        blocks: &Blocks,
        lines: &Selection,
        positions: &Selection,
        out: &mut [f32],
    ) -> Result<()> {
        let wanted = || positions.indices.iter().copied();
        let (Some(first), Some(last)) = (wanted().min(), wanted().max()) else { return Ok(()) };
        let (block, is_run) = (blocks.encoding().block(), positions.is_run());
        let span =
            first / block.weights * block.weights..(last + 1).next_multiple_of(block.weights);
        // Neurons in order of firing span the whole matrix, so only the chosen ones are widened.
        let picks_raw = !is_run && block.bytes == 2 && block.weights == 1;
        let (mut buffer, mut picked, mut floats) = (Vec::new(), Vec::<u16>::new(), Vec::new());
        let step = AT_ONCE.div_ceil(span.len());
        for (indices, places) in lines.indices.chunks(step).zip(lines.places.chunks(step)) {
            let mut raw = blocks.read(indices, span.clone(), &mut buffer)?;
            if picks_raw {
                picked.clear();
                for line in bytemuck::cast_slice::<_, u16>(raw).chunks(span.len()) {
                    picked.extend(wanted().map(|position| line[position - first]));
                }
                raw = bytemuck::cast_slice(&picked);
            }
            floats.resize(raw.len() / block.bytes * block.weights, 0.0);
            blocks.encoding().dequantize(raw, &mut floats, self.source.origin().host)?;
            for (&place, line) in places.iter().zip(floats.chunks(floats.len() / places.len())) {
                let out = &mut out[place..];
                if is_run {
                    let run = &line[first - span.start..][..positions.places.len()];
                    out[positions.places[0]..][..run.len()].copy_from_slice(run);
                    continue;
                }
                for (at, (position, &place)) in wanted().zip(&positions.places).enumerate() {
                    out[place] = line[if picks_raw { at } else { position - span.start }];
                }
            }
        }
        Ok(())
    }
}
