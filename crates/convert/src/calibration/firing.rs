//! From the record of what fired to firing rates, lossy thresholds and the order of the neurons.

use half::bf16;
use kernels::{BLOCK, MAX_ROWS};

use super::text::Visit;
use crate::columns::Scaling;
use crate::sections::Layout;

/// A neuron that fires more often than this is cheaper in a dense cluster, which streams from
/// memory about twice as fast as scattered rows do, and from flash in one read.
const HOT_RATE: f32 = 0.45;
/// With a lossy threshold most rates are near its share, and those neurons are meant to be skipped.
const LOSSY_HOT_RATE: f32 = 0.7;

/// One expert on the calibration text.
pub(crate) struct Firings {
    /// The tokens that chose it.
    pub visits: Vec<Visit>,
    /// For each visit and each neuron: the magnitude of the gate's output, or 0 if it is silent.
    pub(super) strengths: Vec<bf16>,
    /// How much each neuron adds to the residual stream for a unit of gate: mean |up| times |down|.
    pub(super) gains: Vec<f32>,
    /// The strength up to which each neuron counts as silent, if that is not 0.
    pub thresholds: Option<Vec<f32>>,
    /// For the columns of down.
    pub down: Scaling,
}

impl Firings {
    /// Sets thresholds that silence a `share` of a layer's gates: those that would add least.
    pub fn silence(experts: &mut [Self], share: f32) {
        let mut counts = vec![0u64; 1 << 16];
        for expert in &*experts {
            let effects = expert.strengths.iter().zip(expert.gains.iter().cycle());
            let real = effects.filter(|(_, gain)| **gain > 0.0);
            real.for_each(|(strength, gain)| {
                counts[(strength.to_f32() * gain).to_bits() as usize >> 16] += 1
            });
        }
        let mut left = counts.iter().sum::<u64>() as f64 * f64::from(share);
        let bin = counts.iter().position(|&count| {
            left -= count as f64;
            left <= 0.0
        });
        let least = bf16::from_bits(bin.unwrap_or(0) as u16).to_f32();
        for expert in experts {
            let threshold =
                |&gain: &f32| if gain > 0.0 { (least / gain).min(f32::MAX) } else { 0.0 };
            expert.thresholds = Some(expert.gains.iter().map(threshold).collect());
        }
    }

    /// Whether `neuron` fired for the expert's `index`-th token.
    pub fn fired(&self, index: usize, neuron: usize) -> bool {
        let threshold = self.thresholds.as_ref().map_or(0.0, |thresholds| thresholds[neuron]);
        self.strengths[index * self.gains.len() + neuron].to_f32() > threshold
    }

    /// Each neuron's firings on the visits that are `chosen`.
    pub fn counts(&self, chosen: impl Fn(&Visit) -> bool) -> Vec<u32> {
        let mut counts = vec![0; self.gains.len()];
        for (index, _) in self.visits.iter().enumerate().filter(|(_, visit)| chosen(visit)) {
            for (neuron, count) in counts.iter_mut().enumerate() {
                *count += u32::from(self.fired(index, neuron));
            }
        }
        counts
    }

    pub fn layout(&self) -> Layout {
        let rate = |count| count as f32 / self.visits.len().max(1) as f32;
        let rates: Vec<_> = self.counts(|_| true).into_iter().map(rate).collect();
        let mut order: Vec<_> = (0..rates.len()).collect();
        order.sort_by(|&a, &b| rates[b].total_cmp(&rates[a]));
        let rates: Vec<_> = order.iter().map(|&neuron| rates[neuron]).collect();
        let line = if self.thresholds.is_some() { LOSSY_HOT_RATE } else { HOT_RATE };
        let mut hot = rates.partition_point(|&rate| rate > line) / BLOCK * BLOCK;
        // Even a part of a cluster takes a read and a page of staging, so the line must not add one.
        let pages = |neurons: usize| neurons.div_ceil(MAX_ROWS);
        if pages(hot) + pages(order.len() - hot) > pages(order.len()) {
            hot = ((hot + MAX_ROWS / 2) / MAX_ROWS * MAX_ROWS).min(order.len());
        }
        Layout { hot, order, rates }
    }
}
