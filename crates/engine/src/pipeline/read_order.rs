//! Which cluster or piece to read next: what is missing, then what is certain, then guesses.
//!
//! The trunk's pieces have the ids after the clusters'.

use std::collections::VecDeque;
use std::ops::Range;

use super::trunk_cursor::{NextPiece, TrunkCursor};

/// The most reads in flight that a guess may join. They must last from one task of a mixer to the
/// next, and any more would delay the reads that the next router asks for.
const GUESS_DEPTH: usize = 6;

/// How full the disk's queue and the pages of staging are.
#[derive(Clone, Copy)]
pub(super) struct Occupancy {
    pub in_flight: usize,
    /// The pages that hold, or are receiving, a cluster that is not resident.
    pub in_transit: usize,
    pub staging: usize,
}

pub(super) struct ReadOrder {
    /// Wanted clusters that need a read, in order.
    pub missing: VecDeque<usize>,
    /// The number of wanted clusters that are being read.
    pub awaited: usize,
    /// Clusters to read while nothing is missing. The range wraps around into the next pass.
    ahead: Range<usize>,
    /// Where `ahead` started: the cluster after the running layer's.
    next_layer_start: usize,
    pub trunk: TrunkCursor,
    /// Whether the wanted clusters were asked for before a mixer, whose pieces must go first.
    pub is_before_mixer: bool,
    /// Clusters that the next layer may need, the likeliest first.
    pub guesses: VecDeque<usize>,
    /// The pages that staging has borrowed for a long batch, and which its guesses may fill.
    pub borrowed_pages: usize,
}

impl ReadOrder {
    /// For so many clusters and pieces together.
    pub fn new(count: usize, trunk: TrunkCursor) -> Self {
        Self {
            missing: VecDeque::with_capacity(count),
            awaited: 0,
            ahead: 0..0,
            next_layer_start: 0,
            trunk,
            is_before_mixer: false,
            guesses: VecDeque::with_capacity(count),
            borrowed_pages: 0,
        }
    }

    pub fn is_piece(&self, id: usize) -> bool {
        id >= self.trunk.first_id
    }

    /// Starts a layer whose clusters end before `next_layer_start`.
    pub fn begin(&mut self, next_layer_start: usize, ahead: Range<usize>) {
        (self.ahead, self.next_layer_start) = (ahead, next_layer_start);
        self.guesses.clear();
    }

    /// Forgets the running layer.
    pub fn abandon(&mut self) {
        self.begin(0, 0..0);
        self.missing.clear();
        self.awaited = 0;
        self.trunk.abandon();
    }

    /// The id to read next.
    ///
    /// Reading ahead always leaves one staging page alone, and so do clusters that are wanted only
    /// after a mixer. What is missing is read in order, so whatever compute needs next can always get
    /// a page, and nothing deadlocks.
    pub fn next(&mut self, now: Occupancy, is_on_flash: impl Fn(usize) -> bool) -> Option<usize> {
        let is_last_page = now.in_transit + 1 >= now.staging;
        match self.missing.front() {
            Some(&id) if is_last_page && self.is_before_mixer && !self.is_piece(id) => None,
            Some(_) => self.missing.pop_front(),
            None if is_last_page => None,
            None => self.next_ahead(now, &is_on_flash),
        }
    }

    /// What to read while nothing is missing: whichever certain piece or cluster a pass comes to
    /// first, and then guesses. A piece beyond a layer whose clusters are not known yet only fills a
    /// gap, and leaves half of staging to those clusters.
    fn next_ahead(
        &mut self,
        now: Occupancy,
        is_on_flash: &impl Fn(usize) -> bool,
    ) -> Option<usize> {
        let may_guess = self.may_guess(now);
        let Self { ahead, trunk, guesses, next_layer_start, .. } = self;
        let clusters = trunk.first_id.max(1);
        let certain = ahead.clone().find(|&index| is_on_flash(index % clusters));
        ahead.start = certain.unwrap_or(ahead.end);
        let known_clusters = ahead.start - *next_layer_start;
        let piece = trunk.next(is_on_flash);
        // This counts on through the end of the pass, into the next one.
        let clusters_until =
            |piece: NextPiece| (piece.clusters_before + clusters - *next_layer_start) % clusters;
        let is_piece_first = piece.is_some_and(|piece| clusters_until(piece) <= known_clusters);
        if !is_piece_first {
            let guess = || may_guess.then(|| guesses.pop_front()).flatten();
            let cluster = (ahead.next().map(|index| index % clusters))
                .or_else(|| std::iter::from_fn(guess).find(|&id| is_on_flash(id)));
            if cluster.is_some() || now.in_transit >= now.staging / 2 {
                return cluster;
            }
        }
        piece.inspect(|_| trunk.step()).map(|piece| piece.id)
    }

    fn may_guess(&self, now: Occupancy) -> bool {
        if self.borrowed_pages > 0 {
            // A long batch's guesses wait a whole mixer, so they leave the planned pages to misses.
            return now.in_transit < self.borrowed_pages;
        }
        // Reads in flight share the disk, and some disks report them all at once. A guess beside
        // an awaited read would hold up this layer, and leave the disk idle during the next mixer.
        self.awaited == 0 && now.in_flight < GUESS_DEPTH
    }
}
