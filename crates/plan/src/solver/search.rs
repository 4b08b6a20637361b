//! Solves the cost model by branch and bound. It needs no other program, so Android can plan.

use std::ops::ControlFlow;

use crate::formula::{Bounds, Formula, OpenOptions, Picks};

pub(super) const MIB: usize = 1 << 20;

/// What a goal minimizes.
#[derive(Clone, Copy)]
pub(crate) enum Score {
    /// Decode and prefill together.
    Objective,
    Decode,
}

/// The least `score`, among choices that fit `memory` and decode a token within `seconds`.
#[derive(Clone, Copy)]
pub(crate) struct Goal<'a> {
    pub formula: &'a Formula,
    pub memory: usize,
    pub seconds: f64,
    pub score: Score,
}

impl Goal<'_> {
    /// No choices among the `open` ones score less. It is infinite if none of them is possible,
    /// and exact once each choice has a single option.
    pub fn bound(&self, open: &OpenOptions) -> f64 {
        let (formula, mut bounds) = (self.formula, Bounds::new(self.formula, open, self.memory));
        let is_possible = formula.excesses.iter().all(|&excess| bounds.of(excess) <= 0.0)
            && bounds.of(formula.decode) <= self.seconds;
        match self.score {
            _ if !is_possible => f64::INFINITY,
            Score::Objective => bounds.of(formula.objective),
            Score::Decode => bounds.of(formula.decode),
        }
    }

    /// Greedy choices that are possible, or `None` if none are.
    pub fn first(&self) -> Option<Picks> {
        self.search(ControlFlow::Break(()))
    }

    /// The best choices that there are.
    pub fn best(&self) -> Option<Picks> {
        self.search(ControlFlow::Continue(()))
    }

    /// `on_find` says whether to look for something better after each find.
    fn search(&self, on_find: ControlFlow<()>) -> Option<Picks> {
        let everything = OpenOptions::all(&self.formula.option_counts);
        let mut search = Search { goal: self, on_find, least: f64::INFINITY, best: None };
        _ = search.visit(&everything, self.bound(&everything));
        search.best
    }
}

struct Search<'a> {
    goal: &'a Goal<'a>,
    on_find: ControlFlow<()>,
    /// The score of `best`.
    least: f64,
    best: Option<Picks>,
}

impl Search<'_> {
    fn visit(&mut self, open: &OpenOptions, bound: f64) -> ControlFlow<()> {
        if bound >= self.least || bound.is_nan() {
            return ControlFlow::Continue(());
        }
        let Some(choice) = open.undecided() else {
            (self.least, self.best) = (bound, Some(open.first_picks()));
            return self.on_find;
        };
        let branches = open.of(choice).map(|option| open.with(choice, option));
        let mut branches = Vec::from_iter(branches.map(|open| (self.goal.bound(&open), open)));
        branches.sort_by(|(a, _), (b, _)| a.total_cmp(b));
        branches.iter().try_for_each(|(bound, open)| self.visit(open, *bound))
    }
}

/// The whole MiB, in bytes, below which none of the `open` choices is possible. It is at most the
/// goal's memory.
pub(super) fn memory_needed(goal: Goal, open: &OpenOptions) -> usize {
    let (mut low, mut high) = (0, goal.memory / MIB);
    while low < high {
        let middle = low.midpoint(high);
        if (Goal { memory: middle * MIB, ..goal }).bound(open).is_finite() {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    low * MIB
}

/// Lowers the goal's memory, in whole MiB, for as long as `find` has choices that meet it.
pub(super) fn shrink_memory(mut goal: Goal, find: fn(&Goal) -> Option<Picks>) -> Option<usize> {
    let mut least = None;
    while let Some(picks) = find(&goal) {
        let needed = memory_needed(goal, &OpenOptions::only(&picks));
        least = Some(needed);
        let Some(less) = needed.checked_sub(MIB) else { break };
        goal.memory = less;
    }
    least
}
