//! What a weight format tells the kernels, and the one type that implements it.

use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable};
use half::f16;

use super::levels::{Levels, WeightRange};
use super::packing;
use super::row_block::RowBlock;
use super::scales::{BlockScales, ScaleLayout};
use super::storage::{Flat, ScaleStorage};
use super::vectors::{ByteVector, Lanes};
use crate::blocks::{BLOCK, LANES, Plane, SUPERBLOCK};

/// A way of storing blocks of 16 rows by 32 columns. The value holds any table of levels.
///
/// Only code that is inlined into a kernel is built with its instruction set, so the methods that
/// kernels call are `#[inline(always)]`.
pub(crate) trait Format: Copy {
    /// What a superblock starts with. It is empty unless the scales are nested.
    type Units: Pod;
    type Block: Pod;
    /// The width of a code, by which AVX2 knows how many products fit 16 bits.
    #[cfg(target_arch = "x86_64")]
    const BITS: usize;
    const SCALES: ScaleLayout;
    const RANGE: WeightRange;

    fn scales<L: Lanes>(isa: L, units: &Self::Units, block: &Self::Block)
    -> BlockScales<L::Vector>;
    fn planes(block: &Self::Block) -> &[Plane];

    /// The levels of the four columns from `4 * quad`, each plus `bias`, wrapping.
    ///
    /// `load(n)` gives plane `n`, for as many rows as a register holds. The bias is for x86, which
    /// multiplies unsigned bytes by signed ones.
    fn unpack<V: ByteVector>(self, load: impl Fn(usize) -> V, quad: usize, bias: u8) -> V;

    /// The levels of one row, in plain code. It is the reference that `unpack` is tested against.
    fn levels(self, block: &Self::Block, row: usize) -> [i8; BLOCK];
    fn read(units: &Self::Units, block: &Self::Block, row: usize) -> RowBlock;
    fn write(units: &mut Self::Units, block: &mut Self::Block, row: usize, contents: &RowBlock);

    /// The blocks that share one [`Self::Units`], in a panel of so many `blocks`.
    #[inline(always)]
    fn superblock_length(blocks: usize) -> usize {
        if Self::SCALES.is_nested() { SUPERBLOCK / BLOCK } else { blocks }
    }

    /// The superblocks of a panel of so many `blocks`. The last may be short.
    #[inline(always)]
    fn superblocks(panel: &[u8], blocks: usize) -> Superblocks<'_, Self> {
        Superblocks { rest: panel, first: 0, blocks, format: PhantomData }
    }
}

/// A format that single rows can have. A row's 16 lanes are different columns, which rules out
/// sharing units, and the axpy has no place for a minimum.
pub(crate) trait RowFormat: Format<Units = ()> {
    fn row_scales(block: &Self::Block) -> &[f16; LANES];
}

/// Some blocks of a panel, and the units that they share.
pub(crate) struct Superblock<'a, F: Format> {
    /// The index in the panel of `blocks[0]`.
    pub first: usize,
    pub units: &'a F::Units,
    pub blocks: &'a [F::Block],
}

pub(crate) struct Superblocks<'a, F> {
    rest: &'a [u8],
    first: usize,
    blocks: usize,
    format: PhantomData<F>,
}

impl<'a, F: Format> Iterator for Superblocks<'a, F> {
    type Item = Superblock<'a, F>;

    #[inline(always)]
    fn next(&mut self) -> Option<Self::Item> {
        let first = self.first;
        if first >= self.blocks {
            return None;
        }
        let count = F::superblock_length(self.blocks).min(self.blocks - first);
        let (units, rest) = self.rest.split_at(size_of::<F::Units>());
        let (blocks, rest) = rest.split_at(count * size_of::<F::Block>());
        (self.rest, self.first) = (rest, first + count);
        let (units, blocks) = (bytemuck::from_bytes(units), bytemuck::cast_slice(blocks));
        Some(Superblock { first, units, blocks })
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Block<Scales, const BITS: usize> {
    scales: Scales,
    planes: [Plane; BITS],
}

// SAFETY: both fields are `Zeroable`.
unsafe impl<Scales: Pod, const BITS: usize> Zeroable for Block<Scales, BITS> {}
// SAFETY: both fields are `Pod`. The planes have an alignment of 1 and a size that is a multiple of
// 64, so there is no padding before or after them for the scales of `storage.rs`.
unsafe impl<Scales: Pod, const BITS: usize> Pod for Block<Scales, BITS> {}

/// Codes of `BITS` bits, with scales stored as `S`, that stand for the levels `L`.
#[derive(Clone, Copy)]
pub(crate) struct Packed<const BITS: usize, S, L>(pub S, pub L);

/// One byte, as a register of the scalar reference.
#[derive(Clone, Copy)]
struct Byte(u8);

impl ByteVector for Byte {
    fn bits(self, shift: u8, mask: u8) -> Self {
        Self(self.0 >> shift & mask)
    }

    fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    fn look_up(self, table: [i8; 16], bias: u8) -> Self {
        Self(table[usize::from(self.0 & 15)].cast_unsigned()).plus(bias)
    }

    fn plus(self, bias: u8) -> Self {
        Self(self.0.wrapping_add(bias))
    }
}

impl<const BITS: usize, S: ScaleStorage, L: Levels> Format for Packed<BITS, S, L> {
    type Units = S::Units;
    type Block = Block<S::Own, BITS>;
    #[cfg(target_arch = "x86_64")]
    const BITS: usize = BITS;
    const SCALES: ScaleLayout = S::LAYOUT;
    const RANGE: WeightRange = L::RANGE;

    #[inline(always)]
    fn scales<I: Lanes>(isa: I, units: &S::Units, block: &Self::Block) -> BlockScales<I::Vector> {
        S::widen(isa, units, &block.scales)
    }

    #[inline(always)]
    fn planes(block: &Self::Block) -> &[Plane] {
        &block.planes
    }

    #[inline(always)]
    fn unpack<V: ByteVector>(self, load: impl Fn(usize) -> V, quad: usize, bias: u8) -> V {
        self.1.of::<BITS, V>(packing::unpack::<BITS, V>(load, quad), bias)
    }

    #[inline(never)]
    fn levels(self, block: &Self::Block, row: usize) -> [i8; BLOCK] {
        let level = |code| self.1.of::<BITS, _>(Byte(code), 0).0.cast_signed();
        packing::read_row(&block.planes, row).map(level)
    }

    fn read(units: &S::Units, block: &Self::Block, row: usize) -> RowBlock {
        let codes = packing::read_row(&block.planes, row);
        RowBlock { codes, ..S::read(units, &block.scales, row) }
    }

    #[inline(always)]
    fn write(units: &mut S::Units, block: &mut Self::Block, row: usize, contents: &RowBlock) {
        S::write(units, &mut block.scales, row, contents);
        packing::write_row(&mut block.planes, row, &contents.codes);
    }
}

impl<const BITS: usize, L: Levels> RowFormat for Packed<BITS, Flat, L> {
    #[inline(always)]
    fn row_scales(block: &Self::Block) -> &[f16; LANES] {
        &block.scales
    }
}
