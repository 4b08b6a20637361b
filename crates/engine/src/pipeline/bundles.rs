//! Fetches single predicted bundles through the cold segment, while the workers compute.
//!
//! A read lands in one of a few buffers, and its bundles are checked and copied into the slots
//! that were pinned for them. The kernels work on the slots.

use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use kernels::MAX_ROWS;
use platform::flash::{Completion, QUEUE_DEPTH, Reader, Span};
use platform::{Arena, Buffer, Slot, Slots, lock};

use super::fetches::{BundleFetch, BundleFetches, Location, Mask, Part, Request, members};
use super::{ClusterPipeline, PageShares, Traffic};
use crate::cache::ColdSegment;
use crate::error::{Error, Interrupt, Result};
use crate::format::{Extent, Header, ModelFile};

/// Submitting is a system call, and in a virtual machine an exit too, so reads go in batches.
const BATCH: usize = QUEUE_DEPTH / 4;

/// How predicted bundles are read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum BundleReads {
    /// In one read each.
    #[default]
    Whole,
    /// The gate, and then up and down if it opened: fewer bytes in more reads.
    TwoPhase,
    /// Whole, but with no compute while any read is in flight. It shows what the pipeline gains.
    Blocking,
}

/// A plan's choices for the [`BundlePipeline`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct BundleOptions {
    pub reads: BundleReads,
    /// The largest merged read. A read goes through gaps of up to a quarter of this size.
    pub request_bytes: usize,
}

/// The sizes that the cold segment of a model with predictors depends on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ColdShape {
    /// The largest bundle.
    pub slot_bytes: usize,
    neurons: usize,
    /// The most clusters of bundles in a layer that one token can need.
    fetches: usize,
}

impl ColdShape {
    pub fn of(header: &Header) -> Option<Self> {
        let (shape, mut this) =
            (&header.architecture, Self { slot_bytes: 0, neurons: 0, fetches: 0 });
        for ffn in header.layers.iter().map(|layer| &layer.ffn) {
            let colds = ffn.experts.iter().filter_map(|expert| expert.cold.as_ref());
            for cold in colds.filter(|cold| cold.predictor.is_some()) {
                this.slot_bytes = this.slot_bytes.max(ffn.formats.bundle(shape.width()).bytes());
                this.neurons += cold.neurons();
                this.fetches = this.fetches.max(shape.active_experts * cold.clusters.len());
            }
        }
        (this.neurons > 0).then_some(this)
    }

    /// For reads that merge up to `request` bytes.
    fn buffer_bytes(self, alignment: usize, request: usize) -> usize {
        request.max(self.slot_bytes).next_multiple_of(alignment) + alignment
    }

    /// Its memory besides the pages, if it can have up to `slots`.
    pub fn bytes(self, alignment: usize, request: usize, slots: usize) -> usize {
        (QUEUE_DEPTH * self.buffer_bytes(alignment, request)).next_multiple_of(Arena::HUGE_PAGE)
            + self.fetches * (size_of::<BundleFetch>() + MAX_ROWS * size_of::<Request>())
            + self.neurons * (ColdSegment::BYTES_PER_NEURON + size_of::<[u32; 2]>())
            + slots * (ColdSegment::BYTES_PER_SLOT + 1)
    }
}

/// What a worker can do next.
#[expect(clippy::large_enum_variant, reason = "boxing would allocate")]
pub(crate) enum BundleJob {
    /// Run the predictor for a cluster, and pass the result to [`BundlePipeline::pick`].
    Predict { fetch: usize, id: usize },
    /// Compute a cluster's gates unless it has them, and then the rest if that is in memory.
    Compute(BundleFetch),
}

/// The state of the running layer's fetches.
pub(crate) enum Progress {
    Pending,
    Done,
    Failed,
}

struct Reads {
    reader: Reader,
    /// The idle buffers, each with the index in `requests` that goes with it.
    idle: Vec<(usize, Buffer)>,
    requests: Vec<Option<Request>>,
}

pub(crate) struct BundlePipeline {
    file: ModelFile,
    policy: BundleReads,
    width: usize,
    slots: Slots,
    /// For each cluster, if it is predicted: its first neuron's index among all such.
    first_neurons: Vec<usize>,
    /// For each of those neurons, the checksums of its gate and of the rest.
    checksums: Vec<[u32; 2]>,
    /// Taken before `fetches`.
    reads: Mutex<Reads>,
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
                checksums.extend(bytemuck::cast_slice::<_, [u32; 2]>(
                    file.section(cold.checksums, interrupt)?.filled(),
                ));
            }
        }
        let slots = Slots::new(shape.slot_bytes, shares.page_bytes, shares.most_cold_pages);
        let segment = ColdSegment::new(shape.neurons, shares.most_cold_pages * slots.per_page());
        let first_part = if policy == BundleReads::TwoPhase { Part::Gate } else { Part::Whole };
        let fetches = BundleFetches::new(segment, shape.fetches, first_part, request);
        let buffer_bytes = shape.buffer_bytes(file.flash.alignment(), request);
        let mut arena = file.huge_arena(QUEUE_DEPTH * buffer_bytes)?;
        let idle = (0..QUEUE_DEPTH).map(|tag| (tag, arena.take(buffer_bytes))).collect();
        Ok(Self {
            file: file.clone(),
            policy,
            width: header.architecture.width(),
            slots,
            first_neurons,
            checksums,
            reads: Mutex::new(Reads { reader, idle, requests: vec![None; QUEUE_DEPTH] }),
            fetches: Mutex::new(fetches),
        })
    }

    pub fn traffic(&self) -> Traffic {
        lock(&self.fetches).traffic
    }

    pub fn pages(&self) -> usize {
        self.slots.pages()
    }

    /// Takes pages from the hot segment, or returns some, between steps.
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
        lock(&self.fetches).begin(clusters.iter().map(|&id| {
            let entry = pipeline.entry(id);
            let layout = entry.formats.bundle(self.width);
            let (gate_bytes, bundle_bytes) = (layout.gate.len(), layout.bytes());
            let (offset, first_neuron) = (entry.cluster.data.offset, self.first_neurons[id]);
            (id, Location { offset, gate_bytes, bundle_bytes, first_neuron })
        }));
    }

    /// Predictions come first, because they start reads.
    pub fn next_job(&self) -> Option<BundleJob> {
        if let Ok(reads) = self.reads.try_lock() {
            self.exchange(reads, Duration::ZERO);
        }
        let mut fetches = lock(&self.fetches);
        if let Some((fetch, id)) = fetches.next_unpredicted() {
            return Some(BundleJob::Predict { fetch, id });
        }
        let held = fetches.failure.is_some() || self.holds_compute(&fetches);
        (!held).then(|| fetches.next_ready().map(BundleJob::Compute)).flatten()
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
    pub fn wait(&self, sharers: usize) -> Progress {
        let (start, reads) = (Instant::now(), lock(&self.reads));
        let idle = !lock(&self.fetches).has_ready() || self.is_blocking();
        self.exchange(reads, Duration::from_millis(if idle { 2 } else { 0 }));
        std::thread::yield_now();
        let mut fetches = lock(&self.fetches);
        fetches.traffic.waited += start.elapsed() / sharers as u32;
        match fetches.failure {
            Some(_) => Progress::Failed,
            None if fetches.unfinished > 0 => Progress::Pending,
            None => Progress::Done,
        }
    }

    pub fn pick(&self, fetch: usize, picked: Mask) {
        lock(&self.fetches).pick(fetch, picked);
    }

    /// The slots of a fetch's picked bundles.
    pub fn borrow(&self, fetch: &BundleFetch) -> [Option<Slot<'_>>; MAX_ROWS] {
        let mut slots = [const { None }; MAX_ROWS];
        members(fetch.picked)
            .for_each(|i| slots[i] = Some(self.slots.borrow(fetch.slots[i] as usize)));
        slots
    }

    /// Ends a job, whose slots must be free again. The fetch returns if it is `lacking` bundles.
    pub fn release(&self, fetch: &BundleFetch, lacking: Mask) {
        let mut fetches = lock(&self.fetches);
        if lacking == 0 { fetches.finish(fetch) } else { fetches.complete(fetch, lacking) }
    }

    fn exchange(&self, mut reads: MutexGuard<Reads>, mut patience: Duration) {
        let Reads { reader, idle, requests } = &mut *reads;
        loop {
            if idle.len() >= BATCH {
                let mut fetches = lock(&self.fetches);
                while !idle.is_empty()
                    && let Some(request) = fetches.requests.pop_front()
                    && let Some((tag, buffer)) = idle.pop()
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
                    idle.push((tag, buffer));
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
    fn unpack(&self, request: &Request, bytes: &[u8]) -> Result<()> {
        let (location, base) = (request.location, request.stretch().start);
        for (bundle, slot) in members(request.bundles).zip(request.slots) {
            let mut slot = self.slots.borrow(slot as usize);
            let parts = [Part::Gate, Part::Rest]
                .into_iter()
                .zip(self.checksums[location.first_neuron + bundle]);
            for (part, crc) in
                parts.filter(|(part, _)| [*part, Part::Whole].contains(&request.part))
            {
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

    /// Makes a clean start after a step that ended early, waiting for the reads in flight.
    pub fn abandon(&self, interrupt: &mut Interrupt) -> Result<()> {
        let mut reads = lock(&self.reads);
        while reads.reader.in_flight() > 0 {
            let Completion { tag, buffer, .. } = self.file.wait(&mut reads.reader, interrupt)?;
            reads.idle.push((tag, buffer));
        }
        let mut fetches = lock(&self.fetches);
        if fetches.unfinished > 0 {
            fetches.segment.clear();
        }
        fetches.begin(std::iter::empty());
        Ok(())
    }
}
