//! The choice of a format at run time, and the list of the formats that have kernels.

use std::fmt;

use super::levels::{NARROW_LIMIT, Table};
use super::row_block::RowBlock;
use super::scales::ScaleLayout;
use crate::blocks::{BLOCK, LANES, SUPERBLOCK};

/// How a matrix stores its weights. A value exists only for a format that has kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Encoding {
    bits: u8,
    scales: ScaleLayout,
    table: Option<Table>,
    /// Whether `table` has an entry beyond [`NARROW_LIMIT`].
    is_wide: bool,
}

/// Evaluates `$body` with `$format` bound to the encoding's `Format`, or `$otherwise` if it has none.
macro_rules! with_format {
    ($encoding:expr, $format:ident => $body:expr) => {
        with_format!($encoding, $format => $body, _ => unreachable!("`Encoding::new` has checked"))
    };
    ($encoding:expr, $format:ident => $body:expr, _ => $otherwise:expr) => {
        // The comments name what each format holds without loss.
        with_format!(@among $encoding, $format, $body, $otherwise,
            [2 HalvesMinimum Unsigned]  // Q2_K
            [3 Nested NarrowTable]      // IQ1_S
            [3 Nested WideTable]        // IQ2_XXS
            [3 Halves NarrowTable]      // Q3_K
            [3 Halves WideTable]        // IQ2_XS, IQ2_S
            [4 Flat NarrowTable]        // Q4_0, MXFP4
            [4 Flat WideTable]          // IQ4_NL
            [4 FlatMinimum Unsigned]    // Q4_1
            [4 Nested NarrowTable]      // IQ3_XXS, IQ3_S
            [4 Nested WideTable]        // IQ4_XS
            [4 NestedMinimum Unsigned]  // Q4_K
            [5 Flat Centered]           // Q5_0
            [5 FlatMinimum Unsigned]    // Q5_1
            [5 Nested Centered]
            [5 NestedMinimum Unsigned]  // Q5_K
            [6 Nested Centered]
            [6 Halves Centered]         // Q6_K
            [8 Flat Int8]               // Q8_0
        )
    };
    (@among $encoding:expr, $format:ident, $body:expr, $otherwise:expr,
     $([$bits:literal $scales:ident $levels:ident])+) => {{
        use $crate::formats::{Packed, ScaleLayout, storage};
        let encoding: $crate::formats::Encoding = $encoding;
        match (encoding.bits(), encoding.scales(), encoding.table(), encoding.is_wide()) {
            $(($bits, ScaleLayout::$scales, with_format!(@table $levels table), with_format!(@is_wide $levels)) => {
                let levels = with_format!(@levels $levels table);
                let $format = Packed::<$bits, _, _>(storage::$scales, levels);
                $body
            })+
            _ => $otherwise,
        }
    }};
    (@table NarrowTable $table:ident) => { Some($table) };
    (@table WideTable $table:ident) => { Some($table) };
    (@table $levels:ident $table:ident) => { None };
    (@is_wide WideTable) => { true };
    (@is_wide $levels:ident) => { false };
    (@levels NarrowTable $table:ident) => { $crate::formats::NarrowTable($table) };
    (@levels WideTable $table:ident) => { $crate::formats::WideTable($table) };
    (@levels $levels:ident $table:ident) => { $crate::formats::$levels };
}

/// [`with_format`], among the formats that single rows can have.
macro_rules! with_row_format {
    ($encoding:expr, $format:ident => $body:expr, _ => $otherwise:expr) => {
        $crate::formats::with_format!(@among $encoding, $format, $body, $otherwise,
            [4 Flat NarrowTable] [8 Flat Int8])
    };
}
pub(crate) use {with_format, with_row_format};

impl Encoding {
    /// 8.5 bits a weight: an int8, times its block's scale.
    pub const Q8: Self = Self { bits: 8, scales: ScaleLayout::Flat, table: None, is_wide: false };

    /// `None` if no kernel has this combination. Codes of 3 or 4 bits need a `table`, unless they
    /// have a minimum. The entries that a 3-bit code cannot reach must be 0.
    pub fn new(bits: u8, scales: ScaleLayout, table: Option<Table>) -> Option<Self> {
        let entries = table.as_ref().map_or(&[][..], |table| table);
        let is_wide =
            entries.iter().any(|entry| entry.unsigned_abs() > NARROW_LIMIT.unsigned_abs());
        let encoding = Self { bits, scales, table, is_wide };
        let is_valid = with_format!(encoding, _format => true, _ => false)
            && entries.iter().skip(1 << bits).all(|&entry| entry == 0);
        is_valid.then_some(encoding)
    }

    /// 4.5 bits a weight: a code into `table`, times its block's scale.
    pub fn q4(table: Table) -> Self {
        Self::new(4, ScaleLayout::Flat, Some(table)).expect("any table of 16 entries has kernels")
    }

    /// One encoding of each format that has kernels. A table among them spans its whole range.
    pub fn examples() -> impl Iterator<Item = Self> {
        let spanning = |bits: u8, reach: i32| -> Table {
            let last = (1 << bits.min(4)) - 1;
            let level = |code| if code > last { 0 } else { reach * (2 * code - last) / last };
            std::array::from_fn(|code| level(code as i32) as i8)
        };
        (2..=8).flat_map(move |bits| {
            let tables =
                [None, Some(spanning(bits, NARROW_LIMIT.into())), Some(spanning(bits, 127))];
            let with_tables = move |scales| tables.map(|table| Self::new(bits, scales, table));
            ScaleLayout::ALL.into_iter().flat_map(with_tables).flatten()
        })
    }

    /// The width of a code.
    #[inline]
    pub fn bits(self) -> u8 {
        self.bits
    }

    /// How the scales, and any minimums, are stored.
    #[inline]
    pub fn scales(self) -> ScaleLayout {
        self.scales
    }

    /// The levels of the codes, if they come from a table.
    #[inline]
    pub fn table(self) -> Option<Table> {
        self.table
    }

    /// Whether the table reaches beyond [`NARROW_LIMIT`], which halves the speed of some kernels.
    #[inline]
    pub fn is_wide(self) -> bool {
        self.is_wide
    }

    /// Whether single rows, and so bundles, can have this encoding.
    pub fn suits_rows(self) -> bool {
        with_row_format!(self, _format => true, _ => false)
    }

    /// The integer that `code` stands for.
    #[inline]
    pub fn level(self, code: u8) -> i8 {
        match self.table {
            Some(table) => table[usize::from(code & 15)],
            None if self.scales.has_minimum() || self.bits == 8 => code.cast_signed(),
            None => code.wrapping_sub(1 << (self.bits - 1)).cast_signed(),
        }
    }

    /// The weights that `block` stands for.
    #[inline]
    pub fn values(self, block: &RowBlock) -> [f32; BLOCK] {
        let (scales, minimums) = (block.scale.values(), block.minimum.values());
        std::array::from_fn(|column| {
            let half = column / (BLOCK / 2);
            f32::from(self.level(block.codes[column])) * scales[half] - minimums[half]
        })
    }

    /// The bytes that each superblock of a panel starts with.
    #[inline]
    pub fn unit_bytes(self) -> usize {
        let factors = 1 + usize::from(self.scales.has_minimum());
        if self.scales.is_nested() { 2 * LANES * factors } else { 0 }
    }

    /// The bytes of one block of a panel: its own scales, and then one plane for each bit.
    #[inline]
    pub fn block_bytes(self) -> usize {
        let scale_bytes_per_row = match self.scales {
            ScaleLayout::Nested => 1,
            ScaleLayout::FlatMinimum => 4,
            ScaleLayout::Flat
            | ScaleLayout::NestedMinimum
            | ScaleLayout::Halves
            | ScaleLayout::HalvesMinimum => 2,
        };
        LANES * (scale_bytes_per_row + usize::from(self.bits) * BLOCK / 8)
    }

    /// The size of a matrix whose dimensions are already padded.
    #[inline]
    pub fn bytes(self, rows: usize, columns: usize) -> usize {
        let units = columns.div_ceil(SUPERBLOCK) * self.unit_bytes();
        rows / LANES * (units + columns / BLOCK * self.block_bytes())
    }
}

/// A short name, such as `4-nested-minimum`, that leaves out the table's entries.
impl fmt::Display for Encoding {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let width = if self.is_wide { "-wide" } else { "" };
        write!(formatter, "{}-{}{width}", self.bits, self.scales.name())
    }
}
