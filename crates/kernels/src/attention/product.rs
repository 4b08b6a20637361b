//! The product of a few rows of floats with the rows of a tile, where attention spends its time.

use super::group::with_group_size;
use super::tile::Element;
use crate::blocks::LANES;
use crate::isa::Isa;

const CACHE_LINE: usize = 64;

/// `outputs[r] += sum over k of factors[r][k] * rows[k]`, for the rows `r` of a group of queries.
pub(super) struct Product<'a, E> {
    pub factors: &'a [f32],
    pub factor_stride: usize,
    pub rows: &'a [E],
    pub row_stride: usize,
    /// How many of `rows` are used.
    pub depth: usize,
    /// The length of each of `outputs`, and of the part of each of `rows` that is used.
    pub width: usize,
    /// How far beyond each row to prefetch.
    pub ahead: isize,
    pub outputs: &'a mut [f32],
}

impl<E: Element> Product<'_, E> {
    /// Covers a group of `count` queries. It is not inlined, so that the scores and the outputs of
    /// both layouts share one compiled copy.
    #[inline(never)]
    pub fn run<I: Isa>(&mut self, isa: I, count: usize) {
        isa.enabled(
            #[inline(always)]
            || with_group_size!(I, E, count, R => self.cover::<I, R>(isa)),
        );
    }

    /// Covers `R` queries, as many vectors at a time as the registers hold.
    #[inline(always)]
    fn cover<I: Isa, const R: usize>(&mut self, isa: I) {
        let (mut first, vectors) = (0, self.width / LANES);
        while const { R * 4 <= I::ACCUMULATORS } && first + 4 <= vectors {
            self.block::<I, R, 4>(isa, first);
            first += 4;
        }
        while const { R * 2 <= I::ACCUMULATORS } && first + 2 <= vectors {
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
        let (depth, stride) = (self.depth, self.row_stride / LANES);
        let rows = &self.rows.as_chunks().0[..depth.strict_mul(stride)];
        assert!(first + C <= stride);
        let outputs = self.outputs.as_chunks_mut().0;
        let mut factors = [self.factors; R];
        let mut sums = [[isa.splat(0.0); C]; R];
        for r in 0..R {
            factors[r] = &self.factors[r * self.factor_stride..][..depth];
            for c in 0..C {
                sums[r][c] = isa.load(&outputs[r * vectors + first + c]);
            }
        }
        // Stepping through `rows` with checks makes attention a few percent slower.
        #[expect(clippy::needless_range_loop, reason = "`k` indexes every one of `factors`")]
        for k in 0..depth {
            let start = k * stride + first;
            // SAFETY: `rows` has `depth` rows of `stride` vectors, and `first + C <= stride`.
            let row = unsafe { rows.get_unchecked(start..start + C) };
            for line in (0..C).step_by(CACHE_LINE / size_of::<[E; LANES]>()) {
                isa.prefetch(&row[line], self.ahead);
            }
            for c in 0..C {
                let elements = E::load(isa, &row[c]);
                for r in 0..R {
                    sums[r][c] = isa.fma(isa.splat(factors[r][k]), elements, sums[r][c]);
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
