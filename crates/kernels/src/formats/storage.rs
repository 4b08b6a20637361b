//! The bytes of each [`ScaleLayout`]. Each array here has an entry for each row of a panel.

use bytemuck::Pod;
use half::f16;

use super::levels::NARROW_LIMIT;
use super::row_block::{Factor, RowBlock};
use super::scales::{BlockScales, ScaleLayout};
use super::vectors::Lanes;
use crate::blocks::LANES;

/// How one [`ScaleLayout`] is read and written.
pub(crate) trait ScaleStorage: Copy + 'static {
    const LAYOUT: ScaleLayout;
    /// What a superblock starts with. It is empty unless the layout is nested.
    type Units: Pod;
    /// What a block starts with.
    type Own: Pod;

    fn widen<L: Lanes>(isa: L, units: &Self::Units, own: &Self::Own) -> BlockScales<L::Vector>;
    /// One row's factors, with codes of zero.
    fn read(units: &Self::Units, own: &Self::Own, row: usize) -> RowBlock;
    fn write(units: &mut Self::Units, own: &mut Self::Own, row: usize, block: &RowBlock);
}

const EIGHTH: f32 = 1.0 / 8.0;
const PER_OFFSET: f32 = 1.0 / NARROW_LIMIT as f32;

/// `units * share * counts`, which is exact because `share` is a power of two.
#[inline(always)]
fn product<L: Lanes>(isa: L, units: &[f16; LANES], share: f32, counts: &[i8; LANES]) -> L::Vector {
    isa.mul(isa.mul(isa.load_f16(units), isa.splat(share)), isa.load_i8(counts))
}

#[inline(always)]
fn factors(scale: Factor, minimum: Factor) -> RowBlock {
    RowBlock { scale, minimum, ..RowBlock::default() }
}

#[derive(Clone, Copy)]
pub(crate) struct Flat;

impl ScaleStorage for Flat {
    const LAYOUT: ScaleLayout = ScaleLayout::Flat;
    type Units = ();
    type Own = [f16; LANES];

    #[inline(always)]
    fn widen<L: Lanes>(isa: L, (): &(), scales: &Self::Own) -> BlockScales<L::Vector> {
        BlockScales { scales: [isa.load_f16(scales); 2], minimums: [isa.splat(0.0); 2] }
    }

    fn read((): &(), scales: &Self::Own, row: usize) -> RowBlock {
        factors(Factor::whole(scales[row]), Factor::default())
    }

    #[inline(always)]
    fn write((): &mut (), scales: &mut Self::Own, row: usize, block: &RowBlock) {
        scales[row] = block.scale.unit;
    }
}

#[derive(Clone, Copy)]
pub(crate) struct FlatMinimum;

impl ScaleStorage for FlatMinimum {
    const LAYOUT: ScaleLayout = ScaleLayout::FlatMinimum;
    type Units = ();
    /// The scales, and then the minimums.
    type Own = [[f16; LANES]; 2];

    #[inline(always)]
    fn widen<L: Lanes>(isa: L, (): &(), own: &Self::Own) -> BlockScales<L::Vector> {
        let minimums = isa.mul(isa.load_f16(&own[1]), isa.splat(PER_OFFSET));
        BlockScales { scales: [isa.load_f16(&own[0]); 2], minimums: [minimums; 2] }
    }

    fn read((): &(), [scales, minimums]: &Self::Own, row: usize) -> RowBlock {
        factors(Factor::whole(scales[row]), Factor::whole(minimums[row]))
    }

    #[inline(always)]
    fn write((): &mut (), [scales, minimums]: &mut Self::Own, row: usize, block: &RowBlock) {
        (scales[row], minimums[row]) = (block.scale.unit, block.minimum.unit);
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Nested;

impl ScaleStorage for Nested {
    const LAYOUT: ScaleLayout = ScaleLayout::Nested;
    type Units = [f16; LANES];
    type Own = [i8; LANES];

    #[inline(always)]
    fn widen<L: Lanes>(isa: L, units: &Self::Units, own: &Self::Own) -> BlockScales<L::Vector> {
        let scales = product(isa, units, EIGHTH, own);
        BlockScales { scales: [scales; 2], minimums: [isa.splat(0.0); 2] }
    }

    fn read(units: &Self::Units, counts: &Self::Own, row: usize) -> RowBlock {
        factors(Factor { unit: units[row], eighths: [counts[row]; 2] }, Factor::default())
    }

    #[inline(always)]
    fn write(units: &mut Self::Units, counts: &mut Self::Own, row: usize, block: &RowBlock) {
        (units[row], counts[row]) = (block.scale.unit, block.scale.eighths[0]);
    }
}

#[derive(Clone, Copy)]
pub(crate) struct NestedMinimum;

impl ScaleStorage for NestedMinimum {
    const LAYOUT: ScaleLayout = ScaleLayout::NestedMinimum;
    /// The scales' units, and then the minimums'.
    type Units = [[f16; LANES]; 2];
    /// The scales' counts, and then the minimums'.
    type Own = [[i8; LANES]; 2];

    #[inline(always)]
    fn widen<L: Lanes>(isa: L, units: &Self::Units, own: &Self::Own) -> BlockScales<L::Vector> {
        BlockScales {
            scales: [product(isa, &units[0], EIGHTH, &own[0]); 2],
            minimums: [product(isa, &units[1], EIGHTH * PER_OFFSET, &own[1]); 2],
        }
    }

    fn read(units: &Self::Units, counts: &Self::Own, row: usize) -> RowBlock {
        let factor = |i: usize| Factor { unit: units[i][row], eighths: [counts[i][row]; 2] };
        factors(factor(0), factor(1))
    }

    #[inline(always)]
    fn write(units: &mut Self::Units, counts: &mut Self::Own, row: usize, block: &RowBlock) {
        (units[0][row], counts[0][row]) = (block.scale.unit, block.scale.eighths[0]);
        (units[1][row], counts[1][row]) = (block.minimum.unit, block.minimum.eighths[0]);
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Halves;

impl ScaleStorage for Halves {
    const LAYOUT: ScaleLayout = ScaleLayout::Halves;
    type Units = [f16; LANES];
    /// The counts of each half.
    type Own = [[i8; LANES]; 2];

    #[inline(always)]
    fn widen<L: Lanes>(isa: L, units: &Self::Units, own: &Self::Own) -> BlockScales<L::Vector> {
        let scales = [product(isa, units, EIGHTH, &own[0]), product(isa, units, EIGHTH, &own[1])];
        BlockScales { scales, minimums: [isa.splat(0.0); 2] }
    }

    fn read(units: &Self::Units, [front, back]: &Self::Own, row: usize) -> RowBlock {
        factors(Factor { unit: units[row], eighths: [front[row], back[row]] }, Factor::default())
    }

    #[inline(always)]
    fn write(units: &mut Self::Units, own: &mut Self::Own, row: usize, block: &RowBlock) {
        units[row] = block.scale.unit;
        [own[0][row], own[1][row]] = block.scale.eighths;
    }
}

#[derive(Clone, Copy)]
pub(crate) struct HalvesMinimum;

/// The four bits of each byte from bit `shift`.
#[inline(always)]
fn nibbles(bytes: [u8; LANES], shift: u32) -> [i8; LANES] {
    let mut nibbles = [0; LANES];
    for row in 0..LANES {
        nibbles[row] = (bytes[row] >> shift & 15).cast_signed();
    }
    nibbles
}

impl ScaleStorage for HalvesMinimum {
    const LAYOUT: ScaleLayout = ScaleLayout::HalvesMinimum;
    /// The scales' units, and then the minimums'.
    type Units = [[f16; LANES]; 2];
    /// For each half: the scale's count in the low four bits, and the minimum's in the high.
    type Own = [[u8; LANES]; 2];

    #[inline(always)]
    fn widen<L: Lanes>(isa: L, units: &Self::Units, own: &Self::Own) -> BlockScales<L::Vector> {
        BlockScales {
            scales: two!(|half| product(isa, &units[0], EIGHTH, &nibbles(own[half], 0))),
            minimums: two!(|half| {
                product(isa, &units[1], EIGHTH * PER_OFFSET, &nibbles(own[half], 4))
            }),
        }
    }

    fn read([scales, minimums]: &Self::Units, own: &Self::Own, row: usize) -> RowBlock {
        let counts = |shift: u32| own.map(|half| (half[row] >> shift & 15).cast_signed());
        factors(
            Factor { unit: scales[row], eighths: counts(0) },
            Factor { unit: minimums[row], eighths: counts(4) },
        )
    }

    #[inline(always)]
    fn write(units: &mut Self::Units, own: &mut Self::Own, row: usize, block: &RowBlock) {
        let RowBlock { scale, minimum, .. } = block;
        (units[0][row], units[1][row]) = (scale.unit, minimum.unit);
        for (half, counts) in own.iter_mut().enumerate() {
            counts[row] = (scale.eighths[half] & 15 | minimum.eighths[half] << 4).cast_unsigned();
        }
    }
}
