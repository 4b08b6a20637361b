//! Measures this device with the engine's own kernels, threads and readers.

mod compute;
mod flash;

use std::path::Path;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use engine::format::ModelFile;
use engine::memory::ThreadPlacement;
use engine::{Error, Interrupt, Result};
use kernels::{Kernels, LANES};
use platform::flash::ReaderKind;
use platform::{Arena, Class, Cores, lock};

use self::compute::{Bench, TASK_ROWS, rate};
use self::flash::FlashProbe;
use crate::device::{ClassName, CoreClass, CoreSet, Device, Gpu};

/// The time for flash, which the classes share.
const FLASH_TIME: Duration = Duration::from_millis(2100);
const MOST_THREADS: usize = 64;
/// The numbers of threads to try, besides those that end a class.
const TEAM_SIZES: [usize; 12] = [1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, MOST_THREADS];

/// What to measure a device with.
pub struct ProbeOptions<'a> {
    /// The name for the profile.
    pub name: &'a str,
    /// The bytes that the system can spare, for the profile.
    pub memory: usize,
    /// A file of a few MiB or more, on the disk that is to be measured.
    pub file: &'a Path,
    /// The instruction set.
    pub kernels: Kernels,
    /// The way of reading.
    pub reader: ReaderKind,
    /// The memory to sweep. It should be well beyond the last-level cache.
    pub sweep_bytes: usize,
}

/// A profile that has just been measured.
pub struct Measurement {
    /// The profile, with no GPU.
    pub device: Device,
    /// Whether other programs took the cores meanwhile, so that the rates are too low.
    pub was_busy: bool,
}

/// Whether other programs are using the cores now. It takes a tenth of a second.
///
/// A thread spins on each core. Together they lose half of a core's time to each busy program.
pub fn is_busy() -> Result<bool> {
    const SPELL: Duration = Duration::from_millis(100);
    let threads = Cores::detect().usable().min(MOST_THREADS);
    let mut everyone = ThreadPlacement { threads, cores: Vec::new() }.pool()?;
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

/// Measures the cores, the memory and the disk. It takes a few seconds.
pub fn measure(options: &ProbeOptions, interrupt: &mut Interrupt) -> Result<Measurement> {
    let bytes = options.sweep_bytes.max(8 << 20);
    let refused = |source| Error::Resource { what: "memory to measure this device", source };
    let mut memory = Arena::new(bytes, 64).map_err(refused)?.take(bytes);
    let bench = Bench::new(options.kernels, &mut memory);
    let bout = || _ = bench.in_cache(4 * LANES, 1);

    let (cores, file) = (Cores::detect(), ModelFile::open(options.file)?);
    let (mut classes, mut team_sizes) = (Vec::<CoreClass>::new(), Vec::from(TEAM_SIZES));
    let mut was_busy = is_busy()?;
    for (class, ids) in cores.classes() {
        let alone = ThreadPlacement { threads: 1, cores: ids[..1].into() };
        let mut probe = FlashProbe::new(&file, options.reader, Some(ids[0]))?;
        let time = FLASH_TIME / cores.classes().count() as u32;
        classes.push(alone.pool()?.enter(|team| -> Result<_> {
            Ok(CoreClass {
                name: name_of(class),
                cores: ids,
                gemv: rate(|| bench.in_cache(TASK_ROWS, 1)),
                gemm: bench.gemm(team),
                attention: bench.attention(),
                stream: bench.stream(team, 2 * TASK_ROWS),
                rows: bench.rows(),
                checksum: bench.checksum(),
                reads: probe.run(time, &bout, interrupt)?,
            })
        })?);
        was_busy |= is_busy()?;
        team_sizes.push(classes.iter().map(|class| class.cores.len()).sum());
    }

    let (most, mut sets) = (cores.usable().min(MOST_THREADS), Vec::new());
    for threads in (1..=most).filter(|threads| team_sizes.contains(threads) || *threads == most) {
        interrupt()?;
        sets.push(ThreadPlacement { threads, cores: Vec::new() }.pool()?.enter(|team| {
            let [stream, choppy] = [2 * TASK_ROWS, LANES].map(|rows| bench.stream(team, rows));
            let bytes = (4 * threads * bench.bytes(LANES)) as f64;
            let phase_seconds = (bytes / choppy - bytes / stream).max(0.0);
            CoreSet { threads, gemm: bench.gemm(team), stream, phase_seconds }
        }));
    }
    was_busy |= is_busy()?;
    let mut probe = FlashProbe::new(&file, options.reader, None)?;
    let mut everyone = ThreadPlacement { threads: most, cores: Vec::new() }.pool()?;
    let device = Device {
        name: options.name.into(),
        origin: "measured".into(),
        memory: options.memory,
        kernels: options.kernels.name().into(),
        reader: probe.name().into(),
        classes,
        sets,
        contention: everyone.enter(|team| probe.contention(team, &bout))?,
        gpu: None,
    };
    Ok(Measurement { device, was_busy })
}

/// The name of the GPU that a load would use.
pub fn find_gpu() -> Result<String> {
    Ok(gpu::Adapter::find()?.name())
}

/// Measures the GPU that a load would use, in about `sweep_bytes` of its memory.
pub fn measure_gpu(sweep_bytes: usize) -> Result<Gpu> {
    let gpu::Profile { name, kind, stream, rows, gemm, sync_seconds } =
        gpu::Profile::measure(&gpu::Adapter::find()?, sweep_bytes)?;
    Ok(Gpu { name, kind, stream, rows, gemm, sync_seconds })
}

fn name_of(class: Class) -> ClassName {
    match class {
        Class::Big => ClassName::Big,
        Class::Middle => ClassName::Middle,
        Class::Little => ClassName::Little,
        Class::Sibling => ClassName::Sibling,
    }
}
