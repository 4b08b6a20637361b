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
        let fits = |row: &[f32]| {
            row.iter().fold(true, |all, x| all & (x.abs() <= f16::MAX.to_f32_const()))
        };
        fits(key) & fits(value)
    }
}

/// Turns dimension `i` of `head` against `i + head.len() / 2`, and scales the result.
///
/// `angles` has their cosines and then their sines. If it is empty, nothing turns.
pub fn rotate(head: &[f32], angles: &[f32], scale: f32, out: &mut [f32]) {
    if angles.is_empty() {
        return out.iter_mut().zip(head).for_each(|(out, value)| *out = value * scale);
    }
    let half = head.len() / 2;
    let ((xs, ys), (cosines, sines)) =
        (head[..2 * half].split_at(half), angles[..2 * half].split_at(half));
    let (first, second) = out[..2 * half].split_at_mut(half);
    for i in 0..half {
        first[i] = (xs[i] * cosines[i] - ys[i] * sines[i]) * scale;
        second[i] = (ys[i] * cosines[i] + xs[i] * sines[i]) * scale;
    }
}

/// RMS normalization of each of `heads`, which are as wide as `gains`.
pub fn normalize_heads(heads: &mut [f32], gains: &[f32], epsilon: f32) {
    for head in heads.chunks_exact_mut(gains.len()) {
        let mut squares = [0.0; LANES];
        for values in head.chunks(LANES) {
            squares.iter_mut().zip(values).for_each(|(sum, value)| *sum += value * value);
        }
        let scale = 1.0 / (reduce(squares, |a, b| a + b) / gains.len() as f32 + epsilon).sqrt();
        head.iter_mut().zip(gains).for_each(|(value, gain)| *value *= scale * gain);
    }
}

fn to_halves(values: &[f32]) -> [f16; LANES] {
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
    /// The length of each of `rows` and of `outputs`.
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
        let rows = self.rows.as_chunks().0.chunks_exact(vectors);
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
struct Group<'a> {
    layout: KvTile,
    tile: &'a [f16],
    /// The distance to the next tile, which no hardware prefetcher could guess.
    ahead: isize,
    start: usize,
    window: usize,
    queries: &'a [f32],
    visible: &'a [usize],
    softmax: &'a mut [RunningSoftmax],
    outputs: &'a mut [f32],
}

impl Group<'_> {
    #[inline(always)]
    fn run<I: Isa, const R: usize>(self, isa: I) {
        let Self { layout, tile, ahead, start, window, queries, visible, softmax, outputs } = self;
        let width = layout.value_width();
        let (keys, values) = tile.split_at(layout.head_dim * TILE_POSITIONS);
        let seen = |r: usize| (visible[r] - start).min(TILE_POSITIONS);

        let mut scores = [[0.0; TILE_POSITIONS]; R];
        Product {
            factors: queries,
            factor_stride: width,
            rows: keys,
            width: TILE_POSITIONS,
            ahead,
            outputs: scores.as_flattened_mut(),
        }
        .run::<I, R>(isa);
        for (r, output) in outputs.chunks_exact_mut(width).enumerate() {
            scores[r][seen(r)..].fill(f32::NEG_INFINITY);
            scores[r][..(visible[r] - start).saturating_sub(window)].fill(f32::NEG_INFINITY);
            softmax[r].absorb(isa, &mut scores[r], output);
        }
        // Past the last query's position the tile holds stale bytes, which may be NaN.
        let rows = &values[..seen(R - 1) * width];
        let factors = scores.as_flattened();
        Product { factors, factor_stride: TILE_POSITIONS, rows, width, ahead, outputs }
            .run::<I, R>(isa);
    }
}

#[inline(always)]
pub(crate) fn attend<'a, I: Isa>(
    isa: I,
    layout: KvTile,
    queries: &[f32],
    visible: &[usize],
    window: usize,
    tile: &dyn Fn(usize) -> &'a [f16],
    outputs: &mut [f32],
) {
    let width = layout.value_width();
    let mut softmax = [RunningSoftmax { peak: f32::NEG_INFINITY, total: 0.0 }; MAX_QUERIES];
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
                tile: current,
                ahead,
                start,
                window,
                queries: &queries[first * width..end * width],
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
