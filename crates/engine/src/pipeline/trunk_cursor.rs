//! How far a pass has come through the trunk's pieces, and how far they have been read ahead.

use std::ops::Range;

/// Passes go round the trunk, and a *position* counts the pieces through all rounds. Pieces have the
/// ids that follow the clusters'.
pub(super) struct TrunkCursor {
    /// The id of the first piece, which is the number of clusters.
    pub first_id: usize,
    /// For each piece, the number of clusters that a pass comes to before it.
    clusters_before: Vec<usize>,
    /// The positions after the pieces that are in use, as far as reading ahead has looked.
    ahead: Range<usize>,
}

/// The next piece to read ahead.
#[derive(Clone, Copy)]
pub(super) struct NextPiece {
    pub id: usize,
    pub clusters_before: usize,
}

impl TrunkCursor {
    pub fn new(first_id: usize, clusters_before: Vec<usize>) -> Self {
        Self { first_id, clusters_before, ahead: 0..0 }
    }

    /// The first position of the piece `id` from here on.
    fn position(&self, id: usize) -> usize {
        let count = self.clusters_before.len();
        self.ahead.start + (id - self.first_id + count - self.ahead.start % count) % count
    }

    /// Moves on to the pieces `ids`. Returns the ids of those that were passed over, and that may have
    /// been read ahead in vain.
    pub fn move_to(&mut self, ids: Range<usize>) -> impl Iterator<Item = usize> + use<> {
        let (first_id, count) = (self.first_id, self.clusters_before.len());
        let start = self.position(ids.start);
        let skipped = self.ahead.start..start.min(self.ahead.end);
        self.ahead = start + ids.len()..self.ahead.end.max(start + ids.len());
        skipped.map(move |position| first_id + position % count)
    }

    /// Whether reading ahead has asked for the piece `id`, and no pass has come by since.
    pub fn awaits(&self, id: usize) -> bool {
        self.ahead.contains(&self.position(id))
    }

    /// The next piece that `is_on_flash`, within half a round.
    pub fn next(&mut self, is_on_flash: impl Fn(usize) -> bool) -> Option<NextPiece> {
        let count = self.clusters_before.len();
        while self.ahead.len() < count.div_ceil(2) {
            let index = self.ahead.end % count;
            if is_on_flash(self.first_id + index) {
                let clusters_before = self.clusters_before[index];
                return Some(NextPiece { id: self.first_id + index, clusters_before });
            }
            self.ahead.end += 1;
        }
        None
    }

    /// Notes that the piece from [`Self::next`] is being read.
    pub fn step(&mut self) {
        self.ahead.end += 1;
    }

    /// Forgets what has been read ahead.
    pub fn abandon(&mut self) {
        self.ahead.end = self.ahead.start;
    }
}
