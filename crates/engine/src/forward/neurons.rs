//! Computing a cluster of bundles where it lies: gates first, and the rest only where they opened.

use kernels::{Interleaved, MAX_ROWS, SPAN};

use super::Pass;
use crate::format::Ffn;
use crate::pipeline::{ClusterInfo, Mask, members};

/// One value for each bundle of a cluster.
pub(super) type Values = [f32; MAX_ROWS];

pub(super) struct Neurons<'a, F> {
    pass: Pass<'a>,
    entry: ClusterInfo,
    /// Lossy, and usually empty.
    thresholds: &'a [f32],
    biases: &'a [f32],
    bundle: F,
}

/// The bundles whose value is not zero.
pub(super) fn nonzero(values: &Values) -> Mask {
    let bit = |(index, value): (usize, f32)| u64::from(value != 0.0) << index;
    let half = |values: &[f32]| {
        Mask::from(values.iter().copied().enumerate().map(bit).fold(0, |a, b| a | b))
    };
    half(&values[..64]) | half(&values[64..]) << 64
}

pub(super) fn count_nonzero(outputs: &[f32]) -> u32 {
    outputs.iter().map(|&output| u32::from(output != 0.0)).sum()
}

/// Every bundle of a cluster.
pub(super) fn all_of(entry: ClusterInfo) -> Mask {
    Mask::MAX >> (MAX_ROWS - entry.cluster.neurons)
}

impl<'a, F: Fn(usize) -> &'a [u8]> Neurons<'a, F> {
    /// `bundle(i)` starts with the cluster's `i`-th bundle. Only those in a mask are asked for.
    pub fn new(pass: Pass<'a>, ffn: &Ffn, entry: ClusterInfo, bundle: F) -> Self {
        let thresholds = ffn.experts[entry.expert].cold.as_ref().and_then(|cold| cold.thresholds);
        let thresholds =
            pass.fixed.scales(thresholds).map(|all| &all[entry.first_bundle.unwrap_or(0)..]);
        Self {
            pass,
            entry,
            thresholds: thresholds.unwrap_or_default(),
            biases: pass.biases(ffn, entry),
            bundle,
        }
    }

    /// Passes on row `which` (gate, up or down) of the bundles in `mask`, and their indices.
    fn with_rows(&self, which: usize, mask: Mask, work: impl FnOnce(&[&'a [u8]], &[u8])) {
        let layout = self.entry.formats.bundle(self.pass.header.architecture.width());
        let bounds = [0, layout.up.start, layout.down.start, layout.bytes()];
        let (mut rows, mut indices, count) =
            ([&[][..]; MAX_ROWS], [0; MAX_ROWS], mask.count_ones() as usize);
        for (at, index) in members(mask).enumerate() {
            (rows[at], indices[at]) =
                (&(self.bundle)(index)[bounds[which]..bounds[which + 1]], index as u8);
        }
        if count > 0 {
            work(&rows[..count], &indices[..count]);
        }
    }

    fn dot(&self, which: usize, mask: Mask, inputs: &[&[Interleaved]], outputs: &mut [Values]) {
        self.with_rows(which, mask, |rows, indices| {
            let store =
                |row: usize, input: usize, dot| outputs[input][usize::from(indices[row])] = dot;
            self.pass.kernels.dot_rows(self.entry.formats.encodings()[which], rows, inputs, store);
        });
    }

    /// The outputs of the gates in `mask` for each input. All others count as closed.
    pub fn gates(&self, mask: Mask, inputs: &[&[Interleaved]], outputs: &mut [Values]) {
        outputs.as_flattened_mut().fill(0.0);
        self.dot(0, mask, inputs, outputs);
        let biases = self.biases;
        for gates in outputs.iter_mut().filter(|_| !biases.is_empty()) {
            members(mask).for_each(|bundle| gates[bundle] += biases[bundle]);
        }
        self.pass
            .header
            .architecture
            .activation
            .open(self.pass.kernels, outputs.as_flattened_mut());
        for gates in outputs {
            for (gate, &threshold) in gates.iter_mut().zip(self.thresholds) {
                *gate = if gate.abs() <= threshold { 0.0 } else { *gate };
            }
        }
    }

    /// Up and down. It returns the neurons that fired and, if there are any, sets `output`.
    pub fn finish(&self, mut gates: Values, input: &[Interleaved], output: &mut [f32]) -> Mask {
        let mut ups = [[0.0; MAX_ROWS]];
        if self.entry.formats.up.is_some() {
            self.dot(1, nonzero(&gates), &[input], &mut ups);
        }
        self.pass.header.architecture.activation.combine(&mut gates, &ups[0]);
        let fired = nonzero(&gates);
        self.pass.count_firings(|| fired.count_ones());
        self.with_rows(2, fired, |rows, indices| {
            let factors = &mut ups[0][..rows.len()];
            factors
                .iter_mut()
                .zip(indices)
                .for_each(|(factor, &i)| *factor = gates[usize::from(i)]);
            let sums = &mut output[..input.len() * SPAN];
            sums.fill(0.0);
            self.pass.kernels.add_rows(self.entry.formats.down.0, rows, factors, sums);
        });
        fired
    }
}
