//! The progress of each cluster whose bundles are fetched singly. Pure bookkeeping, with no I/O.
//!
//! Each cluster goes through five stages, with no barrier between one cluster and another: predict,
//! read the gates, compute them, read up and down where the gates opened, and compute those. With
//! whole reads, the first read brings everything and the second has nothing to do.

use std::collections::VecDeque;
use std::ops::Range;

use kernels::MAX_ROWS;

use super::mask::{Mask, members};
use super::traffic::Traffic;
use crate::cache::ColdSegment;
use crate::error::Error;

/// The most bundles that one read serves.
pub const MAX_MERGED_BUNDLES: usize = 8;

/// The most unwanted bytes that a merged read of up to `request_bytes` goes through at a time.
pub const fn longest_merged_gap(request_bytes: usize) -> usize {
    request_bytes / 4
}

/// Where a cluster's bundles are, on flash and among the model's cold neurons.
#[derive(Clone, Copy, Default)]
pub(super) struct ClusterLocation {
    /// The offset in the file of the cluster's first bundle.
    pub offset: u64,
    /// The size of a bundle's gate row, which comes first.
    pub gate_bytes: usize,
    pub bundle_bytes: usize,
    /// The index of the cluster's first neuron among all the model's predicted neurons.
    pub first_neuron: usize,
}

/// The part of a bundle that a read fetches.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum BundlePart {
    Gate,
    UpAndDown,
    Whole,
}

impl BundlePart {
    /// The pieces of this part that each have a checksum.
    pub fn checked_parts(self) -> &'static [Self] {
        match self {
            Self::Gate => &[Self::Gate],
            Self::UpAndDown => &[Self::UpAndDown],
            Self::Whole => &[Self::Gate, Self::UpAndDown],
        }
    }
}

impl ClusterLocation {
    /// The bytes of `part`, counted from the start of a bundle.
    pub fn part(self, part: BundlePart) -> Range<usize> {
        match part {
            BundlePart::Gate => 0..self.gate_bytes,
            BundlePart::UpAndDown => self.gate_bytes..self.bundle_bytes,
            BundlePart::Whole => 0..self.bundle_bytes,
        }
    }

    /// The bytes of the cluster from `part` of bundle `first` to `part` of bundle `last`.
    pub fn stretch(self, part: BundlePart, first: usize, last: usize) -> Range<usize> {
        let Range { start, end } = self.part(part);
        first * self.bundle_bytes + start..last * self.bundle_bytes + end
    }
}

/// One read, of nearby bundles of one cluster.
#[derive(Clone, Copy)]
pub(super) struct BundleRequest {
    /// The index of the fetch that the read serves.
    pub fetch: usize,
    pub location: ClusterLocation,
    pub part: BundlePart,
    pub bundles: Mask,
    /// The slot for each of `bundles`, in order.
    pub slots: [u32; MAX_MERGED_BUNDLES],
}

impl BundleRequest {
    /// The bytes to read, counted from the start of the cluster.
    pub fn stretch(&self) -> Range<usize> {
        let (first, last) = (self.bundles.trailing_zeros(), self.bundles.ilog2());
        self.location.stretch(self.part, first as usize, last as usize)
    }
}

/// One cluster on its way through the stages.
#[derive(Clone, Copy)]
pub(crate) struct BundleFetch {
    /// The fetch's index among those of the running layer.
    pub(super) index: usize,
    pub(super) location: ClusterLocation,
    /// The cluster's id.
    pub id: usize,
    /// The bundles that the predictor picked. Each has a pinned slot.
    pub picked: Mask,
    /// The slot of each picked bundle, by the bundle's index in the cluster.
    pub(super) slots: [u32; MAX_ROWS],
    /// The picked bundles whose slots will hold only the gate row once the reads in flight land.
    pub partial: Mask,
    /// Whether the gates have been computed.
    pub has_gates: bool,
    /// The number of this fetch's reads that are queued or in flight.
    reads: usize,
}

/// The state of the running layer's fetches, taken together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FetchProgress {
    Pending,
    Done,
    /// A read or a checksum has failed, or a worker has panicked.
    Failed,
}

/// The fetches of the running layer. The queues hold indices of `fetches`.
pub(super) struct BundleFetches {
    pub segment: ColdSegment,
    fetches: Vec<BundleFetch>,
    /// The number of fetches that have been handed out for prediction.
    predicted: usize,
    /// Fetches that are predicted, and wait until enough slots are unpinned.
    unplaced: VecDeque<usize>,
    /// Reads that have yet to start.
    pub requests: VecDeque<BundleRequest>,
    /// Fetches whose reads have all landed.
    ready: VecDeque<usize>,
    /// The number of reads that are queued or in flight.
    reads: usize,
    /// The number of fetches that have not been computed to the end.
    pub unfinished: usize,
    /// The part of a missing bundle that the first read brings.
    first_part: BundlePart,
    /// The size of the largest merged read.
    most_bytes: usize,
    pub failure: Option<Error>,
    /// Whether a thread panicked while it held a fetch, which will therefore never finish.
    pub has_lost_a_fetch: bool,
    pub traffic: Traffic,
}

impl BundleFetches {
    /// Room for `count` fetches at once, whose reads merge up to `most_bytes`.
    pub fn new(
        segment: ColdSegment,
        count: usize,
        first_part: BundlePart,
        most_bytes: usize,
    ) -> Self {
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
            has_lost_a_fetch: false,
            traffic: Traffic::default(),
        }
    }

    /// Forgets the last layer's fetches, and starts one for each cluster id in `clusters`.
    pub fn begin(&mut self, clusters: &[usize], locate: impl Fn(usize) -> ClusterLocation) {
        self.clear();
        self.fetches.extend(clusters.iter().enumerate().map(|(index, &id)| BundleFetch {
            index,
            location: locate(id),
            id,
            picked: 0,
            slots: [0; MAX_ROWS],
            partial: 0,
            has_gates: false,
            reads: 0,
        }));
        self.unfinished = clusters.len();
    }

    /// Forgets every fetch, and any failure. Slots that are pinned stay so.
    pub fn clear(&mut self) {
        self.fetches.clear();
        self.unplaced.clear();
        self.requests.clear();
        self.ready.clear();
        (self.predicted, self.reads, self.unfinished) = (0, 0, 0);
        (self.failure, self.has_lost_a_fetch) = (None, false);
    }

    pub fn progress(&self) -> FetchProgress {
        if self.failure.is_some() || self.has_lost_a_fetch {
            FetchProgress::Failed
        } else if self.unfinished > 0 {
            FetchProgress::Pending
        } else {
            FetchProgress::Done
        }
    }

    /// Whether anything is being read, or has yet to be predicted.
    pub fn is_reading(&self) -> bool {
        self.reads > 0 || self.predicted < self.fetches.len()
    }

    pub fn has_ready(&self) -> bool {
        !self.ready.is_empty()
    }

    /// Hands out the next fetch to predict.
    pub fn next_unpredicted(&mut self) -> Option<&BundleFetch> {
        self.fetches.get(self.predicted).inspect(|_| self.predicted += 1)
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
            fetch.partial = if self.first_part == BundlePart::Gate { missing } else { 0 };
            self.traffic.uses += u64::from(fetch.picked.count_ones());
            self.traffic.hits += u64::from((fetch.picked & !missing).count_ones());
            self.request(index, missing, self.first_part);
        }
    }

    /// Queues reads of `part` of `bundles`, merging those that lie close together: starting a
    /// read costs as much as moving a small gap.
    fn request(&mut self, index: usize, bundles: Mask, part: BundlePart) {
        let fetch = &mut self.fetches[index];
        let (location, mut bundles) = (fetch.location, members(bundles).peekable());
        while let Some(&first) = bundles.peek() {
            let mut request = BundleRequest {
                fetch: index,
                location,
                part,
                bundles: 0,
                slots: [0; MAX_MERGED_BUNDLES],
            };
            let mut end = location.stretch(part, first, first).end;
            for slot in &mut request.slots {
                let near = |&next: &usize| {
                    next == first
                        || location.stretch(part, next, next).start
                            <= end + longest_merged_gap(self.most_bytes)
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

    /// Notes that the bundles of a read are in their slots.
    pub fn land(&mut self, request: &BundleRequest) {
        let fetch = &mut self.fetches[request.fetch];
        fetch.reads -= 1;
        self.reads -= 1;
        self.traffic.flash_bytes += request.stretch().len() as u64;
        if fetch.reads == 0 {
            self.ready.push_back(request.fetch);
        }
    }

    /// Notes that `fetch` has its gates, and queues reads of up and down for the `wanted` bundles.
    pub fn read_rest(&mut self, fetch: &BundleFetch, wanted: Mask) {
        self.fetches[fetch.index] =
            BundleFetch { partial: fetch.partial & !wanted, has_gates: true, ..*fetch };
        self.request(fetch.index, wanted, BundlePart::UpAndDown);
    }

    /// Unpins a fetch's slots, which may let other fetches start their reads.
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

    fn requests(picked: &[usize], first_part: BundlePart, most_bytes: usize) -> Vec<Range<usize>> {
        let mut segment = ColdSegment::new(MAX_ROWS, MAX_ROWS);
        segment.resize(MAX_ROWS);
        let mut fetches = BundleFetches::new(segment, 1, first_part, most_bytes);
        let location =
            ClusterLocation { gate_bytes: 2000, bundle_bytes: 6000, ..ClusterLocation::default() };
        fetches.begin(&[0], |_| location);
        fetches.pick(0, picked.iter().map(|bundle| 1 << bundle).sum());
        fetches.requests.iter().map(BundleRequest::stretch).collect()
    }

    #[test]
    fn nearby_reads_merge_up_to_a_buffer() {
        assert_eq!(requests(&[0, 3, 11], BundlePart::Whole, 100_000), [0..24_000, 66_000..72_000]);
        assert_eq!(
            requests(&[0, 5, 10, 15, 20], BundlePart::Whole, 100_000),
            [0..96_000, 120_000..126_000]
        );
        assert_eq!(requests(&[1, 2, 9], BundlePart::Gate, 100_000), [6000..14_000, 54_000..56_000]);
        assert_eq!(requests(&[0, 1], BundlePart::Whole, 4096), [0..6000, 6000..12_000]);
    }
}
