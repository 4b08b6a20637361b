//! Makes the bytes of some clusters of one expert: repacked or rounded, dense or bundled.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use engine::format::ClusterFormats;
use kernels::{BLOCK, Encoding, LANES, SPAN, fold_row, padded};
use platform::lock;

use super::activity::ExpertActivity;
use super::choice::EncodingChoice;
use super::sink::SectionBatch;
use crate::Result;
use crate::checkpoint::{Checkpoint, Lines};
use crate::columns::Scaling;
use crate::pieces::ranges;
use crate::quantize::{Guidance, quantize};
use crate::view::View;

/// One expert's matrices. A neuron is a row of `gate`, a row of `up` and a column of `down`.
#[derive(Clone, Copy)]
pub(crate) struct NeuronMatrices<'a> {
    pub gate: &'a View,
    pub up: Option<&'a View>,
    pub down: &'a View,
}

/// What all the clusters of one FFN have in common.
pub(crate) struct ClusterStyle {
    pub formats: ClusterFormats,
    /// For the columns of gate and up.
    pub scaling: Scaling,
    /// The neurons in a full cluster.
    pub(super) neurons: usize,
    /// Whether some neurons may be bundles.
    pub(super) is_sparse: bool,
    pub(super) is_proportional_to_up: bool,
    pub(super) gate: EncodingChoice,
    pub(super) up: Option<EncodingChoice>,
    pub(super) down: EncodingChoice,
}

impl ClusterStyle {
    /// This style, with clusters that fit the pages of `other`'s if they can. Every page has the
    /// largest cluster's size, and a smaller cluster has to be copied when the cache admits it.
    pub fn no_larger_than(mut self, other: &Self, width: usize) -> Self {
        while self.neurons > BLOCK && self.cluster_bytes(width) > other.cluster_bytes(width) {
            self.neurons /= 2;
        }
        self
    }

    fn cluster_bytes(&self, width: usize) -> usize {
        match self.is_sparse {
            true => self.neurons * self.formats.bundle(width).bytes(),
            false => self.formats.bytes(self.neurons, width).iter().sum(),
        }
    }
    /// Whether gate or up keeps its blocks. Their columns then have no scales.
    pub(super) fn keeps_rows(&self) -> bool {
        self.gate.keeps_blocks || self.up.is_some_and(|up| up.keeps_blocks)
    }

    /// Whether the columns of down may be scaled. Their scales are carried by the up rows.
    fn scales_down(&self) -> bool {
        self.is_proportional_to_up
            && !self.down.keeps_blocks
            && self.up.is_some_and(|up| !up.keeps_blocks)
    }
}

/// Columns of a down matrix that keeps its blocks, which several runs share.
///
/// A run has a few bytes of every row of that matrix. So the first run to need its columns reads
/// those of all, and the last one frees them.
pub(super) struct DownSlab {
    columns: Range<usize>,
    state: Mutex<SlabState>,
}

struct SlabState {
    lines: Option<Arc<Lines>>,
    runs_left: usize,
}

impl DownSlab {
    pub fn new(columns: Range<usize>, runs: usize) -> Self {
        Self { columns, state: Mutex::new(SlabState { lines: None, runs_left: runs }) }
    }

    /// Each of the slab's runs calls this once.
    fn take(&self, checkpoint: &Checkpoint, down: &View) -> Result<Arc<Lines>> {
        let mut state = lock(&self.state);
        let lines = match state.lines.take() {
            Some(lines) => lines,
            None => {
                let rows = Vec::from_iter(0..padded(down.rows.len()));
                Arc::new(checkpoint.lines(down, &rows, self.columns.clone())?)
            }
        };
        state.runs_left -= 1;
        state.lines = (state.runs_left > 0).then(|| Arc::clone(&lines));
        Ok(lines)
    }
}

/// Some neurons of one expert. They are several clusters, because the columns of down that one
/// cluster has are scattered over the whole matrix, and are best gathered in one reading of it.
pub(super) struct Run<'a> {
    pub expert: usize,
    pub matrices: NeuronMatrices<'a>,
    pub activity: ExpertActivity<'a>,
    pub style: &'a ClusterStyle,
    /// The neurons' indices in the checkpoint.
    pub neurons: &'a [usize],
    pub bundled: bool,
    /// `None` unless down keeps blocks that run along its rows. The neurons are then consecutive.
    pub slab: Option<Arc<DownSlab>>,
}

impl SectionBatch for Run<'_> {
    fn weights(&self) -> usize {
        let matrices = 2 + usize::from(self.matrices.up.is_some());
        matrices * self.neurons.len() * self.matrices.gate.columns()
    }

    fn sizes(&self) -> impl Iterator<Item = usize> {
        let (formats, width) = (self.style.formats, self.width());
        let bundle_bytes = formats.bundle(width).bytes();
        self.clusters().map(move |cluster| match self.bundled {
            true => cluster.len() * bundle_bytes,
            false => formats.bytes(cluster.len(), width).iter().sum(),
        })
    }

    fn make(&self, checkpoint: &Checkpoint) -> Result<Vec<Vec<u8>>> {
        let (NeuronMatrices { gate, up, .. }, style) = (self.matrices, self.style);
        let cluster = |(neurons, down): (&[usize], Vec<u8>)| {
            let mut parts = vec![self.rows(checkpoint, gate, style.gate, neurons, &[])?];
            if let Some((view, choice)) = up.zip(style.up) {
                // A neuron's output is proportional to its up row, which can so carry its scale.
                let scales = self.outgoing(neurons).map(|down| down.scales).unwrap_or_default();
                parts.push(self.rows(checkpoint, view, choice, neurons, &scales)?);
            }
            parts.push(down);
            Ok(if self.bundled { into_bundles(&parts, neurons.len()) } else { parts.concat() })
        };
        self.clusters().zip(self.downs(checkpoint)?).map(cluster).collect()
    }
}

impl Run<'_> {
    fn width(&self) -> usize {
        padded(self.matrices.gate.columns())
    }

    /// The neurons of each cluster.
    fn clusters(&self) -> impl Iterator<Item = &[usize]> {
        self.neurons.chunks(self.style.neurons)
    }

    /// How to round the columns of down that a dense cluster has. A bundle's column has block
    /// scales of its own, so it needs no scaling.
    fn outgoing(&self, neurons: &[usize]) -> Option<Scaling> {
        let scaling = self.activity.down.filter(|_| !self.bundled)?.gather(neurons);
        Some(if self.style.scales_down() { scaling } else { scaling.unscaled() })
    }

    /// One cluster's part of gate or up. Rows that are rounded are first multiplied by any
    /// `row_scales`.
    fn rows(
        &self,
        checkpoint: &Checkpoint,
        view: &View,
        EncodingChoice { encoding, keeps_blocks }: EncodingChoice,
        neurons: &[usize],
        row_scales: &[f32],
    ) -> Result<Vec<u8>> {
        let (width, scaling) = (self.width(), &self.style.scaling);
        if keeps_blocks {
            let lines = checkpoint.lines(view, neurons, 0..width)?;
            return if self.bundled { lines.single_rows() } else { lines.matrix() };
        }
        let mut rows = checkpoint.gather_rows(view, neurons)?;
        scaling.divide(&mut rows);
        for (row, scale) in rows.chunks_mut(width).zip(row_scales) {
            row.iter_mut().for_each(|weight| *weight *= scale);
        }
        if !self.bundled {
            return Ok(quantize(encoding, &rows, width, scaling.guidance()));
        }
        let importance = fold_row(&scaling.importance);
        Ok(rows.chunks(width).flat_map(|row| single_row(encoding, row, &importance)).collect())
    }

    /// Each cluster's part of down: a `[width, neurons]` matrix, or a single row for each bundle.
    fn downs(&self, checkpoint: &Checkpoint) -> Result<Vec<Vec<u8>>> {
        let (view, count) = (self.matrices.down, self.neurons.len());
        let EncodingChoice { encoding, keeps_blocks } = self.style.down;
        if let Some(slab) = &self.slab {
            let columns = self.neurons[0]..self.neurons[0] + count;
            assert!(columns.clone().eq(self.neurons.iter().copied()), "kept columns stay in order");
            return slab.take(checkpoint, view)?.matrices(columns, self.style.neurons);
        }
        if keeps_blocks && self.bundled {
            let rows = |neurons| checkpoint.lines(view, neurons, 0..self.width())?.single_rows();
            return self.clusters().map(rows).collect();
        }
        let columns = checkpoint.gather_columns(view, self.neurons)?;
        let bundled = |neuron: usize| {
            let column = Vec::from_iter(columns[neuron..].iter().step_by(count).copied());
            single_row(encoding, &column, &[1.0; BLOCK])
        };
        let dense = |part: Range<usize>| {
            let rows = columns.chunks(count).flat_map(|row| &row[part.clone()]);
            let mut values = Vec::from_iter(rows.copied());
            let outgoing = self.outgoing(&self.neurons[part.clone()]);
            outgoing.iter().for_each(|scaling| scaling.divide(&mut values));
            let guidance = outgoing.as_ref().map_or(Guidance::NONE, Scaling::guidance);
            quantize(encoding, &values, part.len(), guidance)
        };
        let cluster = |part: Range<usize>| match self.bundled {
            true => part.flat_map(bundled).collect(),
            false => dense(part),
        };
        Ok(ranges(count, self.style.neurons).map(cluster).collect())
    }
}

/// Rounds one row of a bundle. `importance` is already folded.
fn single_row(encoding: Encoding, row: &[f32], importance: &[f32]) -> Vec<u8> {
    let folded_width = row.len().next_multiple_of(SPAN) / LANES;
    quantize(encoding, &fold_row(row), folded_width, Guidance::Importance(importance))
}

/// For each neuron in turn, its row from each of `parts`.
fn into_bundles(parts: &[Vec<u8>], neurons: usize) -> Vec<u8> {
    let mut bundles = Vec::with_capacity(parts.iter().map(Vec::len).sum());
    for neuron in 0..neurons {
        for rows in parts {
            let row_bytes = rows.len() / neurons;
            bundles.extend_from_slice(&rows[neuron * row_bytes..][..row_bytes]);
        }
    }
    bundles
}
