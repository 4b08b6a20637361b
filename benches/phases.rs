//! The team against plain rayon, on a token's worth of short phases with serial work between.

use std::hint::black_box;

use criterion::Criterion;
use platform::{Cores, Pool};
use rayon::prelude::*;

const PHASES: usize = 150;

fn work(values: &mut [f32]) {
    black_box(values).iter_mut().for_each(|value| *value = (*value + 1.0).sqrt());
}

fn main() {
    let threads = Cores::detect().usable();
    let (mut shared, mut serial) = (vec![0.0; 1 << 16], vec![0.0; 1 << 13]);
    let task = shared.len() / (4 * threads);
    let mut criterion = Criterion::default().sample_size(20).configure_from_args();

    let mut pool = Pool::new(Cores::detect(), threads).unwrap();
    criterion.bench_function("phases/team", |bencher| {
        bencher.iter(|| {
            pool.enter(|team| {
                for _ in 0..PHASES {
                    work(&mut serial);
                    team.share(shared.chunks_mut(task), |values, _| work(values));
                }
            });
        });
    });

    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
    criterion.bench_function("phases/par_chunks", |bencher| {
        bencher.iter(|| {
            pool.install(|| {
                for _ in 0..PHASES {
                    work(&mut serial);
                    shared.par_chunks_mut(task).for_each(work);
                }
            });
        });
    });
    criterion.final_summary();
}
