//! No job starves another. One thread reads all the jobs, so each test counts tokens, and not time.

use engine::{Cancellation, Error, Generation, LoadOptions, Mode, Model, Request};

use crate::tiny::{Noise, Tiny, scarce};

/// A job of `count` requests, which has been read as far as its first token.
fn started(model: &Model, count: usize, prompt_length: usize, max_tokens: usize) -> Generation {
    let mut noise = Noise(prompt_length as u64);
    let request = |_| Request {
        prompt: (0..prompt_length).map(|_| noise.below(26) as u32).collect(),
        max_tokens: Some(max_tokens),
        ..Request::default()
    };
    let requests: Vec<_> = (0..count).map(request).collect();
    let mut job = Generation::new(model, &requests, Cancellation::default()).unwrap();
    job.step(model, &mut || Ok(())).unwrap().unwrap();
    job
}

/// How many more tokens have been drawn for `job` in the passes that others ran.
fn tokens_waiting(model: &Model, job: &mut Generation) -> usize {
    let mut take = || job.step(model, &mut || Err(Error::Interrupted)).ok().flatten().map(drop);
    std::iter::from_fn(&mut take).count()
}

fn load(tiny: &Tiny, spare: usize, chunk: usize) -> Model {
    let mut options: LoadOptions = scarce(&tiny.open(), Mode::Auto, 1, spare);
    options.schedule.chunk = chunk;
    Model::load(tiny.open(), &options, &mut || Ok(())).unwrap()
}

#[test]
fn a_long_prompt_is_not_overtaken_by_every_short_one() {
    let model = load(&Tiny::all()[0], 64 << 20, 16);
    let mut many = started(&model, 200, 16, 1);
    started(&model, 1, 150, 1);
    assert!((1..50).contains(&tokens_waiting(&model, &mut many)));
}

#[test]
fn a_request_that_needs_all_the_room_gets_it_before_a_batch_ends() {
    let model = load(&Tiny::all()[0], 0, 16);
    let mut many = started(&model, 40, 4, 3);
    started(&model, 1, 250, 1);
    assert!(tokens_waiting(&model, &mut many) < 60);
}

#[test]
fn a_long_prompt_goes_by_in_slices_also_with_predictors() {
    let [dense, _, sparse] = &Tiny::all();
    for tiny in [dense, sparse] {
        let model = load(tiny, 64 << 20, 256);
        let mut stream = started(&model, 1, 4, 100);
        started(&model, 1, 250, 1);
        assert!(tokens_waiting(&model, &mut stream) >= 3);
    }
}
