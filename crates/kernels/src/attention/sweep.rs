//! One sweep of a few queries over the cache, with a running softmax.
//!
//! The cache is tiled at fixed positions, and a query's arithmetic never depends on the queries
//! beside it, so prefill and decode give the same bits.

use super::group::{MAX_GROUP, group_size};
use super::hadamard;
use super::product::Product;
use super::tile::{Element, Scales, TILE_POSITIONS, Tile, TileLayout, apply_scales};
use crate::isa::Isa;
use crate::vector::{exp, reduce, sum};

/// The most queries that one sweep of the cache serves.
pub const MAX_QUERIES: usize = 32;

/// Up to [`MAX_QUERIES`] scaled queries that share one KV head.
pub struct Queries<'a> {
    /// One padded row for each query. Attention over an 8-bit cache overwrites them.
    pub rows: &'a mut [f32],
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
    pub fn plain(rows: &'a mut [f32], visible: &'a [usize]) -> Self {
        Self { rows, visible, window: usize::MAX, sinks: &[] }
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

/// A few queries against one tile, whose first position is `start`.
struct Group<'a, L, E> {
    layout: L,
    tile: Tile<'a, E>,
    start: usize,
    window: usize,
    queries: &'a [f32],
    visible: &'a [usize],
    softmax: &'a mut [RunningSoftmax],
    outputs: &'a mut [f32],
}

impl<L: TileLayout, E: Element> Group<'_, L, E> {
    #[inline(always)]
    fn run(self, isa: impl Isa, scores: &mut [[f32; TILE_POSITIONS]; MAX_GROUP]) {
        let Self { layout, tile, start, window, queries, visible, softmax, outputs } = self;
        let (width, ahead) = (layout.output_width(), tile.ahead);
        let seen = |r: usize| (visible[r] - start).min(TILE_POSITIONS);

        let (count, scores) = (visible.len(), &mut scores[..visible.len()]);
        scores.fill([0.0; TILE_POSITIONS]);
        layout.score(isa, tile, seen(count - 1), queries, scores);
        for (r, output) in outputs.chunks_exact_mut(width).enumerate() {
            let expired = (visible[r] - start).saturating_sub(window);
            scores[r][seen(r)..].fill(f32::NEG_INFINITY);
            scores[r][..expired].fill(f32::NEG_INFINITY);
            softmax[r].absorb(isa, &mut scores[r], output);
            if let Some(scales) = tile.scales {
                apply_scales(isa, &scales.values, &mut scores[r]);
                // The scale of a position that this query does not see may be NaN.
                scores[r][seen(r)..].fill(0.0);
                scores[r][..expired].fill(0.0);
            }
        }
        let (rows, row_stride) = layout.values(tile.elements);
        // Past the last query's position the tile holds stale bytes, which may be NaN.
        let depth = seen(count - 1);
        let factors = scores.as_flattened();
        Product {
            factors,
            factor_stride: TILE_POSITIONS,
            rows,
            row_stride,
            depth,
            width,
            ahead,
            outputs,
        }
        .run(isa, count);
    }
}

/// `E` must be the element of the layout's precision.
#[inline(always)]
pub(crate) fn attend<'a, I: Isa, E: Element>(
    isa: I,
    layout: impl TileLayout,
    Queries { rows: queries, visible, window, sinks }: Queries,
    tile: &dyn Fn(usize) -> &'a [u8],
    outputs: &mut [f32],
) {
    let (query_width, width) = (layout.query_width(), layout.output_width());
    let mut softmax = [RunningSoftmax { peak: f32::NEG_INFINITY, total: 0.0 }; MAX_QUERIES];
    for (softmax, &sink) in softmax.iter_mut().zip(sinks) {
        *softmax = RunningSoftmax { peak: sink, total: 1.0 };
    }
    outputs.fill(0.0);
    if E::QUANTIZED {
        for query in queries.chunks_exact_mut(query_width) {
            layout.rotate_query(isa, query);
        }
    }
    let oldest = visible.first().map_or(0, |count| count.saturating_sub(window));
    let runs = visible.last().map_or(0, |count| count.div_ceil(TILE_POSITIONS));
    let mut scores = [[0.0; TILE_POSITIONS]; MAX_GROUP];
    let mut upcoming = None;
    for run in oldest / TILE_POSITIONS..runs {
        let current = upcoming.unwrap_or_else(|| tile(run));
        let next = if run + 1 < runs { tile(run + 1) } else { current };
        upcoming = Some(next);
        let start = run * TILE_POSITIONS;
        let ahead = next.as_ptr().addr().wrapping_sub(current.as_ptr().addr()).cast_signed();
        let current = Tile::<E>::new(&current[..layout.tile_bytes()], ahead);
        if let Some(Scales { keys, values }) = current.scales {
            isa.prefetch(keys, ahead);
            isa.prefetch(values, ahead);
        }
        let finished = visible.partition_point(|&count| count <= start);
        let begun = visible.partition_point(|n| n.saturating_sub(window) < start + TILE_POSITIONS);
        let mut first = finished;
        while first < begun {
            let end = first + group_size::<I, E>(begun - first);
            let group = Group {
                layout,
                tile: current,
                start,
                window,
                queries: &queries[first * query_width..end * query_width],
                visible: &visible[first..end],
                softmax: &mut softmax[first..end],
                outputs: &mut outputs[first * width..end * width],
            };
            group.run(isa, &mut scores);
            first = end;
        }
    }
    for (output, softmax) in outputs.chunks_exact_mut(width).zip(softmax) {
        let scale = 1.0 / softmax.total;
        for value in &mut *output {
            *value *= scale;
        }
        if E::QUANTIZED {
            hadamard::rotate_back(isa, output, layout.value_dim());
        }
    }
}
