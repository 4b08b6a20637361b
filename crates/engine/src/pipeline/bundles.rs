//! Fetches single predicted bundles through the cold segment, while the workers compute.
//!
//! A read lands in one of a few buffers, and its bundles are checked and copied into the slots
//! that were pinned for them. The kernels work on the slots.

use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use kernels::MAX_ROWS;
use platform::flash::{Completion, QUEUE_DEPTH, Reader, Span};
use platform::{Buffer, Slot, Slots, lock};

use super::clusters::ClusterPipeline;
use super::cold_shape::ColdShape;
use super::fetches::{
    BundleFetch, BundleFetches, BundlePart, BundleRequest, ClusterLocation, FetchProgress,
};
use super::jobs::{BundleJob, Held};
use super::mask::{Mask, members};
use super::shares::PageShares;
use super::traffic::Traffic;
use crate::cache::ColdSegment;
use crate::error::{Error, Interrupt, Result};
use crate::format::{Extent, Header, ModelFile};

/// Submitting is a system call, and in a virtual machine an exit too, so reads go in batches.
const SUBMISSION_READS: usize = QUEUE_DEPTH / 4;

/// How predicted bundles are read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum BundleReads {
    /// Each bundle in one read.
    #[default]
    Whole,
    /// The gate, and then up and down if it opened: fewer bytes in more reads.
    TwoPhase,
    /// Each bundle in one read, with no compute while any read is in flight: a baseline that shows
    /// what overlapping gains.
    Blocking,
}

/// A plan's choices for the [`BundlePipeline`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct BundleOptions {
    pub reads: BundleReads,
    /// The largest merged read. A read goes through gaps of up to a quarter of this size.
    pub request_bytes: usize,
}

/// A buffer that no read is using.
struct IdleBuffer {
    /// The buffer's number, by which the reader reports a read into it.
    tag: usize,
    buffer: Buffer,
}

/// The checksums of one bundle, as the file stores them.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct BundleChecksums {
    gate: u32,
    up_and_down: u32,
}

struct BundleReader {
    reader: Reader,
    idle: Vec<IdleBuffer>,
    /// The request that each buffer is being read for, by the buffer's tag.
    requests: Vec<Option<BundleRequest>>,
}

pub(crate) struct BundlePipeline {
    file: ModelFile,
    policy: BundleReads,
    /// The padded hidden size.
    width: usize,
    /// The pages of the cold segment, cut into one slot for each bundle.
    slots: Slots,
    /// For each predicted cluster, by id: the index of its first neuron among all the model's
    /// predicted neurons. The entries of other clusters mean nothing.
    first_neurons: Vec<usize>,
    /// The checksums of each predicted neuron's bundle.
    checksums: Vec<BundleChecksums>,
    /// Locked before `fetches`.
    reads: Mutex<BundleReader>,
    fetches: Mutex<BundleFetches>,
}

impl BundlePipeline {
    pub fn new(
        file: &ModelFile,
        header: &Header,
        shape: ColdShape,
        reader: Reader,
        BundleOptions { reads: policy, request_bytes: request }: BundleOptions,
        shares: PageShares,
        interrupt: &mut Interrupt,
    ) -> Result<Self> {
        let (mut first_neurons, mut checksums) = (Vec::new(), Vec::with_capacity(shape.neurons));
        for expert in header.experts() {
            first_neurons.extend(expert.clusters.iter().map(|_| 0));
            let Some(cold) = &expert.cold else { continue };
            let mut next = checksums.len();
            for cluster in &cold.clusters {
                first_neurons.push(next);
                next += cluster.neurons;
            }
            if cold.predictor.is_some() {
                checksums.extend(bytemuck::cast_slice::<_, BundleChecksums>(
                    file.section(cold.checksums, interrupt)?.filled(),
                ));
            }
        }
        let slots = Slots::new(shape.slot_bytes, shares.page_bytes, shares.most_cold_pages);
        let segment = ColdSegment::new(shape.neurons, shares.most_cold_pages * slots.per_page());
        let first_part =
            if policy == BundleReads::TwoPhase { BundlePart::Gate } else { BundlePart::Whole };
        let fetches = BundleFetches::new(segment, shape.fetches, first_part, request);
        let buffer_bytes = shape.buffer_bytes(file.flash.alignment(), request);
        let mut arena = file.huge_arena(QUEUE_DEPTH * buffer_bytes)?;
        let idle = (0..QUEUE_DEPTH)
            .map(|tag| IdleBuffer { tag, buffer: arena.take(buffer_bytes) })
            .collect();
        Ok(Self {
            file: file.clone(),
            policy,
            width: header.architecture.width(),
            slots,
            first_neurons,
            checksums,
            reads: Mutex::new(BundleReader { reader, idle, requests: vec![None; QUEUE_DEPTH] }),
            fetches: Mutex::new(fetches),
        })
    }

    pub fn traffic(&self) -> Traffic {
        lock(&self.fetches).traffic
    }

    pub fn pages(&self) -> usize {
        self.slots.pages()
    }

    /// Gives the cold segment so many `pages`, by trading with the hot segment between passes.
    pub fn resize(
        &mut self,
        pages: usize,
        pipeline: &mut ClusterPipeline,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        // A pass that ended early has left slots pinned, and perhaps reads into them in flight.
        if self.slots.pages() != pages && lock(&self.fetches).unfinished > 0 {
            self.abandon(interrupt)?;
        }
        while self.slots.pages() != pages {
            if self.slots.pages() < pages {
                self.slots.push(pipeline.surrender_page(interrupt)?);
            } else if let Some(page) = self.slots.pop() {
                pipeline.receive_page(page);
            }
            lock(&self.fetches).segment.resize(self.slots.pages() * self.slots.per_page());
        }
        Ok(())
    }

    /// Starts a layer that needs some bundles of each of `clusters`.
    pub fn begin(&self, clusters: &[usize], pipeline: &ClusterPipeline) {
        lock(&self.fetches).begin(clusters, |id| {
            let entry = pipeline.entry(id);
            let layout = entry.formats.bundle(self.width);
            ClusterLocation {
                offset: entry.cluster.data.offset,
                gate_bytes: layout.gate.len(),
                bundle_bytes: layout.bytes(),
                first_neuron: self.first_neurons[id],
            }
        });
    }

    /// A job that can be done now, if there is one. Predictions come first, because they start reads.
    pub fn next_job(&self) -> Option<BundleJob<'_>> {
        if let Ok(reads) = self.reads.try_lock() {
            self.exchange(reads, Duration::ZERO);
        }
        let mut fetches = lock(&self.fetches);
        if let Some(&BundleFetch { index, id, .. }) = fetches.next_unpredicted() {
            return Some(BundleJob::Predict { fetch: Held::new(index, &self.fetches), id });
        }
        if fetches.progress() == FetchProgress::Failed || self.holds_compute(&fetches) {
            return None;
        }
        fetches.next_ready().map(|fetch| BundleJob::Compute(Held::new(fetch, &self.fetches)))
    }

    fn holds_compute(&self, fetches: &BundleFetches) -> bool {
        self.policy == BundleReads::Blocking && fetches.is_reading()
    }

    /// Whether workers must leave resident clusters alone for now.
    pub fn is_blocking(&self) -> bool {
        self.policy == BundleReads::Blocking && self.holds_compute(&lock(&self.fetches))
    }

    /// Waits a little for a job. It sleeps at once: with a deep queue of small reads, waking late
    /// costs nothing, and whatever serves those reads may need the core.
    ///
    /// The wait counts as `1 / sharers` of the threads standing still.
    pub fn wait(&self, sharers: usize) -> FetchProgress {
        let (start, reads) = (Instant::now(), lock(&self.reads));
        let idle = !lock(&self.fetches).has_ready() || self.is_blocking();
        self.exchange(reads, Duration::from_millis(if idle { 2 } else { 0 }));
        std::thread::yield_now();
        let mut fetches = lock(&self.fetches);
        fetches.traffic.waited += start.elapsed() / sharers as u32;
        fetches.progress()
    }

    /// Ends a [`BundleJob::Predict`], and queues reads of the `picked` bundles that are not cached.
    pub fn pick(&self, fetch: Held<usize>, picked: Mask) {
        lock(&self.fetches).pick(*fetch, picked);
    }

    /// The slots of a fetch's picked bundles, by each bundle's index in its cluster.
    pub fn borrow(&self, fetch: &BundleFetch) -> [Option<Slot<'_>>; MAX_ROWS] {
        let mut slots = [const { None }; MAX_ROWS];
        members(fetch.picked)
            .for_each(|i| slots[i] = Some(self.slots.borrow(fetch.slots[i] as usize)));
        slots
    }

    /// Ends a [`BundleJob::Compute`], whose borrowed slots must have been dropped. If it is `lacking`
    /// the up and down of some bundles, they are read, and the fetch comes back as another job.
    pub fn release(&self, fetch: &BundleFetch, lacking: Mask) {
        let mut fetches = lock(&self.fetches);
        if lacking == 0 { fetches.finish(fetch) } else { fetches.read_rest(fetch, lacking) }
    }

    /// Starts the queued reads, and unpacks all that have finished. It waits up to `patience` for
    /// the first.
    fn exchange(&self, mut reads: MutexGuard<BundleReader>, mut patience: Duration) {
        // A read that is lost in a panic would keep its fetch waiting.
        let _reads_in_hand = Held::new((), &self.fetches);
        let BundleReader { reader, idle, requests } = &mut *reads;
        loop {
            if idle.len() >= SUBMISSION_READS {
                let mut fetches = lock(&self.fetches);
                while !idle.is_empty()
                    && let Some(request) = fetches.requests.pop_front()
                    && let Some(IdleBuffer { tag, buffer }) = idle.pop()
                {
                    let stretch = requests[tag].insert(request).stretch();
                    let offset = request.location.offset + stretch.start as u64;
                    reader.start(tag, Span { offset, bytes: stretch.len() }, buffer);
                }
            }
            let landed = match reader.poll(std::mem::take(&mut patience)) {
                Ok(None) => return,
                Ok(Some(Completion { tag, buffer, result })) => {
                    let request = requests[tag].take().expect("the read was started here");
                    let landed = result.map_err(|error| self.file.unreadable(error));
                    let landed = landed.and_then(|()| self.unpack(&request, buffer.filled()));
                    idle.push(IdleBuffer { tag, buffer });
                    landed.map(|()| request)
                }
                Err(error) => Err(self.file.unreadable(error)),
            };
            match landed {
                Ok(request) => lock(&self.fetches).land(&request),
                Err(error) => return lock(&self.fetches).failure = Some(error),
            }
        }
    }

    /// Checks a read's bundles, and copies them into their slots.
    fn unpack(&self, request: &BundleRequest, bytes: &[u8]) -> Result<()> {
        let (location, base) = (request.location, request.stretch().start);
        for (bundle, slot) in members(request.bundles).zip(request.slots) {
            let mut slot = self.slots.borrow(slot as usize);
            let checksums = self.checksums[location.first_neuron + bundle];
            for &part in request.part.checked_parts() {
                let crc =
                    if part == BundlePart::Gate { checksums.gate } else { checksums.up_and_down };
                let stretch = location.stretch(part, bundle, bundle);
                let contents = &bytes[stretch.start - base..stretch.end - base];
                let offset = location.offset + stretch.start as u64;
                self.file.verify(Extent { offset, bytes: contents.len(), crc }, contents)?;
                slot[location.part(part)].copy_from_slice(contents);
            }
        }
        Ok(())
    }

    pub fn take_failure(&self) -> Option<Error> {
        lock(&self.fetches).failure.take()
    }

    /// Makes a clean start after a pass that ended early, waiting for the reads in flight.
    pub fn abandon(&self, interrupt: &mut Interrupt) -> Result<()> {
        let mut reads = lock(&self.reads);
        while reads.reader.in_flight() > 0 {
            let Completion { tag, buffer, .. } = self.file.wait(&mut reads.reader, interrupt)?;
            reads.idle.push(IdleBuffer { tag, buffer });
        }
        let mut fetches = lock(&self.fetches);
        if fetches.unfinished > 0 {
            fetches.segment.clear();
        }
        fetches.clear();
        Ok(())
    }
}
