//! Both solvers against trying every combination, on random formulas.

use proptest::prelude::*;

use super::*;
use crate::formula::{Builder, Choice};

const OPTION_COUNTS: [usize; 5] = [3, 2, 4, 3, 4];
/// Some MiB beyond which every random formula has all the memory that it can use.
const AMPLE: usize = 400;

/// For each of three terms, each choice and each option: a whole number, so that sums are exact.
type Tables = Vec<Vec<Vec<u8>>>;

fn tables() -> impl Strategy<Value = Tables> {
    let options = prop::collection::vec(0..20u8, 4);
    prop::collection::vec(prop::collection::vec(options, OPTION_COUNTS.len()), 3)
}

/// The costs that `problem` builds, in plain arithmetic: the lack of memory, decode, objective.
fn by_hand(tables: &Tables, picks: &[usize], mib: usize) -> [f64; 3] {
    let total = |term: usize| -> f64 {
        picks.iter().enumerate().map(|(choice, &own)| f64::from(tables[term][choice][own])).sum()
    };
    let lack = total(0) - mib as f64;
    let decode = total(1).max((lack + 100.0).max(0.0) * (1 + picks[0] + picks[2]) as f64 / 4.0);
    [lack, decode, decode + total(2)]
}

fn problem(tables: &Tables) -> Problem {
    let graph = Builder::default();
    let choice = |index: usize| Choice { index, options: Vec::from_iter(0..OPTION_COUNTS[index]) };
    let total = |term: usize| {
        let own = |index| graph.pick(&choice(index), |own| f64::from(tables[term][index][own]));
        graph.sum((0..OPTION_COUNTS.len()).map(|index| (1.0, own(index).operand)))
    };
    let lack = total(0) - graph.memory() * (1.0 / MIB as f64);
    let missing = graph.peak(0.0, lack + 100.0);
    let flash = graph
        .pick(&choice(0), |a| graph.pick(&choice(2), |b| missing * ((1 + a + b) as f64 / 4.0)));
    let decode = graph.peak(total(1), flash);
    let formula = Formula {
        option_counts: OPTION_COUNTS.into(),
        excesses: vec![lack.operand],
        decode: decode.operand,
        objective: (decode + total(2)).operand,
        nodes: graph.take_nodes(),
    };
    Problem { formula, entangled: [3, 0, 1], ample_memory: AMPLE * MIB }
}

fn combinations(counts: &[usize]) -> Vec<Picks> {
    counts.iter().fold(vec![vec![]], |shorter, &count| {
        let longer =
            |picks: &Picks| Vec::from_iter((0..count).map(|o| [&picks[..], &[o]].concat()));
        shorter.iter().flat_map(longer).collect()
    })
}

/// Solves a program by trying every combination. If `is_available` is false, the search runs.
struct Exhaustive {
    is_available: bool,
    /// Whether the program's first unknown is the memory, which is then tried in whole MiB.
    varies_memory: bool,
}

impl Exhaustive {
    /// The goal, if the options break no limit.
    fn evaluate(program: &Program, options: &[usize], memory: Option<f64>) -> Option<f64> {
        let value = |linear: &LinearExpression, unknowns: &[f64]| {
            linear.constant + linear.factors.iter().map(|(&i, k)| k * unknowns[i]).sum::<f64>()
        };
        let mut unknowns = Vec::new();
        for floors in &program.floors {
            let holds = |floor: &&Floor| floor.condition.is_none_or(|(c, own)| options[c] == own);
            let floors = floors.iter().filter(holds).map(|floor| value(&floor.value, &unknowns));
            let start = memory.filter(|_| unknowns.is_empty()).unwrap_or(f64::NEG_INFINITY);
            unknowns.push(floors.fold(start, f64::max));
        }
        let is_possible = program.excesses.iter().all(|excess| value(excess, &unknowns) <= 0.0);
        is_possible.then(|| value(&program.goal, &unknowns))
    }
}

impl Optimizer for Exhaustive {
    fn minimize(&mut self, program: &Program) -> Result<Option<Optimum>> {
        let solve = |options: Picks| {
            let at = |memory| Self::evaluate(program, &options, memory);
            let value = match self.varies_memory {
                true => (0..=AMPLE).find_map(|mib| at(Some((mib * MIB) as f64))),
                false => at(None),
            };
            Some(Optimum { value: value?, options })
        };
        let possible = combinations(&program.option_counts).into_iter().filter_map(solve);
        Ok(Some(possible.min_by(|a, b| a.value.total_cmp(&b.value)).expect("a guess is possible")))
    }

    fn is_available(&self) -> bool {
        self.is_available
    }

    fn reject(&mut self) {
        panic!("an exact optimum was rejected");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, ..crate::property_config() })]

    #[test]
    fn the_fastest_choices_are_the_best_of_all(
        tables in tables(),
        mib in 10..200usize,
        seconds in 20.0..200.0f64,
    ) {
        let score = |picks: &Picks| {
            let [lack, decode, objective] = by_hand(&tables, picks, mib);
            (lack <= 0.0 && decode <= seconds).then_some(objective)
        };
        let best = combinations(&OPTION_COUNTS).iter().filter_map(score).min_by(f64::total_cmp);
        for is_available in [false, true] {
            let mut optimizer = Exhaustive { is_available, varies_memory: false };
            let picks = problem(&tables).fastest(mib * MIB, seconds, &mut optimizer).unwrap();
            prop_assert_eq!(picks.map(|picks| score(&picks)), best.map(Some));
        }
    }

    #[test]
    fn the_least_memory_is_the_least_of_all(tables in tables(), seconds in 15.0..80.0f64) {
        let everything = combinations(&OPTION_COUNTS);
        let suffices = |&mib: &usize| everything.iter().any(|picks| {
            let [lack, decode, _] = by_hand(&tables, picks, mib);
            lack <= 0.0 && decode <= seconds
        });
        let least = (0..=AMPLE).find(suffices).map(|mib| mib * MIB);
        for is_available in [false, true] {
            let mut optimizer = Exhaustive { is_available, varies_memory: true };
            prop_assert_eq!(problem(&tables).least_memory(seconds, &mut optimizer).unwrap(), least);
        }
    }
}
