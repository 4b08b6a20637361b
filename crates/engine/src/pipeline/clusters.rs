//! Brings the clusters that a layer needs to the compute threads, from memory or from flash.
//!
//! A worker that asks for a cluster first starts and reaps what reads it can, unless another is
//! already doing so, and waits only when nothing at all is ready. A cluster's `id` is its index
//! among all of the model's clusters, in the stored order.

use std::ops::Range;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use platform::flash::{Completion, QUEUE_DEPTH, Reader};
use platform::{Buffer, lock};

use super::cluster_info::ClusterInfo;
use super::demand::{LayerDemand, NeededClusters, ReadAhead};
use super::page_table::{PageTable, PendingRead};
use super::shares::PageShares;
use super::traffic::Traffic;
use crate::error::{Error, Interrupt, Result};
use crate::format::{Extent, ModelFile};
use crate::waiting::CHECK_PERIOD;

/// The longest sleep, after which a waiter looks whether another thread has freed a page.
const PATIENCE: Duration = Duration::from_millis(2);

pub(super) struct ClusterReader {
    pub reader: Reader,
    /// The ids of the clusters that are still to come. Ids past the last cluster wrap around into
    /// the next pass. A read of any other cluster was a wrong guess.
    pub upcoming: Range<usize>,
}

/// A piece of the trunk that the leader has claimed.
pub(super) struct LentPiece {
    pub buffer: Buffer,
    /// If not, it has just been read, and must be checked.
    pub is_resident: bool,
}

pub(crate) struct ClusterPipeline {
    pub(super) file: ModelFile,
    /// Every cluster of the model, by id.
    pub(super) entries: Vec<ClusterInfo>,
    /// Every piece of the trunk. Their ids follow the clusters'.
    pub(super) pieces: Vec<Extent>,
    /// The padded hidden size.
    pub(super) width: usize,
    pub(super) streams: bool,
    /// Whether a bundle pipeline fetches the predicted neurons of clusters that are not resident.
    pub(super) leaves_bundles: bool,
    /// Locked before `page_table`, which is never held while waiting for the disk.
    pub(super) reads: Mutex<ClusterReader>,
    pub(super) page_table: Mutex<PageTable>,
    /// Room for the pieces of one wave.
    pub(super) wave: Mutex<Vec<LentPiece>>,
}

impl ClusterPipeline {
    /// Where the cluster or piece with this id is stored.
    pub(super) fn extent(&self, id: usize) -> Extent {
        let piece = || self.pieces[id - self.entries.len()];
        self.entries.get(id).map_or_else(piece, |entry| entry.cluster.data)
    }

    pub fn traffic(&self) -> Traffic {
        lock(&self.page_table).traffic
    }

    pub fn entry(&self, id: usize) -> ClusterInfo {
        self.entries[id]
    }

    /// Announces a layer, and fills in `needs`. `uses(expert)` is the number of tokens that were
    /// routed to an expert.
    pub fn begin(
        &self,
        LayerDemand { layer, tokens, predicting, is_early, read_ahead }: LayerDemand,
        uses: impl Fn(usize) -> usize,
        needs: &mut NeededClusters,
    ) {
        let uses = |id: usize| uses(self.entries[id].expert);
        let mut reads = lock(&self.reads);
        let mut page_table = lock(&self.page_table);
        let clusters = page_table.segment.layer(layer);
        reads.upcoming = clusters.end..match read_ahead {
            ReadAhead::Nothing => clusters.end,
            ReadAhead::NextLayer => page_table.segment.layer(layer + 1).end,
            ReadAhead::ThisStep => self.entries.len(),
            ReadAhead::Onwards => self.entries.len() + clusters.start,
        };
        [&mut needs.all, &mut needs.whole, &mut needs.scattered].into_iter().for_each(Vec::clear);
        for id in clusters.clone().filter(|&id| uses(id) > 0) {
            let (entry, resident) = (&self.entries[id], page_table.holds(id));
            let predicted = predicting && entry.predicted;
            if !entry.on_gpu {
                needs.all.push(id);
                let is_scattered = predicted && !resident && self.leaves_bundles;
                if is_scattered { &mut needs.scattered } else { &mut needs.whole }.push(id);
            }
            // How many neurons a predicted cluster needs is not known yet.
            let neurons = if predicted { 0 } else { entry.cluster.neurons as u64 };
            page_table.traffic.uses += neurons;
            page_table.traffic.hits += neurons * u64::from(resident);
        }
        page_table.segment.observe(layer, tokens, uses);
        page_table.order.is_before_mixer = is_early;
        page_table.begin(clusters, &needs.whole, reads.upcoming.clone());
    }

    /// Names the experts that `layer`, which is next, will probably need, the likeliest first.
    pub fn guess(&self, layer: usize, experts: impl Iterator<Item = usize>) {
        let mut reads = lock(&self.reads);
        let mut page_table = lock(&self.page_table);
        let clusters = page_table.segment.layer(layer);
        reads.upcoming.end = reads.upcoming.end.max(clusters.end);
        let before = |expert| self.entries[clusters.clone()].partition_point(|e| e.expert < expert);
        for expert in experts {
            page_table
                .order
                .guesses
                .extend((before(expert)..before(expert + 1)).map(|i| clusters.start + i));
        }
    }

    /// Fills `shares` with the resident share of the clusters of each of `layer`'s experts.
    pub fn residence<'a>(&self, layer: usize, shares: &'a mut [f32]) -> &'a [f32] {
        let page_table = lock(&self.page_table);
        let mut clusters = page_table.segment.layer(layer);
        let experts = self.entries[clusters.clone()].chunk_by(|a, b| a.expert == b.expert);
        for (share, of_expert) in shares.iter_mut().zip(experts) {
            let resident =
                clusters.by_ref().take(of_expert.len()).filter(|&id| page_table.holds(id));
            *share = resident.count() as f32 / of_expert.len() as f32;
        }
        shares
    }

    /// See [`WeightStore::marginal_use`](super::WeightStore::marginal_use).
    pub fn marginal_use(&self) -> f32 {
        let on_gpu = |id: usize| self.entries.get(id).is_some_and(|entry| entry.on_gpu);
        lock(&self.page_table).segment.marginal_use(on_gpu).min(1.0)
    }

    /// Whether any cluster can be missing.
    pub fn streams(&self) -> bool {
        self.streams
    }

    /// Whether staging has borrowed pages for the guesses of a long batch.
    pub fn has_borrowed_pages(&self) -> bool {
        lock(&self.page_table).order.borrowed_pages > 0
    }

    /// Counts the neurons that a predictor picked from a resident cluster.
    pub fn count_hits(&self, neurons: u32) {
        let traffic = &mut lock(&self.page_table).traffic;
        *traffic =
            *traffic + Traffic { uses: neurons.into(), hits: neurons.into(), ..Traffic::default() };
    }

    /// Starts and reaps reads, unless another thread is doing that.
    pub fn pump(&self) {
        if self.streams
            && let Ok(mut reads) = self.reads.try_lock()
        {
            self.exchange(&mut reads, Duration::ZERO);
        }
    }

    /// Starts what reads it can, and takes in all that have finished. It waits up to `patience` for
    /// the first.
    fn exchange(&self, reads: &mut ClusterReader, mut patience: Duration) {
        let ClusterReader { reader, upcoming } = reads;
        let mut page_table = lock(&self.page_table);
        loop {
            while reader.in_flight() < QUEUE_DEPTH
                && let Some(PendingRead { cluster: id, page }) =
                    page_table.next_read(reader.in_flight())
            {
                reader.start(id, self.extent(id).span(), page);
            }
            drop(page_table);
            let Some(polled) = reader.poll(std::mem::take(&mut patience)).transpose() else {
                return;
            };
            page_table = lock(&self.page_table);
            match polled {
                Ok(Completion { tag: id, buffer, result }) => {
                    let stale = ![id, id + self.entries.len()].iter().any(|i| upcoming.contains(i));
                    let error = result.err().map(|error| self.file.unreadable(error));
                    page_table.arrive(id, buffer, error, stale);
                }
                Err(error) => return page_table.failure = Some(self.file.unreadable(error)),
            }
        }
    }

    /// The wait of [`Self::claim`]. Returns the locked table, and the id that is available in it.
    pub(super) fn wait_for(
        &self,
        only: Option<usize>,
        mut sharers: usize,
    ) -> Option<(MutexGuard<'_, PageTable>, usize)> {
        let mut waiting_since: Option<Instant> = None;
        loop {
            self.pump();
            let mut page_table = lock(&self.page_table);
            if page_table.failure.is_some() {
                return None;
            }
            page_table.order.is_before_mixer &=
                only.is_some_and(|id| page_table.order.is_piece(id));
            let available = page_table.available(only);
            let waited = waiting_since.map(|since| since.elapsed()).unwrap_or_default();
            if available.is_some() || waited > CHECK_PERIOD {
                page_table.traffic.waited += waited / sharers as u32;
                return Some((page_table, available?));
            }
            if waiting_since.is_none() {
                let to_come = page_table.order.missing.len() + page_table.order.awaited;
                (waiting_since, sharers) = (Some(Instant::now()), to_come.clamp(1, sharers));
            }
            drop(page_table);
            // One waiter sleeps on the reader, and any others on its lock. Polling would take a core
            // from whatever serves the reads, which costs a virtual machine more than waking does.
            let mut reads = lock(&self.reads);
            if lock(&self.page_table).is_starved(only) {
                self.exchange(&mut reads, PATIENCE);
            }
            drop(reads);
            std::thread::yield_now();
        }
    }

    /// Why a claim came back empty, unless it only ran out of time.
    pub fn take_failure(&self) -> Option<Error> {
        lock(&self.page_table).failure.take()
    }

    /// Makes a clean start: it waits for the reads in flight, empties staging, and returns the
    /// pages that staging has borrowed.
    pub fn abandon(&self, interrupt: &mut Interrupt) -> Result<()> {
        lock(&self.page_table).abandon();
        let mut reads = lock(&self.reads);
        while reads.reader.in_flight() > 0 {
            let Completion { tag, buffer, .. } = self.file.wait(&mut reads.reader, interrupt)?;
            lock(&self.page_table).arrive(tag, buffer, None, true);
        }
        lock(&self.page_table).return_borrowed_pages();
        Ok(())
    }

    /// Moves the budget between layers. `surrendered` of its pages are out.
    pub(super) fn resize(
        &mut self,
        shares: PageShares,
        surrendered: usize,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        self.abandon(interrupt)?;
        lock(&self.page_table).resize(shares, surrendered);
        self.streams = shares.staging_pages > 0;
        Ok(())
    }

    /// Gives up a page for another use: from the hot segment while it has any, then from staging.
    pub fn surrender_page(&mut self, interrupt: &mut Interrupt) -> Result<Buffer> {
        if let Some(page) = lock(&self.page_table).surrender_page() {
            return Ok(page);
        }
        self.abandon(interrupt)?;
        Ok(lock(&self.page_table).surrender_staging_page())
    }

    /// Takes a page back: into staging until that is whole again, and then into the hot segment.
    pub fn receive_page(&mut self, page: Buffer) {
        lock(&self.page_table).receive_page(page);
    }
}
