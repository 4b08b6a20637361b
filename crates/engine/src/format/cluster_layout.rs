//! Where gate, up and down lie in a dense cluster and in a bundle.

use std::ops::Range;

use kernels::Encoding;
use serde::{Deserialize, Serialize};

use super::tensor::Format;

/// The formats of a cluster's matrices. Clusters and bundles store them in this order.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(from = "FormatsArray", into = "FormatsArray")]
pub struct ClusterFormats {
    /// The format of the gate rows.
    pub gate: Format,
    /// The format of the up rows, if the activation function has any.
    pub up: Option<Format>,
    /// The format of the down matrix.
    pub down: Format,
}

/// [`ClusterFormats`] as the header spells it: `[gate, up, down]`.
type FormatsArray = (Format, Option<Format>, Format);

impl From<FormatsArray> for ClusterFormats {
    fn from((gate, up, down): FormatsArray) -> Self {
        Self { gate, up, down }
    }
}

impl From<ClusterFormats> for FormatsArray {
    fn from(ClusterFormats { gate, up, down }: ClusterFormats) -> Self {
        (gate, up, down)
    }
}

impl ClusterFormats {
    /// The encodings of gate, up and down. An absent up has the gate's encoding, and no bytes.
    pub fn encodings(self) -> [Encoding; 3] {
        [self.gate, self.up.unwrap_or(self.gate), self.down].map(|format| format.0)
    }

    /// The bytes of gate, up and down, where `of_rows` sizes the first two.
    fn sizes(self, of_rows: impl Fn(Encoding) -> usize, down: usize) -> [usize; 3] {
        [of_rows(self.gate.0), self.up.map_or(0, |up| of_rows(up.0)), down]
    }

    /// The bytes of gate, up and down in a dense cluster of `neurons` rows of `width` weights.
    pub fn bytes(self, neurons: usize, width: usize) -> [usize; 3] {
        self.sizes(|encoding| encoding.bytes(neurons, width), self.down.0.bytes(width, neurons))
    }

    /// The layout of a bundle whose rows have `width` weights.
    pub fn bundle(self, width: usize) -> BundleLayout {
        let of_row = |encoding: Encoding| encoding.row_bytes(width);
        let [gate, up, down] = self.sizes(of_row, of_row(self.down.0));
        BundleLayout { gate: 0..gate, up: gate..gate + up, down: gate + up..gate + up + down }
    }
}

/// Where one neuron's three rows lie in its bundle, in bytes from the bundle's start.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BundleLayout {
    /// The gate row.
    pub gate: Range<usize>,
    /// The up row. Empty if the activation function has none.
    pub up: Range<usize>,
    /// The neuron's column of the down matrix, stored as a row.
    pub down: Range<usize>,
}

impl BundleLayout {
    /// The size of the whole bundle.
    pub fn bytes(&self) -> usize {
        self.down.end
    }
}
