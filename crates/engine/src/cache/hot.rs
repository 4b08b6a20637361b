//! The hot segment's policy: which clusters deserve to stay in memory. It does no I/O.
//!
//! Decoding scans the layers in a cycle, and LRU never hits on a cycle larger than the cache. So
//! each cluster is scored by the decayed share of tokens that used it, and a miss gets in only by
//! beating the weakest resident.

use std::cmp::Reverse;
use std::ops::Range;

/// The weight of the latest token in a score.
const DECAY: f32 = 1.0 / 48.0;

/// Orders clusters by their claim to memory.
///
/// In a dense model all scores are 1, and the tie-break decides. It spreads the residents evenly
/// over and within the layers, so that there is always compute to hide a read behind.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Claim {
    /// The bits of a float that is not negative, which order as it does.
    score: u32,
    spread: Reverse<(u32, u32)>,
}

struct Entry {
    score: f32,
    /// The share of the cluster that a token which uses it needs.
    density: f32,
    layer: usize,
    resident: bool,
}

/// Clusters are numbered through the layers in order.
pub(crate) struct HotSegment {
    entries: Vec<Entry>,
    layers: Vec<Range<usize>>,
    /// Each layer's weakest resident, so that finding a victim does not scan every cluster.
    weakest: Vec<Option<(Claim, usize)>>,
}

impl HotSegment {
    /// An empty segment, given the expected use and the density of each cluster of each layer.
    pub fn new(usage: impl Iterator<Item = impl Iterator<Item = (f32, f32)>>) -> Self {
        let (mut entries, mut layers) = (Vec::new(), Vec::new());
        for (layer, scores) in usage.enumerate() {
            let start = entries.len();
            entries.extend(scores.map(|(score, density)| Entry {
                score,
                density,
                layer,
                resident: false,
            }));
            layers.push(start..entries.len());
        }
        Self { entries, weakest: vec![None; layers.len()], layers }
    }

    pub fn layer(&self, layer: usize) -> Range<usize> {
        self.layers[layer].clone()
    }

    pub fn contains(&self, cluster: usize) -> bool {
        self.entries[cluster].resident
    }

    /// All clusters, the most deserving first.
    pub fn ranking(&self) -> Vec<usize> {
        let mut clusters: Vec<_> = (0..self.entries.len()).collect();
        clusters.sort_by_key(|&cluster| Reverse(self.claim(cluster)));
        clusters
    }

    /// The score times the density of the best cluster that is neither resident nor held
    /// `elsewhere`, or 0 if there is no such cluster.
    pub fn marginal_use(&self, elsewhere: impl Fn(usize) -> bool) -> f32 {
        let clusters = self.entries.iter().enumerate();
        let missing = clusters.filter(|&(id, cluster)| !cluster.resident && !elsewhere(id));
        missing.map(|(_, cluster)| cluster.score * cluster.density).fold(0.0, f32::max)
    }

    /// Records that `tokens` went through `layer`, and that `uses(cluster)` of them used each.
    pub fn observe(&mut self, layer: usize, tokens: usize, uses: impl Fn(usize) -> usize) {
        let weight = 1.0 - (1.0 - DECAY).powi(tokens as i32);
        for cluster in self.layer(layer) {
            let score = &mut self.entries[cluster].score;
            *score += weight * (uses(cluster) as f32 / tokens as f32 - *score);
        }
        self.refresh(layer);
    }

    pub fn admit(&mut self, cluster: usize) {
        self.set_resident(cluster, true);
    }

    /// Admits `cluster` in place of a weaker resident, which it returns. The residents of its own
    /// layer are pinned, because that layer is running.
    pub fn displace(&mut self, cluster: usize) -> Option<usize> {
        let running = self.entries[cluster].layer;
        let others = self.weakest.iter().enumerate().filter(|&(layer, _)| layer != running);
        let (claim, victim) = others.filter_map(|(_, weakest)| *weakest).min()?;
        (self.claim(cluster) > claim).then(|| {
            self.set_resident(victim, false);
            self.admit(cluster);
            victim
        })
    }

    /// Removes the weakest resident.
    pub fn evict(&mut self) -> Option<usize> {
        let (_, victim) = *self.weakest.iter().flatten().min()?;
        self.set_resident(victim, false);
        Some(victim)
    }

    fn claim(&self, cluster: usize) -> Claim {
        let Entry { score, density, layer, .. } = self.entries[cluster];
        let spread = |index: usize| (index as u32).reverse_bits();
        let spread = Reverse((spread(cluster - self.layers[layer].start), spread(layer)));
        Claim { score: (score * density).abs().to_bits(), spread }
    }

    fn set_resident(&mut self, cluster: usize, resident: bool) {
        self.entries[cluster].resident = resident;
        self.refresh(self.entries[cluster].layer);
    }

    fn refresh(&mut self, layer: usize) {
        let residents = self.layer(layer).filter(|&cluster| self.contains(cluster));
        self.weakest[layer] = residents.map(|cluster| (self.claim(cluster), cluster)).min();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const LAYERS: usize = 6;
    const WIDTH: usize = 8;

    fn filled(usage: f32, capacity: usize) -> HotSegment {
        let mut segment = HotSegment::new((0..LAYERS).map(|_| [(usage, 1.0); WIDTH].into_iter()));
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
        let layers = [[(1.0, 1.0), (0.5, 0.25)], [(0.75, 1.0), (0.5, 0.5)]];
        let mut segment = HotSegment::new(layers.into_iter().map(IntoIterator::into_iter));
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
