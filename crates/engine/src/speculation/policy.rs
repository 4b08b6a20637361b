//! Whether one more guess pays, from recent timings and from how often its kind has been right.
//!
//! A right guess saves the mean time of a token. So it pays if that, times the chance that it and
//! all before it are right, exceeds what it adds to the step. Old evidence fades towards hopeful
//! priors, so what was given up is tried again now and then.

use std::ops::Range;
use std::time::Duration;

use super::lookup::LONGEST;

/// What is left of the evidence after each step.
const MEMORY: f64 = 1.0 - 1.0 / 128.0;
/// The chance of each kind before any evidence, which counts for as much as `PRIOR_TRIALS`.
#[rustfmt::skip]
const PRIORS: [f64; KINDS] = [
    0.1, 0.25, 0.4, 0.55, 0.65, 0.8, // Lookup, by the length of its match.
    0.3, 0.45, 0.6, 0.8, 0.9, // A draft's winner, by its margin.
    0.3, 0.2, 0.15, 0.1, 0.0, // Its runner-up, by the same.
    0.7, // Any draft's winner.
];
const PRIOR_TRIALS: f64 = 3.0;
/// What a guess adds to a pass before any evidence, as a share of the pass.
const PRIOR_SLOPE: f64 = 0.15;
const PRIOR_SLOPE_WEIGHT: f64 = 0.5;
/// The margins, in nats, that part a draft's guesses into kinds.
const MARGINS: [f32; 4] = [0.5, 1.0, 2.0, 4.0];
const DRAFT_KINDS: Range<usize> = LONGEST..LONGEST + MARGINS.len() + 1;
const KINDS: usize = DRAFT_KINDS.end + MARGINS.len() + 2;

/// Guesses that are about as often right as each other.
#[derive(Clone, Copy)]
pub(super) struct GuessKind(usize);

impl GuessKind {
    /// A draft's guess that has not been made yet.
    const ANY_DRAFT: Self = Self(KINDS - 1);

    pub fn lookup(matched: usize) -> Self {
        Self(matched - 1)
    }

    pub fn draft(margin: f32) -> Self {
        Self(DRAFT_KINDS.start + MARGINS.partition_point(|&bound| bound <= margin))
    }

    pub fn runner_up(margin: f32) -> Self {
        Self(Self::draft(margin).0 + DRAFT_KINDS.len())
    }
}

/// A fading mean.
#[derive(Clone, Copy, Default)]
struct Mean {
    sum: f64,
    weight: f64,
}

impl Mean {
    fn add(&mut self, sum: f64, weight: f64) {
        *self = Self { sum: self.sum + sum, weight: self.weight + weight };
    }

    fn fade(&mut self) {
        *self = Self { sum: self.sum * MEMORY, weight: self.weight * MEMORY };
    }

    fn value(self) -> f64 {
        self.with_prior(0.0, f64::MIN_POSITIVE)
    }

    fn with_prior(self, prior: f64, weight: f64) -> f64 {
        (self.sum + prior * weight) / (self.weight + weight)
    }

    /// `sample`, unless that is so large that something else must have had the cores.
    fn clip(self, sample: f64, times: f64) -> f64 {
        if self.sum > 0.0 { sample.min(times * self.value()) } else { sample }
    }
}

/// What one step did, and how long it took.
pub(super) struct StepTiming {
    /// The rows of its pass beyond the first.
    pub checked: usize,
    /// The tokens that it gave.
    pub drawn: usize,
    pub pass_time: Duration,
    /// The time of the pass and of the guessing.
    pub step_time: Duration,
}

/// Times are in seconds.
#[derive(Default)]
pub(super) struct SpeculationPolicy {
    /// How often each kind of guess has been right.
    right: [Mean; KINDS],
    /// The time for each token that was drawn.
    token: Mean,
    /// The time that the draft takes for a guess.
    draft: Mean,
    /// The guesses in a pass, its time, and the least-squares slope of the one in the other.
    guesses: Mean,
    pass: Mean,
    slope: Mean,
}

impl SpeculationPolicy {
    pub fn chance(&self, kind: GuessKind) -> f64 {
        self.right[kind.0].with_prior(PRIORS[kind.0], PRIOR_TRIALS)
    }

    /// Whether to add a guess to the pass, if it is right with the chance `reach`.
    pub fn should_check(&self, reach: f64) -> bool {
        self.gain(reach) > 0.0
    }

    /// Whether to run the draft, after guesses that are right with the chance `reach`, when
    /// `rival` costs nothing.
    pub fn should_draft(&self, reach: f64, rival: Option<GuessKind>) -> bool {
        let gain = |kind| self.gain(reach * self.chance(kind));
        gain(GuessKind::ANY_DRAFT) - self.draft.with_prior(0.0, 0.5)
            > rival.map_or(0.0, gain).max(0.0)
    }

    fn gain(&self, chance: f64) -> f64 {
        let pass = self.pass.value();
        let slope = self.slope.with_prior(PRIOR_SLOPE * pass, PRIOR_SLOPE_WEIGHT);
        chance * self.token.value() - slope.max(0.02 * pass)
    }

    pub fn count(&mut self, kind: GuessKind, right: bool) {
        self.right[kind.0].add(right.into(), 1.0);
        if DRAFT_KINDS.contains(&kind.0) {
            self.right[GuessKind::ANY_DRAFT.0].add(right.into(), 1.0);
        }
    }

    pub fn time_draft(&mut self, time: Duration) {
        self.draft.add(self.draft.clip(time.as_secs_f64(), 2.0), 1.0);
    }

    pub fn time_step(
        &mut self,
        StepTiming { checked, drawn, pass_time: pass, step_time }: StepTiming,
    ) {
        let Self { right, token, draft, guesses: sizes, pass: passes, slope } = self;
        let (guesses, most) = (checked as f64, 2.0 + checked as f64);
        let clipped = passes.clip(pass.as_secs_f64(), most);
        if passes.weight > 0.0 {
            let (wider, slower) = (guesses - sizes.value(), clipped - passes.value());
            slope.add(wider * slower, wider * wider);
        }
        sizes.add(guesses, 1.0);
        passes.add(clipped, 1.0);
        token.add(step_time.saturating_sub(pass).as_secs_f64() + clipped, drawn as f64);
        right.iter_mut().chain([token, draft, sizes, passes, slope]).for_each(Mean::fade);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The speed against no speculation, and the mean guesses in a pass, where a lone pass takes 1
    /// and the clock is noisy.
    fn simulate(acceptance: f64, slope: f64, draft: f64) -> (f64, f64) {
        let (mut policy, mut state, kind) =
            (SpeculationPolicy::default(), 1u32, GuessKind::draft(0.5));
        let mut uniform = || {
            state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            f64::from(state) / f64::from(u32::MAX)
        };
        let (mut tokens, mut time, mut checked) = (0, 0.0, 0);
        for _ in 0..2000 {
            let (mut reach, mut drafted, mut guesses) = (1.0, 0, 0);
            while guesses == drafted && guesses < 7 && policy.should_draft(reach, None) {
                policy.time_draft(Duration::from_secs_f64(draft));
                (reach, drafted) = (reach * policy.chance(kind), drafted + 1);
                guesses += usize::from(policy.should_check(reach));
            }
            let accepted = (0..guesses).take_while(|_| uniform() < acceptance).count();
            let pass = (1.0 + slope * guesses as f64) * (0.8 + 0.4 * uniform());
            let step = pass + draft * drafted as f64;
            let [pass_time, step_time] = [pass, step].map(Duration::from_secs_f64);
            policy.time_step(StepTiming {
                checked: guesses,
                drawn: accepted + 1,
                pass_time,
                step_time,
            });
            (0..guesses.min(accepted + 1)).for_each(|i| policy.count(kind, i < accepted));
            (tokens, time, checked) = (tokens + accepted + 1, time + step, checked + guesses);
        }
        (tokens as f64 / time, checked as f64 / 2000.0)
    }

    #[test]
    fn it_comes_close_to_the_best_fixed_length() {
        for acceptance in [0.0, 0.2, 0.6, 0.9] {
            for (slope, draft) in [(0.01, 0.02), (0.1, 0.1), (0.5, 0.05), (0.9, 0.1), (0.1, 1.0)] {
                let fixed = |guesses: i32| {
                    let tokens: f64 = (0..=guesses).map(|i| f64::powi(acceptance, i)).sum();
                    tokens / (1.0 + f64::from(guesses) * (slope + draft))
                };
                let best = (0..=7).map(fixed).fold(0.0, f64::max);
                let (speed, _) = simulate(acceptance, slope, draft);
                assert!(speed > 0.94 * best, "{acceptance} {slope} {draft}: {speed} of {best}");
            }
        }
    }

    #[test]
    fn the_length_follows_acceptance() {
        let [never, often, nearly_always] = [0.0, 0.6, 0.95].map(|a| simulate(a, 0.1, 0.05).1);
        assert!(never < 0.15 && (1.5..4.0).contains(&often) && nearly_always > 6.0);
    }
}
