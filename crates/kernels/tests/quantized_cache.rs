//! Attention over the 8-bit KV cache, on every instruction set: its error against f64 arithmetic
//! on the unrounded keys and values, and its invariance.

#[expect(dead_code, reason = "the other tests use the rest")]
mod comparing;

use comparing::*;
use pi2_kernels::*;
use proptest::prelude::*;
use proptest::sample::select;

/// Either kind of cache. A position is one row of floats: a key and then a value, or a latent row.
#[derive(Clone, Copy, Debug)]
enum Layout {
    Heads(KvTile),
    Latent(LatentTile),
}

/// A vector that has one scale. It starts at `start` in a row, and is `dim` wide before padding.
#[derive(Clone, Copy)]
struct Part {
    start: usize,
    dim: usize,
}

impl Part {
    fn of(self, row: &[f32]) -> &[f32] {
        &row[self.start..][..self.dim]
    }
}

impl Layout {
    fn heads(head_dim: usize) -> Self {
        Self::Heads(KvTile { head_dim, precision: KvPrecision::Q8 })
    }

    fn latent(rank: usize, rotary_dim: usize) -> Self {
        Self::Latent(LatentTile { rank, rotary_dim, precision: KvPrecision::Q8 })
    }

    /// The parts that a query is scored against, which start at the same places in the query.
    fn key_parts(self) -> Vec<Part> {
        match self {
            Self::Heads(tile) => vec![Part { start: 0, dim: tile.head_dim }],
            Self::Latent(tile) => {
                vec![self.value_part(), Part { start: tile.value_width(), dim: tile.rotary_dim }]
            }
        }
    }

    fn value_part(self) -> Part {
        match self {
            Self::Heads(tile) => Part { start: tile.value_width(), dim: tile.head_dim },
            Self::Latent(tile) => Part { start: 0, dim: tile.rank },
        }
    }

    fn query_width(self) -> usize {
        match self {
            Self::Heads(tile) => tile.value_width(),
            Self::Latent(tile) => tile.row_width(),
        }
    }

    fn output_width(self) -> usize {
        match self {
            Self::Heads(tile) => tile.value_width(),
            Self::Latent(tile) => tile.value_width(),
        }
    }

    /// A row whose two parts come from `draw(dim)`, with zeros as padding.
    fn row(self, mut draw: impl FnMut(usize) -> Vec<f32>) -> Vec<f32> {
        let (width, parts) = match self {
            Self::Heads(tile) => {
                (2 * tile.value_width(), vec![self.key_parts()[0], self.value_part()])
            }
            Self::Latent(tile) => (tile.row_width(), self.key_parts()),
        };
        let mut row = vec![0.0; width];
        for Part { start, dim } in parts {
            row[start..][..dim].copy_from_slice(&draw(dim));
        }
        row
    }

    /// A query whose parts are each at most `length` long. Its padding is NaN, which must not leak.
    fn query(self, noise: &mut Noise, length: f32) -> Vec<f32> {
        let mut query = vec![f32::NAN; self.query_width()];
        for Part { start, dim } in self.key_parts() {
            query[start..][..dim].copy_from_slice(&noise.floats(dim, length / (dim as f32).sqrt()));
        }
        query
    }

    /// Stores `rows` over bytes from `stale`, and checks that every set writes the same bytes.
    fn store(self, rows: &[Vec<f32>], mut stale: impl FnMut() -> u8) -> Cache {
        let bytes = match self {
            Self::Heads(tile) => tile.bytes(),
            Self::Latent(tile) => tile.bytes(),
        };
        let blank = Vec::from_iter((0..bytes).map(|_| stale()));
        let stored = |kernels: Kernels| {
            let (mut tiles, mut fitted) =
                (vec![blank.clone(); rows.len().div_ceil(TILE_POSITIONS)], true);
            for (position, row) in rows.iter().enumerate() {
                let (tile, slot) =
                    (&mut tiles[position / TILE_POSITIONS], position % TILE_POSITIONS);
                fitted &= match self {
                    Self::Heads(layout) => kernels.store_kv(
                        layout,
                        tile,
                        slot,
                        &row[..layout.head_dim],
                        self.value_part().of(row),
                    ),
                    Self::Latent(layout) => kernels.store_latent(layout, tile, slot, row),
                };
            }
            (tiles, fitted)
        };
        let reference = stored(Kernels::scalar());
        for kernels in Kernels::available().filter(|k| k.name() != "scalar") {
            assert!(stored(kernels) == reference, "{}", kernels.name());
        }
        Cache { layout: self, tiles: reference.0, fitted: reference.1 }
    }
}

struct Cache {
    layout: Layout,
    tiles: Vec<Vec<u8>>,
    /// Whether nothing had to be clamped.
    fitted: bool,
}

impl Cache {
    fn attend_with(&self, kernels: Kernels, queries: Queries) -> Vec<f32> {
        let mut out = vec![f32::NAN; queries.visible.len() * self.layout.output_width()];
        let tile = |run: usize| &self.tiles[run][..];
        match self.layout {
            Layout::Heads(layout) => kernels.attend(layout, queries, &tile, &mut out),
            Layout::Latent(layout) => kernels.attend_latent(layout, queries, &tile, &mut out),
        }
        out
    }

    /// The value that `position` holds, which is the output of a query that sees nothing else.
    fn value(&self, position: usize) -> Vec<f32> {
        agreed(|kernels| {
            let rows = &mut vec![0.0; self.layout.query_width()];
            self.attend_with(
                kernels,
                Queries { rows, visible: &[position + 1], window: 1, sinks: &[] },
            )
        })
    }
}

fn length(vector: &[f32]) -> f64 {
    dot(vector, vector).sqrt()
}

fn distance(got: &[f32], wanted: impl IntoIterator<Item = f64>) -> f64 {
    got.iter().zip(wanted).map(|(&a, b)| (f64::from(a) - b).powi(2)).sum::<f64>().sqrt()
}

/// The most that rounding may move a vector, as a share of its length. A step is 1/127 of the peak,
/// the errors' RMS is 0.29 steps, and the peak of a rotated vector is at most 5 times its RMS here.
const VECTOR_ERROR: f64 = 0.012;

/// Noise in which every 29th channel is `outlier` times the rest.
fn with_outliers(noise: &mut Noise, dim: usize, outlier: f32) -> Vec<f32> {
    let mut vector = noise.floats(dim, 1.0);
    vector.iter_mut().skip(1).step_by(29).for_each(|channel| *channel *= outlier);
    vector
}

fn layouts() -> impl Strategy<Value = Layout> {
    prop_oneof![
        2 => select(vec![2, 16, 24, 64, 80, 96, 128, 256, 512, 530]).prop_map(Layout::heads),
        1 => (select(vec![8, 72, 160, 512]), select(vec![6, 64])).prop_map(|(rank, dim)| Layout::latent(rank, dim)),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, ..config() })]

    #[test]
    fn attention_is_close_and_invariant(
        seed: u64,
        layout in layouts(),
        mut visible in prop::collection::vec(1..150usize, 1..14),
        window in select(vec![1, 7, 64, 100, usize::MAX]),
        sink in prop::option::of(-3.0..6f32),
        outlier in select(vec![1.0, 1000.0]),
        size in select(vec![1e-12, 1.0, 60.0]),
    ) {
        visible.sort_unstable();
        let (mut noise, width) = (Noise(seed), layout.output_width());
        // Each vector has a size of its own, and one in eight is zero.
        let mut draw = |dim| {
            let size = size * (noise.bits() % 8) as f32 / 7.0;
            Vec::from_iter(with_outliers(&mut noise, dim, outlier).iter().map(|x| x * size))
        };
        let rows = Vec::from_iter((0..visible[visible.len() - 1]).map(|_| layout.row(&mut draw)));
        let queries = Vec::from_iter(visible.iter().map(|_| layout.query(&mut noise, 6.0 / (size * outlier))));
        let attend = |cache: &Cache, kernels, queries: &[Vec<f32>], visible: &[usize]| {
            let sinks = &Vec::from_iter(visible.iter().filter_map(|_| sink));
            cache.attend_with(kernels, Queries { rows: &mut queries.concat(), visible, window, sinks })
        };

        // With all bits set, the scale of a slot that was never written is NaN.
        let cache = layout.store(&rows, || 0xff);
        prop_assert!(cache.fitted);
        let batched = agreed(|kernels| attend(&cache, kernels, &queries, &visible));
        let reused = layout.store(&rows, || noise.bits() as u8);

        for ((query, got), &seen) in queries.iter().zip(batched.chunks(width)).zip(&visible) {
            let alone = attend(&reused, Kernels::best(), std::slice::from_ref(query), &[seen]);
            prop_assert_eq!(bits(&alone), bits(got));

            let (rows, keys, value) = (&rows[seen.saturating_sub(window)..seen], layout.key_parts(), layout.value_part());
            let score = |row| keys.iter().map(|key| dot(key.of(query), key.of(row))).sum::<f64>();
            let weights = Vec::from_iter(rows.iter().map(|row| score(row).exp()));
            let total = weights.iter().sum::<f64>() + sink.map_or(0.0, |sink| f64::from(sink).exp());
            let mean = |of: &dyn Fn(&[f32]) -> f64| {
                weights.iter().zip(rows).map(|(weight, row)| weight * of(row)).sum::<f64>() / total
            };
            // A key's error is unrelated to the query, so a score gets about one channel's share of
            // it. Scores that are each off by `e` change the weights by a share of at most `2 * e`.
            let score_error = |row: &Vec<f32>| {
                let part = |key: &Part| length(key.of(query)) * length(key.of(row)) / (key.dim as f64).sqrt();
                VECTOR_ERROR * keys.iter().map(part).sum::<f64>()
            };
            let share = VECTOR_ERROR + 2.0 * rows.iter().map(score_error).fold(0.0, f64::max);
            let wanted = (0..value.dim).map(|d| mean(&|row| value.of(row)[d].into()));
            prop_assert!(distance(got, wanted) <= share * mean(&|row| length(value.of(row))));
            prop_assert!(got[value.dim..].iter().all(|&padding| padding == 0.0));
        }
    }
}

/// Without the rotation, a channel of 1,000 makes the step 7.9, and the other channels round to 0
/// or to one step. Their RMS error is then 2.3. With it, the step and the error are an eighth of that.
#[test]
fn an_outlier_channel_does_not_drown_the_others() {
    for layout in [Layout::heads(64), Layout::heads(128), Layout::latent(512, 64)] {
        let mut noise = Noise(5);
        let row = layout.row(|dim| [vec![1000.0], noise.floats(dim - 1, 8.0)].concat());
        let (cache, value) = (layout.store(std::slice::from_ref(&row), || 0), layout.value_part());
        let error = distance(&cache.value(0), value.of(&row).iter().map(|&x| x.into()));
        assert!(error / (value.dim as f64).sqrt() < 0.45, "{layout:?}");

        // Beside a sink of 0, the output is the value times the sigmoid of the score. So a query of
        // one channel reads that channel of the key.
        let key = *layout.key_parts().last().unwrap();
        let read = |channel: usize| {
            let rows = &mut vec![0.0; layout.query_width()];
            rows[key.start + channel] = 0.1;
            let queries = Queries { sinks: &[0.0], ..Queries::plain(rows, &[1]) };
            let weight =
                f64::from(cache.attend_with(Kernels::best(), queries)[0] / cache.value(0)[0]);
            10.0 * (weight / (1.0 - weight)).ln()
        };
        let error = distance(&key.of(&row)[1..], (1..key.dim).map(read));
        assert!(error / (key.dim as f64).sqrt() < 0.45, "{layout:?}");
    }
}

/// A Hadamard transform without random signs would gather the offset into one channel.
#[test]
fn an_offset_in_every_channel_does_not_become_an_outlier() {
    let (layout, mut noise) = (Layout::heads(256), Noise(6));
    let row = layout.row(|dim| noise.floats(dim, 10.0).iter().map(|x| x + 100.0).collect());
    let (got, value) =
        (layout.store(std::slice::from_ref(&row), || 0).value(0), layout.value_part().of(&row));
    assert!(distance(&got, value.iter().map(|&x| x.into())) < VECTOR_ERROR * length(value));
}

#[test]
fn huge_values_are_clamped_and_reported() {
    for layout in [Layout::heads(80), Layout::latent(72, 6)] {
        for huge in [65504.0, -7e4, f32::MAX, f32::NEG_INFINITY] {
            let cache = layout.store(&[layout.row(|dim| vec![huge; dim])], || 0);
            assert_eq!(cache.fitted, huge == 65504.0);
            let clamped = vec![65504f32.copysign(huge); layout.value_part().dim];
            let error = distance(&cache.value(0), clamped.iter().map(|&x| x.into()));
            assert!(error < VECTOR_ERROR * length(&clamped));
        }
    }
}

#[test]
fn a_nan_reaches_only_the_queries_that_see_it() {
    for layout in [Layout::heads(64), Layout::latent(72, 6)] {
        let mut rows = vec![layout.row(|dim| vec![1.0; dim]); 3];
        rows[1][layout.value_part().start] = f32::NAN;
        let cache = layout.store(&rows, || 0);
        assert!(!cache.fitted);
        for kernels in Kernels::available() {
            let rows = &mut vec![0.1; 3 * layout.query_width()];
            let out = cache
                .attend_with(kernels, Queries { rows, visible: &[1, 2, 3], window: 1, sinks: &[] });
            let poisoned = out.chunks(layout.output_width()).map(|output| output[0].is_nan());
            assert!(poisoned.eq([false, true, false]));
        }
    }
}

#[test]
fn tiles_take_at_most_55_percent_of_the_bytes_of_f16() {
    let check = |bytes: &dyn Fn(KvPrecision) -> usize| {
        let (small, large) = (bytes(KvPrecision::Q8), bytes(KvPrecision::F16));
        assert!(small.is_multiple_of(64) && large.is_multiple_of(64) && 100 * small <= 55 * large);
    };
    for head_dim in [64, 80, 96, 100, 120, 128, 256, 512] {
        check(&|precision| KvTile { head_dim, precision }.bytes());
    }
    check(&|precision| LatentTile { rank: 512, rotary_dim: 64, precision }.bytes());
}
