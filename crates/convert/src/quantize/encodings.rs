//! The encodings that the converter rounds weights to.

use kernels::{Encoding, ScaleLayout, Table};

/// The two nested tables were fitted to bell-shaped weights, under the search of `codebook.rs`.
/// They are lopsided on purpose: a negative scale mirrors a table, which gives each block a second
/// set of levels to try.
const NESTED_3: Table = [-32, -19, -11, -5, 1, 8, 16, 27, 0, 0, 0, 0, 0, 0, 0, 0];
const NESTED_4: Table = [-32, -24, -18, -14, -10, -7, -4, -1, 2, 5, 8, 11, 14, 18, 23, 29];

/// A bundle's down row is added to the residual stream, whose padding must stay 0. So this table
/// has a level of 0, although that costs it 5% in squared error.
const FLAT_4: Table = [-32, -26, -21, -16, -12, -9, -6, -3, 0, 3, 6, 10, 14, 18, 23, 29];

/// Codes of 3 to 6 `bits`, with 0.3125 bits of scales for each weight.
pub(crate) fn nested(bits: u8) -> Encoding {
    let table = match bits {
        3 => Some(NESTED_3),
        4 => Some(NESTED_4),
        _ => None,
    };
    Encoding::new(bits, ScaleLayout::Nested, table).expect("3 to 6 bits have kernels")
}

/// 4.5 bits a weight, in a layout that single rows can have, and so bundles.
pub(crate) fn flat_4() -> Encoding {
    Encoding::q4(FLAT_4)
}

/// The encoding of both matrices of every predictor.
pub(crate) fn predictor_encoding() -> Encoding {
    flat_4()
}

/// The levels of GGUF's Q4_0.
pub(crate) fn even_table() -> Table {
    std::array::from_fn(|code| code as i8 - 8)
}

/// Every encoding of under 8 bits that weights can be rounded to.
pub(super) fn all() -> impl Iterator<Item = Encoding> {
    (3..=6).map(nested).chain([flat_4(), Encoding::q4(even_table())])
}
