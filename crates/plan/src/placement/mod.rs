//! PowerInfer's placement policy: what goes to the GPU. It is decided before the rest of a plan.
//!
//! It maximizes the firings on the GPU. A matrix counts as the firings that would save the same
//! time. It ignores `memory` and `threads`, so that those still never change an answer.

mod knapsack;
mod order;
mod presolve;
#[cfg(test)]
mod tests;

use engine::work::{ClusterCandidate, GpuCandidates, LayerCandidates, Mass, MatrixCandidate};
use gpu::Kind;

pub use self::knapsack::{Ladder, Packer};
use crate::device::{Device, Gpu};
use crate::error::{Error, Result};
use crate::plan::GpuPlacement;

/// The size of a 4-bit weight, with its share of the scale. Profiles time the CPU on such weights.
const WEIGHT_BYTES: f64 = 9.0 / 16.0;
/// Sizes are rounded up to a common unit, which adds at most one part in so many to a cluster.
const ROUNDING_PARTS: usize = 16;
/// If no cluster can go to the GPU, its memory is counted in this many units.
const UNITS_FOR_MATRICES: usize = 4096;
/// If no cluster can go to the GPU, a second that is saved counts as this many firings.
const FIRINGS_PER_SECOND: f64 = 1e7;
/// Gains are whole numbers of this part of a firing.
const GRAIN: f64 = 1.0 / 64.0;
/// No real gain is near this many grains. It keeps sums from overflowing with an absurd profile.
const MOST_GRAINS: f64 = 1e10;

/// What moving work to the GPU is worth, in seconds.
struct Savings {
    /// Saved on each byte of a matrix or a dense cluster.
    dense: f64,
    /// Saved on each byte of single rows.
    rows: f64,
    /// Lost to each synchronization.
    sync: f64,
}

impl Savings {
    /// Nothing could repay a software adapter, so it is taken to cost nothing.
    fn of(gpu: &Gpu, device: &Device, clusters: &Mass) -> Self {
        let cpu = device.rates(&device.cores());
        // The narrower the codes, the fewer bytes a second the CPU can unpack.
        let effort = clusters.gemv_effort(&device.kernels);
        let bytes_per_effort = if effort > 0.0 { clusters.bytes / effort } else { WEIGHT_BYTES };
        let dense = 1.0 / cpu.stream.min(cpu.gemv * bytes_per_effort);
        let rows = 1.0 / cpu.rows.min(cpu.gemv * WEIGHT_BYTES);
        match gpu.kind {
            Kind::Software => Self { dense, rows, sync: 0.0 },
            Kind::Discrete | Kind::Integrated => Self {
                dense: (dense - 1.0 / gpu.stream).max(0.0),
                rows: (rows - 1.0 / gpu.rows).max(0.0),
                sync: gpu.sync_seconds,
            },
        }
    }

    fn on(&self, cluster: &ClusterCandidate) -> f64 {
        self.dense * cluster.dense_bytes + self.rows * cluster.row_bytes
    }

    /// The fewest of a layer's clusters that repay a synchronization, at their nominal size. Layers
    /// that differ only in width then stay interchangeable, without which Z3 takes minutes.
    fn least_clusters(&self, layer: &LayerCandidates, nominal_bytes: usize) -> usize {
        let to_nominal = nominal_bytes as f64 / layer.cluster_bytes.max(1) as f64;
        let totals = layer.clusters.iter().scan(0.0, |total, cluster| {
            *total += self.on(cluster) * to_nominal;
            Some(*total)
        });
        1 + totals.take_while(|&total| total <= self.sync).count()
    }
}

/// The best use of `memory` bytes on the device's GPU.
fn place(
    candidates: &GpuCandidates,
    device: &Device,
    memory: usize,
    packer: &mut dyn Packer,
) -> Result<GpuPlacement> {
    let gpu = device.gpu.as_ref().ok_or_else(|| {
        Error::Unusable(format!(
            "the profile of {} has no GPU; leave `gpu_memory` out, or save the profile with \
             `powerinfer2 plan --gpu-memory SIZE --save-device FILE`",
            device.name
        ))
    })?;
    let (layers, savings) = (&candidates.layers, Savings::of(gpu, device, &candidates.dense));
    let nominal_bytes = nominal_cluster_bytes(layers);
    let room = memory.saturating_sub(candidates.working_bytes);
    let unit = common_unit(&nominal_bytes).unwrap_or(room.div_ceil(UNITS_FOR_MATRICES).max(1));
    let everything = vec![usize::MAX; layers.len()];
    let firings = total(layers, &everything, |cluster| cluster.firings);
    let saved = total(layers, &everything, |cluster| savings.on(cluster));
    let firings_per_second = if saved > 0.0 { firings / saved } else { FIRINGS_PER_SECOND };

    // Among equals a layer's early clusters win, so that both sides have work in each layer.
    let ranks = layers.iter().map(|layer| layer.clusters.len()).fold(1, usize::max) as u64;
    let gain = |firings: f64, rank: usize| {
        ranks * ((firings / GRAIN).min(MOST_GRAINS).round_ties_even() as u64 + 1) - rank as u64
    };
    let of_clusters = |(layer, bytes): (&LayerCandidates, &usize)| Ladder {
        size: bytes.div_ceil(unit).max(1),
        gains: layer.clusters.iter().enumerate().map(|(rank, c)| gain(c.firings, rank)).collect(),
        least: if gpu.kind == Kind::Software { 1 } else { savings.least_clusters(layer, *bytes) },
    };
    let of_matrices = |matrices: &MatrixCandidate, syncs: f64| {
        let seconds = matrices.used_bytes * savings.dense - syncs * savings.sync;
        let gains = Vec::from_iter((seconds > 0.0).then(|| gain(seconds * firings_per_second, 0)));
        Ladder { size: matrices.bytes.div_ceil(unit).max(1), gains, least: 1 }
    };
    let ffns = Vec::from_iter(layers.iter().zip(&nominal_bytes).map(of_clusters));
    let mut others = Vec::from_iter(layers.iter().map(|layer| of_matrices(&layer.attention, 2.0)));
    others.extend(layers.iter().map(|layer| of_matrices(&layer.predictors, 1.0)));
    others.push(of_matrices(&candidates.head, 1.0));
    let real_bytes = layers.iter().map(|layer| layer.cluster_bytes);
    let real_bytes = Vec::from_iter(real_bytes.chain(others.iter().map(|own| own.size * unit)));
    let mut capacity = room / unit;
    let counts = loop {
        let counts = if gpu.kind == Kind::Software {
            let spare = capacity.saturating_sub(ffns.iter().map(Ladder::full_size).sum());
            [presolve::solve(&ffns, capacity, packer)?, presolve::solve(&others, spare, packer)?]
                .concat()
        } else {
            presolve::solve(&[&ffns[..], &others].concat(), capacity, packer)?
        };
        // The chosen clusters can be wider on average than their nominal size.
        let used: usize = counts.iter().zip(&real_bytes).map(|(count, bytes)| count * bytes).sum();
        if used <= room {
            break counts;
        }
        capacity = (capacity as u128 * room as u128 / used as u128) as usize;
    };

    let clusters = &counts[..layers.len()];
    let taken =
        |start: usize| (0..layers.len()).filter(|layer| counts[start + layer] > 0).collect();
    let share = |of: fn(&ClusterCandidate) -> f64| match total(layers, &everything, of) {
        0.0 => 0.0,
        all => (total(layers, clusters, of) / all).min(1.0),
    };
    Ok(GpuPlacement {
        adapter: gpu.name.clone(),
        kind: gpu.kind,
        memory,
        clusters: clusters.into(),
        attention: taken(layers.len()),
        predictors: taken(2 * layers.len()),
        head: counts[3 * layers.len()] > 0,
        neuron_share: share(|cluster| cluster.neurons as f64),
        firing_share: share(|cluster| cluster.firings),
        expert_usage: Vec::new(),
    })
}

/// The sum of `value` over the first `counts` clusters of each layer.
fn total(
    layers: &[LayerCandidates],
    counts: &[usize],
    value: impl Fn(&ClusterCandidate) -> f64,
) -> f64 {
    let of_layer = |(layer, &count): (&LayerCandidates, &usize)| {
        layer.clusters.iter().take(count).fold(0.0, |sum, cluster| sum + value(cluster))
    };
    layers.iter().zip(counts).map(of_layer).sum()
}

/// For each layer, the size that a full cluster would have at the model's mean bytes per neuron.
///
/// A wider cluster saves the CPU more time in proportion to its size, so only its firings should
/// rank it. At their real sizes the narrow layers would fill the GPU, and the others get no help.
fn nominal_cluster_bytes(layers: &[LayerCandidates]) -> Vec<usize> {
    let neurons = |layer: &LayerCandidates| {
        layer.clusters.iter().map(|cluster| cluster.neurons).max().unwrap_or(0)
    };
    let sum = |each: &dyn Fn(&LayerCandidates) -> usize| -> u128 {
        layers.iter().map(|layer| (layer.clusters.len() * each(layer)) as u128).sum()
    };
    let (all_bytes, all_neurons) = (sum(&|layer| layer.cluster_bytes), sum(&neurons).max(1));
    let nominal = |layer| (neurons(layer) as u128 * all_bytes).div_ceil(all_neurons) as usize;
    layers.iter().map(nominal).collect()
}

/// A unit of which each of the clusters' `sizes` is nearly a multiple. Nearly always every layer's
/// clusters have one size, and then the unit is that size. A layer with no cluster has the size 0.
fn common_unit(sizes: &[usize]) -> Option<usize> {
    let smallest = sizes.iter().copied().filter(|&size| size > 0).min()?;
    let mut units = (1..2 * ROUNDING_PARTS).map(|parts| smallest.div_ceil(parts));
    let wastes_little = |&unit: &usize| {
        sizes.iter().all(|size| (size.next_multiple_of(unit) - size) * ROUNDING_PARTS <= *size)
    };
    Some(units.find(wastes_little).unwrap_or(1))
}
