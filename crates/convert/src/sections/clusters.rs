//! The bytes of an expert's clusters, dense and bundled.

use engine::format::ClusterFormats;
use kernels::{LANES, MAX_ROWS, SPAN, fold_row, padded};

use super::read_scaled;
use crate::blueprint::Expert;
use crate::checkpoint::Checkpoint;
use crate::quantize::quantize;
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
}

impl Piece<'_> {
    /// The bytes of each cluster of `size` neurons.
    pub fn clusters(
        &self,
        checkpoint: &Checkpoint,
        size: usize,
        formats: ClusterFormats,
        scales: Option<&[f32]>,
    ) -> Result<Vec<Vec<u8>>> {
        let (width, encodings) =
            (padded(self.expert.gate.columns()), formats.0.map(|format| format.0));
        let columns = checkpoint.gather_columns(&self.expert.down, self.neurons)?;
        let cluster = |own: std::ops::Range<usize>| {
            let read = |view| read_scaled(checkpoint, view, &self.neurons[own.clone()], scales);
            let (gate, up) = (read(&self.expert.gate)?, read(&self.expert.up)?);
            let down: Vec<_> = columns
                .chunks(self.neurons.len())
                .flat_map(|row| &row[own.clone()])
                .copied()
                .collect();
            if !self.bundled {
                let matrices =
                    [(&gate, width), (&up, width), (&down, own.len())].into_iter().zip(encodings);
                return Ok(matrices
                    .flat_map(|((values, columns), encoding)| quantize(encoding, values, columns))
                    .collect());
            }
            let mut bytes = Vec::new();
            for neuron in 0..own.len() {
                let column: Vec<_> = down[neuron..].iter().step_by(own.len()).copied().collect();
                let rows =
                    [&gate[neuron * width..][..width], &up[neuron * width..][..width], &column];
                for (row, encoding) in rows.into_iter().zip(encodings) {
                    bytes.extend(quantize(
                        encoding,
                        &fold_row(row),
                        width.next_multiple_of(SPAN) / LANES,
                    ));
                }
            }
            Ok(bytes)
        };
        ranges(self.neurons.len(), size).map(cluster).collect()
    }
}
