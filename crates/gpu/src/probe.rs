//! Measures a GPU with the shaders themselves.

use std::time::{Duration, Instant};

use kernels::{Activation, BLOCK, Encoding, Kernels, MAX_ROWS};

use crate::{
    Adapter, Form, Function, Gate, Kind, Layout, Program, Result, Room, Shape, Slab, Visit,
};

const WIDTH: usize = 4096;
/// The tokens of a batch.
const BATCH: usize = 16;
/// A trial stops growing once it takes this long, so a slow adapter is measured quickly too.
const LONG_ENOUGH: Duration = Duration::from_millis(20);

/// What a GPU can do. Rates are per second, and leave out the synchronization.
#[derive(Debug)]
pub struct Profile {
    /// The adapter's name.
    pub name: String,
    /// What the adapter is.
    pub kind: Kind,
    /// Bytes of dense clusters, for one token.
    pub stream: f64,
    /// Bytes of bundles, of which a quarter are picked.
    pub rows: f64,
    /// Multiply-adds in a batch.
    pub gemm: f64,
    /// Submitting next to no work, and reading its result.
    pub sync_seconds: f64,
}

impl Profile {
    /// It sweeps about `bytes` of the GPU's memory.
    pub fn measure(adapter: &Adapter, bytes: usize) -> Result<Self> {
        let q4 = Encoding::q4(std::array::from_fn(|i| i as i8 - 8));
        let dense = Shape {
            form: Form::Dense,
            function: Function { gate: Gate::Silu, rectifies_up: false },
            encodings: (q4, Some(q4), q4),
            inputs: WIDTH,
            neurons: MAX_ROWS,
            outputs: WIDTH,
        };
        let mut layout = Layout::default();
        let clusters = layout.slab_clusters(&Shape { form: Form::Bundles, ..dense });
        let count = (bytes / (clusters * dense.bytes())).max(1);
        let slabs: Vec<_> = (0..count).map(|_| layout.slab(dense, clusters)).collect();
        // The same bytes serve as bundles.
        let as_bundles =
            |slab: &Slab| Slab { shape: Shape { form: Form::Bundles, ..dense }, ..*slab };
        let bundles: Vec<_> = slabs.iter().map(as_bundles).collect();
        let least = Slab {
            shape: Shape { inputs: BLOCK, neurons: BLOCK, outputs: BLOCK, ..dense },
            clusters: 1,
            ..slabs[0]
        };

        let visits = Room::visit(&bundles[0], WIDTH).times(count);
        let room = Room::row(WIDTH, WIDTH).and(visits).times(BATCH);
        let (mut device, mut program) = (adapter.open(&layout, room, room)?, Program::new(room));
        // Scattered bytes, but none so large that two make an f16 of 1 or more.
        let scatter = |i: usize| ((i as u32).wrapping_mul(0x9e37_79b9) >> 24) as u8 & 0xb7;
        let weights: Vec<_> = (0..dense.stored_bytes()).map(scatter).collect();
        for slab in &slabs {
            (0..clusters).try_for_each(|index| device.write(slab.cluster(index), &weights))?;
        }
        let mut input = [Activation::default(); WIDTH / BLOCK];
        Kernels::scalar().quantize(&[0.01; WIDTH], &mut input);

        let mut time = |slabs: &[Slab], tokens: usize| {
            let start = Instant::now();
            program.begin(std::iter::repeat_n(&input[..], tokens), tokens, WIDTH);
            let visit = |token| Visit { input: token, output: token, weight: 1.0 };
            slabs.iter().for_each(|slab| program.visit(slab, tokens, visit, |_, _| u128::MAX / 15));
            device.add(&mut program)?;
            device.submit()?;
            device.collect(|_| {}).map(|_| start.elapsed())
        };
        let sync = median(31, || time(std::slice::from_ref(&least), 1))?;
        let mut slabs_per_second = |slabs: &[Slab], tokens| {
            let mut used = 1;
            time(&slabs[..1], tokens)?; // Some drivers compile a shader on its first use.
            while used < count && time(&slabs[..used], tokens)? < LONG_ENOUGH {
                used = count.min(2 * used);
            }
            let taken = median(3, || time(&slabs[..used], tokens))?;
            Ok(used as f64 / taken.saturating_sub(sync).max(taken / 4).as_secs_f64())
        };
        let slab_bytes = (clusters * dense.stored_bytes()) as f64;
        Ok(Self {
            name: adapter.name(),
            kind: adapter.kind(),
            stream: slabs_per_second(&slabs, 1)? * slab_bytes,
            rows: slabs_per_second(&bundles, 1)? * slab_bytes / 4.0,
            gemm: slabs_per_second(&slabs, BATCH)?
                * (BATCH * clusters * MAX_ROWS * 3 * WIDTH) as f64,
            sync_seconds: sync.as_secs_f64(),
        })
    }
}

fn median(rounds: usize, trial: impl FnMut() -> Result<Duration>) -> Result<Duration> {
    let mut times = std::iter::repeat_with(trial).take(rounds).collect::<Result<Vec<_>>>()?;
    Ok(*times.select_nth_unstable(rounds / 2).1)
}
