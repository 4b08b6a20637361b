//! The integer program behind a placement on the GPU, in whole numbers and nothing else.
//!
//! Each ladder `i` is climbed to some rung `n[i]`:
//!
//! ```text
//! maximize    sum(gains[i][..n[i]])
//! subject to  sum(size[i] * n[i]) <= capacity
//!             n[i] == 0  or  least[i] <= n[i] <= len(gains[i])
//! ```

use crate::error::Result;

/// Things of one size that are taken in order, such as a layer's clusters.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Ladder {
    /// The room that each rung takes, at least 1.
    pub size: usize,
    /// What each rung adds. Every gain is above 0, and none is above the one before it.
    pub gains: Vec<u64>,
    /// The fewest rungs that may be taken, other than none.
    pub least: usize,
}

/// An external solver of the knapsack.
pub trait Packer {
    /// The best rung of each ladder. `None` if the solver is absent, too slow or killed: dynamic
    /// programming then takes over.
    fn pack(&mut self, ladders: &[Ladder], capacity: usize) -> Result<Option<Vec<usize>>>;
}

impl Ladder {
    /// The rungs that the ladder can be left at.
    pub fn counts(&self) -> impl DoubleEndedIterator<Item = usize> + use<> {
        [0].into_iter().chain(self.least..=self.gains.len())
    }

    /// The gain of each number of rungs, from none to all.
    pub fn totals(&self) -> Vec<u64> {
        let totals = self.gains.iter().scan(0, |total, gain| {
            *total += gain;
            Some(*total)
        });
        [0].into_iter().chain(totals).collect()
    }

    pub(super) fn full_size(&self) -> usize {
        self.size * self.gains.len()
    }
}

/// Whether `counts` has an allowed rung for each ladder, and fits.
pub(super) fn is_possible(ladders: &[Ladder], capacity: usize, counts: &[usize]) -> bool {
    let pairs = || ladders.iter().zip(counts);
    counts.len() == ladders.len()
        && pairs().all(|(ladder, &count)| ladder.counts().any(|allowed| allowed == count))
        && pairs().map(|(ladder, count)| ladder.size * count).sum::<usize>() <= capacity
}

/// Dynamic programming. Each row has the best total of the ladders so far, for each room.
pub(super) fn by_table(ladders: &[Ladder], capacity: usize) -> Vec<usize> {
    let mut room = capacity.min(ladders.iter().map(Ladder::full_size).sum());
    let mut rows = vec![vec![0; room + 1]];
    for (index, ladder) in ladders.iter().enumerate().take(ladders.len().saturating_sub(1)) {
        rows.push(next_row(&rows[index], ladder));
    }
    let mut counts = vec![0; ladders.len()];
    for (index, ladder) in ladders.iter().enumerate().rev() {
        let totals = ladder.totals();
        // In reverse, so that the lowest of equally good rungs wins.
        let fitting = ladder.counts().rev().filter(|count| count * ladder.size <= room);
        let best = fitting.max_by_key(|&n| totals[n] + rows[index][room - n * ladder.size]);
        counts[index] = best.unwrap_or(0);
        room -= counts[index] * ladder.size;
    }
    counts
}

fn next_row(before: &[u64], ladder: &Ladder) -> Vec<u64> {
    let mut row = Row { before, ladder, totals: ladder.totals(), best: before.to_vec() };
    if ladder.least <= ladder.gains.len() {
        // Rooms that differ by whole rungs form one series, which shares nothing with the others.
        for offset in 0..ladder.size.min(before.len()) {
            let rooms = (ladder.least * ladder.size + offset..before.len()).step_by(ladder.size);
            row.fill(&Vec::from_iter(rooms), offset, before.len());
        }
    }
    row.best
}

/// One row of the table, while it is being filled.
struct Row<'a> {
    /// The best totals without this row's ladder.
    before: &'a [u64],
    ladder: &'a Ladder,
    totals: Vec<u64>,
    best: Vec<u64>,
}

impl Row<'_> {
    /// Fills `rooms`, which leave from `low` to `high` to the earlier ladders. Totals are concave,
    /// so more room never leaves less to those, and each room that is filled halves the search.
    fn fill(&mut self, rooms: &[usize], low: usize, high: usize) {
        let Some(&room) = rooms.get(rooms.len() / 2) else { return };
        let &Ladder { size, least, .. } = self.ladder;
        let first = low.max(room.saturating_sub(self.ladder.full_size()));
        let lefts = (first..=high.min(room - least * size)).step_by(size);
        let options =
            lefts.map(|left| (self.before[left] + self.totals[(room - left) / size], left));
        let (total, left) = options.max().expect("a room can hold the ladder's least count");
        self.best[room] = self.best[room].max(total);
        self.fill(&rooms[..rooms.len() / 2], low, left);
        self.fill(&rooms[rooms.len() / 2 + 1..], left, high);
    }
}
