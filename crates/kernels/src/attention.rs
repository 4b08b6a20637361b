//! Grouped-query attention with a running softmax over an f16 cache.
//!
//! The cache is tiled at fixed positions, and a query's arithmetic never depends on the queries
//! beside it, so prefill and decode give the same bits.

use half::f16;

use crate::blocks::LANES;
use crate::isa::Isa;
#[cfg(target_arch = "aarch64")]
use crate::isa::to_f16;
use crate::vector::{exp, reduce, sum};

/// Positions in one tile of the cache.
pub const TILE_POSITIONS: usize = 64;
/// The most queries that one sweep of the cache serves.
pub const MAX_QUERIES: usize = 32;

/// The layout of one head's keys and values for [`TILE_POSITIONS`] positions.
///
/// Keys come first, one row per dimension; then values, one row per position. Both products
/// then broadcast one float against a row, and neither needs a horizontal sum.
#[derive(Clone, Copy, Debug)]
pub struct KvTile {
    /// The width of a head.
    pub head_dim: usize,
}

impl KvTile {
    /// `head_dim` rounded up to whole vectors.
    #[inline]
    pub fn value_width(self) -> usize {
        self.head_dim.next_multiple_of(LANES)
    }

    /// The number of f16 values in a tile.
    #[inline]
    pub fn halves(self) -> usize {
        (self.head_dim + self.value_width()) * TILE_POSITIONS
    }

    /// Stores the key and value of the tile's `slot`-th position, saturating at f16's range.
    /// Returns whether they were within that range.
    pub fn store(self, tile: &mut [f16], slot: usize, key: &[f32], value: &[f32]) -> bool {
        assert!(slot < TILE_POSITIONS && key.len() == self.head_dim && value.len() == key.len());
        let (keys, values) = tile.split_at_mut(self.head_dim * TILE_POSITIONS);
        for (key, rows) in key.chunks(LANES).zip(keys.chunks_mut(LANES * TILE_POSITIONS)) {
            for (row, half) in rows.chunks_exact_mut(TILE_POSITIONS).zip(to_halves(key)) {
                row[slot] = half;
            }
        }
        let row = values[slot * self.value_width()..].as_chunks_mut().0;
        for (value, halves) in value.chunks(LANES).zip(row) {
            *halves = to_halves(value);
        }
        fits_halves(key) & fits_halves(value)
    }
}

/// How a tile of the cache is multiplied: by queries to give scores, and by those to give outputs.
pub(crate) trait TileLayout: Copy {
    /// The floats in a query.
    fn query_width(self) -> usize;
    /// The floats in an output.
    fn output_width(self) -> usize;
    /// A tile's values, with one row for each position, and the distance between two rows.
    fn values(self, tile: &[f16]) -> (&[f16], usize);
    /// Scores at least the tile's first `positions` for `R` queries. `scores` start as zeros.
    fn score<I: Isa, const R: usize>(
        self,
        isa: I,
        tile: TileAhead,
        positions: usize,
        queries: &[f32],
        scores: &mut [[f32; TILE_POSITIONS]; R],
    );
}

/// A tile, and the distance in bytes to the next, which no hardware prefetcher could guess.
#[derive(Clone, Copy)]
pub(crate) struct TileAhead<'a> {
    pub halves: &'a [f16],
    pub ahead: isize,
}

impl TileLayout for KvTile {
    #[inline(always)]
    fn query_width(self) -> usize {
        self.value_width()
    }

    #[inline(always)]
    fn output_width(self) -> usize {
        self.value_width()
    }

    #[inline(always)]
    fn values(self, tile: &[f16]) -> (&[f16], usize) {
        (&tile[self.head_dim * TILE_POSITIONS..], self.value_width())
    }

    #[inline(always)]
    fn score<I: Isa, const R: usize>(
        self,
        isa: I,
        TileAhead { halves, ahead }: TileAhead,
        _: usize,
        queries: &[f32],
        scores: &mut [[f32; TILE_POSITIONS]; R],
    ) {
        Product {
            factors: queries,
            factor_stride: self.value_width(),
            rows: &halves[..self.head_dim * TILE_POSITIONS],
            row_stride: TILE_POSITIONS,
            width: TILE_POSITIONS,
            ahead,
            outputs: scores.as_flattened_mut(),
        }
        .run::<I, R>(isa);
    }
}

/// Up to [`MAX_QUERIES`] scaled queries that share one KV head.
#[derive(Clone, Copy)]
pub struct Queries<'a> {
    /// One padded row for each query.
    pub rows: &'a [f32],
    /// Query `i` sees the last `window` of positions `0..visible[i]`. The counts must be positive,
    /// and must not decrease.
    pub visible: &'a [usize],
    /// The most positions that a query sees.
    pub window: usize,
    /// For each query, a score that joins its softmax and has no value. Empty if there are none.
    pub sinks: &'a [f32],
}

impl<'a> Queries<'a> {
    /// Queries with no window and no sinks.
    pub fn plain(rows: &'a [f32], visible: &'a [usize]) -> Self {
        Self { rows, visible, window: usize::MAX, sinks: &[] }
    }
}

/// Whether every value is within f16's range.
pub(crate) fn fits_halves(values: &[f32]) -> bool {
    values.iter().fold(true, |all, x| all & (x.abs() <= f16::MAX.to_f32_const()))
}

/// Up to a vector of `values`, saturating at f16's range, and padded with zeros.
pub(crate) fn to_halves(values: &[f32]) -> [f16; LANES] {
    let mut clamped = [0.0; LANES];
    for (clamped, value) in clamped.iter_mut().zip(values) {
        *clamped = value.clamp(f16::MIN.to_f32_const(), f16::MAX.to_f32_const());
    }
    to_f16(clamped)
}

#[cfg(not(target_arch = "aarch64"))]
fn to_f16(values: [f32; LANES]) -> [f16; LANES] {
    let mut halves = [f16::ZERO; LANES];
    half::slice::HalfFloatSliceExt::convert_from_f32_slice(&mut halves[..], &values);
    halves
}

/// `outputs[r] += sum over k of factors[r][k] * rows[k]`, for the rows `r` of a group of queries.
struct Product<'a> {
    factors: &'a [f32],
    factor_stride: usize,
    rows: &'a [f16],
    row_stride: usize,
    /// The length of each of `outputs`, and of the part of each of `rows` that is used.
    width: usize,
    /// How far beyond each row to prefetch.
    ahead: isize,
    outputs: &'a mut [f32],
}

impl Product<'_> {
    /// Covers `R` queries, as many vectors at a time as the registers hold.
    #[inline(always)]
    fn run<I: Isa, const R: usize>(mut self, isa: I) {
        let (mut first, vectors) = (0, self.width / LANES);
        while R * 4 <= I::ACCUMULATORS && first + 4 <= vectors {
            self.block::<I, R, 4>(isa, first);
            first += 4;
        }
        while R * 2 <= I::ACCUMULATORS && first + 2 <= vectors {
            self.block::<I, R, 2>(isa, first);
            first += 2;
        }
        for first in first..vectors {
            self.block::<I, R, 1>(isa, first);
        }
    }

    #[inline(always)]
    fn block<I: Isa, const R: usize, const C: usize>(&mut self, isa: I, first: usize) {
        let vectors = self.width / LANES;
        let rows = self.rows.as_chunks().0.chunks_exact(self.row_stride / LANES);
        let depth = rows.len();
        let outputs = self.outputs.as_chunks_mut().0;
        let mut factors = [self.factors; R];
        let mut sums = [[isa.splat(0.0); C]; R];
        for r in 0..R {
            factors[r] = &self.factors[r * self.factor_stride..][..depth];
            for c in 0..C {
                sums[r][c] = isa.load(&outputs[r * vectors + first + c]);
            }
        }
        for (k, row) in (0..depth).zip(rows) {
            let row = &row[first..][..C];
            for line in (0..C).step_by(2) {
                isa.prefetch(&row[line], self.ahead);
            }
            for c in 0..C {
                let halves = isa.load_f16(&row[c]);
                for r in 0..R {
                    sums[r][c] = isa.fma(isa.splat(factors[r][k]), halves, sums[r][c]);
                }
            }
        }
        for r in 0..R {
            for c in 0..C {
                outputs[r * vectors + first + c] = isa.unload(sums[r][c]);
            }
        }
    }
}

/// The softmax of one query over the tiles so far.
#[derive(Clone, Copy)]
struct RunningSoftmax {
    peak: f32,
    total: f32,
}

impl RunningSoftmax {
    /// Turns a tile's scores into weights, and rescales `output` if the peak has risen.
    #[inline(always)]
    fn absorb(&mut self, isa: impl Isa, scores: &mut [f32; TILE_POSITIONS], output: &mut [f32]) {
        let scores = scores.as_chunks_mut().0;
        let mut peaks = isa.splat(self.peak);
        for scores in &*scores {
            peaks = isa.max(isa.load(scores), peaks);
        }
        let peak = reduce(isa.unload(peaks), |a, b| if a > b { a } else { b });
        if peak > self.peak {
            let decay = exp(isa, isa.splat(self.peak - peak));
            for output in output.as_chunks_mut().0 {
                *output = isa.unload(isa.mul(isa.load(output), decay));
            }
            *self = Self { peak, total: self.total * isa.unload(decay)[0] };
        }
        let mut totals = isa.splat(0.0);
        for scores in scores {
            let weights = exp(isa, isa.sub(isa.load(scores), isa.splat(peak)));
            totals = isa.add(totals, weights);
            *scores = isa.unload(weights);
        }
        self.total += sum(isa, totals);
    }
}

/// `R` queries against one tile, whose first position is `start`.
struct Group<'a, L> {
    layout: L,
    tile: TileAhead<'a>,
    start: usize,
    window: usize,
    queries: &'a [f32],
    visible: &'a [usize],
    softmax: &'a mut [RunningSoftmax],
    outputs: &'a mut [f32],
}

impl<L: TileLayout> Group<'_, L> {
    #[inline(always)]
    fn run<I: Isa, const R: usize>(self, isa: I) {
        let Self { layout, tile, start, window, queries, visible, softmax, outputs } = self;
        let (width, ahead) = (layout.output_width(), tile.ahead);
        let seen = |r: usize| (visible[r] - start).min(TILE_POSITIONS);

        let mut scores = [[0.0; TILE_POSITIONS]; R];
        layout.score::<I, R>(isa, tile, seen(R - 1), queries, &mut scores);
        for (r, output) in outputs.chunks_exact_mut(width).enumerate() {
            scores[r][seen(r)..].fill(f32::NEG_INFINITY);
            scores[r][..(visible[r] - start).saturating_sub(window)].fill(f32::NEG_INFINITY);
            softmax[r].absorb(isa, &mut scores[r], output);
        }
        // Past the last query's position the tile holds stale bytes, which may be NaN.
        let (values, row_stride) = layout.values(tile.halves);
        let rows = &values[..seen(R - 1) * row_stride];
        let factors = scores.as_flattened();
        Product { factors, factor_stride: TILE_POSITIONS, rows, row_stride, width, ahead, outputs }
            .run::<I, R>(isa);
    }
}

#[inline(always)]
pub(crate) fn attend<'a, I: Isa>(
    isa: I,
    layout: impl TileLayout,
    Queries { rows: queries, visible, window, sinks }: Queries,
    tile: &dyn Fn(usize) -> &'a [f16],
    outputs: &mut [f32],
) {
    let (query_width, width) = (layout.query_width(), layout.output_width());
    let mut softmax = [RunningSoftmax { peak: f32::NEG_INFINITY, total: 0.0 }; MAX_QUERIES];
    for (softmax, &sink) in softmax.iter_mut().zip(sinks) {
        *softmax = RunningSoftmax { peak: sink, total: 1.0 };
    }
    outputs.fill(0.0);
    let oldest = visible.first().map_or(0, |count| count.saturating_sub(window));
    let runs = visible.last().map_or(0, |count| count.div_ceil(TILE_POSITIONS));
    let mut upcoming = None;
    for run in oldest / TILE_POSITIONS..runs {
        let current = upcoming.unwrap_or_else(|| tile(run));
        let next = if run + 1 < runs { tile(run + 1) } else { current };
        upcoming = Some(next);
        let start = run * TILE_POSITIONS;
        let ahead = next.as_ptr().addr().wrapping_sub(current.as_ptr().addr()).cast_signed();
        let finished = visible.partition_point(|&count| count <= start);
        let begun = visible.partition_point(|n| n.saturating_sub(window) < start + TILE_POSITIONS);
        for first in (finished..begun).step_by(4) {
            let end = begun.min(first + 4);
            let group = Group {
                layout,
                tile: TileAhead { halves: current, ahead },
                start,
                window,
                queries: &queries[first * query_width..end * query_width],
                visible: &visible[first..end],
                softmax: &mut softmax[first..end],
                outputs: &mut outputs[first * width..end * width],
            };
            match end - first {
                1 => group.run::<I, 1>(isa),
                2 => group.run::<I, 2>(isa),
                3 => group.run::<I, 3>(isa),
                _ => group.run::<I, 4>(isa),
            }
        }
    }
    for (output, softmax) in outputs.chunks_exact_mut(width).zip(softmax) {
        let scale = 1.0 / softmax.total;
        for value in output {
            *value *= scale;
        }
    }
}
