//! Making the guesses for one pass, and learning from their fate.

use std::time::{Duration, Instant};

use super::draft::{Draft, DraftGuess, Marks};
use super::lookup;
use super::policy::{GuessKind, SpeculationPolicy, StepTiming};
use crate::error::{Interrupt, Result};
use crate::limits::MAX_DECODE_ROWS;
use crate::sampling::{Draw, Sampler};
use crate::threads::Threads;

#[derive(Clone, Copy)]
struct Guess {
    kind: GuessKind,
    token: u32,
}

/// What the scheduler knows about an answer beside its tokens.
pub(crate) struct GuessLimits {
    /// The most guesses that one pass can check.
    pub most: usize,
    /// The first tokens, of this number, are likely to start the next turn too.
    pub reply_start: usize,
}

/// How a step with guesses went.
pub(crate) struct Outcome<'a> {
    /// The tokens that the step drew.
    pub drawn: &'a [u32],
    /// How many guesses its pass checked.
    pub checked: usize,
    pub pass_time: Duration,
    /// The time of the pass and of the guessing.
    pub step_time: Duration,
}

pub(crate) struct Speculator {
    draft: Option<Draft>,
    policy: SpeculationPolicy,
    /// This step's guesses. The last may not be checked, but its fate is often learnt all the same.
    guesses: Vec<Guess>,
}

impl Speculator {
    pub fn new(draft: Option<Draft>) -> Self {
        let guesses = Vec::with_capacity(MAX_DECODE_ROWS);
        Self { draft, policy: SpeculationPolicy::default(), guesses }
    }

    /// Adds guesses to `tokens`, for as long as the next is likely to repay its time.
    pub fn guess(
        &mut self,
        tokens: &mut Vec<u32>,
        GuessLimits { most, reply_start }: GuessLimits,
        draw: &Draw,
        threads: &mut Threads,
        sampler: &mut Sampler,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        let Self { draft, policy, guesses } = self;
        let marks = Marks { reply_start, certain: tokens.len() };
        guesses.clear();
        // The chance that all the guesses so far are right.
        let mut reach = 1.0;
        for _ in 0..most {
            let mut guess = lookup::next(tokens)
                .map(|(matched, token)| Guess { kind: GuessKind::lookup(matched), token });
            if let Some(draft) = draft
                && policy.should_draft(reach, guess.map(|guess| guess.kind))
                && let began = Instant::now()
                && let Some(drafted) =
                    draft.guess(tokens, marks, draw, threads, sampler, interrupt)?
            {
                let DraftGuess { token, confidence, computed } = drafted;
                guess = Some(Guess { kind: GuessKind::draft(confidence), token });
                // More than the last guess and the token after it is catching up, which is done once.
                if computed <= 2 {
                    policy.time_draft(began.elapsed());
                }
            }
            let Some(guess) = guess else { break };
            guesses.push(guess);
            reach *= policy.chance(guess.kind);
            if !policy.should_check(reach) {
                break;
            }
            tokens.push(guess.token);
        }
        Ok(())
    }

    pub fn learn(&mut self, Outcome { drawn, checked, pass_time, step_time }: Outcome) {
        self.policy.time_step(StepTiming { checked, drawn: drawn.len(), pass_time, step_time });
        for (guess, &token) in self.guesses.iter().zip(drawn) {
            self.policy.count(guess.kind, guess.token == token);
        }
    }
}
