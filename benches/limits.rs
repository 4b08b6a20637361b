//! `limits FILE THREADS`: prints, as JSON, what the memory, the cores and the disk under FILE can do
//! in a second. Those are bytes, int8 multiply-adds and bytes.

use std::error::Error;
use std::hash::{BuildHasher, RandomState};
use std::hint::black_box;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kernels::Kernels;
use platform::flash::{FlashFile, Reader, ReaderOptions, Span};
use platform::{Arena, Cores, Pool};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const READING_TIME: Duration = Duration::from_millis(250);

/// The best of several sweeps that load one word from each cache line, and compute nothing.
fn memory(threads: usize) -> Result<f64> {
    const BYTES: usize = 1 << 30;
    let mut buffer = Arena::new(BYTES, 64)?.take(BYTES);
    buffer.fill(1);
    let lines: &[[u64; 8]] = bytemuck::cast_slice(&buffer);
    let sweep = |lines: &[[u64; 8]], _| {
        // One stream alone does not keep enough loads in flight.
        let quarter = lines.len() / 4;
        let across =
            |line: usize| (0..4).fold(0, |sum, part| sum ^ lines[part * quarter + line][0]);
        black_box((0..quarter).fold(0, |sum, line| sum ^ across(line)));
    };
    let fastest = Pool::new(Cores::detect(), threads)?.enter(|team| {
        let time = |_| {
            let start = Instant::now();
            team.share(lines.chunks(1 << 16), sweep);
            start.elapsed()
        };
        (0..12).map(time).min().unwrap_or_default()
    });
    Ok(BYTES as f64 / fastest.as_secs_f64())
}

/// The median of a few spells in which every thread multiplies in its registers.
fn int8(threads: usize) -> Result<f64> {
    const TASKS: usize = 64;
    let (kernels, rounds) = (Kernels::best(), 1 << 19);
    let products = (TASKS * threads * kernels.bare_products(rounds)) as f64;
    Ok(Pool::new(Cores::detect(), threads)?.enter(|team| {
        median([(); 5].map(|()| {
            let start = Instant::now();
            team.share(0..TASKS * threads, |_, _| _ = kernels.bare_products(rounds));
            products / start.elapsed().as_secs_f64()
        }))
    }))
}

fn median<const N: usize>(mut values: [f64; N]) -> f64 {
    values.sort_by(f64::total_cmp);
    values[N / 2]
}

/// Reads of `bytes` that are `stride` such reads apart, with `depth` of them always in flight.
#[derive(Clone, Copy)]
struct Pattern {
    bytes: usize,
    stride: u64,
    depth: usize,
}

fn read_rate(file: &Arc<FlashFile>, Pattern { bytes, stride, depth }: Pattern) -> Result<f64> {
    let places = file.metadata()?.len() / bytes as u64;
    // A fresh start keeps a trial from reading what the last one left in a cache.
    let mut place = RandomState::new().hash_one(0) % places;
    let mut next = || {
        place = (place + stride) % places;
        Span { offset: place * bytes as u64, bytes }
    };
    let mut reader = Reader::new(file, ReaderOptions::default())?;
    let room = (depth * bytes).next_multiple_of(Arena::HUGE_PAGE);
    let mut arena = Arena::new(room, Arena::HUGE_PAGE)?;
    let mut idle = Vec::from_iter((0..depth).map(|_| arena.take(bytes)));
    idle.iter_mut().for_each(|buffer| buffer.fill(0));
    let (start, mut reads) = (Instant::now(), 0);
    while start.elapsed() < READING_TIME || reader.in_flight() > 0 {
        if start.elapsed() < READING_TIME {
            idle.drain(..).for_each(|buffer| reader.start(0, next(), buffer));
        }
        // Taking in all that has landed lets the next reads go out in one system call.
        let mut landed = Some(reader.wait()?);
        while let Some(done) = landed {
            done.result?;
            idle.push(done.buffer);
            reads += 1;
            landed = reader.poll(Duration::ZERO)?;
        }
    }
    Ok((reads * bytes) as f64 / start.elapsed().as_secs_f64())
}

/// Finds the pattern that the disk serves best, and takes the median of its rate over a few seconds.
fn flash(path: &Path) -> Result<f64> {
    let file = Arc::new(FlashFile::open(path)?);
    let mut trials = Vec::new();
    for (kib, depth) in [(128, 32), (512, 8), (512, 48), (1024, 16)] {
        for stride in [1, 10_007] {
            let pattern = Pattern { bytes: kib << 10, stride, depth };
            trials.push((read_rate(&file, pattern)?, pattern));
        }
    }
    let (_, best) = trials.into_iter().max_by(|a, b| a.0.total_cmp(&b.0)).ok_or("no pattern")?;
    let mut rates = [0.0; 9];
    for rate in &mut rates {
        *rate = read_rate(&file, best)?;
    }
    Ok(median(rates))
}

fn main() -> Result<()> {
    let [_, path, threads] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: limits FILE THREADS".into());
    };
    let (threads, flash) = (threads.parse()?, flash(Path::new(path))?);
    let (memory, int8) = (memory(threads)?, int8(threads)?);
    println!(r#"{{"memory": {memory:.0}, "int8": {int8:.0}, "flash": {flash:.0}}}"#);
    Ok(())
}
