//! A formula as the tables of an optimization in linear real arithmetic, which Z3 can solve.
//!
//! Each pick and each maximum becomes an unknown that is bounded from below. Every value in a
//! formula is a cost, so minimizing the goal brings each unknown down onto its highest floor.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use crate::formula::{Formula, Node, OpenOptions, Operand, Picks};

/// Minimize `goal`, taking exactly one option of each choice.
#[derive(Clone, Debug)]
pub struct Program {
    /// For each choice: the number of its options.
    pub option_counts: Vec<usize>,
    /// For each real unknown: its lower bounds. These refer only to earlier unknowns.
    pub floors: Vec<Vec<Floor>>,
    /// None of these may be above 0.
    pub excesses: Vec<LinearExpression>,
    /// What is minimized.
    pub goal: LinearExpression,
}

/// A lower bound on an unknown.
#[derive(Clone, Debug, PartialEq)]
pub struct Floor {
    /// The unknown is at least this.
    pub value: LinearExpression,
    /// A choice and one of its options, if the bound holds only when that option is taken.
    pub condition: Option<(usize, usize)>,
}

/// A constant plus multiples of unknowns.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct LinearExpression {
    /// The constant.
    pub constant: f64,
    /// The factor of each unknown, by its position in [`Program::floors`].
    pub factors: BTreeMap<usize, f64>,
}

/// The solution of a [`Program`].
#[derive(Clone, Debug)]
pub struct Optimum {
    /// The least value of the goal.
    pub value: f64,
    /// For each choice: the position of the option that is taken.
    pub options: Vec<usize>,
}

impl Optimum {
    /// The positions among all options, where the program had only the `open` ones.
    pub(super) fn picks(&self, open: &OpenOptions) -> Option<Picks> {
        (0..open.0.len()).map(|choice| open.of(choice).nth(*self.options.get(choice)?)).collect()
    }
}

impl LinearExpression {
    fn number(constant: f64) -> Self {
        Self { constant, factors: BTreeMap::new() }
    }

    fn add(&mut self, factor: f64, other: &Self) {
        self.constant += factor * other.constant;
        for (&unknown, own) in &other.factors {
            *self.factors.entry(unknown).or_default() += factor * own;
        }
    }
}

/// The least and the most that a value can be.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
struct Extremes {
    least: f64,
    most: f64,
}

/// Turns the part of a formula that some open options reach into a [`Program`].
pub(super) struct Tabulator<'a> {
    formula: &'a Formula,
    open: &'a OpenOptions,
    memory: LinearExpression,
    /// Each node's value, once it has been tabulated.
    known: Vec<Option<LinearExpression>>,
    floors: Vec<Vec<Floor>>,
    /// The range of each unknown, which shows when one side of a maximum always wins.
    ranges: Vec<Extremes>,
}

impl<'a> Tabulator<'a> {
    /// The program for the best objective within `memory`, at most `seconds` a decoded token.
    pub fn fastest(
        formula: &'a Formula,
        open: &'a OpenOptions,
        memory: usize,
        seconds: f64,
    ) -> Program {
        let mut this = Self::new(formula, open);
        this.memory = LinearExpression::number(memory as f64);
        let goal = this.linear(formula.objective);
        this.finish(goal, seconds)
    }

    /// The program for the least memory in `range` that decodes a token within `seconds`.
    pub fn smallest(
        formula: &'a Formula,
        open: &'a OpenOptions,
        range: RangeInclusive<usize>,
        seconds: f64,
    ) -> Program {
        let (least, most) = (*range.start() as f64, *range.end() as f64);
        let mut this = Self::new(formula, open);
        this.memory = this.unknown(Extremes { least, most }, Vec::new());
        let goal = this.memory.clone();
        let mut program = this.finish(goal.clone(), seconds);
        program.excesses.push(LinearExpression { constant: -most, ..goal });
        program
    }

    fn new(formula: &'a Formula, open: &'a OpenOptions) -> Self {
        let (memory, known) = (LinearExpression::default(), vec![None; formula.nodes.len()]);
        Self { formula, open, memory, known, floors: Vec::new(), ranges: Vec::new() }
    }

    fn finish(mut self, goal: LinearExpression, seconds: f64) -> Program {
        let mut excesses = Vec::from_iter(self.formula.excesses.iter().map(|&e| self.linear(e)));
        if seconds.is_finite() {
            let decode = self.linear(self.formula.decode);
            excesses.push(LinearExpression { constant: decode.constant - seconds, ..decode });
        }
        let option_counts = (0..self.open.0.len()).map(|choice| self.open.count(choice)).collect();
        Program { option_counts, floors: self.floors, excesses, goal }
    }

    fn linear(&mut self, operand: Operand) -> LinearExpression {
        let index = match operand {
            Operand::Number(number) => return LinearExpression::number(number),
            Operand::Node(index) => index,
        };
        if let Some(known) = &self.known[index] {
            return known.clone();
        }
        let linear = match &self.formula.nodes[index] {
            Node::Memory => self.memory.clone(),
            Node::Sum(terms) => {
                terms.iter().fold(LinearExpression::default(), |mut sum, &(factor, term)| {
                    sum.add(factor, &self.linear(term));
                    sum
                })
            }
            Node::Peak(operands) => self.peak(*operands),
            Node::Pick { choice, costs } => self.pick(*choice, costs),
        };
        self.known[index].insert(linear).clone()
    }

    fn peak(&mut self, operands: [Operand; 2]) -> LinearExpression {
        let [mut surest, mut rival] = operands.map(|operand| self.linear(operand));
        if self.extremes(&rival) > self.extremes(&surest) {
            std::mem::swap(&mut surest, &mut rival);
        }
        let (Extremes { least, most }, of_rival) = (self.extremes(&surest), self.extremes(&rival));
        if of_rival.most <= least {
            return surest;
        }
        let floors = [surest, rival].map(|value| Floor { value, condition: None });
        self.unknown(Extremes { least, most: most.max(of_rival.most) }, floors.into())
    }

    fn pick(&mut self, choice: usize, costs: &[Operand]) -> LinearExpression {
        let mut costs = Vec::from_iter(self.open.of(choice).map(|own| self.linear(costs[own])));
        if costs[1..].iter().all(|other| *other == costs[0]) {
            return costs.swap_remove(0);
        }
        let ranges = Vec::from_iter(costs.iter().map(|cost| self.extremes(cost)));
        let least = ranges.iter().map(|range| range.least).fold(f64::INFINITY, f64::min);
        let most = ranges.iter().map(|range| range.most).fold(f64::NEG_INFINITY, f64::max);
        let floor = |(option, value)| Floor { value, condition: Some((choice, option)) };
        self.unknown(Extremes { least, most }, costs.into_iter().enumerate().map(floor).collect())
    }

    /// The unknown with these `floors`. Two nodes that come to the same floors share one.
    fn unknown(&mut self, range: Extremes, mut floors: Vec<Floor>) -> LinearExpression {
        floors.insert(0, Floor { value: LinearExpression::number(range.least), condition: None });
        let index = self.floors.iter().position(|known| *known == floors).unwrap_or_else(|| {
            self.floors.push(floors);
            self.ranges.push(range);
            self.floors.len() - 1
        });
        LinearExpression { constant: 0.0, factors: [(index, 1.0)].into() }
    }

    fn extremes(&self, linear: &LinearExpression) -> Extremes {
        let mut total = Extremes { least: linear.constant, most: linear.constant };
        for (&unknown, factor) in &linear.factors {
            let Extremes { least, most } = self.ranges[unknown];
            total.least += (factor * least).min(factor * most);
            total.most += (factor * least).max(factor * most);
        }
        total
    }
}
