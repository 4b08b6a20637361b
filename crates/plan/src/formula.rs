//! The arithmetic in which the cost model is written, so that it can be solved in two ways.
//!
//! A [`Builder`] records sums, maxima and picks among the options of a choice as a graph. Every
//! value in it is a cost: the time of a token never falls when one of them rises. So the search can
//! take the least value of an open choice as a bound, and Z3 can treat a maximum as any upper bound.

use std::cell::RefCell;
use std::ops::{Add, Mul, Sub};

/// The options for one field of a plan. Of two that are as fast, the first is taken.
#[derive(Clone)]
pub(crate) struct Choice<T> {
    /// The choice's position in [`OpenOptions`] and in [`Picks`].
    pub index: usize,
    /// From 1 to 64 values.
    pub options: Vec<T>,
}

/// For each choice: the position of the option that is taken.
pub(crate) type Picks = Vec<usize>;

/// For each choice: the options that are still in question, as a bit mask.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct OpenOptions(pub Vec<u64>);

impl OpenOptions {
    pub fn all(option_counts: &[usize]) -> Self {
        Self(option_counts.iter().map(|count| u64::MAX >> (64 - count)).collect())
    }

    pub fn only(picks: &[usize]) -> Self {
        Self(picks.iter().map(|option| 1 << option).collect())
    }

    /// The open options of one choice, in order.
    pub fn of(&self, choice: usize) -> impl Iterator<Item = usize> + use<> {
        let mask = self.0[choice];
        (0..64 - mask.leading_zeros() as usize).filter(move |option| mask >> option & 1 == 1)
    }

    pub fn count(&self, choice: usize) -> usize {
        self.0[choice].count_ones() as usize
    }

    /// A copy with `choice` settled on `option`.
    pub fn with(&self, choice: usize, option: usize) -> Self {
        let mut narrowed = self.clone();
        narrowed.0[choice] = 1 << option;
        narrowed
    }

    /// The first choice that has more than one option left.
    pub fn undecided(&self) -> Option<usize> {
        (0..self.0.len()).find(|&choice| self.count(choice) > 1)
    }

    /// The first open option of each choice.
    pub fn first_picks(&self) -> Picks {
        self.0.iter().map(|mask| mask.trailing_zeros() as usize).collect()
    }
}

/// A number, or a node of the graph.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Operand {
    Number(f64),
    Node(usize),
}

#[derive(Debug)]
pub(crate) enum Node {
    /// The plan's memory, in bytes.
    Memory,
    /// A sum of operands, each times a factor.
    Sum(Vec<(f64, Operand)>),
    /// The larger of two.
    Peak([Operand; 2]),
    /// The cost of whichever option is taken for a choice.
    Pick { choice: usize, costs: Vec<Operand> },
}

/// The costs of every plan, in seconds for each token.
#[derive(Debug)]
pub(crate) struct Formula {
    pub nodes: Vec<Node>,
    /// The number of options of each choice.
    pub option_counts: Vec<usize>,
    /// A plan is possible if none of these is above 0.
    pub excesses: Vec<Operand>,
    pub decode: Operand,
    /// What the planner minimizes.
    pub objective: Operand,
}

/// Records a graph. Whatever depends on no open choice, and not on the memory, stays a number.
#[derive(Default)]
pub(crate) struct Builder(RefCell<Vec<Node>>);

/// A value in the graph that is being built.
#[derive(Clone, Copy)]
pub(crate) struct Cost<'b> {
    builder: &'b Builder,
    pub operand: Operand,
}

impl From<f64> for Operand {
    fn from(number: f64) -> Self {
        Self::Number(number)
    }
}

impl From<Cost<'_>> for Operand {
    fn from(cost: Cost) -> Self {
        cost.operand
    }
}

impl Builder {
    pub fn cost(&self, operand: impl Into<Operand>) -> Cost<'_> {
        Cost { builder: self, operand: operand.into() }
    }

    fn push(&self, node: Node) -> Cost<'_> {
        let mut nodes = self.0.borrow_mut();
        nodes.push(node);
        self.cost(Operand::Node(nodes.len() - 1))
    }

    pub fn memory(&self) -> Cost<'_> {
        self.push(Node::Memory)
    }

    /// The sum of each operand times its factor.
    pub fn sum(&self, terms: impl IntoIterator<Item = (f64, Operand)>) -> Cost<'_> {
        let terms = Vec::from_iter(terms.into_iter().filter(|&(factor, _)| factor != 0.0));
        let number = |&(factor, operand): &(f64, Operand)| match operand {
            Operand::Number(number) => Some(factor * number),
            Operand::Node(_) => None,
        };
        match terms.iter().map(number).sum::<Option<f64>>() {
            Some(total) => self.cost(total),
            None => self.push(Node::Sum(terms)),
        }
    }

    /// The larger of two costs.
    pub fn peak(&self, a: impl Into<Operand>, b: impl Into<Operand>) -> Cost<'_> {
        match [a.into(), b.into()] {
            [Operand::Number(a), Operand::Number(b)] => self.cost(a.max(b)),
            operands => self.push(Node::Peak(operands)),
        }
    }

    /// The `cost` of whichever option is taken for `choice`.
    pub fn pick<T: Copy, C: Into<Operand>>(
        &self,
        choice: &Choice<T>,
        cost: impl FnMut(T) -> C,
    ) -> Cost<'_> {
        let costs = Vec::from_iter(choice.options.iter().copied().map(cost).map(Into::into));
        if costs.iter().all(|&other| other == costs[0]) || costs.len() == 1 {
            return self.cost(costs[0]);
        }
        self.push(Node::Pick { choice: choice.index, costs })
    }

    /// Empties the builder.
    pub fn take_nodes(&self) -> Vec<Node> {
        self.0.take()
    }
}

impl Cost<'_> {
    /// The value, in a graph whose memory is a number and whose choices have one option each.
    pub fn number(self) -> f64 {
        match self.operand {
            Operand::Number(number) => number,
            Operand::Node(_) => unreachable!("a cost with nothing left open is a number"),
        }
    }
}

impl<R: Into<Operand>> Add<R> for Cost<'_> {
    type Output = Self;

    fn add(self, other: R) -> Self {
        self.builder.sum([(1.0, self.operand), (1.0, other.into())])
    }
}

impl<R: Into<Operand>> Sub<R> for Cost<'_> {
    type Output = Self;

    /// Only the memory and numbers may be subtracted, or the result would not be a cost.
    fn sub(self, other: R) -> Self {
        self.builder.sum([(1.0, self.operand), (-1.0, other.into())])
    }
}

impl Mul<f64> for Cost<'_> {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        self.builder.sum([(factor, self.operand)])
    }
}

/// Lower bounds on a formula's values. They are exact once each choice has one option left.
pub(crate) struct Bounds<'a> {
    nodes: &'a [Node],
    open: &'a OpenOptions,
    memory: f64,
    known: Vec<Option<f64>>,
}

impl<'a> Bounds<'a> {
    pub fn new(formula: &'a Formula, open: &'a OpenOptions, memory: usize) -> Self {
        let nodes = &formula.nodes;
        Self { nodes, open, memory: memory as f64, known: vec![None; nodes.len()] }
    }

    /// An open choice costs its least, wherever it appears.
    pub fn of(&mut self, operand: Operand) -> f64 {
        let index = match operand {
            Operand::Number(number) => return number,
            Operand::Node(index) => index,
        };
        if let Some(known) = self.known[index] {
            return known;
        }
        let bound = match &self.nodes[index] {
            Node::Memory => self.memory,
            Node::Sum(terms) => terms.iter().map(|&(factor, term)| factor * self.of(term)).sum(),
            &Node::Peak([a, b]) => self.of(a).max(self.of(b)),
            Node::Pick { choice, costs } => {
                let options = self.open.of(*choice);
                options.map(|option| self.of(costs[option])).fold(f64::INFINITY, f64::min)
            }
        };
        self.known[index] = Some(bound);
        bound
    }
}
