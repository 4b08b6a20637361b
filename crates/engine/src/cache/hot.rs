//! The hot segment's policy: which clusters deserve to stay in memory. It does no I/O.
//!
//! Decoding scans the layers in a cycle, and LRU never hits on a cycle larger than the cache. So
//! each cluster is scored by the decayed share of tokens that used it, and a miss gets in only by
//! beating the weakest resident.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

/// The weight of the latest token in a score.
const DECAY: f32 = 1.0 / 48.0;

/// How much the average token needs a cluster.
#[derive(Clone, Copy)]
pub(crate) struct ClusterUse {
    /// The decayed share of tokens that used the cluster.
    pub score: f32,
    /// The share of the cluster's neurons that such a token needs.
    pub density: f32,
}

impl ClusterUse {
    /// The share of a page that holding the cluster saves reading, for the average token.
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

struct ScoredCluster {
    usage: ClusterUse,
    layer: usize,
    resident: bool,
}

impl ScoredCluster {
    /// `cluster` is this cluster's number, and `first` the number of its layer's first.
    fn claim(&self, cluster: usize, first: usize) -> Claim {
        let spread = |index: usize| Reverse((index as u32).reverse_bits());
        Claim {
            worth: self.usage.worth().abs().to_bits(),
            spread_in_layer: spread(cluster - first),
            spread_over_layers: spread(self.layer),
            cluster: cluster as u32,
        }
    }
}

/// One layer's clusters, and the order in which its residents would be evicted.
struct LayerResidents {
    clusters: Range<usize>,
    /// The claims of the residents, the weakest on top. It has room for all of `clusters`.
    claims: BinaryHeap<Reverse<Claim>>,
    /// Whether scores have changed since `claims` was built. It is rebuilt when a victim is next
    /// needed: at most once for each pass, and never in a model that has no misses.
    is_stale: bool,
}

/// Clusters are numbered through the layers in order.
pub(crate) struct HotSegment {
    clusters: Vec<ScoredCluster>,
    layers: Vec<LayerResidents>,
}

impl HotSegment {
    /// An empty segment, given the expected use of each cluster of each layer.
    pub fn new(uses: impl IntoIterator<Item = impl IntoIterator<Item = ClusterUse>>) -> Self {
        let (mut clusters, mut layers) = (Vec::new(), Vec::new());
        for (layer, uses) in uses.into_iter().enumerate() {
            let start = clusters.len();
            let scored = |usage| ScoredCluster { usage, layer, resident: false };
            clusters.extend(uses.into_iter().map(scored));
            let claims = BinaryHeap::with_capacity(clusters.len() - start);
            layers.push(LayerResidents { clusters: start..clusters.len(), claims, is_stale: true });
        }
        Self { clusters, layers }
    }

    /// The numbers of a layer's clusters.
    pub fn layer(&self, layer: usize) -> Range<usize> {
        self.layers[layer].clusters.clone()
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
        let weight = 1.0 - (1.0 - DECAY).powi(tokens as i32);
        for cluster in self.layer(layer) {
            let score = &mut self.clusters[cluster].usage.score;
            *score += weight * (uses(cluster) as f32 / tokens as f32 - *score);
        }
        self.layers[layer].is_stale = true;
    }

    /// Makes a cluster resident that was not.
    pub fn admit(&mut self, cluster: usize) {
        self.clusters[cluster].resident = true;
        let (claim, layer) = (self.claim(cluster), &mut self.layers[self.clusters[cluster].layer]);
        if !layer.is_stale {
            layer.claims.push(Reverse(claim));
        }
    }

    /// Admits `cluster` in place of a weaker resident, which it returns. The residents of the
    /// cluster's layer are pinned, because that layer is running.
    pub fn displace(&mut self, cluster: usize) -> Option<usize> {
        let weakest = self.weakest(Some(self.clusters[cluster].layer))?;
        (self.claim(cluster) > weakest).then(|| {
            self.admit(cluster);
            self.remove(weakest)
        })
    }

    /// Removes the weakest resident.
    pub fn evict(&mut self) -> Option<usize> {
        self.weakest(None).map(|weakest| self.remove(weakest))
    }

    fn claim(&self, cluster: usize) -> Claim {
        let scored = &self.clusters[cluster];
        scored.claim(cluster, self.layers[scored.layer].clusters.start)
    }

    /// The weakest claim of a resident outside `pinned_layer`.
    fn weakest(&mut self, pinned_layer: Option<usize>) -> Option<Claim> {
        let layers = self.layers.iter_mut().enumerate();
        let unpinned = layers.filter(|&(index, _)| Some(index) != pinned_layer);
        let weakest_of = |(_, LayerResidents { clusters, claims, is_stale }): (_, &mut _)| {
            if std::mem::take(is_stale) {
                let residents = clusters.clone().filter(|&id| self.clusters[id].resident);
                claims.clear();
                claims.extend(
                    residents.map(|id| Reverse(self.clusters[id].claim(id, clusters.start))),
                );
            }
            claims.peek().map(|&Reverse(claim)| claim)
        };
        unpinned.filter_map(weakest_of).min()
    }

    /// Evicts the cluster whose claim [`Self::weakest`] has just given, and returns its number.
    fn remove(&mut self, weakest: Claim) -> usize {
        let victim = &mut self.clusters[weakest.cluster as usize];
        victim.resident = false;
        self.layers[victim.layer].claims.pop();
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
        let mut segment = HotSegment::new([[ClusterUse { score, density: 1.0 }; WIDTH]; LAYERS]);
        segment.ranking()[..capacity].iter().for_each(|&cluster| segment.admit(cluster));
        segment
    }

    /// Runs one token, and returns its hits in each layer.
    fn step(segment: &mut HotSegment, uses: impl Fn(usize) -> bool) -> [usize; LAYERS] {
        std::array::from_fn(|layer| {
            segment.observe(layer, 1, |cluster| uses(cluster).into());
            let used = segment.layer(layer).filter(|&cluster| uses(cluster));
            let (hits, misses): (Vec<_>, Vec<_>) = used.partition(|&c| segment.contains(c));
            for cluster in misses {
                let victim = segment.displace(cluster);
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
        let mut segment =
            HotSegment::new([[used(1.0, 1.0), used(0.5, 0.25)], [used(0.75, 1.0), used(0.5, 0.5)]]);
        let on_gpu = |cluster| cluster == 2;
        for (expected, best) in [(1.0, 0), (0.25, 3), (0.125, 1)] {
            assert_eq!(segment.marginal_use(on_gpu), expected);
            segment.admit(best);
        }
        assert_eq!(segment.marginal_use(on_gpu), 0.0);
        assert_eq!(segment.marginal_use(|_| false), 0.75);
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
                        prop_assert_eq!(segment.displace(cluster), expected);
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
