//! Reads a checkpoint's weights in the form in which the engine calibrates on them.

use std::ops::Range;

use engine::calibration::StoredLayer;
use engine::format::Extent;
use kernels::{BLOCK, Encoding, padded};
use rayon::prelude::*;

use super::assumed::AssumedActivity;
use super::text::Windows;
use crate::Result;
use crate::blueprint::{Blueprint, Layer, LayerEncodings, LayerScalings};
use crate::checkpoint::Checkpoint;
use crate::columns::{Scaling, Squares};
use crate::job::Weights;
use crate::pieces::{PIECE_WEIGHTS, ranges};
use crate::progress::Meter;
use crate::quantize::{Guidance, quantize};
use crate::sections::{Sink, Storage, Workshop, Writer};
use crate::view::{Affine, View};

/// Each token's row of the residual stream before the first layer.
pub(super) fn embeddings(
    checkpoint: &Checkpoint,
    blueprint: &Blueprint,
    windows: &Windows,
) -> Result<Vec<f32>> {
    let table = blueprint.embedding.as_ref().unwrap_or(&blueprint.head.weights);
    let ids = Vec::from_iter(windows.ids.iter().map(|&id| id as usize));
    let mut values = checkpoint.gather_rows(table, &ids)?;
    values.iter_mut().for_each(|value| *value *= blueprint.architecture.embedding_scale);
    if let Some(positions) = &blueprint.positions {
        let learned = checkpoint.gather_rows(positions, &Vec::from_iter(0..windows.length))?;
        values.iter_mut().zip(learned.iter().cycle()).for_each(|(value, added)| *value += added);
    }
    Ok(values)
}

/// Has the writer put all of a layer but its clusters into memory, in 8 bits and unscaled.
pub(super) fn without_clusters(
    workshop: Workshop,
    blueprint: &Blueprint,
    layer: &Layer,
) -> Result<StoredLayer> {
    // The layer is written again later, and its weights count as done only then.
    let poll = &mut |_, _| workshop.meter.poll();
    let workshop = Workshop { meter: &Meter::new(poll, u64::MAX), ..workshop };
    let (architecture, mut memory) = (blueprint.architecture, SectionsInMemory::default());
    let sink = Sink::Storing { workshop, storage: &mut memory };
    let writer = &mut Writer { sink, architecture, weights: Weights::Q8 };
    let neutral = || Scaling::neutral(architecture.width());
    let scalings = LayerScalings { input: None, output: None, ffn: neutral(), shared: neutral() };
    let layer = layer.write(
        writer,
        LayerEncodings::Q8,
        scalings,
        &mut AssumedActivity::without_neurons(),
    )?;
    let rope = writer.floats(&blueprint.rope)?;
    Ok(StoredLayer { layer, rope, sections: memory.closed })
}

#[derive(Default)]
struct SectionsInMemory {
    closed: Vec<(Extent, Vec<u8>)>,
    open: Vec<u8>,
}

impl Storage for SectionsInMemory {
    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.open.extend(bytes);
        Ok(())
    }

    /// An extent's offset only has to tell it from the others.
    fn close_section(&mut self) -> Extent {
        let extent = Extent { offset: self.closed.len() as u64, bytes: self.open.len(), crc: 0 };
        self.closed.push((extent, std::mem::take(&mut self.open)));
        extent
    }
}

/// Part of a view, in 8 bits. The squares of its columns are added to `squares`.
pub(super) fn rounded(
    workshop: Workshop,
    view: &View,
    rows: Range<usize>,
    columns: Range<usize>,
    squares: &mut Squares,
) -> Result<Vec<u8>> {
    let width = columns.len();
    let round = |values: &[f32]| quantize(Encoding::Q8, values, width, Guidance::NONE);
    Ok(read_in_parts(workshop, view, rows, columns, squares, round)?.concat())
}

/// The squares of the columns of `modules` that share an input. Each module counts alike.
pub(super) fn column_squares(workshop: Workshop, modules: &[Affine]) -> Result<Squares> {
    let width = padded(modules[0].weights.columns());
    let mut total = Squares::zeros(width);
    for Affine { weights: view, .. } in modules {
        let mut squares = Squares::zeros(width);
        for rows in ranges(padded(view.rows.len()), padded(PIECE_WEIGHTS / width)) {
            read_in_parts(workshop, view, rows, 0..width, &mut squares, |_| ())?;
            workshop.meter.poll()?;
        }
        total.add(&squares.relative(0.0));
    }
    Ok(total)
}

/// Reads part of a view on all threads, a few rows at a time, and adds its columns to `squares`.
/// Returns what `make` made of each few rows, in order.
fn read_in_parts<Made: Send>(
    Workshop { checkpoint, pool, .. }: Workshop,
    view: &View,
    rows: Range<usize>,
    columns: Range<usize>,
    squares: &mut Squares,
    make: impl Fn(&[f32]) -> Made + Sync,
) -> Result<Vec<Made>> {
    let read = |part: Range<usize>| {
        let part = rows.start + part.start..rows.start + part.end;
        let values = checkpoint.read(view, part, columns.clone())?;
        Ok((make(&values), Squares::of(&values, columns.len())))
    };
    let parts: Vec<_> = ranges(rows.len(), 4 * BLOCK).collect();
    let parts: Vec<_> = pool.install(|| parts.into_par_iter().map(read).collect::<Result<_>>())?;
    parts.iter().for_each(|(_, part_squares)| squares.add(part_squares));
    Ok(parts.into_iter().map(|(made, _)| made).collect())
}
