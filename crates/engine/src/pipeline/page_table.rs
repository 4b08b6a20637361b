//! Where every cluster and every page is. Pure bookkeeping: the pipeline does the I/O.
//!
//! All pages have one size, and move between three uses without being copied: the hot segment,
//! the KV cache, and staging, through which reads pass. A miss that the hot segment admits keeps
//! its page, and the victim's page goes to staging instead.

use std::collections::VecDeque;
use std::ops::Range;

use platform::Buffer;

use super::Traffic;
use crate::cache::HotSegment;
use crate::error::Error;

/// With fewer staging pages, reads and compute could not overlap.
pub(crate) const MIN_STAGING: usize = 4;

/// With fewer reads than this in flight, the disk is about to fall idle, and a guess may start.
pub(crate) const IDLE_DEPTH: usize = 3;

enum Place {
    Flash,
    Reading,
    Memory(Buffer),
    /// Being computed on.
    Lent,
    /// For good.
    Gpu,
}

struct Record {
    place: Place,
    /// The running layer has yet to use it.
    wanted: bool,
}

pub(super) struct PageTable {
    pub segment: HotSegment,
    records: Vec<Record>,
    free: Vec<Buffer>,
    /// Pages that hold, or are receiving, a cluster that is not resident.
    in_transit: usize,
    /// `free.len() + in_transit` never falls below this.
    staging: usize,
    preferred_staging: usize,
    /// Wanted clusters that need a read, in order.
    missing: VecDeque<usize>,
    /// Wanted clusters in memory. Those in transit come first, so that their pages recycle.
    ready: VecDeque<usize>,
    /// Clusters to read while nothing is missing. It wraps around into the next token.
    ahead: Range<usize>,
    /// Clusters that the next layer may need, the likeliest first.
    pub guesses: VecDeque<usize>,
    pub failure: Option<Error>,
    pub traffic: Traffic,
}

impl PageTable {
    pub fn new(
        segment: HotSegment,
        on_gpu: impl ExactSizeIterator<Item = bool>,
        free: Vec<Buffer>,
        staging: usize,
    ) -> Self {
        let record = |on_gpu| Record {
            place: if on_gpu { Place::Gpu } else { Place::Flash },
            wanted: false,
        };
        let clusters = on_gpu.len();
        Self {
            segment,
            records: on_gpu.map(record).collect(),
            free,
            in_transit: 0,
            staging,
            preferred_staging: staging,
            missing: VecDeque::with_capacity(clusters),
            ready: VecDeque::with_capacity(clusters),
            ahead: 0..0,
            guesses: VecDeque::with_capacity(clusters),
            failure: None,
            traffic: Traffic::default(),
        }
    }

    /// Makes a checked cluster resident at load.
    pub fn install(&mut self, cluster: usize, page: Buffer) {
        self.records[cluster].place = Place::Memory(page);
        self.segment.admit(cluster);
    }

    /// Whether a cluster is resident, in the hot segment or on the GPU.
    pub fn holds(&self, cluster: usize) -> bool {
        self.segment.contains(cluster) || matches!(self.records[cluster].place, Place::Gpu)
    }

    pub fn staging(&self) -> usize {
        self.staging
    }

    /// Starts a layer that needs those of its `clusters` that are in `wanted`, which is sorted.
    pub fn begin(&mut self, clusters: Range<usize>, wanted: &[usize], ahead: Range<usize>) {
        self.ahead = ahead;
        self.guesses.clear();
        for cluster in clusters {
            if wanted.binary_search(&cluster).is_err() {
                self.discard_if_staged(cluster);
                continue;
            }
            self.records[cluster].wanted = true;
            match self.records[cluster].place {
                Place::Flash => self.missing.push_back(cluster),
                Place::Memory(_) => self.mark_ready(cluster),
                Place::Reading | Place::Lent | Place::Gpu => {}
            }
        }
    }

    fn mark_ready(&mut self, cluster: usize) {
        if self.segment.contains(cluster) {
            self.ready.push_back(cluster);
        } else {
            self.ready.push_front(cluster);
        }
    }

    /// The next read to start, and its page.
    ///
    /// Reading ahead always leaves one staging page alone. Missing clusters are read in order, so
    /// the one that compute needs next can always get a page, and nothing deadlocks.
    pub fn next_read(&mut self, in_flight: usize) -> Option<(usize, Buffer)> {
        self.free.last()?;
        let count = self.records.len();
        let cluster = match self.missing.pop_front() {
            Some(cluster) => cluster,
            None if self.in_transit + 1 >= self.staging => return None,
            None => {
                let ahead = self.ahead.by_ref().map(|index| index % count);
                let guess = || (in_flight < IDLE_DEPTH).then(|| self.guesses.pop_front()).flatten();
                let mut candidates = ahead.chain(std::iter::from_fn(guess));
                candidates.find(|&cluster| matches!(self.records[cluster].place, Place::Flash))?
            }
        };
        self.records[cluster].place = Place::Reading;
        self.in_transit += 1;
        Some((cluster, self.free.pop()?))
    }

    /// Takes in a finished read. `stale` says that the layer it was guessed for is past.
    pub fn arrive(&mut self, cluster: usize, page: Buffer, error: Option<Error>, stale: bool) {
        self.traffic.flash_bytes += page.filled().len() as u64;
        let record = &mut self.records[cluster];
        record.place = Place::Memory(page);
        match (error, record.wanted) {
            (None, true) => self.mark_ready(cluster),
            (None, false) if !stale => {}
            // A read ahead that failed is simply tried again when it is wanted.
            (_, false) => self.discard_if_staged(cluster),
            (Some(error), true) => {
                self.failure = Some(error);
                self.discard_if_staged(cluster);
            }
        }
    }

    /// The cluster that can be lent now: `only`, or else any that is wanted.
    pub fn available(&self, only: Option<usize>) -> Option<usize> {
        match only {
            Some(cluster) => {
                matches!(self.records[cluster].place, Place::Memory(_)).then_some(cluster)
            }
            None => self.ready.front().copied(),
        }
    }

    /// Whether a claim of `only`, or of any cluster, has to go on waiting.
    pub fn is_starved(&self, only: Option<usize>) -> bool {
        self.failure.is_none() && self.available(only).is_none()
    }

    /// Hands out an available cluster's page.
    pub fn lend(&mut self, cluster: usize) -> Buffer {
        let at = self.ready.iter().position(|&ready| ready == cluster);
        self.ready.remove(at.expect("the cluster is wanted"));
        let record = &mut self.records[cluster];
        record.wanted = false;
        let Place::Memory(page) = std::mem::replace(&mut record.place, Place::Lent) else {
            unreachable!("a ready cluster is in memory")
        };
        page
    }

    /// Takes a lent page back, and lets the hot segment keep the cluster if it is `sound`.
    pub fn give_back(&mut self, cluster: usize, page: Buffer, sound: bool) {
        self.records[cluster].place = Place::Memory(page);
        if self.segment.contains(cluster) {
            return;
        }
        if sound && self.spare_pages() > 0 {
            self.segment.admit(cluster);
            self.in_transit -= 1;
        } else {
            let victim = sound.then(|| self.segment.displace(cluster)).flatten();
            self.discard_if_staged(victim.unwrap_or(cluster));
        }
    }

    fn spare_pages(&self) -> usize {
        self.free.len() + self.in_transit - self.staging
    }

    fn discard_if_staged(&mut self, cluster: usize) {
        if !self.segment.contains(cluster)
            && let Some(page) = self.take_page(cluster)
        {
            self.free.push(page);
            self.in_transit -= 1;
        }
    }

    fn take_page(&mut self, cluster: usize) -> Option<Buffer> {
        let place = &mut self.records[cluster].place;
        match std::mem::replace(place, Place::Flash) {
            Place::Memory(page) => Some(page),
            other => {
                *place = other;
                None
            }
        }
    }

    /// Forgets the running layer and everything that was staged. Reads in flight go on.
    pub fn abandon(&mut self) {
        self.missing.clear();
        self.ready.clear();
        self.guesses.clear();
        (self.ahead, self.failure) = (0..0, None);
        for cluster in 0..self.records.len() {
            self.records[cluster].wanted = false;
            self.discard_if_staged(cluster);
        }
    }

    /// Gives up a page between steps: a spare one, or else the weakest resident's.
    pub fn surrender_page(&mut self) -> Option<Buffer> {
        if self.spare_pages() > 0 {
            return self.free.pop();
        }
        let victim = self.segment.evict()?;
        self.take_page(victim)
    }

    /// Gives up a page of staging, which must be idle.
    pub fn surrender_staging_page(&mut self) -> Buffer {
        assert!(
            self.in_transit == 0 && self.staging > MIN_STAGING,
            "the budget covers the context"
        );
        self.staging -= 1;
        self.free.pop().expect("idle staging pages are free")
    }

    pub fn receive_page(&mut self, page: Buffer) {
        self.free.push(page);
        self.staging = self.preferred_staging.min(self.staging + 1);
    }
}
