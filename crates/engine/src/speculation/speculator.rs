//! Making the guesses for one pass, and learning from their fate.

use std::time::{Duration, Instant};

use super::draft::{Draft, DraftGuess, Marks};
use super::guesses::Guesses;
use super::lookup;
use super::policy::{GuessKind, SpeculationPolicy, StepTiming};
use crate::error::{Interrupt, Result};
use crate::format::Header;
use crate::limits::MAX_DECODE_ROWS;
use crate::ops::Shortcuts;
use crate::sampling::{Draw, Finish, Sampler};
use crate::threads::Threads;

#[derive(Clone, Copy)]
struct Guess {
    kind: GuessKind,
    token: u32,
}

/// The guesses at one position.
#[derive(Clone, Copy)]
struct Candidates {
    first: Guess,
    second: Option<Guess>,
}

/// What the scheduler knows about an answer beside its tokens.
pub(crate) struct GuessLimits {
    /// The length of the answer's state, which lacks its last token or two.
    pub computed: usize,
    /// The most guesses in a row that the answer has room for.
    pub longest: usize,
    /// The most rows in the pass.
    pub most_rows: usize,
    /// The first tokens, of this number, are likely to start the next turn too.
    pub reply_start: usize,
}

/// How a step with guesses went.
pub(crate) struct Outcome<'a> {
    /// The tokens that the step drew.
    pub drawn: &'a [u32],
    /// The rows of its pass beyond the first.
    pub checked: usize,
    pub pass_time: Duration,
    /// The time of the pass and of the guessing.
    pub step_time: Duration,
}

pub(crate) struct Speculator {
    draft: Option<Draft>,
    policy: SpeculationPolicy,
    /// This step's guesses. The last may not be checked, but its fate is often learnt all the same.
    guesses: Vec<Candidates>,
    /// Whether the model can check alternatives.
    pub branches: bool,
}

impl Speculator {
    pub fn new(draft: Option<Draft>, header: &Header, shortcuts: Shortcuts) -> Self {
        let guesses = Vec::with_capacity(MAX_DECODE_ROWS);
        // A last token that the state lacks would join the next prompt, which takes no shortcuts.
        let branches = draft.is_some()
            && shortcuts.is_exact()
            && header.layers.iter().all(|layer| layer.mixer.can_branch());
        Self { draft, policy: SpeculationPolicy::default(), guesses, branches }
    }

    /// Guesses what follows `tokens`, for as long as the next guess is likely to repay its time. The
    /// chain's guesses are left at the end of `tokens`, also after an error.
    pub fn guess(
        &mut self,
        tokens: &mut Vec<u32>,
        GuessLimits { computed, longest, most_rows, reply_start }: GuessLimits,
        draw: &Draw,
        threads: &mut Threads,
        sampler: &mut Sampler,
        interrupt: &mut Interrupt,
    ) -> Result<Guesses> {
        let Self { draft, policy, guesses, branches } = self;
        let marks = Marks { reply_start, certain: tokens.len() };
        let mut checked = Guesses::after(computed, &tokens[computed..]);
        guesses.clear();
        // The chance that all of the chain so far is right.
        let mut reach = 1.0;
        while guesses.len() < longest && checked.rows() < most_rows {
            let mut found = lookup::next(tokens).map(|(matched, token)| Candidates {
                first: Guess { kind: GuessKind::lookup(matched), token },
                second: None,
            });
            if let Some(draft) = draft
                && policy.should_draft(reach, found.map(|found| found.first.kind))
                && let began = Instant::now()
                && let Some(DraftGuess { finish, computed }) =
                    draft.guess(tokens, marks, draw, threads, sampler, interrupt)?
            {
                found = Some(Candidates::from(finish));
                // More than the last guess and the token after it is catching up, which is done once.
                if computed <= 2 {
                    policy.time_draft(began.elapsed());
                }
            }
            let Some(found @ Candidates { first, second }) = found else { break };
            guesses.push(found);
            if !policy.should_check(reach * policy.chance(first.kind)) {
                break;
            }
            tokens.push(first.token);
            checked.push(first.token);
            if let Some(second) = second.filter(|_| *branches && checked.rows() < most_rows)
                && policy.should_check(reach * policy.chance(second.kind))
            {
                checked.push_alternative(second.token);
            }
            reach *= policy.chance(first.kind);
        }
        Ok(checked)
    }

    pub fn learn(&mut self, Outcome { drawn, checked, pass_time, step_time }: Outcome) {
        self.policy.time_step(StepTiming { checked, drawn: drawn.len(), pass_time, step_time });
        for (&Candidates { first, second }, &token) in self.guesses.iter().zip(drawn) {
            for guess in [Some(first), second].into_iter().flatten() {
                self.policy.count(guess.kind, guess.token == token);
            }
            // The later guesses were made after a wrong token.
            if first.token != token {
                break;
            }
        }
    }
}

impl From<Finish> for Candidates {
    fn from(Finish { winner, runner_up, margin }: Finish) -> Self {
        Self {
            first: Guess { kind: GuessKind::draft(margin), token: winner },
            second: runner_up.map(|token| Guess { kind: GuessKind::runner_up(margin), token }),
        }
    }
}
