//! The layouts of scales and minimums, and the arithmetic that applies them to a block's sums.

use super::vectors::FloatVector;

/// What turns a row's levels into weights. The sizes are in bits for each weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScaleLayout {
    /// 0.5 bits: an f16 scale for each block.
    Flat,
    /// 1 bit: an f16 scale and an f16 minimum for each block.
    FlatMinimum,
    /// 0.3125 bits: an f16 unit for each superblock, and an int8 count of eighths for each block.
    Nested,
    /// 0.625 bits: a scale and a minimum, both nested.
    NestedMinimum,
    /// 0.5625 bits: nested, with a count for each half of a block.
    Halves,
    /// 0.625 bits: a scale and a minimum for each half of a block, as counts from 0 to 15.
    HalvesMinimum,
}

impl ScaleLayout {
    /// Every layout.
    pub const ALL: [Self; 6] = [
        Self::Flat,
        Self::FlatMinimum,
        Self::Nested,
        Self::NestedMinimum,
        Self::Halves,
        Self::HalvesMinimum,
    ];

    /// The name that files and reports use.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Flat => "flat",
            Self::FlatMinimum => "flat-minimum",
            Self::Nested => "nested",
            Self::NestedMinimum => "nested-minimum",
            Self::Halves => "halves",
            Self::HalvesMinimum => "halves-minimum",
        }
    }

    /// Whether weights have a minimum subtracted. Their codes are then unsigned.
    pub const fn has_minimum(self) -> bool {
        matches!(self, Self::FlatMinimum | Self::NestedMinimum | Self::HalvesMinimum)
    }

    /// Whether the halves of a block have factors of their own.
    pub const fn has_halves(self) -> bool {
        matches!(self, Self::Halves | Self::HalvesMinimum)
    }

    /// Whether the blocks of a superblock share their units.
    pub const fn is_nested(self) -> bool {
        !matches!(self, Self::Flat | Self::FlatMinimum)
    }
}

/// The factors of some rows of a block, by half. Where the halves share them, both are alike.
#[derive(Clone, Copy)]
pub(crate) struct BlockScales<V> {
    pub scales: [V; 2],
    /// The minimums over `NARROW_LIMIT`, so that they multiply an input's offsets as they are.
    pub minimums: [V; 2],
}

/// The exact sums of a block times an input, as floats, by half. Where the halves share their
/// factors, the first entry is for the whole block and the second is not read.
pub(crate) struct BlockProducts<V> {
    /// The dot products of the levels with the input's codes.
    pub dots: [V; 2],
    /// `-NARROW_LIMIT` times the sums of the input's codes.
    pub offsets: [V; 2],
    pub input_scale: V,
}

impl<V: Copy> BlockScales<V> {
    /// The scales of the rows that `part` picks, such as those that fit one register.
    #[inline(always)]
    pub fn select<Part>(&self, part: impl Fn(V) -> Part) -> BlockScales<Part> {
        let Self { scales, minimums } = *self;
        BlockScales {
            scales: [part(scales[0]), part(scales[1])],
            minimums: [part(minimums[0]), part(minimums[1])],
        }
    }
}

impl<V: FloatVector> BlockScales<V> {
    /// `sum` plus a block's products. Every instruction set rounds through this one function.
    #[inline(always)]
    pub fn add(&self, layout: ScaleLayout, products: BlockProducts<V>, sum: V) -> V {
        let BlockProducts { dots, offsets, input_scale } = products;
        if !layout.has_halves() && !layout.has_minimum() {
            return dots[0].times_plus(self.scales[0].times(input_scale), sum);
        }
        let mut total = dots[0].times(self.scales[0]);
        if layout.has_halves() {
            total = dots[1].times_plus(self.scales[1], total);
        }
        if layout.has_minimum() {
            total = offsets[0].times_plus(self.minimums[0], total);
        }
        if layout.has_minimum() && layout.has_halves() {
            total = offsets[1].times_plus(self.minimums[1], total);
        }
        total.times_plus(input_scale, sum)
    }
}
