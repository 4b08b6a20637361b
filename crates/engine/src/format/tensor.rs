//! How the header names stored data: extents, quantized matrices and projections.

use kernels::{Encoding, Table};
use platform::flash::Span;
use serde::{Deserialize, Serialize};

/// A checksummed run of bytes in the file.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Extent {
    /// The first byte, counted from the start of the file.
    pub offset: u64,
    /// The length.
    pub bytes: usize,
    /// The CRC-32 of the bytes.
    pub crc: u32,
}

impl Extent {
    pub(crate) fn span(self) -> Span {
        Span { offset: self.offset, bytes: self.bytes }
    }

    pub(crate) fn buffer_bytes(self, alignment: usize) -> usize {
        self.span().buffer_bytes(alignment)
    }
}

/// An [`Encoding`] as the header spells it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(try_from = "FormatJson", into = "FormatJson")]
pub struct Format(pub Encoding);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum FormatJson {
    Q4([i8; 16]),
    Q8,
}

impl From<Format> for FormatJson {
    fn from(format: Format) -> Self {
        match format.0 {
            Encoding::Q4(table) => Self::Q4(table.values()),
            Encoding::Q8 => Self::Q8,
        }
    }
}

impl TryFrom<FormatJson> for Format {
    type Error = &'static str;

    fn try_from(json: FormatJson) -> Result<Self, Self::Error> {
        Ok(Self(match json {
            FormatJson::Q4(values) => {
                Encoding::Q4(Table::new(values).ok_or("a table is too wide")?)
            }
            FormatJson::Q8 => Encoding::Q8,
        }))
    }
}

/// A quantized matrix. The table of the block that it belongs to gives its shape.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tensor {
    /// How the weights are quantized.
    pub format: Format,
    /// Where the matrix's panels lie.
    pub data: Extent,
}

/// Matrices that take the same input, which is quantized once for all of them.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[serde(bound = "[Tensor; N]: Serialize + serde::de::DeserializeOwned")]
pub struct Projection<const N: usize> {
    /// f32 `[columns]`: multiplies the input before it is quantized. The stored columns were
    /// divided by the same scales.
    pub column_scales: Option<Extent>,
    /// The matrices, whose outputs are concatenated in this order.
    pub matrices: [Tensor; N],
    /// f32, one for each row of every matrix: added to the outputs.
    #[serde(default)]
    pub biases: Option<Extent>,
}
