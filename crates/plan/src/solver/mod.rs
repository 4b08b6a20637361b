//! Minimizes a formula: by a direct `search`, or with an external optimizer.
//!
//! Z3's simplex computes with exact fractions, and would take minutes on a sparse model's whole
//! problem. So, as in any integer programming, `presolve` first rules out the options that cannot
//! beat a guess. What is left goes to Z3 as the tables of a linear `program`.

mod presolve;
mod program;
mod search;
#[cfg(test)]
mod tests;

use self::program::Tabulator;
pub use self::program::{Floor, LinearExpression, Optimum, Program};
pub(crate) use self::search::{Goal, Score};
use self::search::{MIB, memory_needed, shrink_memory};
use crate::error::Result;
use crate::formula::{Formula, OpenOptions, Picks};

/// An external solver of [`Program`]s.
pub trait Optimizer {
    /// `None` if the optimizer is absent, too slow or killed. The direct search then takes over.
    fn minimize(&mut self, program: &Program) -> Result<Option<Optimum>>;

    /// Whether [`Self::minimize`] is worth preparing a program for.
    fn is_available(&self) -> bool;

    /// Tells the optimizer that rounding made its optimum break a limit, so that it was not used.
    fn reject(&mut self);
}

/// A formula, and what the solvers need to know of it.
pub(crate) struct Problem {
    pub formula: Formula,
    /// The choices that presolve should settle first, because bounds are loose while they are open.
    pub entangled: [usize; 3],
    /// The bytes beyond which no plan gets faster.
    pub ample_memory: usize,
}

impl Problem {
    pub fn goal(&self, memory: usize, seconds: f64, score: Score) -> Goal<'_> {
        Goal { formula: &self.formula, memory, seconds, score }
    }

    /// The best choices within `memory`, of those that decode a token within `seconds`.
    pub fn fastest(
        &self,
        memory: usize,
        seconds: f64,
        optimizer: &mut dyn Optimizer,
    ) -> Result<Option<Picks>> {
        let goal = self.goal(memory, seconds, Score::Objective);
        if optimizer.is_available() {
            let Some(guess) = presolve::guess(&goal) else { return Ok(None) };
            let cutoff = goal.bound(&OpenOptions::only(&guess));
            let open = presolve::survivors(&goal, cutoff, self.entangled);
            let program = Tabulator::fastest(&self.formula, &open, memory, seconds);
            if let Some(optimum) = optimizer.minimize(&program)? {
                match optimum.picks(&open) {
                    Some(picks) if goal.bound(&OpenOptions::only(&picks)).is_finite() => {
                        return Ok(Some(picks));
                    }
                    _ => optimizer.reject(),
                }
            }
        }
        Ok(goal.best())
    }

    /// The fewest whole MiB, in bytes, with which some choices decode a token within `seconds`.
    pub fn least_memory(
        &self,
        seconds: f64,
        optimizer: &mut dyn Optimizer,
    ) -> Result<Option<usize>> {
        let ample = self.goal(self.ample_memory.next_multiple_of(MIB), seconds, Score::Decode);
        if optimizer.is_available() {
            let Some(enough) = shrink_memory(ample, presolve::guess) else { return Ok(None) };
            let goal = Goal { memory: enough, ..ample };
            let open = presolve::survivors(&goal, f64::INFINITY, self.entangled);
            let too_little = memory_needed(goal, &open).saturating_sub(MIB);
            let program = Tabulator::smallest(&self.formula, &open, too_little..=enough, seconds);
            if let Some(Optimum { value, .. }) = optimizer.minimize(&program)? {
                let least = (value / MIB as f64).ceil() as usize * MIB;
                if least <= enough && (Goal { memory: least, ..goal }).first().is_some() {
                    return Ok(Some(least));
                }
                optimizer.reject();
            }
        }
        Ok(shrink_memory(ample, |goal| goal.first()))
    }
}
