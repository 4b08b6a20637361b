//! The hot segment's policy: which clusters deserve to stay in memory. It does no I/O.
//!
//! Decoding scans the layers in a cycle, and LRU never hits on a cycle larger than the cache. So
//! each cluster is scored by the decayed share of tokens that used it, and a miss gets in only by
//! beating the weakest resident.
//!
//! A cluster's size counts both in the reads that it saves and in the memory that it takes. So its
//! worth for each byte is its score, and clusters of all sizes are ranked together.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

/// The weight of the latest token in a score.
const DECAY: f32 = 1.0 / 48.0;
/// Moving memory from one size of cluster to another costs page faults, and scores are noisy. So
/// it moves only to a size whose clusters are worth this many times as much.
const TRADE_MARGIN: f32 = 1.25;
/// A pass moves the scores as far as this many tokens at most. A prompt tells which experts are in
/// use, but less about its answer than the answer's own first tokens do.
const MOST_OBSERVED_TOKENS: usize = 16;

/// How much the average token needs a cluster.
#[derive(Clone, Copy)]
pub(crate) struct ClusterUse {
    /// The decayed share of tokens that used the cluster.
    pub score: f32,
    /// The share of the cluster's neurons that such a token needs.
    pub density: f32,
}

impl ClusterUse {
    /// A piece of the trunk. It saves no more reading than a cluster that every token uses, but it
    /// is the last to go, because its reads overlap less compute.
    pub const TRUNK: Self = Self { score: 2.0, density: 1.0 };

    /// The bytes of reading that each byte of the cluster saves the average token, if it is held.
    fn worth(self) -> f32 {
        self.score * self.density
    }
}

/// Orders clusters by their claim to memory, field by field.
///
/// In a dense model all scores are 1, and the bit-reversed indices decide. They spread the residents
/// evenly within and over the layers, so that there is always compute to hide a read behind.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Claim {
    /// The bits of [`ClusterUse::worth`]. Floats that are not negative order as their bits do.
    worth: u32,
    spread_in_layer: Reverse<u32>,
    spread_over_layers: Reverse<u32>,
    /// The cluster that makes the claim. The spreads are unique, so this never decides.
    cluster: u32,
}

impl Claim {
    /// Whether this claim is so much weaker than `other` that memory should change its size for it.
    /// Where every token needs both clusters there is no noise, and the spread decides.
    fn yields_memory_to(self, other: Self) -> bool {
        let (worth, other_worth) = (f32::from_bits(self.worth), f32::from_bits(other.worth));
        worth * TRADE_MARGIN < other_worth || worth >= 1.0 && self < other
    }
}

struct ScoredCluster {
    usage: ClusterUse,
    layer: u32,
    /// The index of the cluster's [`Peers`].
    peers: u32,
    resident: bool,
}

impl ScoredCluster {
    /// `cluster` is this cluster's number, and `first` the number of its layer's first.
    fn claim(&self, cluster: usize, first: usize) -> Claim {
        Claim {
            worth: self.usage.worth().abs().to_bits(),
            spread_in_layer: Reverse(((cluster - first) as u32).reverse_bits()),
            spread_over_layers: Reverse(self.layer.reverse_bits()),
            cluster: cluster as u32,
        }
    }
}

/// One layer's clusters of one size, and the order in which the resident ones would be evicted.
struct Peers {
    /// The numbers of all the layer's clusters, of any size.
    layer: Range<usize>,
    /// The memory that each of the peers takes.
    held_bytes: usize,
    /// The claims of the residents, the weakest on top. It has room for all the peers.
    claims: BinaryHeap<Reverse<Claim>>,
    /// Whether scores have changed since `claims` was built. It is rebuilt when a victim is next
    /// needed: at most once for each pass, and never in a model that has no misses.
    is_stale: bool,
}

/// Clusters are numbered through the layers in order. The trunk's pieces count as one more layer.
pub(crate) struct HotSegment {
    clusters: Vec<ScoredCluster>,
    layers: Vec<Range<usize>>,
    peers: Vec<Peers>,
}

impl HotSegment {
    /// An empty segment, given the expected use of each cluster of each layer, and the memory that
    /// the cluster with a given number takes.
    pub fn new(
        uses: impl IntoIterator<Item = impl IntoIterator<Item = ClusterUse>>,
        held_bytes: impl Fn(usize) -> usize,
    ) -> Self {
        let mut this = Self { clusters: Vec::new(), layers: Vec::new(), peers: Vec::new() };
        for (layer, uses) in (0..).zip(uses) {
            let start = this.clusters.len();
            let scored = |usage| ScoredCluster { usage, layer, peers: 0, resident: false };
            this.clusters.extend(uses.into_iter().map(scored));
            let mut by_size = Vec::from_iter(start..this.clusters.len());
            by_size.sort_by_key(|&cluster| held_bytes(cluster));
            for alike in by_size.chunk_by(|&a, &b| held_bytes(a) == held_bytes(b)) {
                alike.iter().for_each(|&id| this.clusters[id].peers = this.peers.len() as u32);
                this.peers.push(Peers {
                    layer: start..this.clusters.len(),
                    held_bytes: held_bytes(alike[0]),
                    claims: BinaryHeap::with_capacity(alike.len()),
                    is_stale: true,
                });
            }
            this.layers.push(start..this.clusters.len());
        }
        this
    }

    /// The memory that a cluster takes while it is resident.
    pub fn held_bytes(&self, cluster: usize) -> usize {
        self.peers[self.clusters[cluster].peers as usize].held_bytes
    }

    /// The numbers of a layer's clusters.
    pub fn layer(&self, layer: usize) -> Range<usize> {
        self.layers[layer].clone()
    }

    pub fn contains(&self, cluster: usize) -> bool {
        self.clusters[cluster].resident
    }

    /// All clusters, the most deserving first.
    pub fn ranking(&self) -> Vec<usize> {
        let mut clusters: Vec<_> = (0..self.clusters.len()).collect();
        clusters.sort_by_key(|&cluster| Reverse(self.claim(cluster)));
        clusters
    }

    /// The score times the density of the best cluster that is neither resident nor held
    /// `elsewhere`, or 0 if there is no such cluster.
    pub fn marginal_use(&self, elsewhere: impl Fn(usize) -> bool) -> f32 {
        let clusters = self.clusters.iter().enumerate();
        let missing = clusters.filter(|&(id, cluster)| !cluster.resident && !elsewhere(id));
        missing.map(|(_, cluster)| cluster.usage.worth()).fold(0.0, f32::max)
    }

    /// Records that `tokens` went through `layer`, and that `uses(cluster)` of them used each.
    pub fn observe(&mut self, layer: usize, tokens: usize, uses: impl Fn(usize) -> usize) {
        let weight = 1.0 - (1.0 - DECAY).powi(tokens.min(MOST_OBSERVED_TOKENS) as i32);
        for cluster in self.layer(layer) {
            let ScoredCluster { usage, peers, .. } = &mut self.clusters[cluster];
            usage.score += weight * (uses(cluster) as f32 / tokens as f32 - usage.score);
            self.peers[*peers as usize].is_stale = true;
        }
    }

    /// Makes a cluster resident that was not.
    pub fn admit(&mut self, cluster: usize) {
        self.clusters[cluster].resident = true;
        let claim = self.claim(cluster);
        let peers = &mut self.peers[self.clusters[cluster].peers as usize];
        if !peers.is_stale {
            peers.claims.push(Reverse(claim));
        }
    }

    /// Admits `cluster` if it deserves that, and says whether it did. It goes into `spare_bytes` if
    /// it fits. Else it takes the memory of residents of other sizes that are much weaker, or the
    /// place of the weakest of its own size.
    ///
    /// `victims` is filled with the residents that were evicted. None of them `is_busy`.
    pub fn offer(
        &mut self,
        cluster: usize,
        spare_bytes: usize,
        is_busy: impl Fn(usize) -> bool,
        victims: &mut Vec<usize>,
    ) -> bool {
        victims.clear();
        let (claim, bytes, mut room) = (self.claim(cluster), self.held_bytes(cluster), spare_bytes);
        if room < bytes {
            let weakest_alike = self.weakest(|size| size == bytes, &is_busy);
            // With more memory, this size would keep the weaker of the two as well.
            let gained = weakest_alike.map_or(claim, |alike| alike.min(claim));
            while room < bytes
                && let Some(other) = self.weakest(|size| size != bytes, &is_busy)
                && other.yields_memory_to(gained)
            {
                room += self.held_bytes(other.cluster as usize);
                victims.push(self.remove(other));
            }
            if room < bytes {
                victims.drain(..).for_each(|spared| self.admit(spared));
                let Some(alike) = weakest_alike.filter(|&alike| alike < claim) else {
                    return false;
                };
                victims.push(self.remove(alike));
            }
        }
        self.admit(cluster);
        true
    }

    /// Removes the weakest resident.
    pub fn evict(&mut self) -> Option<usize> {
        self.weakest(|_| true, |_| false).map(|weakest| self.remove(weakest))
    }

    fn claim(&self, cluster: usize) -> Claim {
        let scored = &self.clusters[cluster];
        scored.claim(cluster, self.layers[scored.layer as usize].start)
    }

    /// The weakest claim of a resident whose size `suits`. One that `is_busy` is passed over, and
    /// with it the stronger ones among its peers.
    fn weakest(
        &mut self,
        suits: impl Fn(usize) -> bool,
        is_busy: impl Fn(usize) -> bool,
    ) -> Option<Claim> {
        let mut weakest = None;
        for (index, Peers { layer, held_bytes, claims, is_stale }) in (0..).zip(&mut self.peers) {
            if !suits(*held_bytes) {
                continue;
            }
            if std::mem::take(is_stale) {
                let scored = layer.clone().zip(&self.clusters[layer.clone()]);
                let residents = scored.filter(|(_, own)| own.resident && own.peers == index);
                claims.clear();
                claims.extend(residents.map(|(id, own)| Reverse(own.claim(id, layer.start))));
            }
            if let Some(&Reverse(claim)) = claims.peek()
                && weakest.is_none_or(|weakest| claim < weakest)
                && !is_busy(claim.cluster as usize)
            {
                weakest = Some(claim);
            }
        }
        weakest
    }

    /// Evicts the cluster with a claim from [`Self::weakest`], and returns its number. None of its
    /// peers may have come or gone since.
    fn remove(&mut self, weakest: Claim) -> usize {
        let victim = &mut self.clusters[weakest.cluster as usize];
        victim.resident = false;
        self.peers[victim.peers as usize].claims.pop();
        weakest.cluster as usize
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const LAYERS: usize = 6;
    const WIDTH: usize = 8;

    fn filled(score: f32, capacity: usize) -> HotSegment {
        let uses = [[ClusterUse { score, density: 1.0 }; WIDTH]; LAYERS];
        let mut segment = HotSegment::new(uses, |_| 1);
        segment.ranking()[..capacity].iter().for_each(|&cluster| segment.admit(cluster));
        segment
    }

    /// Offers a cluster to a full segment of one size while all of its layer is busy, and returns
    /// the victim.
    fn displace(segment: &mut HotSegment, cluster: usize) -> Option<usize> {
        let mut victims = Vec::new();
        let is_admitted =
            segment.offer(cluster, 0, |id| id / WIDTH == cluster / WIDTH, &mut victims);
        assert_eq!(victims.len(), usize::from(is_admitted));
        victims.pop()
    }

    /// Runs one token, and returns its hits in each layer.
    fn step(segment: &mut HotSegment, uses: impl Fn(usize) -> bool) -> [usize; LAYERS] {
        std::array::from_fn(|layer| {
            segment.observe(layer, 1, |cluster| uses(cluster).into());
            let used = segment.layer(layer).filter(|&cluster| uses(cluster));
            let (hits, misses): (Vec<_>, Vec<_>) = used.partition(|&c| segment.contains(c));
            for cluster in misses {
                let victim = displace(segment, cluster);
                assert!(victim.is_none_or(|victim| victim / WIDTH != layer));
            }
            hits.len()
        })
    }

    #[test]
    fn a_cyclic_scan_keeps_an_even_share_of_every_layer() {
        let mut segment = filled(1.0, 3 * LAYERS);
        for _ in 0..10 {
            assert_eq!(step(&mut segment, |_| true), [3; LAYERS]);
        }
    }

    #[test]
    fn it_follows_a_change_of_topic() {
        let mut segment = filled(0.25, 2 * LAYERS);
        for topic in [[1, 7], [3, 5]] {
            let hits = (0..150).map(|_| step(&mut segment, |c| topic.contains(&(c % WIDTH))));
            assert_eq!(hits.last(), Some([2; LAYERS]));
        }
    }

    #[test]
    fn the_marginal_use_is_that_of_the_best_cluster_on_flash() {
        let used = |score, density| ClusterUse { score, density };
        let uses = [[used(1.0, 1.0), used(0.5, 0.25)], [used(0.75, 1.0), used(0.5, 0.5)]];
        let mut segment = HotSegment::new(uses, |_| 1);
        let on_gpu = |cluster| cluster == 2;
        for (expected, best) in [(1.0, 0), (0.25, 3), (0.125, 1)] {
            assert_eq!(segment.marginal_use(on_gpu), expected);
            segment.admit(best);
        }
        assert_eq!(segment.marginal_use(on_gpu), 0.0);
        assert_eq!(segment.marginal_use(|_| false), 0.75);
    }

    /// The cluster that is offered is number 0, and the others are resident.
    #[test]
    fn memory_changes_its_size_only_for_a_clear_gain() {
        let victims = |scores: [f32; 4], sizes: [usize; 4]| {
            let uses = scores.map(|score| [ClusterUse { score, density: 1.0 }]);
            let (mut segment, mut victims) = (HotSegment::new(uses, |id| sizes[id]), Vec::new());
            (1..4).for_each(|resident| segment.admit(resident));
            assert_eq!(segment.offer(0, 1, |_| false, &mut victims), !victims.is_empty());
            assert!((1..4).all(|id| segment.contains(id) != victims.contains(&id)));
            victims
        };
        // Two narrow clusters and the spare byte make room for a wide one.
        assert_eq!(victims([0.9, 0.5, 0.2, 0.1], [7, 7, 3, 3]), [3, 2]);
        // One of the two is nearly as good as the weakest wide one, so both stay.
        assert_eq!(victims([0.9, 0.5, 0.45, 0.1], [7, 7, 3, 3]), [1]);
        assert_eq!(victims([0.4, 0.5, 0.45, 0.1], [7, 7, 3, 3]), [0; 0]);
        // A wide cluster saves more reading than a narrow one, but not for each of its bytes.
        assert_eq!(victims([0.5, 0.3, 0.6, 0.6], [3, 7, 3, 3]), [1]);
    }

    #[test]
    fn a_cyclic_scan_spreads_its_residents_over_layers_of_any_size() {
        let size = |cluster: usize| if cluster / WIDTH < LAYERS / 2 { 2 } else { 3 };
        let uses = [[ClusterUse { score: 1.0, density: 1.0 }; WIDTH]; LAYERS];
        let (mut segment, mut victims) = (HotSegment::new(uses, size), Vec::new());
        // This is room for three clusters of each layer, which the first layers fill at first.
        let (mut spare, mut admissions) = (3 * (2 + 3) * LAYERS / 2, 0);
        for _ in 0..6 {
            admissions = 0;
            for cluster in 0..LAYERS * WIDTH {
                if !segment.contains(cluster)
                    && segment.offer(cluster, spare, |_| false, &mut victims)
                {
                    spare =
                        spare + victims.iter().map(|&id| size(id)).sum::<usize>() - size(cluster);
                    admissions += 1;
                }
            }
        }
        assert_eq!(admissions, 0, "the last scan changes nothing");
        let residents = |layer| segment.layer(layer).filter(|&id| segment.contains(id)).count();
        assert_eq!(std::array::from_fn(residents), [3; LAYERS]);
    }

    proptest! {
        #![proptest_config(crate::property_config())]

        /// The reference sorts all the clusters again for each choice.
        #[test]
        fn every_victim_is_the_last_resident_of_the_ranking(
            capacity in 0..=LAYERS * WIDTH,
            events in prop::collection::vec((0..8u8, 0..LAYERS * WIDTH, any::<u64>()), 0..200),
        ) {
            let mut segment = filled(0.5, capacity);
            for (event, cluster, used) in events {
                let (layer, ranking) = (cluster / WIDTH, segment.ranking());
                let mut residents = ranking.iter().copied().filter(|&id| segment.contains(id));
                match event {
                    0 | 1 => segment.observe(layer, 1, |id| (used >> id & 1) as usize),
                    2 => {
                        let expected = residents.next_back();
                        prop_assert_eq!(segment.evict(), expected);
                    }
                    _ if segment.contains(cluster) => {}
                    3 => segment.admit(cluster),
                    _ => {
                        let rank = |id| ranking.iter().position(|&other| other == id);
                        let weakest = residents.rfind(|id| id / WIDTH != layer);
                        let expected = weakest.filter(|&victim| rank(cluster) < rank(victim));
                        prop_assert_eq!(displace(&mut segment, cluster), expected);
                        prop_assert_eq!(segment.contains(cluster), expected.is_some());
                    }
                }
            }
        }

        #[test]
        fn it_keeps_its_size_and_evicts_the_weakest_first(
            capacity in 0..=LAYERS * WIDTH,
            tokens in prop::collection::vec(any::<u64>(), 0..40),
        ) {
            let mut segment = filled(0.5, capacity);
            for used in tokens {
                step(&mut segment, |cluster| used >> cluster & 1 == 1);
            }
            let mut residents = segment.ranking();
            residents.retain(|&cluster| segment.contains(cluster));
            residents.reverse();
            prop_assert_eq!(residents.len(), capacity);
            prop_assert_eq!(std::iter::from_fn(|| segment.evict()).collect::<Vec<_>>(), residents);
        }
    }
}
