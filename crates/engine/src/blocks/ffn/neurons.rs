//! Computing a cluster of bundles where it lies: gates first, and the rest only where they opened.

use std::ops::Range;

use kernels::{Encoding, Interleaved, MAX_ROWS, SPAN};

use super::weights::Ffn;
use crate::format::BundleLayout;
use crate::ops::Pass;
use crate::pipeline::{ClusterInfo, Mask, members};

/// One value for each bundle of a cluster.
pub(super) type PerBundle = [f32; MAX_ROWS];

/// The bundles whose value is not zero.
pub(super) fn nonzero(values: &PerBundle) -> Mask {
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
pub(super) fn all_of(info: &ClusterInfo) -> Mask {
    Mask::MAX >> (MAX_ROWS - info.cluster.neurons)
}

pub(super) struct Neurons<'a, F> {
    ffn: &'a Ffn,
    pass: Pass<'a>,
    info: ClusterInfo,
    layout: BundleLayout,
    bundle: F,
}

impl<'a, 'b, F: Fn(usize) -> &'b [u8]> Neurons<'a, F> {
    /// `bundle(i)` starts with the cluster's `i`-th bundle. Only those in a mask are asked for.
    pub fn new(ffn: &'a Ffn, pass: Pass<'a>, info: ClusterInfo, bundle: F) -> Self {
        Self { ffn, pass, info, layout: info.formats.bundle(pass.shape.width()), bundle }
    }

    /// The outputs of the gates in `mask` for each input. All other gates count as closed.
    pub fn gates(&self, mask: Mask, inputs: &[&[Interleaved]], outputs: &mut [PerBundle]) {
        outputs.as_flattened_mut().fill(0.0);
        self.dot(self.info.formats.gate.0, &self.layout.gate, mask, inputs, outputs);
        let biases = self.ffn.biases(&self.info).gates;
        for gates in outputs.iter_mut().filter(|_| !biases.is_empty()) {
            members(mask).for_each(|bundle| gates[bundle] += biases[bundle]);
        }
        self.pass.shape.activation.open(self.pass.kernels, outputs.as_flattened_mut());
        let thresholds = &self.ffn.experts[self.info.expert].thresholds;
        let thresholds = thresholds.get(self.info.first_bundle.unwrap_or(0)..).unwrap_or_default();
        for gates in outputs {
            for (gate, &threshold) in gates.iter_mut().zip(thresholds) {
                *gate = if gate.abs() <= threshold { 0.0 } else { *gate };
            }
        }
    }

    /// Computes up and down. Returns the neurons that fired and, if there are any, sets `output`.
    pub fn finish(&self, mut gates: PerBundle, input: &[Interleaved], output: &mut [f32]) -> Mask {
        let mut ups = [[0.0; MAX_ROWS]];
        if let Some(up) = self.info.formats.up {
            self.dot(up.0, &self.layout.up, nonzero(&gates), &[input], &mut ups);
        }
        self.pass.shape.activation.combine(&mut gates, &ups[0]);
        let fired = nonzero(&gates);
        self.ffn.count_firings(|| fired.count_ones());
        self.with_rows(&self.layout.down, fired, |rows, bundles| {
            let factors = &mut ups[0][..rows.len()];
            for (factor, &bundle) in factors.iter_mut().zip(bundles) {
                *factor = gates[usize::from(bundle)];
            }
            let sums = &mut output[..input.len() * SPAN];
            sums.fill(0.0);
            self.pass.kernels.add_rows(self.info.formats.down.0, rows, factors, sums);
        });
        fired
    }

    /// The dot product of each input with the row at `part` of each bundle in `mask`.
    fn dot(
        &self,
        encoding: Encoding,
        part: &Range<usize>,
        mask: Mask,
        inputs: &[&[Interleaved]],
        outputs: &mut [PerBundle],
    ) {
        self.with_rows(part, mask, |rows, bundles| {
            self.pass.kernels.dot_rows(encoding, rows, inputs, |row, input, product| {
                outputs[input][usize::from(bundles[row])] = product;
            });
        });
    }

    /// Passes on the row at `part` of each bundle in `mask`, and those bundles' indices.
    fn with_rows(&self, part: &Range<usize>, mask: Mask, work: impl FnOnce(&[&'b [u8]], &[u8])) {
        let (mut rows, mut bundles) = ([&[][..]; MAX_ROWS], [0; MAX_ROWS]);
        for (index, bundle) in members(mask).enumerate() {
            (rows[index], bundles[index]) = (&(self.bundle)(bundle)[part.clone()], bundle as u8);
        }
        let count = mask.count_ones() as usize;
        if count > 0 {
            work(&rows[..count], &bundles[..count]);
        }
    }
}
