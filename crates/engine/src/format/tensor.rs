//! How the header names stored data: extents, quantized matrices and projections.

use kernels::{Encoding, ScaleLayout, Table};
use platform::flash::Span;
use serde::{Deserialize, Serialize};

/// A checksummed run of bytes in the file.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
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

/// Version 1 of the file has only the first two variants, so they are written wherever they apply.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
enum FormatJson {
    Q4(Table),
    Q8,
    Blocks {
        bits: u8,
        scales: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        table: Option<Table>,
    },
}

impl From<Format> for FormatJson {
    fn from(Format(encoding): Format) -> Self {
        match encoding.table() {
            Some(table) if encoding.suits_rows() => Self::Q4(table),
            None if encoding == Encoding::Q8 => Self::Q8,
            table => {
                let scales = encoding.scales().name().into();
                Self::Blocks { bits: encoding.bits(), scales, table }
            }
        }
    }
}

impl TryFrom<FormatJson> for Format {
    type Error = &'static str;

    fn try_from(json: FormatJson) -> Result<Self, Self::Error> {
        let encoding = match json {
            FormatJson::Q4(table) if Encoding::q4(table).is_wide() => {
                return Err("a table is too wide");
            }
            FormatJson::Q4(table) => Some(Encoding::q4(table)),
            FormatJson::Q8 => Some(Encoding::Q8),
            FormatJson::Blocks { bits, scales, table } => {
                let layout = ScaleLayout::ALL.into_iter().find(|layout| layout.name() == scales);
                layout.and_then(|layout| Encoding::new(bits, layout, table))
            }
        };
        encoding.map(Self).ok_or("a matrix has a layout that this version has no kernels for")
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
pub struct Projection<Matrices = [Tensor; 1]> {
    /// f32 `[columns]`: multiplies the input before it is quantized. The stored columns were
    /// divided by the same scales.
    pub column_scales: Option<Extent>,
    /// The matrices, whose outputs are concatenated in this order.
    pub matrices: Matrices,
    /// f32, one for each row of every matrix: added to the outputs.
    #[serde(default)]
    pub biases: Option<Extent>,
}

/// Whether a field is at its default, and so is left out of the header.
pub(super) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Projection<Vec<Tensor>> {
    /// Moves the matrices into an array. The projection must have `N` of them.
    pub fn into_array<const N: usize>(self) -> Projection<[Tensor; N]> {
        let Self { column_scales, matrices, biases } = self;
        Projection { column_scales, matrices: std::array::from_fn(|index| matrices[index]), biases }
    }
}
