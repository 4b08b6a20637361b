//! The bytes of an expert's clusters, dense and bundled.

use engine::format::ClusterFormats;
use kernels::{BLOCK, LANES, MAX_ROWS, SPAN, fold_row, padded};

use crate::blueprint::Expert;
use crate::checkpoint::Checkpoint;
use crate::columns::Scaling;
use crate::quantize::quantize_weighted;
use crate::{Result, ranges};

/// The neurons in a full cluster, of an FFN whose tokens use `active` neurons.
///
/// Flash is fastest on reads of 128 KiB to 1 MiB. Within that, smaller clusters share out better
/// among threads, but each adds a whole vector to the residual stream. All clusters take a page
/// of one size, so beside bundles the dense ones are no larger than those.
pub(crate) fn cluster_neurons(
    formats: ClusterFormats,
    width: usize,
    active: usize,
    sparse: bool,
) -> usize {
    let bytes = |neurons| formats.bytes(neurons, width).iter().sum::<usize>();
    let suits = |&neurons: &usize| !sparse && bytes(neurons) <= 512 << 10 && 12 * neurons <= active;
    [1024, 512, 256].into_iter().find(suits).unwrap_or(MAX_ROWS)
}

/// Some neurons of one expert. They are several clusters, because the columns of down that one
/// cluster has are scattered over the whole matrix.
pub(super) struct Piece<'a> {
    pub index: usize,
    pub expert: &'a Expert,
    /// Their indices in the checkpoint.
    pub neurons: &'a [usize],
    pub bundled: bool,
    /// For all of the expert's down columns. A bundle's has scales of its own, and needs none.
    pub down: Option<&'a Scaling>,
}

impl Piece<'_> {
    /// The bytes of each cluster of `size` neurons.
    pub fn clusters(
        &self,
        checkpoint: &Checkpoint,
        size: usize,
        formats: ClusterFormats,
        scaling: &Scaling,
    ) -> Result<Vec<Vec<u8>>> {
        let (width, encodings) = (padded(self.expert.gate.columns()), formats.encodings());
        let columns = checkpoint.gather_columns(&self.expert.down, self.neurons)?;
        let (even, folded) = ([1.0; BLOCK], fold_row(&scaling.importance));
        let cluster = |own: std::ops::Range<usize>| {
            let neurons = &self.neurons[own.clone()];
            let mut gate = checkpoint.gather_rows(&self.expert.gate, neurons)?;
            let up = self.expert.up.as_ref().map(|view| checkpoint.gather_rows(view, neurons));
            let mut up = up.transpose()?.unwrap_or_default();
            scaling.divide(&mut gate);
            scaling.divide(&mut up);
            let rows = columns.chunks(self.neurons.len());
            let mut down: Vec<_> = rows.flat_map(|row| &row[own.clone()]).copied().collect();
            if !self.bundled {
                let outgoing = self.down.map(|all| all.gather(neurons));
                // A neuron's output is proportional to its up row, which can so carry its scale.
                if let Some(outgoing) = &outgoing {
                    outgoing.divide(&mut down);
                    for (row, scale) in up.chunks_mut(width).zip(&outgoing.scales) {
                        row.iter_mut().for_each(|weight| *weight *= scale);
                    }
                }
                let importance = outgoing.as_ref().map_or(&even[..], |all| &all.importance);
                let matrices = [
                    quantize_weighted(encodings[0], &gate, width, &scaling.importance),
                    quantize_weighted(encodings[1], &up, width, &scaling.importance),
                    quantize_weighted(encodings[2], &down, own.len(), importance),
                ];
                return Ok(matrices.concat());
            }
            let mut bytes = Vec::new();
            for neuron in 0..own.len() {
                let column: Vec<_> = down[neuron..].iter().step_by(own.len()).copied().collect();
                let row = neuron * width..(neuron + 1) * width;
                let rows = [&gate[row.clone()], up.get(row).unwrap_or_default(), &column];
                let columns = width.next_multiple_of(SPAN) / LANES;
                for (i, importance) in [&folded[..], &folded, &even].into_iter().enumerate() {
                    let row = fold_row(rows[i]);
                    bytes.extend(quantize_weighted(encodings[i], &row, columns, importance));
                }
            }
            Ok(bytes)
        };
        ranges(self.neurons.len(), size).map(cluster).collect()
    }
}
