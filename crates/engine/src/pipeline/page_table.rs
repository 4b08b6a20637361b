//! Where every cluster and every page is. The pipeline does the reading.
//!
//! All pages have one size, and change their use without being copied. A page is in the hot
//! segment, or in staging, through which reads pass, or has been surrendered to the cold segment or
//! to a sequence's state. A miss of a page's size that the hot segment admits keeps its page, and
//! the victim's page goes to staging instead. A narrower one moves into a buffer of its own size.
//!
//! The trunk's pieces count as clusters here. Only the [`ReadOrder`] tells them apart.

use std::cmp::Reverse;
use std::collections::VecDeque;
use std::ops::Range;

use platform::Buffer;

use super::read_order::{Occupancy, ReadOrder};
use super::shares::PageShares;
use super::shelves::Shelves;
use super::traffic::Traffic;
use super::trunk_cursor::TrunkCursor;
use crate::cache::HotSegment;
use crate::error::Error;

/// With fewer staging pages, reads and compute could not overlap.
pub(crate) const MIN_STAGING: usize = 4;

/// Where a cluster's bytes are.
enum ClusterState {
    Flash,
    /// A read is in flight, and the reader has the page.
    Reading,
    /// In a buffer of the hot segment, or in a page of staging.
    Memory(Buffer),
    /// A worker has the buffer, and is computing on it or copying it.
    Lent,
    /// On the GPU, for as long as the model is loaded.
    Gpu,
}

struct ClusterRecord {
    state: ClusterState,
    /// Whether the running layer has yet to use the cluster.
    wanted: bool,
}

/// A read for the pipeline to start.
pub(super) struct PendingRead {
    pub cluster: usize,
    pub page: Buffer,
}

/// A narrow cluster that has been admitted, and is still in its page of staging. Copying it takes
/// too long to hold the table's lock for.
pub(super) struct PendingCopy {
    cluster: usize,
    page: Buffer,
    target: Buffer,
}

/// What is left of a [`PendingCopy`] once it has been carried out.
pub(super) struct FinishedCopy(PendingCopy);

impl PendingCopy {
    pub fn carry_out(mut self) -> FinishedCopy {
        self.target.fill_with_copy(self.page.filled());
        FinishedCopy(self)
    }
}

pub(super) struct PageTable {
    pub segment: HotSegment,
    shelves: Shelves,
    /// Room for the clusters that one admission evicts.
    victims: Vec<usize>,
    records: Vec<ClusterRecord>,
    /// Pages that hold nothing.
    free: Vec<Buffer>,
    /// The number of pages that hold, or are receiving, a cluster that is not resident.
    in_transit: usize,
    /// The number of staging pages. `free.len() + in_transit` never falls below it.
    staging: usize,
    /// The size that `staging` grows back to when surrendered pages return.
    preferred_staging: usize,
    pub order: ReadOrder,
    /// Wanted clusters in memory. Clusters in staging come first, so that their pages recycle.
    ready: VecDeque<usize>,
    pub failure: Option<Error>,
    pub traffic: Traffic,
}

impl PageTable {
    /// All that `shelves` has left becomes free pages, of which `staging` stay so.
    pub fn new(
        segment: HotSegment,
        on_gpu: impl ExactSizeIterator<Item = bool>,
        trunk: TrunkCursor,
        shelves: Shelves,
        staging: usize,
    ) -> Self {
        let free = Vec::with_capacity(shelves.most_pages());
        let record = |on_gpu| ClusterRecord {
            state: if on_gpu { ClusterState::Gpu } else { ClusterState::Flash },
            wanted: false,
        };
        let clusters = on_gpu.len();
        let mut this = Self {
            segment,
            shelves,
            victims: Vec::with_capacity(clusters),
            records: on_gpu.map(record).collect(),
            free,
            in_transit: 0,
            staging,
            preferred_staging: staging,
            order: ReadOrder::new(clusters, trunk),
            ready: VecDeque::with_capacity(clusters),
            failure: None,
            traffic: Traffic::default(),
        };
        this.free_the_rest();
        this
    }

    /// Turns the unspent memory into free pages.
    fn free_the_rest(&mut self) {
        let page_bytes = self.shelves.page_bytes();
        self.free.extend(std::iter::from_fn(|| self.shelves.take(page_bytes)));
        // Pages are popped in the order of their addresses, so the unused ones stay untouched.
        self.free.sort_unstable_by_key(|page| Reverse(page.as_ptr()));
    }

    /// Moves the budget, of which `surrendered` pages are out, and the size of staging. If either
    /// falls, no page may be in transit.
    pub fn resize(&mut self, shares: PageShares, surrendered: usize) {
        let PageShares { page_bytes, shared_bytes, staging_pages, .. } = shares;
        self.shelves.set_budget(shared_bytes);
        self.preferred_staging = staging_pages;
        self.staging = staging_pages.min(shared_bytes / page_bytes - surrendered);
        self.fit_budget();
    }

    /// Has staging borrow the memory of the weakest residents, as so many more pages.
    pub fn borrow_for_staging(&mut self, pages: usize) {
        self.order.borrowed_pages += pages;
        self.staging += pages;
        self.fit_budget();
    }

    /// Lets the hot segment fill what staging has borrowed. No page may be in transit.
    pub fn return_borrowed_pages(&mut self) {
        self.staging -= std::mem::take(&mut self.order.borrowed_pages);
    }

    /// Evicts until staging has its pages and the budget is kept.
    fn fit_budget(&mut self) {
        let page_bytes = self.shelves.page_bytes();
        self.free.sort_unstable_by_key(|page| page.as_ptr());
        loop {
            let pages = self.free.len() + self.in_transit;
            let is_short = pages < self.staging;
            if is_short && let Some(page) = self.shelves.take(page_bytes) {
                self.free.push(page);
            } else if !is_short && !self.shelves.is_overspent() {
                return self.free_the_rest();
            } else if pages > self.staging {
                let spare = self.free.pop().expect("no page is in transit");
                self.release(spare);
            } else {
                let victim = self.segment.evict().and_then(|victim| self.take_buffer(victim));
                match victim.expect("the budget covers staging") {
                    page if is_short && page.len() == page_bytes => self.free.push(page),
                    buffer => self.release(buffer),
                }
            }
        }
    }

    /// The largest budget that [`Self::resize`] can set.
    pub fn most_bytes(&self) -> usize {
        self.shelves.most_bytes()
    }

    /// The part of the budget that is in use, which is all but the spare pages.
    pub fn used_bytes(&self) -> usize {
        self.shelves.spent_bytes() - self.spare_pages() * self.shelves.page_bytes()
    }

    /// Takes back the buffer of a cluster that loading has left on flash after all.
    pub fn forgo(&mut self, buffer: Buffer) {
        self.shelves.release(buffer);
    }

    /// Makes a checked cluster resident at load.
    pub fn install(&mut self, cluster: usize, buffer: Buffer) {
        self.segment.admit(cluster);
        self.keep(cluster, buffer);
    }

    fn keep(&mut self, resident: usize, buffer: Buffer) {
        self.shelves.label(&buffer, resident);
        self.records[resident].state = ClusterState::Memory(buffer);
    }

    /// Whether a cluster is resident, in the hot segment or on the GPU.
    pub fn holds(&self, cluster: usize) -> bool {
        self.segment.contains(cluster) || matches!(self.records[cluster].state, ClusterState::Gpu)
    }

    pub fn staging(&self) -> usize {
        self.staging
    }

    /// Starts the layer that has `clusters`. It needs the `wanted` ones, a sorted list, and the
    /// clusters `ahead` are read while none of them is missing.
    pub fn begin(&mut self, clusters: Range<usize>, wanted: &[usize], ahead: Range<usize>) {
        self.order.begin(clusters.end, ahead);
        for cluster in clusters {
            if wanted.binary_search(&cluster).is_err() {
                self.discard_if_staged(cluster);
                continue;
            }
            self.records[cluster].wanted = true;
            match self.records[cluster].state {
                ClusterState::Flash => self.order.missing.push_back(cluster),
                ClusterState::Memory(_) => self.mark_ready(cluster),
                ClusterState::Reading => self.order.awaited += 1,
                ClusterState::Lent | ClusterState::Gpu => {}
            }
        }
    }

    /// The memory that the hot segment would need for all that it lacks.
    pub fn lacking_bytes(&self) -> usize {
        let lacking = (0..self.records.len()).filter(|&id| !self.holds(id));
        lacking.map(|id| self.segment.held_bytes(id)).sum()
    }

    /// Notes that the pass has come to the pieces `ids`, so that reading ahead goes on from there.
    pub fn reach_pieces(&mut self, ids: Range<usize>) {
        self.order.trunk.move_to(ids).for_each(|skipped| self.discard_if_staged(skipped));
    }

    /// Asks for the pieces `ids`, before any clusters.
    pub fn want_pieces(&mut self, ids: Range<usize>) {
        for id in ids.rev() {
            self.records[id].wanted = true;
            match self.records[id].state {
                ClusterState::Flash => self.order.missing.push_front(id),
                ClusterState::Reading => self.order.awaited += 1,
                ClusterState::Memory(_) | ClusterState::Lent | ClusterState::Gpu => {}
            }
        }
    }

    /// Pieces are claimed by their ids, and so need no queue.
    fn mark_ready(&mut self, cluster: usize) {
        if self.order.is_piece(cluster) {
            return;
        }
        if self.segment.contains(cluster) {
            self.ready.push_back(cluster);
        } else {
            self.ready.push_front(cluster);
        }
    }

    /// The next read to start, given the number of reads `in_flight`.
    pub fn next_read(&mut self, in_flight: usize) -> Option<PendingRead> {
        self.free.last()?;
        let now = Occupancy { in_flight, in_transit: self.in_transit, staging: self.staging };
        let is_on_flash = |id: usize| matches!(self.records[id].state, ClusterState::Flash);
        let cluster = self.order.next(now, is_on_flash)?;
        self.records[cluster].state = ClusterState::Reading;
        self.in_transit += 1;
        self.order.awaited += usize::from(self.records[cluster].wanted);
        Some(PendingRead { cluster, page: self.free.pop()? })
    }

    /// Takes in a finished read. `stale` says that the layer that a cluster was read for has passed.
    pub fn arrive(&mut self, cluster: usize, page: Buffer, error: Option<Error>, stale: bool) {
        let stale =
            if self.order.is_piece(cluster) { !self.order.trunk.awaits(cluster) } else { stale };
        self.traffic.flash_bytes += page.filled().len() as u64;
        let record = &mut self.records[cluster];
        record.state = ClusterState::Memory(page);
        self.order.awaited -= usize::from(record.wanted);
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
                matches!(self.records[cluster].state, ClusterState::Memory(_)).then_some(cluster)
            }
            None => self.ready.front().copied(),
        }
    }

    /// Whether a claim of `only`, or of any cluster, has to go on waiting.
    pub fn is_starved(&self, only: Option<usize>) -> bool {
        self.failure.is_none() && self.available(only).is_none()
    }

    /// Hands out an available cluster's buffer.
    pub fn lend(&mut self, cluster: usize) -> Buffer {
        if !self.order.is_piece(cluster) {
            let at = self.ready.iter().position(|&ready| ready == cluster);
            self.ready.remove(at.expect("the cluster is wanted"));
        }
        let record = &mut self.records[cluster];
        record.wanted = false;
        let ClusterState::Memory(page) = std::mem::replace(&mut record.state, ClusterState::Lent)
        else {
            unreachable!("a ready cluster is in memory")
        };
        page
    }

    /// Takes a lent buffer back, and lets the hot segment keep the cluster if it is `sound`. A copy
    /// that this returns must be carried out, and passed to [`Self::finish_copy`].
    pub fn give_back(&mut self, cluster: usize, page: Buffer, sound: bool) -> Option<PendingCopy> {
        if self.segment.contains(cluster) || !(sound && self.offer(cluster)) {
            self.records[cluster].state = ClusterState::Memory(page);
            self.discard_if_staged(cluster);
            return None;
        }
        let (bytes, page_bytes) = (self.segment.held_bytes(cluster), self.shelves.page_bytes());
        let mut target = None;
        while let Some(victim) = self.victims.pop() {
            match self.take_buffer(victim).expect("a victim is not busy") {
                buffer if buffer.len() == page_bytes => self.free.push(buffer),
                buffer if buffer.len() == bytes => target = Some(buffer),
                buffer => self.release(buffer),
            }
        }
        if bytes < page_bytes {
            let target = target.unwrap_or_else(|| self.narrow_buffer(bytes));
            return Some(PendingCopy { cluster, page, target });
        }
        if self.spare_pages() == 0 {
            self.free.push(self.shelves.take(page_bytes).expect("the victims have made room"));
        }
        self.in_transit -= 1;
        self.keep(cluster, page);
        None
    }

    pub fn finish_copy(&mut self, FinishedCopy(copy): FinishedCopy) {
        self.keep(copy.cluster, copy.target);
        self.free.push(copy.page);
        self.in_transit -= 1;
    }

    /// Whether the hot segment admits a cluster from staging. If so, `victims` have to go.
    fn offer(&mut self, cluster: usize) -> bool {
        let page_bytes = self.shelves.page_bytes();
        // A narrow cluster can only have the memory of pages that no read is using.
        let is_narrow = self.segment.held_bytes(cluster) < page_bytes;
        let pages = self.spare_pages().min(if is_narrow { self.free.len() } else { usize::MAX });
        let spare_bytes = self.shelves.unspent_bytes() + pages * page_bytes;
        let is_busy = |resident: usize| {
            let ClusterRecord { state, wanted } = &self.records[resident];
            *wanted || matches!(state, ClusterState::Lent)
        };
        self.segment.offer(cluster, spare_bytes, is_busy, &mut self.victims)
    }

    /// A buffer for a cluster that [`Self::offer`] has found room for, which may be a spare page's.
    fn narrow_buffer(&mut self, bytes: usize) -> Buffer {
        if self.shelves.unspent_bytes() < bytes {
            let last = (0..self.free.len()).max_by_key(|&index| self.free[index].as_ptr());
            let page = self.free.swap_remove(last.expect("a spare page is free"));
            self.release(page);
        }
        self.shelves.take(bytes).expect("there is room")
    }

    /// Gives an unused buffer's memory to the system. A gap in its shelf would break up a huge
    /// page, so the shelf's last cluster that can moves into it, and that one's buffer goes instead.
    ///
    /// The copy and the system calls hold the table's lock, because the moved cluster must not be
    /// lent meanwhile. They happen only when memory changes its size, or the budget falls.
    fn release(&mut self, mut buffer: Buffer) {
        let can_move = |&cluster: &usize| {
            matches!(&self.records[cluster].state, ClusterState::Memory(held)
                if held.len() == buffer.len() && held.as_ptr() > buffer.as_ptr())
        };
        let last = self.shelves.occupants_after(&buffer).find(can_move);
        if let Some(last) = last
            && let ClusterState::Memory(held) = &mut self.records[last].state
        {
            buffer.fill_with_copy(held.filled());
            std::mem::swap(held, &mut buffer);
            self.shelves.label(held, last);
        }
        self.shelves.release(buffer);
    }

    /// The free pages that staging does not need, which the hot segment may fill.
    fn spare_pages(&self) -> usize {
        self.free.len() + self.in_transit - self.staging
    }

    fn discard_if_staged(&mut self, cluster: usize) {
        if !self.segment.contains(cluster)
            && let Some(page) = self.take_buffer(cluster)
        {
            self.free.push(page);
            self.in_transit -= 1;
        }
    }

    fn take_buffer(&mut self, cluster: usize) -> Option<Buffer> {
        let state = &mut self.records[cluster].state;
        match std::mem::replace(state, ClusterState::Flash) {
            ClusterState::Memory(buffer) => Some(buffer),
            other => {
                *state = other;
                None
            }
        }
    }

    /// Forgets the running layer and everything that was staged. Reads in flight go on.
    pub fn abandon(&mut self) {
        self.order.abandon();
        self.ready.clear();
        self.failure = None;
        for cluster in 0..self.records.len() {
            self.records[cluster].wanted = false;
            self.discard_if_staged(cluster);
        }
    }

    /// Gives up a page between passes: a spare one, or else the memory of the weakest residents.
    pub fn surrender_page(&mut self) -> Option<Buffer> {
        if self.spare_pages() > 0 {
            return self.free.pop();
        }
        let page_bytes = self.shelves.page_bytes();
        while self.shelves.unspent_bytes() < page_bytes {
            let victim = self.segment.evict()?;
            match self.take_buffer(victim)? {
                page if page.len() == page_bytes => return Some(page),
                narrow => self.release(narrow),
            }
        }
        self.shelves.take(page_bytes)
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
        self.staging = (self.preferred_staging + self.order.borrowed_pages).min(self.staging + 1);
    }
}
