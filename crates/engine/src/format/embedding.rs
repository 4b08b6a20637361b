//! An embedding table that is read a few rows at a time.

use kernels::{LANES, padded};
use serde::{Deserialize, Serialize};

use super::architecture::Architecture;
use super::sections::{Home, SectionTable};
use super::tensor::{Extent, Tensor};

/// An embedding table that can stay on flash, because each panel has its own checksum.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Embedding {
    /// A row for each token.
    pub table: Tensor,
    /// u32: the CRC-32 of each panel of [`LANES`] rows.
    pub panel_crcs: Extent,
}

impl Embedding {
    /// Lists a table whose rows have `width` weights.
    pub(super) fn list(&self, architecture: &Architecture, width: usize, table: &mut SectionTable) {
        let Self { table: Tensor { format, data }, panel_crcs } = *self;
        let tokens = padded(architecture.vocabulary);
        table.add("an embedding table", data, format.0.bytes(tokens, width), Home::Flash);
        let bytes = tokens / LANES * size_of::<u32>();
        table.add("a list of checksums", panel_crcs, bytes, Home::Fixed);
    }
}
