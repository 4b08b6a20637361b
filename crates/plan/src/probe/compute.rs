//! Times the engine's own kernels on made-up weights.

use std::hint::black_box;
use std::time::{Duration, Instant};

use kernels::{
    Activation, BLOCK, Encoding, Interleaved, Kernels, KvPrecision, KvTile, MAX_INPUTS, MAX_ROWS,
    Matrix, Queries, SPAN, TILE_POSITIONS, f16,
};
use platform::Team;

/// The width of a typical layer.
const WIDTH: usize = 2048;
/// The rows in a typical task.
pub(super) const TASK_ROWS: usize = 128;
const TRIAL: Duration = Duration::from_millis(20);

/// Units a second, stalls included, once the caches are warm. `work` says how many units it did.
/// It is the median of a few trials, so that a burst of other work does not count.
pub(super) fn rate(mut work: impl FnMut() -> usize) -> f64 {
    work();
    let mut rates = [0.0; 5].map(|_| {
        let (start, mut units) = (Instant::now(), 0);
        while units == 0 || start.elapsed() < TRIAL {
            units += work();
        }
        units as f64 / start.elapsed().as_secs_f64()
    });
    rates.sort_by(f64::total_cmp);
    rates[rates.len() / 2]
}

/// Made-up weights and inputs.
pub(super) struct Bench<'a> {
    kernels: Kernels,
    encoding: Encoding,
    memory: &'a [u8],
    input: Vec<Activation>,
}

impl<'a> Bench<'a> {
    /// Fills `memory` with 4-bit weights, which the trials then sweep.
    pub fn new(kernels: Kernels, memory: &'a mut [u8]) -> Self {
        // As an f16 this is an ordinary scale.
        memory.fill(0x2b);
        let mut input = vec![Activation::default(); WIDTH / BLOCK];
        kernels.quantize(&[1.0; WIDTH], &mut input);
        let encoding = Encoding::q4([1; 16]);
        Self { kernels, encoding, memory, input }
    }

    pub fn bytes(&self, rows: usize) -> usize {
        self.encoding.bytes(rows, WIDTH)
    }

    /// Returns the number of multiply-adds.
    fn multiply(&self, bytes: &[u8], inputs: usize) -> usize {
        let weights = Matrix::new(self.encoding, WIDTH, bytes);
        self.kernels.multiply(weights, &[&self.input[..]; MAX_INPUTS][..inputs], |_, _, sums| {
            black_box(sums);
        });
        weights.height() * WIDTH * inputs
    }

    pub fn in_cache(&self, rows: usize, inputs: usize) -> usize {
        self.multiply(&self.memory[..self.bytes(rows)], inputs)
    }

    /// Bytes a second, in phases of a few tasks of `rows` for each thread.
    pub fn stream(&self, team: &Team, rows: usize) -> f64 {
        let task = self.bytes(rows);
        let size = (4 * team.threads()).min(self.memory.len() / task) * task;
        let mut phases = self.memory.chunks_exact(size).cycle();
        rate(|| {
            let tasks = phases.next().unwrap_or_default().chunks(task);
            team.share(tasks, |bytes, _| _ = self.multiply(bytes, 1));
            size
        })
    }

    pub fn gemm(&self, team: &Team) -> f64 {
        let tasks = 4 * team.threads();
        rate(|| {
            team.share(0..tasks, |_, _| _ = self.in_cache(TASK_ROWS / 2, MAX_INPUTS));
            tasks * TASK_ROWS / 2 * WIDTH * MAX_INPUTS
        })
    }

    /// Clusters of which one bundle in four is picked, and fires.
    pub fn rows(&self) -> f64 {
        let row = self.encoding.row_bytes(WIDTH);
        let (input, mut sums) = (vec![Interleaved::default(); WIDTH / SPAN], vec![0.0; WIDTH]);
        let mut clusters = self.memory.chunks_exact(3 * row * MAX_ROWS).cycle();
        rate(|| {
            let cluster = clusters.next().unwrap_or_default();
            let [gates, ups, downs] = [0, 1, 2].map(|part| -> [_; MAX_ROWS / 4] {
                std::array::from_fn(|i| {
                    &cluster[(3 * (4 * i + i * i % 7 % 4) + part) * row..][..row]
                })
            });
            for rows in [gates, ups] {
                self.kernels
                    .dot_rows(self.encoding, &rows, &[&input], |_, _, dot| _ = black_box(dot));
            }
            self.kernels.add_rows(self.encoding, &downs, &[1.0; MAX_ROWS / 4], &mut sums);
            cluster.len() / 4
        })
    }

    /// Two queries to a KV head.
    pub fn attention(&self) -> f64 {
        let (layout, positions) =
            (KvTile { head_dim: 64, precision: KvPrecision::F16 }, 4 * TILE_POSITIONS);
        let (tile, mut queries, mut outputs) =
            (vec![f16::ONE; layout.bytes() / size_of::<f16>()], [0.1; 128], [0.0; 128]);
        rate(|| {
            self.kernels.attend(
                layout,
                Queries::plain(&mut queries, &[positions; 2]),
                &|_| bytemuck::cast_slice(&tile),
                &mut outputs,
            );
            2 * black_box(&outputs).len() * positions
        })
    }

    pub fn checksum(&self) -> f64 {
        let bytes = &self.memory[..self.bytes(TASK_ROWS)];
        rate(|| {
            black_box(crc32fast::hash(black_box(bytes)));
            bytes.len()
        })
    }
}
