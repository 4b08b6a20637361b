//! The miss rate of a cache that holds the most used neurons, as a function of its size.

const BINS: usize = 4096;
/// The curve has a point at every twentieth of the FFN's weights.
const STEPS: usize = 20;

/// A histogram by rate of use, so that its size does not grow with the model.
///
/// Neurons are ranked on one part of the text and counted on the other. Doing both on the same
/// tokens would mistake luck for skew.
#[derive(serde::Serialize, serde::Deserialize)]
pub(crate) struct MissCurve {
    /// The number of neurons, and their uses.
    bins: Vec<(f64, f64)>,
}

impl MissCurve {
    pub fn new() -> Self {
        Self { bins: vec![(0.0, 0.0); BINS + 1] }
    }

    /// Adds `neurons` that a share `rate` of some tokens used, and `uses` of the others each.
    pub fn add(&mut self, neurons: usize, rate: f32, uses: usize) {
        let bin = &mut self.bins[(rate.clamp(0.0, 1.0).sqrt() * BINS as f32) as usize];
        *bin = (bin.0 + neurons as f64, bin.1 + (neurons * uses) as f64);
    }

    pub fn points(&self) -> Vec<f32> {
        let (neurons, uses) =
            self.bins.iter().fold((0.0, 0.0), |sum, bin| (sum.0 + bin.0, sum.1 + bin.1));
        let point = |step| {
            let mut uncached = neurons * (STEPS - step) as f64 / STEPS as f64;
            let missed = self.bins.iter().filter(|bin| bin.0 > 0.0).map(|&(neurons, uses)| {
                let taken = uncached.min(neurons);
                uncached -= taken;
                uses * taken / neurons
            });
            (missed.sum::<f64>() / f64::max(uses, 1.0)).min(1.0) as f32
        };
        (0..=STEPS).map(point).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_most_used_are_cached_first() {
        let mut curve = MissCurve::new();
        curve.add(30, 0.1, 1);
        curve.add(10, 0.9, 9);
        let points = curve.points();
        assert_eq!([points[0], points[5], points[10], points[20]], [1.0, 0.25, 1.0 / 6.0, 0.0]);
    }
}
