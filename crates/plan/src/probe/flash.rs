//! Measures a disk as the engine uses it: random reads, issued between bouts of compute.

use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use engine::format::ModelFile;
use engine::{Error, Interrupt, Result};
use platform::flash::{Completion, QUEUE_DEPTH, Reader, ReaderKind, ReaderOptions, Span};
use platform::{Buffer, Team};

use crate::device::Reads;

const SIZES: [usize; 7] = [4 << 10, 16 << 10, 64 << 10, 128 << 10, 256 << 10, 512 << 10, 1 << 20];
/// The most bytes in flight.
const WINDOW: usize = 16 << 20;

pub(super) struct FlashProbe<'a> {
    file: &'a ModelFile,
    length: u64,
    reader: Reader,
    /// Random, so that a disk cannot have cached the last measurement's reads.
    state: u64,
}

fn median<const N: usize>(mut values: [f64; N]) -> f64 {
    values.sort_by(f64::total_cmp);
    values[N / 2]
}

impl<'a> FlashProbe<'a> {
    /// If there is a `core`, it must be run there, where the threads of a pread pool will be too.
    pub fn new(file: &'a ModelFile, kind: ReaderKind, core: Option<usize>) -> Result<Self> {
        let length = file.bytes()?;
        if length < 2 * SIZES[SIZES.len() - 1] as u64 {
            return Err(Error::Argument("a disk cannot be measured on so small a file".into()));
        }
        let shared_cores = core.as_slice();
        let reader = file.reader(ReaderOptions { kind, shared_cores, ..Default::default() })?;
        Ok(Self { file, length, reader, state: RandomState::new().hash_one(core) })
    }

    pub fn name(&self) -> &'static str {
        self.reader.name()
    }

    /// `compute` does a few microseconds of work.
    pub fn run(
        &mut self,
        time: Duration,
        compute: &dyn Fn(),
        interrupt: &mut Interrupt,
    ) -> Result<Vec<Reads>> {
        // The sizes take turns, and the median counts, so that a bad moment is not remembered.
        const ROUNDS: usize = 5;
        let trial = time / (5 * ROUNDS * SIZES.len()) as u32;
        let mut trials = [[[0.0; 3]; SIZES.len()]; ROUNDS];
        for (result, bytes) in trials.as_flattened_mut().iter_mut().zip(SIZES.into_iter().cycle()) {
            interrupt()?;
            let mut idle = self.buffers(bytes)?;
            let [bandwidth, cpu] = self.saturate(bytes, &mut idle, 4 * trial, compute)?;
            *result = [bandwidth, cpu, self.latency(bytes, &mut idle, trial, interrupt)?];
        }
        let reads = |(index, bytes): (usize, usize)| {
            let [bandwidth, cpu_seconds, latency_seconds] =
                [0, 1, 2].map(|field| median(trials.map(|round| round[index][field])));
            Reads { bytes, bandwidth, cpu_seconds, latency_seconds }
        };
        Ok(SIZES.into_iter().enumerate().map(reads).collect())
    }

    /// The share of its speed that the disk loses when the whole team computes, and not just one
    /// thread. Whatever serves the reads, in a virtual machine above all, may need a core too.
    pub fn contention(&mut self, team: &Team, compute: &(dyn Fn() + Sync)) -> Result<f64> {
        const BYTES: usize = 256 << 10;
        // A quota or a power limit takes some tenths of a second to bite.
        const TRIAL: Duration = Duration::from_millis(600);
        if team.threads() == 1 {
            return Ok(0.0);
        }
        let mut idle = self.buffers(BYTES)?;
        let [alone, _] = self.saturate(BYTES, &mut idle, TRIAL / 2, compute)?;
        let (mut crowded, start) = (Ok([alone; 2]), Instant::now());
        let mut reading = Some((self, &mut idle, &mut crowded));
        team.share((0..team.threads()).map(|_| reading.take()), |reading, _| {
            if let Some((probe, idle, result)) = reading {
                *result = probe.saturate(BYTES, idle, TRIAL, compute);
            }
            while start.elapsed() < TRIAL {
                compute();
            }
        });
        Ok((1.0 - crowded?[0] / alone).max(0.0))
    }

    /// Takes back the buffers of the reads that have landed, in a trial that began at `start`.
    fn reap(&mut self, idle: &mut Vec<Buffer>, start: Instant) -> Result<()> {
        // Only a wait counts towards giving up on a dead disk.
        let mut patience = Duration::from_secs(start.elapsed().as_secs().min(1));
        while let Some(done) = (self.reader.poll(std::mem::take(&mut patience)))
            .map_err(|error| self.file.unreadable(error))?
        {
            idle.push(self.landed(done)?);
        }
        Ok(())
    }

    fn buffers(&self, bytes: usize) -> Result<Vec<Buffer>> {
        let (room, depth) = (bytes + self.file.alignment(), QUEUE_DEPTH.min(WINDOW / bytes));
        let mut arena = self.file.huge_arena(depth * room)?;
        let mut buffers: Vec<_> = (0..depth).map(|_| arena.take(room)).collect();
        buffers.iter_mut().for_each(|buffer| buffer.fill(0));
        Ok(buffers)
    }

    fn start(&mut self, bytes: usize, buffer: Buffer) {
        self.state = self.state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        let offset = (self.state >> 24) % (self.length / bytes as u64) * bytes as u64;
        self.reader.start(0, Span { offset, bytes }, buffer);
    }

    fn landed(&self, Completion { buffer, result, .. }: Completion) -> Result<Buffer> {
        result.map(|()| buffer).map_err(|error| self.file.unreadable(error))
    }

    /// The bandwidth, and the cost of a read. That is the time which `compute` did not get, and so
    /// includes interrupts, and the threads of a pool.
    fn saturate(
        &mut self,
        bytes: usize,
        idle: &mut Vec<Buffer>,
        time: Duration,
        compute: &dyn Fn(),
    ) -> Result<[f64; 2]> {
        let bout = median([(); 101].map(|()| {
            let start = Instant::now();
            compute();
            start.elapsed().as_secs_f64()
        }));
        let (start, batch, mut bouts, mut reads) = (Instant::now(), idle.len() / 4, 0.0, 0.0);
        while start.elapsed() < time || self.reader.in_flight() > 0 {
            if idle.len() >= batch && start.elapsed() < time {
                reads += idle.len() as f64;
                idle.drain(..).for_each(|buffer| self.start(bytes, buffer));
            }
            self.reap(idle, start)?;
            compute();
            bouts += 1.0;
        }
        let (elapsed, reads) = (start.elapsed().as_secs_f64(), f64::max(reads, 1.0));
        Ok([reads * bytes as f64 / elapsed, (elapsed - bouts * bout).max(0.0) / reads])
    }

    fn latency(
        &mut self,
        bytes: usize,
        idle: &mut Vec<Buffer>,
        time: Duration,
        interrupt: &mut Interrupt,
    ) -> Result<f64> {
        let (start, mut reads) = (Instant::now(), 0.0);
        while (reads == 0.0 || start.elapsed() < time)
            && let Some(buffer) = idle.pop()
        {
            self.start(bytes, buffer);
            let done = self.file.wait(&mut self.reader, interrupt)?;
            idle.push(self.landed(done)?);
            reads += 1.0;
        }
        Ok(start.elapsed().as_secs_f64() / reads)
    }
}
