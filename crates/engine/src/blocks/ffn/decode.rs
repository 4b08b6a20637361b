//! The FFN for one row, or a few. A cluster is one task, with no barrier between gate, up and
//! down, and resident clusters compute while the missing ones load.

use std::array::from_fn;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{PoisonError, RwLockWriteGuard};
use std::time::Instant;

use kernels::{Activation, BLOCK, Grid, LANES};
use platform::Team;

use super::neurons::{Neurons, all_of, count_nonzero, nonzero};
use super::predictor;
use super::routing::Route;
use super::scratch::{FfnScratch, Partial};
use super::weights::Ffn;
use crate::error::{Interrupt, Result};
use crate::limits::MAX_DECODE_ROWS;
use crate::ops::{Pass, Predictors, Recall, Worker, add_weighted, multiply};
use crate::pipeline::{
    BundleFetch, BundleJob, BundlePipeline, ClusterInfo, ClusterMatrices, ClusterPipeline,
    FetchProgress, Lease, Mask, WeightStore,
};
use crate::waiting::CHECK_PERIOD;

/// Computes what each needed cluster gives each of its rows, into `scratch.partials`.
pub(super) fn compute_partials(
    ffn: &Ffn,
    team: &Team,
    pass: Pass,
    input: &Grid<Activation>,
    scratch: &mut FfnScratch,
    WeightStore { clusters, bundles, .. }: &WeightStore,
    interrupt: &mut Interrupt,
) -> Result<()> {
    let FfnScratch { partial_bounds, needed, routes, .. } = scratch;
    partial_bounds.truncate(1);
    partial_bounds.extend(needed.all.iter().scan(0, |end, &id| {
        *end += routes.to(clusters.entry(id).expert).len();
        Some(*end)
    }));
    let bundles = bundles.as_ref().filter(|_| !needed.scattered.is_empty());
    bundles.inspect(|bundles| bundles.begin(&needed.scattered, clusters));
    let decode = Decode {
        unclaimed: AtomicUsize::new(needed.whole.len()),
        ffn,
        pass,
        input,
        scratch,
        clusters,
        bundles,
        threads: team.threads(),
    };
    // Only the leader can see an interrupt, so workers that wait long for the disk come back here.
    loop {
        let is_unfinished = AtomicBool::new(false);
        team.share(0..team.threads(), |_, worker| {
            if !decode.work(worker) {
                is_unfinished.store(true, Relaxed);
            }
        });
        if let Some(error) = clusters.take_failure().or_else(|| bundles?.take_failure()) {
            return Err(error);
        }
        if !is_unfinished.into_inner() {
            return Ok(());
        }
        interrupt()?;
    }
}

/// The clusters finished in any order. Adding them to `sums` in the stored order hides that.
pub(super) fn add_partials(team: &Team, scratch: &FfnScratch, sums: &mut Grid<f32>) {
    let partials = &scratch.partials[..scratch.partial_bounds[scratch.needed.all.len()]];
    team.share(sums.stripes(sums.width(), 512), |mut stripe, _| {
        let start = stripe.columns().start;
        for partial in partials {
            let Partial { values, route, is_filled, .. } =
                &*partial.read().unwrap_or_else(PoisonError::into_inner);
            if *is_filled {
                add_weighted(stripe.row(route.sum_row()), route.weight, &values[start..]);
            }
        }
    });
}

/// What the workers share while they compute one layer.
struct Decode<'a> {
    ffn: &'a Ffn,
    pass: Pass<'a>,
    input: &'a Grid<Activation>,
    scratch: &'a FfnScratch,
    clusters: &'a ClusterPipeline,
    /// `None` unless the layer needs single bundles from flash.
    bundles: Option<&'a BundlePipeline>,
    /// How many whole clusters no worker has set out to claim yet.
    unclaimed: AtomicUsize,
    threads: usize,
}

impl<'a> Decode<'a> {
    /// Does jobs until none are left. Jobs that start reads, or free slots for more, go first.
    /// Returns false if it stopped early, after a failure or a long wait.
    fn work(&self, worker: usize) -> bool {
        let mut waiting_since = None;
        let take_turn =
            || self.unclaimed.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok();
        loop {
            if let Some(bundles) = self.bundles
                && let Some(job) = bundles.next_job()
            {
                self.advance(bundles, job, worker);
                waiting_since = None;
            } else if !self.bundles.is_some_and(BundlePipeline::is_blocking) && take_turn() {
                let Some(lease) = self.clusters.claim(None, self.threads) else {
                    self.unclaimed.fetch_add(1, Relaxed);
                    return false;
                };
                match lease.entry().first_bundle {
                    None => self.dense(&lease, worker),
                    Some(_) => self.bundled(&lease, worker),
                }
            } else {
                let waited = waiting_since.get_or_insert_with(Instant::now).elapsed();
                match self.bundles.map(|bundles| bundles.wait(self.threads)) {
                    Some(FetchProgress::Pending) if waited <= CHECK_PERIOD => {}
                    Some(FetchProgress::Done) if self.unclaimed.load(Relaxed) > 0 => {}
                    Some(FetchProgress::Pending | FetchProgress::Failed) => return false,
                    Some(FetchProgress::Done) | None => return true,
                }
            }
        }
    }

    /// The places for a cluster's outputs, one for each route to it.
    fn partials(&self, id: usize) -> impl Iterator<Item = RwLockWriteGuard<'a, Partial>> + use<'a> {
        let FfnScratch { needed, partials, partial_bounds, routes, .. } = self.scratch;
        let first = partial_bounds[needed.all.partition_point(|&other| other < id)];
        let routes = routes.to(self.clusters.entry(id).expert);
        routes.iter().zip(&partials[first..]).map(|(&route, partial)| {
            let mut partial = partial.write().unwrap_or_else(PoisonError::into_inner);
            partial.route = route;
            partial
        })
    }

    fn dense(&self, lease: &Lease, worker: usize) {
        let _span = self.pass.span("dense cluster", worker);
        let (kernels, activation) = (self.pass.kernels, self.pass.shape.activation);
        let (ClusterMatrices { gate, up, down }, info) = (lease.matrices(), lease.entry());
        let (routes, neurons) = (self.scratch.routes.to(info.expert), down.columns());
        let Worker { floats, blocks } = &mut *self.pass.worker(worker);
        let (gates, ups) =
            floats[..2 * routes.len() * neurons].split_at_mut(routes.len() * neurons);
        for (weights, outputs) in [(gate, &mut *gates), (up, &mut *ups)] {
            let input = |visit: usize| self.input.row(routes[visit].input_row());
            multiply(kernels, weights, routes.len(), input, |visit, neuron, sums| {
                outputs[visit * neurons + neuron..][..LANES].copy_from_slice(sums);
            });
        }
        let biases = self.ffn.biases(&info);
        gates.chunks_mut(neurons).for_each(|gates| add_weighted(gates, 1.0, biases.gates));
        ups.chunks_mut(neurons).for_each(|ups| add_weighted(ups, 1.0, biases.ups));
        activation.open(kernels, gates);
        activation.combine(gates, ups);
        kernels.quantize(gates, &mut blocks[..gates.len() / BLOCK]);
        self.ffn.count_firings(|| count_nonzero(gates));
        if let Predictors::Audited(audit) = self.pass.shortcuts.predictors {
            let (neurons, fired) = (gates.len() as u64, count_nonzero(gates).into());
            audit.add(Recall { neurons, picked: neurons, fired, caught: fired });
        }

        let mut partials = self.partials(lease.id);
        let mut partials: [_; MAX_DECODE_ROWS] = from_fn(|_| partials.next());
        partials.iter_mut().flatten().for_each(|partial| partial.is_filled = true);
        let outputs = &mut partials.each_mut().map(|partial| match partial {
            Some(partial) => &mut partial.values[..],
            None => &mut [],
        });
        let activations = |visit: usize| &blocks[visit * neurons / BLOCK..][..neurons / BLOCK];
        multiply(kernels, down, routes.len(), activations, |visit, column, sums| {
            outputs[visit][column..][..LANES].copy_from_slice(sums);
        });
    }

    /// A cluster of bundles that is in memory whole.
    fn bundled(&self, lease: &Lease, worker: usize) {
        let _span = self.pass.span("resident bundles", worker);
        let (info, mut used) = (lease.entry(), 0);
        let neurons = Neurons::new(self.ffn, self.pass, info, lease.bundles());
        for mut partial in self.partials(lease.id) {
            partial.picked = all_of(&info);
            if self.pass.predicts() && info.predicted {
                partial.picked = self.pick(&info, partial.route);
                used |= partial.picked;
            }
            self.open_gates(&neurons, &mut partial);
            let fired = self.finish(&neurons, &mut partial);
            if let Predictors::Audited(audit) = self.pass.shortcuts.predictors {
                let picked =
                    if info.predicted { self.pick(&info, partial.route) } else { all_of(&info) };
                audit.add(Recall {
                    neurons: info.cluster.neurons as u64,
                    picked: picked.count_ones().into(),
                    fired: fired.count_ones().into(),
                    caught: (picked & fired).count_ones().into(),
                });
            }
        }
        if used != 0 {
            self.clusters.count_hits(used.count_ones());
        }
    }

    /// One stage of a cluster whose bundles come singly. It fetches those that any row needs.
    fn advance(&self, bundles: &BundlePipeline, job: BundleJob, worker: usize) {
        match job {
            BundleJob::Predict { fetch, id } => {
                let _span = self.pass.span("predict", worker);
                let (info, mut wanted) = (self.clusters.entry(id), 0);
                for mut partial in self.partials(id) {
                    partial.picked = self.pick(&info, partial.route);
                    wanted |= partial.picked;
                }
                bundles.pick(fetch, wanted);
            }
            BundleJob::Compute(fetch) => {
                let _span = self.pass.span("fetched bundles", worker);
                let lacking = self.compute_fetched(bundles, &fetch);
                bundles.release(&fetch, lacking);
            }
        }
    }

    /// Goes as far as the bundles in memory allow, and returns those that are still lacking.
    fn compute_fetched(&self, bundles: &BundlePipeline, fetch: &BundleFetch) -> Mask {
        let (info, slots) = (self.clusters.entry(fetch.id), bundles.borrow(fetch));
        let bundle = |index: usize| slots[index].as_deref().unwrap_or_default();
        let neurons = Neurons::new(self.ffn, self.pass, info, bundle);
        let mut lacking = 0;
        for mut partial in self.partials(fetch.id).filter(|_| !fetch.has_gates) {
            self.open_gates(&neurons, &mut partial);
            lacking |= fetch.partial & nonzero(&partial.gates);
        }
        for mut partial in self.partials(fetch.id).filter(|_| lacking == 0) {
            self.finish(&neurons, &mut partial);
        }
        lacking
    }

    fn pick(&self, info: &ClusterInfo, route: Route) -> Mask {
        predictor::pick(self.ffn, self.pass, &self.scratch.prediction, info, route)
    }

    fn open_gates<'b>(&self, neurons: &Neurons<impl Fn(usize) -> &'b [u8]>, partial: &mut Partial) {
        let input = self.scratch.interleaved.row(partial.route.input_row());
        neurons.gates(partial.picked, &[input], std::slice::from_mut(&mut partial.gates));
    }

    /// Computes up and down where the gates opened, and returns the neurons that fired.
    fn finish<'b>(
        &self,
        neurons: &Neurons<impl Fn(usize) -> &'b [u8]>,
        partial: &mut Partial,
    ) -> Mask {
        let input = self.scratch.interleaved.row(partial.route.input_row());
        let fired = neurons.finish(partial.gates, input, &mut partial.values);
        partial.is_filled = fired != 0;
        fired
    }
}
