//! Many sequences on one model, through random forks, rewinds, evictions, resizes, interrupts, failed
//! reads and restores from disk. Each must get the bits that it gets alone on a fresh model.

use std::sync::{Arc, Mutex};

use engine::{
    Cancellation, Error, Generation, LoadOptions, Mode, Model, PromptCacheOptions, Request,
    Sampling,
};

use crate::faulty::{Fault, load};
use crate::tiny::{CONTEXT, Noise, Tiny, scarce};

const VOCABULARY: usize = 26;

/// A token, and the bits of its log-probability, which depend on all of that position's logits.
#[derive(Clone, Copy, Debug, PartialEq)]
struct Drawn {
    token: u32,
    logprob: u32,
}

/// A generation in progress, and what each of its answers has yet to give.
struct Open {
    generation: Generation,
    cancellation: Cancellation,
    expected: Vec<Vec<Drawn>>,
}

/// What happened in a run. A test that met none of these would prove little.
#[derive(Debug, Default)]
struct Tally {
    tokens: usize,
    reused_tokens: usize,
    interrupts: usize,
    failed_reads: usize,
    resizes: usize,
}

struct Trial {
    noise: Noise,
    fresh: Model,
    /// The prompts and answers so far, which later prompts branch from.
    texts: Vec<Vec<u32>>,
    /// With predictors, a token's logits depend on whether it was decoded. All prompts then have
    /// this one length, so that none contains an answer.
    fixed_length: Option<usize>,
    tally: Tally,
}

fn drawn(step: &engine::Step) -> Drawn {
    Drawn { token: step.token.unwrap(), logprob: step.likelihood.unwrap().drawn.to_bits() }
}

impl Trial {
    fn tokens(&mut self, count: usize) -> Vec<u32> {
        (0..count).map(|_| self.noise.below(VOCABULARY) as u32).collect()
    }

    /// Some or all of an earlier text, and then new tokens.
    fn prompt(&mut self) -> Vec<u32> {
        let mut prompt = self.texts[self.noise.below(self.texts.len())].clone();
        if self.noise.below(2) == 0 {
            prompt.truncate(self.noise.below(prompt.len() + 1));
        }
        let most_new = [2, 12, 150][self.noise.below(3)];
        let new = self.fixed_length.unwrap_or(1 + self.noise.below(most_new));
        prompt.extend(self.tokens(new));
        prompt.truncate(self.fixed_length.unwrap_or(CONTEXT - 20));
        prompt
    }

    fn request(&mut self) -> Request {
        let prompt = self.prompt();
        Request {
            max_tokens: Some((1 + self.noise.below(30)).min(CONTEXT - prompt.len())),
            prompt,
            // Greedy answers repeat themselves, so guesses are made and often right.
            sampling: Sampling { temperature: self.noise.below(2) as f32, ..Sampling::default() },
            extra_samples: self.noise.below(5).saturating_sub(2),
            seed: self.noise.below(3) as u64,
            logprobs: Some(0),
            ..Request::default()
        }
    }

    fn alone(&mut self, request: Request) -> Vec<Drawn> {
        self.fresh.reset(&mut || Ok(())).unwrap();
        let (mut text, mut answer) = (request.prompt.clone(), Vec::new());
        let mut generation =
            Generation::new(&self.fresh, &[request], Cancellation::default()).unwrap();
        while let Some(step) = generation.step(&self.fresh, &mut || Ok(())).unwrap() {
            assert_eq!(step.stats.reused_tokens, 0);
            answer.push(drawn(&step));
        }
        text.extend(answer.iter().map(|drawn| drawn.token));
        self.texts.push(text);
        answer
    }

    fn open(&mut self, model: &Model) -> Open {
        let requests: Vec<_> = (0..1 + self.noise.below(2)).map(|_| self.request()).collect();
        let samples = requests.iter().flat_map(|request| {
            let seeds = (request.seed..).take(request.extra_samples + 1);
            seeds.map(|seed| Request { seed, extra_samples: 0, ..request.clone() })
        });
        let expected = samples.map(|sample| self.alone(sample)).collect();
        let cancellation = Cancellation::default();
        let generation = Generation::new(model, &requests, cancellation.clone()).unwrap();
        Open { generation, cancellation, expected }
    }

    /// Asks for one token, with `polls` before an interrupt. Returns whether the generation goes on.
    fn step(&mut self, model: &Model, open: &mut Open, mut polls: usize) -> bool {
        let mut interrupt =
            || polls.checked_sub(1).map(|left| polls = left).ok_or(Error::Interrupted);
        match open.generation.step(model, &mut interrupt) {
            Ok(Some(step)) => {
                assert_eq!(drawn(&step), open.expected[step.index].remove(0));
                assert_eq!(step.finish.is_some(), open.expected[step.index].is_empty());
                self.tally.tokens += 1;
                self.tally.reused_tokens += step.finish.map_or(0, |_| step.stats.reused_tokens);
            }
            Ok(None) => {
                assert!(
                    open.cancellation.is_cancelled() || open.expected.iter().all(Vec::is_empty)
                );
                return false;
            }
            Err(Error::Interrupted) => self.tally.interrupts += 1,
            Err(Error::Read { .. } | Error::Damaged { .. }) => self.tally.failed_reads += 1,
            Err(other) => panic!("{other}"),
        }
        true
    }

    /// How many tokens of one long prompt `model` does not have to compute.
    fn reuse_of_a_fixed_prompt(&mut self, model: &Model) -> usize {
        let prompt = Vec::from_iter((0..140).map(|position| position * 7 % VOCABULARY as u32));
        let request = Request { prompt, max_tokens: Some(1), extra_samples: 0, ..self.request() };
        let expected = self.alone(request.clone());
        let mut generation = Generation::new(model, &[request], Cancellation::default()).unwrap();
        let step = generation.step(model, &mut || Ok(())).unwrap().unwrap();
        assert_eq!([drawn(&step)], expected[..]);
        step.stats.reused_tokens
    }

    fn score(&mut self, model: &Model) {
        let prompt = self.prompt();
        // With predictors, a continuation that began as some answer does would reuse its state.
        let longest = if self.fixed_length.is_some() { 1 } else { 12 };
        let continuations = [longest, 0, 1].map(|count| self.tokens(count));
        let score = |model: &Model| {
            model.score(&prompt, &continuations, &Cancellation::default(), &mut || Ok(())).unwrap()
        };
        self.fresh.reset(&mut || Ok(())).unwrap();
        assert_eq!(score(model), score(&self.fresh));
    }

    /// Moves the ceiling to anywhere from the least to more than the model can use.
    fn resize(&mut self, model: &Model) {
        let Err(Error::Budget { minimum, .. }) = model.resize(Some(0), 0, &mut || Ok(())) else {
            panic!("no memory should not be enough");
        };
        let most_spare = [1, 100_000, 1_000_000, 50_000_000][self.noise.below(4)];
        let memory = minimum + self.noise.below(most_spare);
        model.resize(Some(memory), 0, &mut || Ok(())).unwrap();
        assert!(model.budget().claimed_bytes <= memory);
        self.tally.resizes += 1;
    }

    fn run(&mut self, model: &Model, fault: &Mutex<Fault>, events: usize) {
        let mut open = Vec::new();
        for _ in 0..events {
            let (event, chosen) = (self.noise.below(200), self.noise.below(open.len().max(1)));
            match event {
                _ if open.is_empty() => open.push(self.open(model)),
                0..12 if open.len() < 5 => open.push(self.open(model)),
                12 => drop(open.remove(chosen)),
                13 => open[chosen].cancellation.cancel(),
                14 => model.reset(&mut || Ok(())).unwrap(),
                15..17 => self.score(model),
                17 => model.logits(&self.tokens(70), false, &mut |_| {}, &mut || Ok(())).unwrap(),
                192.. => self.resize(model),
                _ => {
                    let polls = if event < 50 { self.noise.below(12) } else { usize::MAX };
                    *fault.lock().unwrap() = match event {
                        50..62 => Fault::Lasting,
                        62..74 => Fault::Lying,
                        _ => Fault::None,
                    };
                    if !self.step(model, &mut open[chosen], polls) {
                        open.remove(chosen);
                    }
                    *fault.lock().unwrap() = Fault::None;
                }
            }
        }
        for mut rest in open {
            while self.step(model, &mut rest, usize::MAX) {}
        }
    }
}

#[test]
fn every_answer_is_what_it_would_be_alone() {
    let [dense, mixture, sparse] = &Tiny::all();
    let [hybrid, windowed] = &Tiny::with_checkpoints();
    let cases = [
        (dense, Mode::Auto, 0),
        (mixture, Mode::Auto, 900_000),
        (sparse, Mode::Exact, 300_000),
        (sparse, Mode::Auto, 300_000),
        (hybrid, Mode::Auto, 0),
        (hybrid, Mode::Auto, 700_000),
        (windowed, Mode::Auto, 0),
    ];
    for (seed, (tiny, mode, spare)) in (1..).zip(cases) {
        let folder = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let prompt_cache = PromptCacheOptions { folder: folder.path().into(), most_bytes: 2 << 20 };
        let whole = LoadOptions { mode, context: Some(CONTEXT), ..LoadOptions::default() };
        let fresh = Model::load(tiny.open(), &whole, &mut || Ok(())).unwrap();
        let fixed_length = fresh.budget().predicts.then_some(140);
        let (noise, tally) = (Noise(seed), Tally::default());
        let mut trial = Trial { noise, fresh, texts: vec![vec![]], fixed_length, tally };
        // The second model has only what the first has left on disk.
        for threads in [2, 1] {
            let options = LoadOptions {
                speculate: true,
                prompt_cache: Some(prompt_cache.clone()),
                ..scarce(&tiny.open(), mode, threads, spare)
            };
            let fault = Arc::new(Mutex::new(Fault::None));
            let model = load(tiny.open(), &options, &fault).unwrap();
            if threads == 1 {
                assert!(trial.reuse_of_a_fixed_prompt(&model) >= 64);
            }
            trial.run(&model, &fault, 300);
            trial.reuse_of_a_fixed_prompt(&model);
        }
        let Tally { tokens, reused_tokens, interrupts, failed_reads, resizes } = trial.tally;
        assert!(tokens > 300 && reused_tokens > 300, "{:?}", trial.tally);
        assert!(interrupts > 3 && failed_reads > 3 && resizes > 3, "{:?}", trial.tally);
        assert!(folder.path().read_dir().unwrap().count() > 2);
    }
}
