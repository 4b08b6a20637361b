//! The progress of each cluster whose bundles are fetched singly. Pure bookkeeping, with no I/O.
//!
//! A cluster goes through five stages on its own, with no barrier between clusters: predict, read
//! the gates, compute them, read up and down where they opened, and compute those. With whole
//! reads, the first read brings everything and the second has nothing to do.

use std::collections::VecDeque;
use std::ops::Range;

use kernels::MAX_ROWS;

use super::Traffic;
use crate::cache::ColdSegment;
use crate::error::Error;

/// One bit for each bundle of a cluster.
pub(crate) type Mask = u128;
const _: () = assert!(Mask::BITS as usize == MAX_ROWS);

/// The indices of the bits that are set, in order.
pub(crate) fn members(mut mask: Mask) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let index = (mask != 0).then_some(mask.trailing_zeros() as usize)?;
        mask &= mask - 1;
        Some(index)
    })
}

/// The most bundles that one read serves.
pub(super) const RUN: usize = 8;

/// Where a cluster's bundles are, on flash and among the model's cold neurons.
#[derive(Clone, Copy, Default)]
pub(super) struct Location {
    pub offset: u64,
    /// Where a bundle's gate ends, and where the bundle does.
    pub gate_bytes: usize,
    pub bundle_bytes: usize,
    pub first_neuron: usize,
}

/// The part of a bundle that a read fetches.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Part {
    Gate,
    Rest,
    Whole,
}

impl Location {
    pub fn part(self, part: Part) -> Range<usize> {
        match part {
            Part::Gate => 0..self.gate_bytes,
            Part::Rest => self.gate_bytes..self.bundle_bytes,
            Part::Whole => 0..self.bundle_bytes,
        }
    }

    /// The bytes of the cluster from `part` of bundle `first` to `part` of bundle `last`.
    pub fn stretch(self, part: Part, first: usize, last: usize) -> Range<usize> {
        let Range { start, end } = self.part(part);
        first * self.bundle_bytes + start..last * self.bundle_bytes + end
    }
}

/// One read, of nearby bundles of one cluster.
#[derive(Clone, Copy)]
pub(super) struct Request {
    pub fetch: usize,
    pub location: Location,
    pub part: Part,
    pub bundles: Mask,
    /// Where each of them goes.
    pub slots: [u32; RUN],
}

impl Request {
    pub fn stretch(&self) -> Range<usize> {
        let (first, last) = (self.bundles.trailing_zeros(), self.bundles.ilog2());
        self.location.stretch(self.part, first as usize, last as usize)
    }
}

/// One cluster on its way through the stages.
#[derive(Clone, Copy)]
pub(crate) struct BundleFetch {
    pub(super) index: usize,
    pub(super) location: Location,
    /// The cluster.
    pub id: usize,
    /// The bundles that the predictor picked. Each has a pinned slot.
    pub picked: Mask,
    pub(super) slots: [u32; MAX_ROWS],
    /// Those whose slots hold no more than their gate, or will once the reads in flight land.
    pub partial: Mask,
    /// Whether the gates have been computed.
    pub has_gates: bool,
    reads: usize,
}

pub(super) struct BundleFetches {
    pub segment: ColdSegment,
    fetches: Vec<BundleFetch>,
    /// The next fetch to predict.
    predicted: usize,
    /// Predicted, and waiting until enough slots are unpinned.
    unplaced: VecDeque<usize>,
    pub requests: VecDeque<Request>,
    /// BundleFetches whose reads have all landed.
    ready: VecDeque<usize>,
    /// Reads that are queued or in flight.
    reads: usize,
    pub unfinished: usize,
    first_part: Part,
    most_bytes: usize,
    pub failure: Option<Error>,
    pub traffic: Traffic,
}

impl BundleFetches {
    /// Room for `count` fetches at once, whose reads merge up to `most_bytes`.
    pub fn new(segment: ColdSegment, count: usize, first_part: Part, most_bytes: usize) -> Self {
        Self {
            segment,
            fetches: Vec::with_capacity(count),
            predicted: 0,
            unplaced: VecDeque::with_capacity(count),
            requests: VecDeque::with_capacity(count * MAX_ROWS),
            ready: VecDeque::with_capacity(count),
            reads: 0,
            unfinished: 0,
            first_part,
            most_bytes,
            failure: None,
            traffic: Traffic::default(),
        }
    }

    /// Forgets the last layer's fetches, and starts one for each of these clusters.
    pub fn begin(&mut self, clusters: impl Iterator<Item = (usize, Location)>) {
        self.fetches.clear();
        self.fetches.extend(clusters.enumerate().map(|(index, (id, location))| BundleFetch {
            index,
            location,
            id,
            picked: 0,
            slots: [0; MAX_ROWS],
            partial: 0,
            has_gates: false,
            reads: 0,
        }));
        self.unplaced.clear();
        self.requests.clear();
        self.ready.clear();
        (self.predicted, self.reads, self.unfinished, self.failure) =
            (0, 0, self.fetches.len(), None);
    }

    /// Whether anything is being read, or has yet to be predicted.
    pub fn is_reading(&self) -> bool {
        self.reads > 0 || self.predicted < self.fetches.len()
    }

    pub fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    /// The next fetch to predict, and its cluster.
    pub fn next_unpredicted(&mut self) -> Option<(usize, usize)> {
        let BundleFetch { index, id, .. } = *self.fetches.get(self.predicted)?;
        self.predicted += 1;
        Some((index, id))
    }

    pub fn next_ready(&mut self) -> Option<BundleFetch> {
        self.ready.pop_front().map(|index| self.fetches[index])
    }

    pub fn pick(&mut self, index: usize, picked: Mask) {
        self.fetches[index].picked = picked;
        self.unplaced.push_back(index);
        self.place();
    }

    /// Pins slots for as many predicted fetches as there is room for, and queues their reads.
    fn place(&mut self) {
        while let Some(&index) = self.unplaced.front()
            && self.fetches[index].picked.count_ones() as usize <= self.segment.unpinned()
        {
            self.unplaced.pop_front();
            let (fetch, mut missing) = (&mut self.fetches[index], 0);
            // Hits are pinned first, so that a miss cannot take one's slot.
            for bundle in members(fetch.picked) {
                match self.segment.pin(fetch.location.first_neuron + bundle) {
                    Some(slot) => fetch.slots[bundle] = slot as u32,
                    None => missing |= 1 << bundle,
                }
            }
            for bundle in members(missing) {
                let slot = self.segment.pin_vacant(fetch.location.first_neuron + bundle);
                fetch.slots[bundle] = slot as u32;
            }
            fetch.partial = if self.first_part == Part::Gate { missing } else { 0 };
            self.traffic.uses += u64::from(fetch.picked.count_ones());
            self.traffic.hits += u64::from((fetch.picked & !missing).count_ones());
            self.request(index, missing, self.first_part);
        }
    }

    /// Queues reads of `part` of `bundles`, merging those that lie close together: starting a
    /// read costs as much as moving a small gap.
    fn request(&mut self, index: usize, bundles: Mask, part: Part) {
        let fetch = &mut self.fetches[index];
        let (location, mut bundles) = (fetch.location, members(bundles).peekable());
        while let Some(&first) = bundles.peek() {
            let mut request = Request { fetch: index, location, part, bundles: 0, slots: [0; RUN] };
            let mut end = location.stretch(part, first, first).end;
            for slot in &mut request.slots {
                let near = |&next: &usize| {
                    next == first
                        || location.stretch(part, next, next).start <= end + self.most_bytes / 4
                            && location.stretch(part, first, next).len() <= self.most_bytes
                };
                let Some(bundle) = bundles.next_if(near) else { break };
                (*slot, end) = (fetch.slots[bundle], location.stretch(part, first, bundle).end);
                request.bundles |= 1 << bundle;
            }
            self.requests.push_back(request);
            fetch.reads += 1;
            self.reads += 1;
        }
        if fetch.reads == 0 {
            self.ready.push_back(index);
        }
    }

    pub fn land(&mut self, request: &Request) {
        let fetch = &mut self.fetches[request.fetch];
        fetch.reads -= 1;
        self.reads -= 1;
        self.traffic.flash_bytes += request.stretch().len() as u64;
        if fetch.reads == 0 {
            self.ready.push_back(request.fetch);
        }
    }

    /// Notes that `fetch` has its gates, and queues reads of the rest of the `wanted` bundles.
    pub fn complete(&mut self, fetch: &BundleFetch, wanted: Mask) {
        self.fetches[fetch.index] =
            BundleFetch { partial: fetch.partial & !wanted, has_gates: true, ..*fetch };
        self.request(fetch.index, wanted, Part::Rest);
    }

    pub fn finish(&mut self, fetch: &BundleFetch) {
        for bundle in members(fetch.picked) {
            self.segment.unpin(fetch.slots[bundle] as usize, fetch.partial >> bundle & 1 == 0);
        }
        self.unfinished -= 1;
        self.place();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn requests(picked: &[usize], first_part: Part, most_bytes: usize) -> Vec<Range<usize>> {
        let mut segment = ColdSegment::new(MAX_ROWS, MAX_ROWS);
        segment.resize(MAX_ROWS);
        let mut fetches = BundleFetches::new(segment, 1, first_part, most_bytes);
        let location = Location { gate_bytes: 2000, bundle_bytes: 6000, ..Location::default() };
        fetches.begin([(0, location)].into_iter());
        fetches.pick(0, picked.iter().map(|bundle| 1 << bundle).sum());
        fetches.requests.iter().map(Request::stretch).collect()
    }

    #[test]
    fn nearby_reads_merge_up_to_a_buffer() {
        assert_eq!(requests(&[0, 3, 11], Part::Whole, 100_000), [0..24_000, 66_000..72_000]);
        assert_eq!(
            requests(&[0, 5, 10, 15, 20], Part::Whole, 100_000),
            [0..96_000, 120_000..126_000]
        );
        assert_eq!(requests(&[1, 2, 9], Part::Gate, 100_000), [6000..14_000, 54_000..56_000]);
        assert_eq!(requests(&[0, 1], Part::Whole, 4096), [0..6000, 6000..12_000]);
    }
}
