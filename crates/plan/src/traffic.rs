//! What a decode step reads from flash, as a function of the share of the FFN that is resident.
//!
//! The miss curve cuts the neurons into equal bands, the most used first. A curve here has a point
//! for each number of bands that the hot segment may hold, from none to all.

use engine::BundleReads;
use engine::format::SECTION_ALIGNMENT;
use engine::work::{MAX_MERGED_BUNDLES, Workload, longest_merged_gap};

use crate::device::CoreClass;

/// Aligning a read's two ends adds one block on average.
const BLOCK_BYTES: f64 = SECTION_ALIGNMENT as f64;

/// How much a curve falls from each point to the next, the least first.
fn sorted_steps(curve: &[f64]) -> Vec<f64> {
    let mut steps = Vec::from_iter(curve.windows(2).map(|pair| (pair[0] - pair[1]).max(0.0)));
    steps.sort_by(f64::total_cmp);
    steps
}

/// The weights with which `curve` is a sum of `max(0, missing - k / bands)`, one for each `k`.
///
/// `missing` is the share that is not resident. Such a sum is convex, which a solver handles with
/// no case splits. Miss curves are convex too, but for noise, which sorting their steps removes.
fn hinges(curve: impl IntoIterator<Item = f64>) -> Vec<f64> {
    let steps = sorted_steps(&Vec::from_iter(curve));
    let before = [&0.0].into_iter().chain(&steps);
    steps.iter().zip(before).map(|(step, before)| steps.len() as f64 * (step - before)).collect()
}

/// The cost of fetching one token's predicted bundles. Each field holds a curve's [`hinges`].
pub(crate) struct BundleCurves {
    pub disk_seconds: Vec<f64>,
    pub cpu_seconds: Vec<f64>,
    pub kept_bytes: Vec<f64>,
}

/// One token's reads of bundles.
#[derive(Default)]
struct MergedReads {
    count: f64,
    /// With gaps and alignment.
    bytes: f64,
    /// The bytes that were wanted.
    kept_bytes: f64,
}

/// What merging makes of one wanted part of a bundle, on average.
struct Merging {
    /// The reads that the part starts: 1, unless it joins the read before it.
    starts: f64,
    /// The unwanted bytes that are read before the part.
    gap_bytes: f64,
}

pub(crate) struct Traffic {
    /// The [`hinges`] of the bytes of whole clusters, where there are no predictors.
    pub cluster_bytes: Vec<f64>,
    /// The neurons in a band.
    band: f64,
    /// For each band: the chance that a token picks one of its neurons.
    pick_rates: Vec<f64>,
    /// The share of the picked gates that open, so that the rest of their bundles is needed.
    opened: f64,
    gate_bytes: usize,
    bundle_bytes: usize,
    expert_share: f64,
    persistence: f64,
}

impl Traffic {
    pub fn new(work: &Workload) -> Self {
        let &Workload { gate_bytes, bundle_bytes, expert_share, persistence, .. } = work;
        let bands = (work.miss_rates.len() - 1) as f64;
        let band = work.stored_bytes.max(1.0) / bundle_bytes as f64 / bands;
        let scale = work.needed_bytes / bundle_bytes as f64 / band;
        let needs = sorted_steps(&work.miss_rates).into_iter().rev();
        let gates = work.picked_gates.bytes / gate_bytes as f64;
        let fired = work.fired.bytes / (bundle_bytes - gate_bytes).max(1) as f64;
        Self {
            cluster_bytes: hinges(work.miss_rates.iter().map(|rate| work.needed_bytes * rate)),
            band,
            pick_rates: needs.map(|need| (scale * need).min(1.0)).collect(),
            opened: if gates > 0.0 { (fired / gates).min(1.0) } else { 1.0 },
            gate_bytes,
            bundle_bytes,
            expert_share,
            persistence,
        }
    }

    /// At each point: for each band that is not resident, a neuron's misses per token.
    ///
    /// An LRU holds what was used in the last few tokens (Che's approximation), and each neuron
    /// is a two-state Markov chain. A cache smaller than one token's needs never hits.
    pub fn cold_misses(&self, cold_bytes: usize) -> Vec<Vec<f64>> {
        let (slots, fresh) = (cold_bytes as f64 / self.bundle_bytes as f64, 1.0 - self.persistence);
        // The chance that a neuron which a token did not pick stays so for the rest of a window.
        let idle = |rate: f64, window: f64| (1.0 - fresh * rate).powf(window - 1.0);
        let misses = |rates: &[f64]| {
            if self.band * rates.iter().sum::<f64>() >= slots {
                return rates.to_vec();
            }
            // Bisects the logarithm of the window, in tokens, whose neurons fill the slots.
            let (mut low, mut high, mut window) = (0.0, 12.0, 0.0);
            for _ in 0..10 {
                let middle = (low + high) / 2.0;
                window = f64::exp2(middle);
                let cached = rates.iter().map(|&rate| 1.0 - (1.0 - rate) * idle(rate, window));
                let has_room = self.band * cached.sum::<f64>() < slots;
                (low, high) = if has_room { (middle, high) } else { (low, middle) };
            }
            rates.iter().map(|&rate| rate * fresh * (1.0 - rate) * idle(rate, window)).collect()
        };
        (0..=self.pick_rates.len()).map(|held| misses(&self.pick_rates[held..])).collect()
    }

    /// The cost of fetching [`Self::cold_misses`] in merged reads of up to `request` bytes.
    pub fn bundle_curves(
        &self,
        issuer: &CoreClass,
        misses: &[Vec<f64>],
        request: usize,
        policy: BundleReads,
    ) -> BundleCurves {
        let points = Vec::from_iter(misses.iter().map(|rates| self.reads(rates, request, policy)));
        let each = |reads: &MergedReads| {
            issuer.read(if reads.count > 0.0 { reads.bytes / reads.count } else { BLOCK_BYTES })
        };
        BundleCurves {
            disk_seconds: hinges(points.iter().map(|reads| reads.count * each(reads).seconds())),
            cpu_seconds: hinges(points.iter().map(|reads| reads.count * each(reads).cpu_seconds)),
            kept_bytes: hinges(points.iter().map(|reads| reads.kept_bytes)),
        }
    }

    fn reads(&self, miss_rates: &[f64], request: usize, policy: BundleReads) -> MergedReads {
        let mut total = MergedReads::default();
        let mut add = |part_bytes: usize, share: f64| {
            for rate in miss_rates {
                let (wanted, part) = (self.band * rate * share, part_bytes as f64);
                let density = rate * share / self.expert_share;
                let Merging { starts, gap_bytes } =
                    merging(density, part_bytes, self.bundle_bytes, request);
                total.count += wanted * starts;
                total.bytes += wanted * (part + gap_bytes + starts * BLOCK_BYTES);
                total.kept_bytes += wanted * part;
            }
        };
        match policy {
            BundleReads::Whole | BundleReads::Blocking => add(self.bundle_bytes, 1.0),
            BundleReads::TwoPhase => {
                add(self.gate_bytes, 1.0);
                add(self.bundle_bytes - self.gate_bytes, self.opened);
            }
        }
        total
    }
}

/// `density` of the bundles are wanted, so the distance from one to the next is geometric.
fn merging(density: f64, part_bytes: usize, bundle_bytes: usize, request: usize) -> Merging {
    let (bundle, clear) = (bundle_bytes as f64, 1.0 - density.clamp(1e-6, 1.0));
    let reach = ((longest_merged_gap(request) + part_bytes) / bundle_bytes) as f64;
    let joined = 1.0 - clear.powf(reach);
    if joined == 0.0 {
        return Merging { starts: 1.0, gap_bytes: 0.0 };
    }
    let distance = (joined / (1.0 - clear) - reach * clear.powf(reach)) / joined;
    let fitting = 1.0 + request.saturating_sub(part_bytes) as f64 / (distance * bundle);
    let longest = fitting.min(MAX_MERGED_BUNDLES as f64);
    let starts =
        if joined < 1.0 { (1.0 - joined) / (1.0 - joined.powf(longest)) } else { 1.0 / longest };
    Merging { starts, gap_bytes: (1.0 - starts) * (distance * bundle - part_bytes as f64) }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 8, ..crate::property_config() })]

        #[test]
        fn the_merging_formula_agrees_with_a_simulation(
            draws in prop::collection::vec(0.0..1.0f64, 100_000).no_shrink(),
        ) {
            const BUNDLE: usize = 3456;
            for density in [0.02, 0.2, 0.7] {
                for request in [16 << 10, 128 << 10] {
                    let mut runs = Vec::<Vec<usize>>::new();
                    let wanted = Vec::from_iter((0..draws.len()).filter(|&i| draws[i] < density));
                    for &index in &wanted {
                        match runs.last_mut() {
                            Some(run) if (index - run[run.len() - 1] - 1) * BUNDLE <= request / 4
                                && run.len() < 8
                                && (index - run[0] + 1) * BUNDLE <= request => run.push(index),
                            _ => runs.push(vec![index]),
                        }
                    }
                    let read: usize = runs.iter().map(|run| run[run.len() - 1] - run[0] + 1).sum();
                    let Merging { starts, gap_bytes } = merging(density, BUNDLE, BUNDLE, request);
                    let wanted = wanted.len() as f64;
                    prop_assert!((starts * wanted / runs.len() as f64 - 1.0).abs() < 0.15);
                    let bundles = 1.0 + gap_bytes / BUNDLE as f64;
                    prop_assert!((bundles * wanted / read as f64 - 1.0).abs() < 0.1);
                }
            }
        }
    }

    #[test]
    fn the_cold_segment_beats_the_hot_one_only_if_neurons_keep_firing() {
        const BANDS: usize = 20;
        const BAND_BYTES: usize = 4096 << 12;
        let traffic = |persistence| {
            Traffic::new(&Workload {
                stored_bytes: (BANDS * BAND_BYTES) as f64,
                needed_bytes: 2.0 * BAND_BYTES as f64,
                miss_rates: (0..=BANDS).map(|k| (1.0 - k as f64 / BANDS as f64).powi(2)).collect(),
                gate_bytes: 1024,
                bundle_bytes: 4096,
                expert_share: 1.0,
                persistence,
                ..Workload::default()
            })
        };
        // Six bands of memory are shared between the two segments.
        let misses = |persistence, cold_bands: usize| -> f64 {
            traffic(persistence).cold_misses(cold_bands * BAND_BYTES)[6 - cold_bands].iter().sum()
        };
        assert!(misses(0.0, 3) > misses(0.0, 0));
        assert!(misses(0.7, 3) < misses(0.7, 0) / 2.0);
    }

    #[test]
    fn hinges_add_up_to_a_convex_curve() {
        let curve = [10.0, 5.0, 2.0, 0.5, 0.0];
        for (held, expected) in curve.into_iter().enumerate() {
            let missing = 1.0 - held as f64 / 4.0;
            let term = |(k, weight): (usize, f64)| weight * (missing - k as f64 / 4.0).max(0.0);
            assert_eq!(hinges(curve).into_iter().enumerate().map(term).sum::<f64>(), expected);
        }
    }
}
