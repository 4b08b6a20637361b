//! Measures this device with the engine's own kernels and threads. All rates are per second.

use std::hint::black_box;
use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use kernels::{
    Activation, BLOCK, Encoding, Interleaved, Kernels, KvTile, LANES, MAX_INPUTS, MAX_ROWS, Matrix,
    SPAN, TILE_POSITIONS, Table, f16,
};
use platform::flash::ReaderKind;
use platform::{Arena, Cores, Team, lock};
use serde::Serialize;

use super::flash_probe::{FlashProbe, Reads};
use crate::error::{Error, Interrupt, Result};
use crate::format::ModelFile;
use crate::memory::Placement;

/// The width of a typical layer, and the rows in a typical task.
const WIDTH: usize = 2048;
const TASK_ROWS: usize = 128;
const TRIAL: Duration = Duration::from_millis(20);
/// The time for flash, which the classes share.
const FLASH_TIME: Duration = Duration::from_millis(2100);
/// The numbers of threads to try, besides those that end a class.
const LADDER: [usize; 12] = [1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 64];

/// What a device can do.
#[derive(Serialize)]
pub struct Hardware {
    reader: &'static str,
    classes: Vec<Class>,
    sets: Vec<Set>,
    /// The share of its speed that the disk loses while every core computes.
    contention: f64,
    /// Whether other programs took the cores meanwhile, so that these rates are too low.
    was_busy: bool,
}

/// One core of a class, working alone.
#[derive(Serialize)]
struct Class {
    name: &'static str,
    cores: Vec<usize>,
    /// Weights in the cache, times one input and times many.
    gemv: f64,
    gemm: f64,
    /// Multiply-adds.
    attention: f64,
    /// Bytes from memory: of matrices, and of scattered rows.
    stream: f64,
    rows: f64,
    /// Bytes in the cache.
    checksum: f64,
    /// With this core issuing them.
    reads: Vec<Reads>,
}

/// The best few cores, working together in phases as long as the engine's.
#[derive(Serialize)]
struct Set {
    threads: usize,
    gemm: f64,
    stream: f64,
    /// What a phase adds: starting its streams, and waiting for its last task.
    phase_seconds: f64,
}

/// Units a second, stalls included, once the caches are warm. `work` says how many units it did.
/// It is the median of a few trials, so that a burst of other work does not count.
fn rate(mut work: impl FnMut() -> usize) -> f64 {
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
struct Bench<'a> {
    kernels: Kernels,
    encoding: Encoding,
    memory: &'a [u8],
    input: Vec<Activation>,
}

impl Bench<'_> {
    fn bytes(&self, rows: usize) -> usize {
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

    fn in_cache(&self, rows: usize, inputs: usize) -> usize {
        self.multiply(&self.memory[..self.bytes(rows)], inputs)
    }

    /// Bytes a second, in phases of a few tasks of `rows` for each thread.
    fn stream(&self, team: &Team, rows: usize) -> f64 {
        let task = self.bytes(rows);
        let size = (4 * team.threads()).min(self.memory.len() / task) * task;
        let mut phases = self.memory.chunks_exact(size).cycle();
        rate(|| {
            let tasks = phases.next().unwrap_or_default().chunks(task);
            team.share(tasks, |bytes, _| _ = self.multiply(bytes, 1));
            size
        })
    }

    fn gemm(&self, team: &Team) -> f64 {
        let tasks = 4 * team.threads();
        rate(|| {
            team.share(0..tasks, |_, _| _ = self.in_cache(TASK_ROWS / 2, MAX_INPUTS));
            tasks * TASK_ROWS / 2 * WIDTH * MAX_INPUTS
        })
    }

    /// Clusters of which one bundle in four is picked, and fires.
    fn rows(&self) -> f64 {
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
    fn attention(&self) -> f64 {
        let (layout, positions) = (KvTile { head_dim: 64 }, 4 * TILE_POSITIONS);
        let (tile, queries, mut outputs) =
            (vec![f16::ONE; layout.halves()], [0.1; 128], [0.0; 128]);
        rate(|| {
            self.kernels.attend(
                layout,
                &queries,
                &[positions; 2],
                positions,
                |_| &tile,
                &mut outputs,
            );
            2 * black_box(&outputs).len() * positions
        })
    }

    fn checksum(&self) -> f64 {
        let bytes = &self.memory[..self.bytes(TASK_ROWS)];
        rate(|| {
            black_box(crc32fast::hash(black_box(bytes)));
            bytes.len()
        })
    }
}

impl Hardware {
    /// Whether other programs are using the cores now. It takes a tenth of a second.
    ///
    /// A thread spins on each core. Together they lose half of a core's time to each busy program.
    pub fn is_busy() -> Result<bool> {
        const SPELL: Duration = Duration::from_millis(100);
        let threads = Cores::detect().usable().min(LADDER[LADDER.len() - 1]);
        let mut everyone = Placement { threads, cores: Vec::new() }.pool()?;
        let (start, had) = (Instant::now(), Mutex::new(Duration::ZERO));
        everyone.enter(|team| {
            team.share(0..threads, |_, _| {
                let before = platform::thread_time();
                while start.elapsed() < SPELL {}
                *lock(&had) += platform::thread_time() - before;
            });
        });
        let lost_cores = threads as f64 - lock(&had).div_duration_f64(SPELL);
        // The more cores there are, the less one program in the background matters.
        Ok(lost_cores > f64::max(0.3, 0.1 * threads as f64))
    }

    /// Takes a few seconds. It sweeps `sweep_bytes` of memory, and reads at random from the file
    /// at `path`, which must have a few MiB.
    pub fn measure(
        path: &Path,
        kernels: Kernels,
        reader: ReaderKind,
        sweep_bytes: usize,
        interrupt: &mut Interrupt,
    ) -> Result<Self> {
        let bytes = sweep_bytes.max(8 << 20);
        let refused = |source| Error::Resource { what: "memory to measure this device", source };
        let mut memory = Arena::new(bytes, 64).map_err(refused)?.take(bytes);
        // As an f16 this is an ordinary scale.
        memory.fill(0x2b);
        let mut input = vec![Activation::default(); WIDTH / BLOCK];
        kernels.quantize(&[1.0; WIDTH], &mut input);
        let encoding = Table::new([1; 16]).map_or(Encoding::Q8, Encoding::Q4);
        let bench = Bench { kernels, encoding, memory: &memory, input };

        let (cores, file) = (Cores::detect(), ModelFile::open(path)?);
        let mut counts = Vec::from(LADDER);
        let mut this = Self {
            reader: "",
            classes: Vec::new(),
            sets: Vec::new(),
            contention: 0.0,
            was_busy: Self::is_busy()?,
        };
        let bout = || _ = bench.in_cache(4 * LANES, 1);
        for (class, ids) in cores.classes() {
            let alone = Placement { threads: 1, cores: ids[..1].into() };
            let mut probe = FlashProbe::new(&file, reader, Some(ids[0]))?;
            let time = FLASH_TIME / cores.classes().count() as u32;
            let class = alone.pool()?.enter(|team| -> Result<_> {
                Ok(Class {
                    name: class.name(),
                    cores: ids,
                    gemv: rate(|| bench.in_cache(TASK_ROWS, 1)),
                    gemm: bench.gemm(team),
                    attention: bench.attention(),
                    stream: bench.stream(team, 2 * TASK_ROWS),
                    rows: bench.rows(),
                    checksum: bench.checksum(),
                    reads: probe.run(time, &bout, interrupt)?,
                })
            })?;
            this.reader = probe.name();
            this.classes.push(class);
            this.was_busy |= Self::is_busy()?;
            counts.push(this.classes.iter().map(|class| class.cores.len()).sum());
        }

        let most = cores.usable().min(LADDER[LADDER.len() - 1]);
        for threads in (1..=most).filter(|threads| counts.contains(threads) || *threads == most) {
            interrupt()?;
            let set = Placement { threads, cores: Vec::new() }.pool()?.enter(|team| {
                let [stream, choppy] = [2 * TASK_ROWS, LANES].map(|rows| bench.stream(team, rows));
                let bytes = (4 * threads * bench.bytes(LANES)) as f64;
                let phase_seconds = (bytes / choppy - bytes / stream).max(0.0);
                Set { threads, gemm: bench.gemm(team), stream, phase_seconds }
            });
            this.sets.push(set);
        }
        this.was_busy |= Self::is_busy()?;
        let mut probe = FlashProbe::new(&file, reader, None)?;
        let mut everyone = Placement { threads: most, cores: Vec::new() }.pool()?;
        this.contention = everyone.enter(|team| probe.contention(team, &bout))?;
        Ok(this)
    }
}
