//! The miss rate of a cache that holds the most used clusters, as a function of its size.

/// The curve has a point at every twentieth of the clusters' bytes.
const STEPS: usize = 20;

/// How much the average token needs one cluster.
pub(super) struct ClusterNeed {
    /// The share of the cluster's bytes that the average token reads.
    pub share: f64,
    pub bytes: f64,
}

/// The share of the needed bytes that are missed, for caches from no bytes to all.
pub(super) fn miss_rates(mut needs: Vec<ClusterNeed>) -> Vec<f64> {
    needs.sort_by(|a, b| a.share.total_cmp(&b.share));
    let stored: f64 = needs.iter().map(|need| need.bytes).sum();
    let needed: f64 = needs.iter().map(|need| need.share * need.bytes).sum();
    let missed = |step: usize| {
        let mut uncached = stored * (STEPS - step) as f64 / STEPS as f64;
        let missed_of = |need: &ClusterNeed| {
            let bytes = uncached.min(need.bytes);
            uncached -= bytes;
            need.share * bytes
        };
        needs.iter().map(missed_of).sum::<f64>() / needed.max(f64::MIN_POSITIVE)
    };
    (0..=STEPS).map(missed).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_cluster_takes_more_of_the_cache_and_saves_more() {
        let needs =
            [(0.25, 100.0), (1.0, 300.0)].map(|(share, bytes)| ClusterNeed { share, bytes });
        let rates = miss_rates(needs.into());
        assert_eq!(
            [rates[0], rates[10], rates[15], rates[20]],
            [1.0, 125.0 / 325.0, 25.0 / 325.0, 0.0]
        );
    }
}
