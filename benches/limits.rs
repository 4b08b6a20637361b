//! `limits memory|flash FILE THREADS`: prints the most bytes a second that it delivers.

use std::error::Error;
use std::hint::black_box;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use platform::flash::{FlashFile, Reader, ReaderOptions, Span};
use platform::{Arena, Cores, Pool};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The best of several sweeps that load one word from each cache line, and compute nothing.
fn memory(threads: usize) -> Result<f64> {
    const BYTES: usize = 1 << 30;
    let mut buffer = Arena::new(BYTES, 64)?.take(BYTES);
    buffer.fill(1);
    let lines: &[[u64; 8]] = bytemuck::cast_slice(&buffer);
    let sweep = |lines: &[[u64; 8]], _| {
        // One stream alone does not keep enough loads in flight.
        let (first, second) = lines.split_at(lines.len() / 2);
        black_box(first.iter().zip(second).fold(0, |sum, (a, b)| sum ^ a[0] ^ b[0]));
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

/// Reads of `bytes` that are `stride` such reads apart, with `depth` of them always in flight.
fn flash(file: &Arc<FlashFile>, bytes: usize, stride: u64, depth: usize) -> Result<f64> {
    let places = file.metadata()?.len() / bytes as u64;
    let mut place = 0;
    let mut next = || {
        place = (place + stride) % places;
        Span { offset: place * bytes as u64, bytes }
    };
    let mut reader = Reader::new(file, ReaderOptions::default())?;
    let mut arena = Arena::new(depth * bytes, file.alignment())?;
    let (start, mut reads) = (Instant::now(), 0);
    (0..depth).for_each(|_| reader.start(0, next(), arena.take(bytes)));
    while start.elapsed() < Duration::from_millis(500) {
        let done = reader.wait()?;
        done.result?;
        reader.start(0, next(), done.buffer);
        reads += 1;
    }
    Ok((reads * bytes) as f64 / start.elapsed().as_secs_f64())
}

fn main() -> Result<()> {
    let [_, medium, path, threads] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: limits memory|flash FILE THREADS".into());
    };
    if medium == "memory" {
        println!("{:.0}", memory(threads.parse()?)?);
        return Ok(());
    }
    let file = Arc::new(FlashFile::open(Path::new(path))?);
    let mut fastest = 0f64;
    for (kib, depth) in [(128, 32), (512, 8), (512, 48), (1024, 16)] {
        for stride in [1, 10_007] {
            fastest = fastest.max(flash(&file, kib << 10, stride, depth)?);
        }
    }
    println!("{fastest:.0}");
    Ok(())
}
