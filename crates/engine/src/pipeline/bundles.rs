//! Fetches single predicted bundles through the cold segment, while the workers compute.
//!
//! A read lands in one of a few buffers, and its bundles are checked and copied into the slots
//! that were pinned for them. The kernels work on the slots.

use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

use kernels::MAX_ROWS;
use platform::flash::{Completion, QUEUE_DEPTH, Reader, Span};
use platform::{Arena, Buffer, Slot, Slots, lock};

use super::flights::{Flight, Flights, Location, Mask, Part, Request, members};
use super::{Pipeline, Traffic};
use crate::cache::ColdSegment;
use crate::format::{Extent, Header, ModelFile};
use crate::planning::Schedule;
use crate::{Budget, Error, Interrupt, Result};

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

/// The sizes that the cold segment of a model with predictors depends on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ColdShape {
    /// The largest bundle.
    pub slot_bytes: usize,
    neurons: usize,
    /// The most clusters of bundles in a layer that one token can need.
    flights: usize,
}

impl ColdShape {
    pub fn of(header: &Header) -> Option<Self> {
        let (shape, mut this) =
            (&header.architecture, Self { slot_bytes: 0, neurons: 0, flights: 0 });
        for ffn in header.layers.iter().map(|layer| &layer.ffn) {
            let colds = ffn.experts.iter().filter_map(|expert| expert.cold.as_ref());
            for cold in colds.filter(|cold| cold.predictor.is_some()) {
                this.slot_bytes = this.slot_bytes.max(ffn.formats.bundle(shape.width())[3]);
                this.neurons += cold.neurons();
                this.flights = this.flights.max(shape.active_experts * cold.clusters.len());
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
            + self.flights * (size_of::<Flight>() + MAX_ROWS * size_of::<Request>())
            + self.neurons * (ColdSegment::BYTES_PER_NEURON + size_of::<[u32; 2]>())
            + slots * (ColdSegment::BYTES_PER_SLOT + 1)
    }
}

/// What a worker can do next.
#[expect(clippy::large_enum_variant, reason = "boxing would allocate")]
pub(crate) enum Job {
    /// Run the predictor for a cluster, and pass the result to [`BundlePipeline::pick`].
    Predict { flight: usize, id: usize },
    /// Compute a cluster's gates unless it has them, and then the rest if that is in memory.
    Compute(Flight),
}

/// The state of the running layer's flights.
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
    /// Taken before `flights`.
    reads: Mutex<Reads>,
    flights: Mutex<Flights>,
}

impl BundlePipeline {
    pub fn new(
        file: &ModelFile,
        header: &Header,
        shape: ColdShape,
        reader: Reader,
        schedule: &Schedule,
        budget: &Budget,
        interrupt: &mut Interrupt,
    ) -> Result<Self> {
        let (policy, request) = (schedule.bundle_reads, schedule.bundle_request);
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
        let slots = Slots::new(shape.slot_bytes, budget.page_bytes, budget.most_cold_pages);
        let segment = ColdSegment::new(shape.neurons, budget.most_cold_pages * slots.per_page());
        let first_part = if policy == BundleReads::TwoPhase { Part::Gate } else { Part::Whole };
        let flights = Flights::new(segment, shape.flights, first_part, request);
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
            flights: Mutex::new(flights),
        })
    }

    pub fn traffic(&self) -> Traffic {
        lock(&self.flights).traffic
    }

    pub fn pages(&self) -> usize {
        self.slots.pages()
    }

    /// Takes pages from the hot segment, or returns some, between steps.
    pub fn resize(
        &mut self,
        pages: usize,
        pipeline: &mut Pipeline,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        while self.slots.pages() != pages {
            if self.slots.pages() < pages {
                self.slots.push(pipeline.surrender_page(interrupt)?);
            } else if let Some(page) = self.slots.pop() {
                pipeline.receive_page(page);
            }
            lock(&self.flights).segment.resize(self.slots.pages() * self.slots.per_page());
        }
        Ok(())
    }

    /// Starts a layer that needs some bundles of each of `clusters`.
    pub fn begin(&self, clusters: &[usize], pipeline: &Pipeline) {
        lock(&self.flights).begin(clusters.iter().map(|&id| {
            let entry = pipeline.entry(id);
            let [_, gate_bytes, _, bundle_bytes] = entry.formats.bundle(self.width);
            let (offset, first_neuron) = (entry.cluster.data.offset, self.first_neurons[id]);
            (id, Location { offset, gate_bytes, bundle_bytes, first_neuron })
        }));
    }

    /// Predictions come first, because they start reads.
    pub fn next_job(&self) -> Option<Job> {
        if let Ok(reads) = self.reads.try_lock() {
            self.exchange(reads, Duration::ZERO);
        }
        let mut flights = lock(&self.flights);
        if let Some((flight, id)) = flights.next_unpredicted() {
            return Some(Job::Predict { flight, id });
        }
        let held = flights.failure.is_some() || self.holds_compute(&flights);
        (!held).then(|| flights.next_ready().map(Job::Compute)).flatten()
    }

    fn holds_compute(&self, flights: &Flights) -> bool {
        self.policy == BundleReads::Blocking && flights.is_reading()
    }

    /// Whether workers must leave resident clusters alone for now.
    pub fn is_blocking(&self) -> bool {
        self.policy == BundleReads::Blocking && self.holds_compute(&lock(&self.flights))
    }

    /// Waits a little for a job. It sleeps at once: with a deep queue of small reads, waking late
    /// costs nothing, and whatever serves those reads may need the core.
    pub fn wait(&self, sharers: usize) -> Progress {
        let (start, reads) = (Instant::now(), lock(&self.reads));
        let idle = !lock(&self.flights).has_ready() || self.is_blocking();
        self.exchange(reads, Duration::from_millis(if idle { 2 } else { 0 }));
        std::thread::yield_now();
        let mut flights = lock(&self.flights);
        flights.traffic.waited += start.elapsed() / sharers as u32;
        match flights.failure {
            Some(_) => Progress::Failed,
            None if flights.unfinished > 0 => Progress::Pending,
            None => Progress::Done,
        }
    }

    pub fn pick(&self, flight: usize, picked: Mask) {
        lock(&self.flights).pick(flight, picked);
    }

    /// The slots of a flight's picked bundles.
    pub fn borrow(&self, flight: &Flight) -> [Option<Slot<'_>>; MAX_ROWS] {
        let mut slots = [const { None }; MAX_ROWS];
        members(flight.picked)
            .for_each(|i| slots[i] = Some(self.slots.borrow(flight.slots[i] as usize)));
        slots
    }

    /// Ends a job, whose slots must be free again. The flight returns if it is `lacking` bundles.
    pub fn release(&self, flight: &Flight, lacking: Mask) {
        let mut flights = lock(&self.flights);
        if lacking == 0 { flights.finish(flight) } else { flights.complete(flight, lacking) }
    }

    fn exchange(&self, mut reads: MutexGuard<Reads>, mut patience: Duration) {
        let Reads { reader, idle, requests } = &mut *reads;
        loop {
            if idle.len() >= BATCH {
                let mut flights = lock(&self.flights);
                while !idle.is_empty()
                    && let Some(request) = flights.requests.pop_front()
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
                Ok(request) => lock(&self.flights).land(&request),
                Err(error) => return lock(&self.flights).failure = Some(error),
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
        lock(&self.flights).failure.take()
    }

    /// Makes a clean start after a step that ended early, waiting for the reads in flight.
    pub fn abandon(&self, interrupt: &mut Interrupt) -> Result<()> {
        let mut reads = lock(&self.reads);
        while reads.reader.in_flight() > 0 {
            let Completion { tag, buffer, .. } = self.file.wait(&mut reads.reader, interrupt)?;
            reads.idle.push((tag, buffer));
        }
        let mut flights = lock(&self.flights);
        if flights.unfinished > 0 {
            flights.segment.clear();
        }
        flights.begin(std::iter::empty());
        Ok(())
    }
}
