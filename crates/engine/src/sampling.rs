//! Drawing a token from logits, with the filters in the order that transformers applies them.
//!
//! A draw is a race: each token gets an exponential time, keyed by the seed, the position and its
//! id, and runs at the speed of its probability. The winner has exactly that distribution. Two
//! models that nearly agree also tend to have the same winner, which is what lets a draft guess
//! sampled tokens without changing any of them.

use std::array::from_fn;
use std::sync::Arc;

use kernels::{Kernels, LANES};
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::nudges::Nudges;
use crate::text::Tokenizer;

/// How to draw tokens. The default is greedy.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Sampling {
    /// Divides the logits; 0 always takes the likeliest token.
    pub temperature: f32,
    /// Keeps this many of the likeliest tokens; 0 keeps all.
    pub top_k: usize,
    /// Keeps the fewest tokens whose probabilities reach this.
    pub top_p: f32,
    /// Drops tokens less likely than this share of the likeliest.
    pub min_p: f32,
    /// Divides the positive logits, and multiplies the negative ones, of tokens already seen.
    pub repetition_penalty: f32,
}

impl Default for Sampling {
    fn default() -> Self {
        Self { temperature: 0.0, top_k: 0, top_p: 1.0, min_p: 0.0, repetition_penalty: 1.0 }
    }
}

impl Sampling {
    fn is_greedy(&self) -> bool {
        self.temperature < f32::MIN_POSITIVE
    }

    /// Refuses values that are out of range or NaN.
    pub fn validate(&self) -> Result<()> {
        let ranges = [
            ("temperature", self.temperature, 0.0, 1e6),
            ("top_p", self.top_p, 0.0, 1.0),
            ("min_p", self.min_p, 0.0, 1.0),
            ("repetition_penalty", self.repetition_penalty, 1e-6, 1e6),
        ];
        match ranges.into_iter().find(|&(_, value, least, most)| !(least..=most).contains(&value)) {
            Some((name, value, least, most)) => Err(Error::Argument(format!(
                "`{name}` is {value}, but must be from {least} to {most}"
            ))),
            None => Ok(()),
        }
    }
}

/// The most tokens that a [`Likelihood`] can name.
pub(crate) const MAX_ALTERNATIVES: usize = 20;

/// The logarithms of a position's probabilities, before any temperature, penalty or filter.
#[derive(Clone, Copy, Debug)]
pub struct Likelihood {
    /// The log-probability of the token that was drawn.
    pub drawn: f32,
    best: [(u32, f32); MAX_ALTERNATIVES],
    count: usize,
}

impl Likelihood {
    /// The likeliest tokens with their log-probabilities, the best first.
    pub fn best(&self) -> &[(u32, f32)] {
        &self.best[..self.count]
    }
}

/// The log-probability of `token` under a softmax of all the `logits`.
pub(crate) fn log_probability(logits: &[f32], token: u32) -> f64 {
    let peak = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let odds: f64 = logits.iter().map(|logit| f64::from((logit - peak).exp())).sum();
    f64::from(logits[token as usize] - peak) - odds.ln()
}

/// What decides the draws of one answer.
#[derive(Clone, Default)]
pub(crate) struct Draw {
    pub sampling: Sampling,
    pub nudges: Arc<Nudges>,
    /// How many tokens come before the answer's own.
    pub prompt_length: usize,
    pub seed: u64,
}

/// SplitMix64's `index`-th output from `state`.
fn random(state: u64, index: u64) -> u64 {
    let mut z = state.wrapping_add(0x9e37_79b9_7f4a_7c15_u64.wrapping_mul(index + 1));
    z = (z ^ z >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    z ^ z >> 31
}

/// The first two tokens in a draw.
#[derive(Clone, Copy)]
pub(crate) struct Finish {
    pub winner: u32,
    pub runner_up: Option<u32>,
    /// By how many nats the winner is ahead. Another model that nearly agrees with this one has the
    /// same winner unless this is small, and then it often has the runner-up.
    pub margin: f32,
}

/// The two tokens with the lowest costs so far. Of equals, the first that was offered is ahead.
struct Podium {
    costs: [f64; 2],
    tokens: [Option<u32>; 2],
}

impl Podium {
    const EMPTY: Self = Self { costs: [f64::MAX; 2], tokens: [None; 2] };

    fn offer(&mut self, token: u32, cost: f64) {
        if cost < self.costs[0] {
            *self = Self { costs: [cost, self.costs[0]], tokens: [Some(token), self.tokens[0]] };
        } else if cost < self.costs[1] {
            (self.costs[1], self.tokens[1]) = (cost, Some(token));
        }
    }

    /// `nats` turns a cost into a negative log-probability, give or take a constant.
    fn finish(self, nats: fn(f64) -> f64) -> Option<Finish> {
        let margin = (nats(self.costs[1]) - nats(self.costs[0])) as f32;
        Some(Finish { winner: self.tokens[0]?, runner_up: self.tokens[1], margin })
    }
}

/// The first of `runners` to finish, each given with its odds.
fn race(runners: impl Iterator<Item = (f32, u32)>, seed: u64, position: usize) -> Option<Finish> {
    let (key, mut podium) = (random(random(seed, 0), position as u64), Podium::EMPTY);
    for (odds, id) in runners {
        let uniform = (random(key, id.into()) >> 11).cast_signed() as f64 / (1u64 << 53) as f64;
        // The exponential is never below `uniform`, so nearly all lose without their logarithm.
        if uniform < podium.costs[1] * f64::from(odds) {
            podium.offer(id, -(-uniform).ln_1p() / f64::from(odds));
        }
    }
    podium.finish(f64::ln)
}

/// Working memory for sampling.
#[derive(Clone)]
pub(crate) struct Sampler {
    kernels: Kernels,
    vocabulary: usize,
    /// Rows of the head that no token has.
    padding: Vec<u32>,
    scores: Vec<f32>,
    candidates: Vec<(f32, u32)>,
    is_counted: Vec<bool>,
}

impl Sampler {
    pub fn new(kernels: Kernels, vocabulary: usize, tokenizer: &Tokenizer) -> Self {
        let padding =
            (0..vocabulary as u32).filter(|&id| !tokenizer.vocabulary().has(id)).collect();
        Self::with_padding(kernels, vocabulary, padding)
    }

    fn with_padding(kernels: Kernels, vocabulary: usize, padding: Vec<u32>) -> Self {
        let scores = vec![0.0; vocabulary.next_multiple_of(LANES)];
        let (candidates, is_counted) = (Vec::with_capacity(vocabulary), vec![false; vocabulary]);
        Self { kernels, vocabulary, padding, scores, candidates, is_counted }
    }

    /// The token after `seen`, once `restrict` has set the scores of some tokens to minus infinity.
    /// `None` if the logits are not finite.
    pub fn sample_among(
        &mut self,
        logits: &[f32],
        seen: &[u32],
        draw: &Draw,
        restrict: impl FnOnce(&mut [f32]),
    ) -> Option<u32> {
        self.run(logits, seen, draw, restrict).map(|finish| finish.winner)
    }

    /// As [`Self::sample_among`], with the token that came second.
    pub fn run(
        &mut self,
        logits: &[f32],
        seen: &[u32],
        draw: &Draw,
        restrict: impl FnOnce(&mut [f32]),
    ) -> Option<Finish> {
        let options = &draw.sampling;
        let peak = self.score(logits, seen, Some(draw), restrict)?;
        if options.is_greedy() {
            let mut podium = Podium::EMPTY;
            (0..).zip(&self.scores).for_each(|(id, &score)| podium.offer(id, -f64::from(score)));
            return podium.finish(|cost| cost);
        }
        self.kernels.exp(&mut self.scores, peak, options.temperature.recip());
        if options.top_k == 0 && options.top_p == 1.0 && options.min_p == 0.0 {
            return race(self.scores.iter().copied().zip(0..), draw.seed, seen.len());
        }
        self.filter(options);
        race(self.candidates.iter().copied(), draw.seed, seen.len())
    }

    /// How likely the model itself finds `token`, and the `count` likeliest.
    pub fn likelihood(&mut self, logits: &[f32], token: u32, count: usize) -> Likelihood {
        let peak = self.score(logits, &[], None, |_| {}).unwrap_or_default();
        let mut best = [(0, f32::NEG_INFINITY); MAX_ALTERNATIVES];
        let kept = &mut best[..count];
        for (id, &logit) in (0..).zip(&self.scores) {
            if kept.last().is_some_and(|worst| logit > worst.1) {
                let place = kept.partition_point(|other| other.1 >= logit);
                kept[place..].rotate_right(1);
                kept[place] = (id, logit);
            }
        }
        let count = kept.partition_point(|(_, logit)| logit.is_finite());
        self.kernels.exp(&mut self.scores, peak, 1.0);
        let total = peak + self.total().ln();
        let best = best.map(|(id, logit)| (id, logit - total));
        Likelihood { drawn: logits[token as usize] - total, best, count }
    }

    fn total(&self) -> f32 {
        let add = |sums: [f32; LANES], odds: &[f32; LANES]| from_fn(|i| sums[i] + odds[i]);
        self.scores.as_chunks().0.iter().fold([0.0; LANES], add).iter().sum()
    }

    /// Fills `scores` with the penalized logits, and returns the highest. A draft's may be more
    /// or fewer than the model's.
    fn score(
        &mut self,
        logits: &[f32],
        seen: &[u32],
        draw: Option<&Draw>,
        restrict: impl FnOnce(&mut [f32]),
    ) -> Option<f32> {
        let logits = &logits[..logits.len().min(self.vocabulary)];
        let (scores, tail) = self.scores.split_at_mut(logits.len());
        scores.copy_from_slice(logits);
        tail.fill(f32::NEG_INFINITY);
        let penalty = draw.map_or(1.0, |draw| draw.sampling.repetition_penalty);
        for id in seen.iter().filter(|_| penalty != 1.0).map(|&id| id as usize) {
            scores[id] = if logits[id] > 0.0 { logits[id] / penalty } else { logits[id] * penalty };
        }
        if let Some(Draw { nudges, prompt_length, .. }) = draw {
            nudges.apply(&seen[*prompt_length..], &mut self.scores, &mut self.is_counted);
        }
        self.padding.iter().for_each(|&id| self.scores[id as usize] = f32::NEG_INFINITY);
        restrict(&mut self.scores);

        let mut peaks = [f32::NEG_INFINITY; LANES];
        for scores in self.scores.as_chunks::<LANES>().0 {
            peaks = from_fn(|i| if scores[i] > peaks[i] { scores[i] } else { peaks[i] });
        }
        let peak = peaks.into_iter().fold(f32::NEG_INFINITY, f32::max);
        let any_nan = logits.iter().fold(false, |any, logit| any | logit.is_nan());
        (peak.is_finite() && !any_nan).then_some(peak)
    }

    /// Turns `scores`, now odds against the likeliest token, into the candidates that remain.
    fn filter(&mut self, options: &Sampling) {
        let likelier = |a: &(f32, u32), b: &(f32, u32)| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1));
        let candidates = &mut self.candidates;
        candidates.clear();
        candidates.extend(self.scores.iter().copied().zip(0..).filter(|&(odds, _)| odds > 0.0));
        if (1..candidates.len()).contains(&options.top_k) {
            candidates.select_nth_unstable_by(options.top_k, likelier);
            candidates.truncate(options.top_k);
        }
        if options.top_p < 1.0 {
            let (total, share) = (mass(candidates), f64::from(options.top_p));
            // Tokens below this cannot hold `1 - top_p` between them, so they need no sorting.
            let floor = ((1.0 - share) * total / candidates.len() as f64) as f32;
            candidates.retain(|&(odds, _)| odds >= floor.min(1.0));
            candidates.sort_unstable_by(likelier);
            let mut missing = share * total;
            let last = candidates.iter().position(|&(odds, _)| {
                missing -= f64::from(odds);
                missing <= 0.0
            });
            candidates.truncate(last.map_or(usize::MAX, |last| last + 1));
        }
        if options.min_p > 0.0 {
            candidates.retain(|&(odds, _)| odds >= options.min_p);
        }
    }
}

fn mass(candidates: &[(f32, u32)]) -> f64 {
    candidates.iter().map(|&(odds, _)| f64::from(odds)).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Sampler {
        fn sample(&mut self, logits: &[f32], seen: &[u32], draw: &Draw) -> Option<u32> {
            self.sample_among(logits, seen, draw, |_| {})
        }
    }

    const DRAWS: u64 = 20_000;
    const WARM: Sampling =
        Sampling { temperature: 1.0, top_k: 0, top_p: 1.0, min_p: 0.0, repetition_penalty: 1.0 };

    /// Tokens 0 to 3 have probabilities 0.1, 0.4, 0.2 and 0.3. Token 4, the likeliest, is padding.
    fn assert_odds(options: Sampling, seen: &[u32], odds: [f64; 4]) {
        let logits = [1.0, 4.0, 2.0, 3.0, 50.0].map(f32::ln);
        let mut sampler = Sampler::with_padding(Kernels::best(), logits.len(), vec![4]);
        let mut counts = [0.0; 4];
        for seed in 0..DRAWS {
            counts[sampler
                .sample(&logits, seen, &Draw { sampling: options, seed, ..Draw::default() })
                .unwrap() as usize] += 1.0;
        }
        for (count, expected) in counts.into_iter().zip(odds) {
            let (share, expected) = (count / DRAWS as f64, expected / odds.iter().sum::<f64>());
            assert!((share - expected).abs() <= 0.012_f64.min(expected), "{options:?}: {counts:?}");
        }
    }

    #[test]
    fn each_option_gives_its_distribution() {
        assert_odds(Sampling::default(), &[], [0.0, 1.0, 0.0, 0.0]);
        assert_odds(WARM, &[], [1.0, 4.0, 2.0, 3.0]);
        assert_odds(Sampling { temperature: 0.5, ..WARM }, &[], [1.0, 16.0, 4.0, 9.0]);
        assert_odds(Sampling { temperature: 1e-37, ..WARM }, &[], [0.0, 1.0, 0.0, 0.0]);
        assert_odds(Sampling { top_k: 2, ..WARM }, &[], [0.0, 4.0, 0.0, 3.0]);
        assert_odds(Sampling { top_p: 0.75, ..WARM }, &[], [0.0, 4.0, 2.0, 3.0]);
        assert_odds(Sampling { top_p: 0.0, ..WARM }, &[], [0.0, 1.0, 0.0, 0.0]);
        assert_odds(Sampling { top_k: 3, top_p: 0.75, ..WARM }, &[], [0.0, 4.0, 0.0, 3.0]);
        assert_odds(Sampling { min_p: 0.6, ..WARM }, &[], [0.0, 4.0, 0.0, 3.0]);
        assert_odds(Sampling { repetition_penalty: 2.0, ..WARM }, &[1, 1], [1.0, 2.0, 2.0, 3.0]);
    }

    #[test]
    fn models_that_nearly_agree_mostly_draw_alike() {
        let mut sampler = Sampler::with_padding(Kernels::best(), 50, Vec::new());
        let logits = |tilt: f32| Vec::from_iter((0..50).map(|i| tilt * (i % 2) as f32));
        let (even, tilted) = (logits(0.0), logits(0.2));
        let agrees = |&seed: &u64| {
            let draw = Draw { sampling: WARM, seed, ..Draw::default() };
            sampler.sample(&even, &[], &draw) == sampler.sample(&tilted, &[], &draw)
        };
        // They are 0.05 apart in total variation. Independent draws would agree 2% of the time.
        assert!((0..2000).filter(agrees).count() > 1800);
    }

    #[test]
    fn the_runner_up_is_what_would_be_drawn_without_the_winner() {
        let mut sampler = Sampler::with_padding(Kernels::best(), 50, Vec::new());
        let logits = Vec::from_iter((0..50).map(|i| (i * 7 % 11) as f32 / 4.0));
        for (seed, sampling) in (0..100).zip([WARM, Sampling::default()].into_iter().cycle()) {
            let draw = Draw { sampling, seed, ..Draw::default() };
            let Finish { winner, runner_up, margin } =
                sampler.run(&logits, &[], &draw, |_| {}).unwrap();
            let mut after = |handicap: f32| {
                sampler.sample_among(&logits, &[], &draw, |all| all[winner as usize] -= handicap)
            };
            assert_eq!(after(margin + 0.01), runner_up);
            assert_eq!(after(margin - 0.01), Some(winner));
        }
    }

    #[test]
    fn logits_that_are_not_finite_give_no_token() {
        let mut sampler = Sampler::with_padding(Kernels::best(), 2, Vec::new());
        for bad in [f32::NAN, f32::INFINITY] {
            assert_eq!(
                sampler.sample(&[0.0, bad], &[], &Draw { sampling: WARM, ..Draw::default() }),
                None
            );
        }
    }
}
