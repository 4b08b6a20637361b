//! Shrinks the knapsack. A model has thousands of rungs, and a solver gets only those in doubt.

use std::cmp::Reverse;

use super::knapsack::{Ladder, Packer, by_table, is_possible};
use crate::error::Result;

/// A ladder of the smaller problem.
struct Remainder {
    ladder: Ladder,
    /// For each rung: the original ladder that it belongs to.
    owners: Vec<usize>,
}

/// A rung that can be taken on its own.
struct Rung {
    size: usize,
    gain: u64,
    owner: usize,
}

/// The best count for each ladder.
pub(super) fn solve(
    ladders: &[Ladder],
    mut capacity: usize,
    packer: &mut dyn Packer,
) -> Result<Vec<usize>> {
    let mut counts = vec![0; ladders.len()];
    let (mut remainders, mut rungs, mut sizes) = (Vec::new(), Vec::new(), Vec::new());
    for (owner, hopeful) in hopeful_counts(ladders, capacity).into_iter().enumerate() {
        let Ladder { size, ref gains, .. } = ladders[owner];
        let (low, high) = (hopeful[0], hopeful[hopeful.len() - 1]);
        let has_gap = hopeful.len() <= high - low;
        if has_gap {
            let ladder = Ladder { size, gains: gains[..high].into(), least: hopeful[1] };
            remainders.push(Remainder { ladder, owners: vec![owner; high] });
        } else {
            (counts[owner], capacity) = (low, capacity - low * size);
            rungs.extend(gains[low..high].iter().map(|&gain| Rung { size, gain, owner }));
            if !sizes.contains(&size) {
                sizes.push(size);
            }
        }
    }
    // Rungs of one size that can be taken singly are taken best first, whoever owns them.
    rungs.sort_by_key(|rung| Reverse(rung.gain));
    for size in sizes {
        let own = rungs.iter().filter(|rung| rung.size == size);
        let (gains, owners): (Vec<_>, _) = own.map(|rung| (rung.gain, rung.owner)).unzip();
        if !gains.is_empty() {
            remainders.push(Remainder { ladder: Ladder { size, gains, least: 1 }, owners });
        }
    }
    let smaller = Vec::from_iter(remainders.iter().map(|remainder| remainder.ladder.clone()));
    let weight = |ladders: &[Ladder]| ladders.iter().map(|own| 1 + own.gains.len()).sum::<usize>();
    let chosen = if smaller.is_empty() {
        Vec::new()
    } else if weight(&smaller) < weight(ladders) {
        solve(&smaller, capacity, packer)?
    } else {
        let packed = packer.pack(&smaller, capacity)?;
        let packed = packed.filter(|counts| is_possible(&smaller, capacity, counts));
        packed.unwrap_or_else(|| by_table(&smaller, capacity))
    };
    for (remainder, count) in remainders.iter().zip(chosen) {
        remainder.owners[..count].iter().for_each(|&owner| counts[owner] += 1);
    }
    Ok(counts)
}

/// The move from one of a ladder's counts to the next.
#[derive(Clone, Copy)]
struct Step {
    ladder: usize,
    start: usize,
    end: usize,
    size: usize,
    gain: u64,
}

/// Every step of every ladder, those that gain most for their room first.
fn steps(ladders: &[Ladder]) -> Vec<Step> {
    let mut steps = Vec::new();
    for (index, ladder) in ladders.iter().enumerate() {
        for (start, end) in ladder.counts().zip(ladder.counts().skip(1)) {
            let (size, gain) = ((end - start) * ladder.size, ladder.gains[start..end].iter().sum());
            steps.push(Step { ladder: index, start, end, size, gain });
        }
    }
    let density = |step: &Step| step.gain as f64 / step.size as f64;
    steps.sort_by(|a, b| density(b).total_cmp(&density(a)));
    steps
}

/// The gain of taking, in turn, each step that can be taken.
fn greedy<'a>(steps: impl Iterator<Item = &'a Step>, ladders: usize, mut room: usize) -> u64 {
    let (mut counts, mut total) = (vec![0; ladders], 0);
    for step in steps {
        if counts[step.ladder] == step.start && step.size <= room {
            (counts[step.ladder], room, total) = (step.end, room - step.size, total + step.gain);
        }
    }
    total
}

/// For each ladder, the counts that the optimum can have, by Lagrangian relaxation.
///
/// Put a price on room: that of the first step that does not fit, best first. Then no solution
/// gains more than the price of the capacity plus each ladder's profit. A count that gives up more
/// profit than a greedy solution falls short of that bound cannot be in a better one.
fn hopeful_counts(ladders: &[Ladder], capacity: usize) -> Vec<Vec<usize>> {
    let (steps, mut used) = (steps(ladders), 0);
    let marginal = steps.iter().position(|step| {
        used += step.size;
        used > capacity
    });
    // The price of a unit of room is `gain / size`. All below is multiplied by `size`, to stay whole.
    let (gain, size) =
        marginal.map_or((0, 1), |at| (steps[at].gain.into(), steps[at].size as i128));
    // Either the marginal step is left out, or small ones make way for it.
    let mut largest_first = steps[..marginal.map_or(steps.len(), |at| at + 1)].to_vec();
    largest_first.sort_by_key(|step| Reverse(step.size));
    let reached = u64::max(
        greedy(steps.iter(), ladders.len(), capacity),
        greedy(largest_first.iter().chain(&steps), ladders.len(), capacity),
    );

    let profits = Vec::from_iter(ladders.iter().map(|ladder| {
        let totals = ladder.totals();
        let profit = |n: usize| size * i128::from(totals[n]) - gain * (n * ladder.size) as i128;
        let fitting = ladder.counts().filter(|count| count * ladder.size <= capacity);
        Vec::from_iter(fitting.map(|count| (count, profit(count))))
    }));
    let best = |own: &Vec<(usize, i128)>| own.iter().map(|&(_, profit)| profit).max().unwrap_or(0);
    let bound = gain * capacity as i128 + profits.iter().map(best).sum::<i128>();
    let gap = bound - size * i128::from(reached);
    let hopeful = |own: &Vec<(usize, i128)>| {
        let least = best(own) - gap;
        own.iter().filter(|&&(_, profit)| profit >= least).map(|&(count, _)| count).collect()
    };
    profits.iter().map(hopeful).collect()
}
