//! Brings the clusters that a layer needs to the compute threads, from memory or from flash.
//!
//! A worker that asks for a cluster first starts and reaps what reads it can,
//! unless another is already doing so, and waits only when nothing at all is ready.

mod bundles;
mod cluster_info;
mod fetches;
mod page_table;
mod shares;
mod store;

use std::ops::Range;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use kernels::Matrix;
use platform::flash::{Completion, QUEUE_DEPTH, Reader};
use platform::{Buffer, lock};

pub use self::bundles::BundleReads;
pub(crate) use self::bundles::{BundleJob, BundleOptions, BundlePipeline, ColdShape, Progress};
pub(crate) use self::cluster_info::ClusterInfo;
pub(crate) use self::fetches::{BundleFetch, Mask, members};
use self::page_table::PageTable;
pub(crate) use self::page_table::{IDLE_DEPTH, MIN_STAGING};
pub(crate) use self::shares::{MIN_COLD, PageShares};
pub(crate) use self::store::FfnStore;
use crate::cache::HotSegment;
use crate::error::{Error, Interrupt, Result};
use crate::format::{Header, Layer, ModelFile};
use crate::offload::Offload;
use crate::waiting::CHECK_PERIOD;

/// How long a waiter polls before it sleeps.
const POLLING: Duration = Duration::from_millis(1);
/// The longest sleep, after which a waiter looks whether another thread has freed a page.
const PATIENCE: Duration = Duration::from_millis(2);

/// Running totals.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Traffic {
    pub flash_bytes: u64,
    /// Neurons needed, and those of them that were resident.
    pub uses: u64,
    pub hits: u64,
    /// Time that compute stood still, as an average over the threads.
    pub waited: Duration,
    /// Neurons that fired, and those of them that were on the GPU. Without one, neither is counted.
    pub firings: u64,
    pub gpu_firings: u64,
}

impl std::ops::Add for Traffic {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            flash_bytes: self.flash_bytes + other.flash_bytes,
            uses: self.uses + other.uses,
            hits: self.hits + other.hits,
            waited: self.waited + other.waited,
            firings: self.firings + other.firings,
            gpu_firings: self.gpu_firings + other.gpu_firings,
        }
    }
}

/// What to read while the running layer has all that it needs.
#[derive(Clone, Copy)]
pub(crate) enum ReadAhead {
    Nothing,
    NextLayer,
    /// The later layers of this step.
    ThisStep,
    /// Those, and then the next step's.
    Onwards,
}

/// A layer that is about to run.
#[derive(Clone, Copy)]
pub(crate) struct LayerDemand {
    pub layer: usize,
    /// The number of tokens that go through the layer.
    pub tokens: usize,
    /// Whether predictors choose the cold neurons.
    pub predicting: bool,
    pub read_ahead: ReadAhead,
}

/// The clusters that the CPU needs for a layer, each list in the stored order.
pub(crate) struct NeededClusters {
    pub all: Vec<usize>,
    /// Those to claim from the [`ClusterPipeline`].
    pub whole: Vec<usize>,
    /// Those of which only the predicted bundles are fetched, by the [`BundlePipeline`].
    pub scattered: Vec<usize>,
}

struct Reads {
    reader: Reader,
    /// The clusters that are still to come. A read of any other was a wrong guess.
    upcoming: Range<usize>,
}

pub(crate) struct ClusterPipeline {
    file: ModelFile,
    entries: Vec<ClusterInfo>,
    width: usize,
    streams: bool,
    /// Taken before `page_table`, which is never held across a system call that can block.
    reads: Mutex<Reads>,
    page_table: Mutex<PageTable>,
}

impl ClusterPipeline {
    /// Fills the hot segment with the most promising clusters.
    pub fn load(
        file: &ModelFile,
        header: &Header,
        mut reader: Reader,
        shares: PageShares,
        offload: &Offload,
        interrupt: &mut Interrupt,
    ) -> Result<Self> {
        let (mut entries, mut claims) = (Vec::new(), Vec::new());
        for (layer, Layer { ffn, .. }) in header.layers.iter().enumerate() {
            let own = offload.entries(header, layer, shares.predicts);
            let claim = |entry: &ClusterInfo| (ffn.experts[entry.expert].usage, entry.density());
            claims.push(Vec::from_iter(own.iter().map(claim)).into_iter());
            entries.extend(own);
        }
        let segment = HotSegment::new(claims.into_iter());
        let mut residents = segment.ranking();
        residents.retain(|&id| !entries[id].on_gpu);
        residents.truncate(shares.pages - shares.staging_pages - shares.cold_pages(0));
        residents.sort_unstable();

        // Pages are popped in the order of their addresses, so the unused ones stay untouched.
        let mut arena = file.arena(shares.pages * shares.page_bytes)?;
        let mut free: Vec<_> = (0..shares.pages).map(|_| arena.take(shares.page_bytes)).collect();
        let pages: Vec<_> = free.drain(..residents.len()).collect();
        free.reverse();

        let on_gpu = entries.iter().map(|entry| entry.on_gpu);
        let mut page_table = PageTable::new(segment, on_gpu, free, shares.staging_pages);
        let reads = residents.iter().map(|&id| entries[id].cluster.data).zip(pages);
        let install = |index: usize, page| page_table.install(residents[index], page);
        file.read_all(&mut reader, reads, interrupt, install)?;
        Ok(Self {
            file: file.clone(),
            entries,
            width: header.architecture.width(),
            streams: shares.staging_pages > 0,
            reads: Mutex::new(Reads { reader, upcoming: 0..0 }),
            page_table: Mutex::new(page_table),
        })
    }

    pub fn traffic(&self) -> Traffic {
        lock(&self.page_table).traffic
    }

    pub fn entry(&self, id: usize) -> ClusterInfo {
        self.entries[id]
    }

    /// Announces a layer, of whose `tokens` each expert gets `uses(expert)`, and fills in `needs`.
    pub fn begin(
        &self,
        LayerDemand { layer, tokens, predicting, read_ahead }: LayerDemand,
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
                if predicted && !resident { &mut needs.scattered } else { &mut needs.whole }
                    .push(id);
            }
            // How many neurons a predicted cluster needs is not known yet.
            let neurons = if predicted { 0 } else { entry.cluster.neurons as u64 };
            page_table.traffic.uses += neurons;
            page_table.traffic.hits += neurons * u64::from(resident);
        }
        page_table.segment.observe(layer, tokens, uses);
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
                .guesses
                .extend((before(expert)..before(expert + 1)).map(|i| clusters.start + i));
        }
    }

    /// Fills `shares` with how much of each of `layer`'s experts is resident.
    pub fn residence<'a>(&self, layer: usize, shares: &'a mut [f32]) -> &'a [f32] {
        let page_table = lock(&self.page_table);
        let mut clusters = page_table.segment.layer(layer);
        let experts = self.entries[clusters.clone()].chunk_by(|a, b| a.expert == b.expert);
        for (share, own) in shares.iter_mut().zip(experts) {
            let resident = clusters.by_ref().take(own.len()).filter(|&id| page_table.holds(id));
            *share = resident.count() as f32 / own.len() as f32;
        }
        shares
    }

    /// See [`FfnStore::marginal_use`].
    pub fn marginal_use(&self) -> f32 {
        lock(&self.page_table).segment.marginal_use(|id| self.entries[id].on_gpu)
    }

    /// Whether any cluster can be missing.
    pub fn streams(&self) -> bool {
        self.streams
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

    fn exchange(&self, reads: &mut Reads, mut patience: Duration) {
        let Reads { reader, upcoming } = reads;
        let mut page_table = lock(&self.page_table);
        loop {
            while reader.in_flight() < QUEUE_DEPTH
                && let Some((id, page)) = page_table.next_read(reader.in_flight())
            {
                reader.start(id, self.entries[id].cluster.data.span(), page);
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

    /// Waits for the wanted cluster `only`, or for any. `None` if a read or a checksum has failed,
    /// or if it has not come within [`CHECK_PERIOD`] and must be claimed again.
    ///
    /// The wait counts as `1 / sharers` of the threads standing still.
    pub fn claim(&self, only: Option<usize>, sharers: usize, may_spin: bool) -> Option<Lease<'_>> {
        let mut waiting_since: Option<Instant> = None;
        loop {
            self.pump();
            let mut page_table = lock(&self.page_table);
            if page_table.failure.is_some() {
                return None;
            }
            let available = page_table.available(only);
            let waited = waiting_since.map(|since| since.elapsed()).unwrap_or_default();
            if available.is_some() || waited > CHECK_PERIOD {
                page_table.traffic.waited += waited / sharers as u32;
                return self.lend(page_table, available?);
            }
            drop(page_table);
            // Most reads land sooner than a core that slept would be back. Yielding lets whatever
            // serves them run.
            if waiting_since.get_or_insert_with(Instant::now).elapsed() < POLLING && may_spin {
                std::thread::yield_now();
                continue;
            }
            // One waiter sleeps on the reader, and any others on its lock.
            let mut reads = lock(&self.reads);
            if lock(&self.page_table).is_starved(only) {
                self.exchange(&mut reads, PATIENCE);
            }
            drop(reads);
            std::thread::yield_now();
        }
    }

    /// The wanted cluster `id`, if it is in memory and leaves half of staging to reads in flight.
    pub fn claim_beside<'a>(&'a self, id: usize, held: &[Option<Lease>]) -> Option<Lease<'a>> {
        let page_table = lock(&self.page_table);
        let staged = |id| usize::from(!page_table.segment.contains(id));
        let taken: usize = held.iter().flatten().map(|lease| staged(lease.id)).sum();
        page_table
            .available(Some(id))
            .filter(|_| taken + staged(id) <= page_table.staging() / 2)?;
        self.lend(page_table, id)
    }

    fn lend(&self, mut page_table: MutexGuard<PageTable>, id: usize) -> Option<Lease<'_>> {
        let (page, resident) = (page_table.lend(id), page_table.segment.contains(id));
        drop(page_table);
        // Every read is checked. That also brings the page into this core's cache for the kernels.
        if !resident
            && let Err(error) = self.file.verify(self.entries[id].cluster.data, page.filled())
        {
            let mut page_table = lock(&self.page_table);
            page_table.give_back(id, page, false);
            page_table.failure = Some(error);
            return None;
        }
        Some(Lease { pipeline: self, id, page: Some(page) })
    }

    /// Why a claim came back empty, unless it only ran out of time.
    pub fn take_failure(&self) -> Option<Error> {
        lock(&self.page_table).failure.take()
    }

    /// Makes a clean start after a step that ended early, waiting for the reads in flight.
    pub fn abandon(&self, interrupt: &mut Interrupt) -> Result<()> {
        lock(&self.page_table).abandon();
        let mut reads = lock(&self.reads);
        while reads.reader.in_flight() > 0 {
            let Completion { tag, buffer, .. } = self.file.wait(&mut reads.reader, interrupt)?;
            lock(&self.page_table).arrive(tag, buffer, None, true);
        }
        Ok(())
    }

    /// Takes a page for another segment: from the hot segment while it has any, then from staging.
    pub fn surrender_page(&mut self, interrupt: &mut Interrupt) -> Result<Buffer> {
        if let Some(page) = lock(&self.page_table).surrender_page() {
            return Ok(page);
        }
        self.abandon(interrupt)?;
        Ok(lock(&self.page_table).surrender_staging_page())
    }

    pub fn receive_page(&mut self, page: Buffer) {
        lock(&self.page_table).receive_page(page);
    }
}

/// The matrices of a dense cluster.
#[derive(Clone, Copy)]
pub(crate) struct ClusterMatrices<'a> {
    /// `neurons` rows of `width` columns.
    pub gate: Matrix<'a>,
    /// The shape of `gate`, or no rows if the activation function has no up.
    pub up: Matrix<'a>,
    /// `width` rows of `neurons` columns.
    pub down: Matrix<'a>,
}

/// A cluster in memory. It cannot be evicted until this is dropped.
pub(crate) struct Lease<'a> {
    pipeline: &'a ClusterPipeline,
    pub id: usize,
    page: Option<Buffer>,
}

impl Lease<'_> {
    pub fn entry(&self) -> ClusterInfo {
        self.pipeline.entries[self.id]
    }

    fn bytes(&self) -> &[u8] {
        self.page.as_ref().map_or(&[], Buffer::filled)
    }

    /// For a cluster of bundles: the bytes from the start of each on.
    pub fn bundles<'a>(&'a self) -> impl Fn(usize) -> &'a [u8] {
        let bytes = self.bytes();
        let size = bytes.len() / self.entry().cluster.neurons;
        move |index| &bytes[index * size..]
    }

    /// A dense cluster's gate, up and down.
    pub fn matrices(&self) -> ClusterMatrices<'_> {
        let ClusterInfo { cluster, formats, .. } = self.entry();
        let width = self.pipeline.width;
        let (sizes, columns) =
            (formats.bytes(cluster.neurons, width), [width, width, cluster.neurons]);
        let mut bytes = self.bytes();
        let [gate, up, down] = std::array::from_fn(|i| {
            let stored = bytes.split_off(..sizes[i]).expect("the header was validated");
            Matrix::new(formats.encodings()[i], columns[i], stored)
        });
        ClusterMatrices { gate, up, down }
    }
}

impl Drop for Lease<'_> {
    fn drop(&mut self) {
        if let Some(page) = self.page.take() {
            lock(&self.pipeline.page_table).give_back(self.id, page, true);
        }
    }
}
