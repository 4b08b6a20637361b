//! Generating allocates nothing, whatever is sampled, read or evicted.
//!
//! This runs without the test harness, which allocates when it reports a test as slow.

mod tiny;

use std::alloc::System;

use engine::{Generation, LoadOptions, Mode, Model, Request, Sampling};
use platform::flash::ReaderKind;
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};
use tiny::{CONTEXT, Tiny, scarce};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

/// It uses one thread: with more, rayon allocates one job as each step enters the pool.
fn main() {
    // No model uses a reader in its own way, so one of them is enough for a third reader.
    let mut aio = cfg!(target_os = "linux").then_some((ReaderKind::Aio, 0));
    for tiny in Tiny::all().into_iter().chain(Tiny::with_checkpoints()) {
        let readers = [(ReaderKind::Auto, 0), (ReaderKind::Pread, 2)].into_iter().chain(aio.take());
        for (reader, extra_samples) in readers {
            let options = LoadOptions {
                reader,
                speculate: true,
                ..scarce(&tiny.open(), Mode::Auto, 1, 100_000)
            };
            let model = Model::load(tiny.open(), &options, &mut || Ok(())).unwrap();
            let sampling = Sampling {
                temperature: 1.0,
                top_k: 20,
                top_p: 0.9,
                min_p: 0.01,
                repetition_penalty: 1.1,
            };
            let request = Request {
                prompt: vec![1; 20],
                sampling,
                extra_samples,
                max_tokens: Some(CONTEXT - 20),
                logprobs: Some(3),
                stop: vec!["a!".into()],
                ..Default::default()
            };
            let mut generation = Generation::new(&model, &[request], Default::default()).unwrap();
            generation.step(&model, &mut || Ok(())).unwrap();

            let region = Region::new(ALLOCATOR);
            let mut stats = engine::Stats::default();
            while let Some(step) = generation.step(&model, &mut || Ok(())).unwrap() {
                stats = step.stats;
            }
            let change = region.change();
            assert_eq!((change.allocations, change.reallocations), (0, 0));
            assert!(
                stats.generated_tokens == CONTEXT - 20 && stats.neuron_hits < stats.neuron_uses
            );
        }
    }
}
