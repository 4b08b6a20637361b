//! Counts of how well predictors pick the neurons that fire.

use std::sync::Mutex;

use platform::lock;

/// How predictors did, in neurons of the chosen experts. Hot neurons count as picked.
#[derive(Clone, Copy, Debug, Default)]
pub struct Recall {
    /// All the neurons.
    pub neurons: u64,
    /// The neurons that decoding would compute.
    pub picked: u64,
    /// The neurons whose output was not zero.
    pub fired: u64,
    /// The neurons that were picked and fired.
    pub caught: u64,
}

impl Recall {
    /// The share of the firings that were picked.
    pub fn recall(self) -> f32 {
        if self.fired == 0 { 1.0 } else { self.caught as f32 / self.fired as f32 }
    }

    /// The share of the neurons that were picked.
    pub fn density(self) -> f32 {
        if self.neurons == 0 { 1.0 } else { self.picked as f32 / self.neurons as f32 }
    }
}

impl std::ops::Add for Recall {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            neurons: self.neurons + other.neurons,
            picked: self.picked + other.picked,
            fired: self.fired + other.fired,
            caught: self.caught + other.caught,
        }
    }
}

/// A running total that all the workers add to.
#[derive(Default)]
pub(crate) struct Audit(Mutex<Recall>);

impl Audit {
    pub fn add(&self, counts: Recall) {
        let total = &mut *lock(&self.0);
        *total = *total + counts;
    }

    pub fn total(&self) -> Recall {
        *lock(&self.0)
    }
}
