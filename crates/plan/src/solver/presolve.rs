//! Shrinks a problem for Z3, without losing its optimum.

use super::search::Goal;
use crate::formula::{OpenOptions, Picks};

/// A case that is larger after shaving is split further.
const MOST_COMBINATIONS: usize = 64;

/// Greedy choices, changed one at a time while that helps. `None` if none are possible.
pub(super) fn guess(goal: &Goal) -> Option<Picks> {
    let mut best = OpenOptions::only(&goal.first()?);
    let mut least = goal.bound(&best);
    loop {
        let before = least;
        for (choice, &count) in goal.formula.option_counts.iter().enumerate() {
            for option in 0..count {
                let rival = best.with(choice, option);
                let score = goal.bound(&rival);
                if score < least {
                    (best, least) = (rival, score);
                }
            }
        }
        if least == before {
            return Some(best.first_picks());
        }
    }
}

/// The options that are not shown to be impossible, or unable to score `cutoff` or less.
/// The `entangled` choices are settled first, in every way.
pub(super) fn survivors(goal: &Goal, cutoff: f64, entangled: [usize; 3]) -> OpenOptions {
    let counts = &goal.formula.option_counts;
    let kept = OpenOptions(vec![0; counts.len()]);
    let mut presolve = Presolve { goal, cutoff, entangled, kept };
    presolve.visit(OpenOptions::all(counts));
    presolve.kept
}

struct Presolve<'a> {
    goal: &'a Goal<'a>,
    cutoff: f64,
    entangled: [usize; 3],
    /// The options of all the cases that have survived so far.
    kept: OpenOptions,
}

impl Presolve<'_> {
    fn is_hopeful(&self, case: &OpenOptions) -> bool {
        !case.0.contains(&0) && {
            let bound = self.goal.bound(case);
            bound <= self.cutoff && bound.is_finite()
        }
    }

    fn visit(&mut self, case: OpenOptions) {
        if !self.is_hopeful(&case) {
            return;
        }
        if let Some(choice) = self.entangled.into_iter().find(|&choice| case.count(choice) > 1) {
            return self.split(&case, choice);
        }
        let Some(case) = self.shave(case) else { return };
        let combinations: usize = (0..case.0.len()).map(|choice| case.count(choice)).product();
        // With no cutoff, most of what survives has no bearing on the goal, and costs nothing.
        match case.undecided() {
            Some(choice) if self.cutoff.is_finite() && combinations > MOST_COMBINATIONS => {
                self.split(&case, choice);
            }
            _ => self.kept.0.iter_mut().zip(case.0).for_each(|(kept, options)| *kept |= options),
        }
    }

    fn split(&mut self, case: &OpenOptions, choice: usize) {
        case.of(choice).for_each(|option| self.visit(case.with(choice, option)));
    }

    /// Drops each option that is hopeless on its own, until none is. `None` if nothing is left.
    fn shave(&self, mut case: OpenOptions) -> Option<OpenOptions> {
        while self.is_hopeful(&case) {
            let before = case.clone();
            for choice in (0..case.0.len()).filter(|&choice| before.count(choice) > 1) {
                let hopeful =
                    case.of(choice).filter(|&own| self.is_hopeful(&case.with(choice, own)));
                case.0[choice] = hopeful.map(|option| 1 << option).sum();
            }
            if case == before {
                return Some(case);
            }
        }
        None
    }
}
