//! The FFN for one token, or a few. A cluster is one task, with no barrier between gate, up and
//! down, and resident clusters compute while the missing ones load.

use std::array::from_fn;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{PoisonError, RwLockWriteGuard};
use std::time::Instant;

use kernels::{BLOCK, LANES};
use platform::lock;

use super::neurons::{Neurons, all_of, count_nonzero, nonzero};
use super::projection::multiply;
use super::routing::Route;
use super::scratch::{Partial, Worker};
use super::{Pass, Predictors, Scratch, Step, add_weighted, predictor};
use crate::error::{Interrupt, Result};
use crate::format::Ffn;
use crate::limits::MAX_DECODE_ROWS;
use crate::pipeline::{
    BundleFetch, BundleJob, BundlePipeline, ClusterInfo, ClusterMatrices, FfnStore, Lease, Mask,
    Progress,
};
use crate::waiting::CHECK_PERIOD;

#[derive(Clone, Copy)]
struct Layer<'a> {
    pass: Pass<'a>,
    ffn: &'a Ffn,
    sources: &'a FfnStore,
    scratch: &'a Scratch,
}

pub(super) fn feed_forward(
    step: Step,
    ffn: &Ffn,
    sources: &FfnStore,
    scratch: &mut Scratch,
    interrupt: &mut Interrupt,
) -> Result<()> {
    let singles = sources.bundles.as_ref().filter(|_| !scratch.needs.scattered.is_empty());
    let Scratch { partial_bounds, needs, routes, .. } = scratch;
    partial_bounds.truncate(1);
    partial_bounds.extend(needs.all.iter().scan(0, |end, &id| {
        *end += routes.to(sources.clusters.entry(id).expert).len();
        Some(*end)
    }));
    singles.inspect(|singles| singles.begin(&scratch.needs.scattered, &sources.clusters));
    let unclaimed = AtomicUsize::new(scratch.needs.whole.len());
    let layer = Layer { pass: step.pass, ffn, sources, scratch };
    // Only the leader can see an interrupt, so workers that wait long for the disk come back here.
    loop {
        let is_unfinished = AtomicBool::new(false);
        step.team.share(0..step.threads, |_, worker| {
            if !layer.work(worker, singles, &unclaimed) {
                is_unfinished.store(true, Relaxed);
            }
        });
        if let Some(error) = sources.clusters.take_failure().or_else(|| singles?.take_failure()) {
            return Err(error);
        }
        if !is_unfinished.into_inner() {
            break;
        }
        interrupt()?;
    }
    add_partials(step, scratch);
    Ok(())
}

impl<'a> Layer<'a> {
    /// Does jobs until none are left. Those that start reads, or free slots for more, go first.
    /// Returns false if it stopped early, after a failure or a long wait.
    fn work(
        self,
        worker: usize,
        singles: Option<&BundlePipeline>,
        unclaimed: &AtomicUsize,
    ) -> bool {
        let mut waiting_since = None;
        let take_turn =
            || unclaimed.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok();
        loop {
            if let Some(singles) = singles
                && let Some(job) = singles.next_job()
            {
                self.advance(singles, job, worker);
                waiting_since = None;
            } else if !singles.is_some_and(BundlePipeline::is_blocking) && take_turn() {
                let Some(cluster) =
                    self.sources.clusters.claim(None, self.pass.threads, self.pass.may_spin)
                else {
                    unclaimed.fetch_add(1, Relaxed);
                    return false;
                };
                match cluster.entry().first_bundle {
                    None => self.dense(&cluster, worker),
                    Some(_) => self.bundled(&cluster, worker),
                }
            } else {
                let waited = waiting_since.get_or_insert_with(Instant::now).elapsed();
                match singles.map(|singles| singles.wait(self.pass.threads)) {
                    Some(Progress::Pending) if waited <= CHECK_PERIOD => {}
                    Some(Progress::Done) if unclaimed.load(Relaxed) > 0 => {}
                    Some(Progress::Pending | Progress::Failed) => return false,
                    Some(Progress::Done) | None => return true,
                }
            }
        }
    }

    /// The places for a cluster's outputs, one for each route to it.
    fn partials(self, id: usize) -> impl Iterator<Item = RwLockWriteGuard<'a, Partial>> {
        let Scratch { needs, partials, partial_bounds, routes, .. } = self.scratch;
        let first = partial_bounds[needs.all.partition_point(|&other| other < id)];
        let routes = routes.to(self.sources.clusters.entry(id).expert);
        routes.iter().zip(&partials[first..]).map(|(&route, partial)| {
            let mut partial = partial.write().unwrap_or_else(PoisonError::into_inner);
            partial.route = route;
            partial
        })
    }

    fn dense(self, cluster: &Lease, worker: usize) {
        let _span = self.pass.span("dense cluster", worker);
        let (kernels, activation) = (self.pass.kernels, self.pass.header.architecture.activation);
        let (ClusterMatrices { gate, up, down }, entry) = (cluster.matrices(), cluster.entry());
        let (routes, neurons) = (self.scratch.routes.to(entry.expert), down.columns());
        let Worker { row, blocks } = &mut *lock(&self.scratch.workers[worker]);
        let (gates, ups) = row[..2 * routes.len() * neurons].split_at_mut(routes.len() * neurons);
        for (weights, outputs) in [(gate, &mut *gates), (up, &mut *ups)] {
            let input = |i: usize| self.scratch.input.row(routes[i].token);
            multiply(kernels, weights, routes.len(), input, |i, row, sums| {
                outputs[i * neurons + row..][..LANES].copy_from_slice(sums);
            });
        }
        gates
            .chunks_mut(neurons)
            .for_each(|own| add_weighted(own, 1.0, self.pass.biases(self.ffn, entry)));
        activation.open(kernels, gates);
        activation.combine(gates, ups);
        kernels.quantize(gates, &mut blocks[..gates.len() / BLOCK]);
        self.pass.count_firings(|| count_nonzero(gates));
        if let Predictors::Audited(audit) = self.pass.shortcuts.predictors {
            let fired = count_nonzero(gates);
            audit.count(entry, gates.len() as u32, fired, fired);
        }

        let mut partials = self.partials(cluster.id);
        let mut partials: [_; MAX_DECODE_ROWS] = from_fn(|_| partials.next());
        partials.iter_mut().flatten().for_each(|partial| partial.filled = true);
        let outputs = &mut partials.each_mut().map(|partial| match partial {
            Some(partial) => &mut partial.values[..],
            None => &mut [],
        });
        let fired = |i: usize| &blocks[i * neurons / BLOCK..][..neurons / BLOCK];
        multiply(kernels, down, routes.len(), fired, |i, row, sums| {
            outputs[i][row..][..LANES].copy_from_slice(sums);
        });
    }

    fn pick(self, entry: ClusterInfo, route: Route) -> Mask {
        let Scratch { picks, has_all_picks, middles, .. } = self.scratch;
        if *has_all_picks {
            return picks.row(route.index)[entry.index];
        }
        predictor::pick(self.pass, self.ffn, entry, middles.row(route.index))
    }

    /// A cluster of bundles that is in memory whole.
    fn bundled(self, cluster: &Lease, worker: usize) {
        let _span = self.pass.span("resident bundles", worker);
        let (entry, mut used) = (cluster.entry(), 0);
        let neurons = Neurons::new(self.pass, self.ffn, entry, cluster.bundles());
        for mut partial in self.partials(cluster.id) {
            partial.picked = all_of(entry);
            if self.pass.predicts() && entry.predicted {
                partial.picked = self.pick(entry, partial.route);
                used |= partial.picked;
            }
            self.open(&neurons, &mut partial);
            let fired = self.finish(&neurons, &mut partial);
            if let Predictors::Audited(audit) = self.pass.shortcuts.predictors {
                let picked =
                    if entry.predicted { self.pick(entry, partial.route) } else { all_of(entry) };
                let [picked, fired, caught] = [picked, fired, picked & fired].map(Mask::count_ones);
                audit.count(entry, picked, fired, caught);
            }
        }
        if used != 0 {
            self.sources.clusters.count_hits(used.count_ones());
        }
    }

    /// One stage of a cluster whose bundles come singly. It fetches those that any token needs.
    fn advance(self, singles: &BundlePipeline, job: BundleJob, worker: usize) {
        match job {
            BundleJob::Predict { fetch, id } => {
                let _span = self.pass.span("predict", worker);
                let (entry, mut wanted) = (self.sources.clusters.entry(id), 0);
                for mut partial in self.partials(id) {
                    partial.picked = self.pick(entry, partial.route);
                    wanted |= partial.picked;
                }
                singles.pick(fetch, wanted);
            }
            BundleJob::Compute(fetch) => {
                let _span = self.pass.span("fetched bundles", worker);
                let lacking = self.compute(singles, &fetch);
                singles.release(&fetch, lacking);
            }
        }
    }

    /// Goes as far as the bundles in memory allow, and returns those that are still lacking.
    fn compute(self, singles: &BundlePipeline, fetch: &BundleFetch) -> Mask {
        let (entry, slots) = (self.sources.clusters.entry(fetch.id), singles.borrow(fetch));
        let neurons =
            Neurons::new(self.pass, self.ffn, entry, |i| slots[i].as_deref().unwrap_or_default());
        let mut lacking = 0;
        for mut partial in self.partials(fetch.id).filter(|_| !fetch.has_gates) {
            self.open(&neurons, &mut partial);
            lacking |= fetch.partial & nonzero(&partial.gates);
        }
        for mut partial in self.partials(fetch.id).filter(|_| lacking == 0) {
            self.finish(&neurons, &mut partial);
        }
        lacking
    }

    fn open<'b>(self, neurons: &Neurons<'b, impl Fn(usize) -> &'b [u8]>, partial: &mut Partial) {
        let input = self.scratch.interleaved.row(partial.route.token);
        neurons.gates(partial.picked, &[input], std::slice::from_mut(&mut partial.gates));
    }

    /// Returns the neurons that fired.
    fn finish<'b>(
        self,
        neurons: &Neurons<'b, impl Fn(usize) -> &'b [u8]>,
        partial: &mut Partial,
    ) -> Mask {
        let input = self.scratch.interleaved.row(partial.route.token);
        let fired = neurons.finish(partial.gates, input, &mut partial.values);
        partial.filled = fired != 0;
        fired
    }
}

/// The clusters finished in any order. Adding them in the stored order makes that invisible.
fn add_partials(step: Step, scratch: &mut Scratch) {
    let Scratch { residual, partials, partial_bounds, needs, .. } = scratch;
    step.team.share(residual.stripes(residual.width(), 512), |mut stripe, _| {
        let start = stripe.columns().start;
        for partial in &partials[..partial_bounds[needs.all.len()]] {
            let Partial { values, route, filled, .. } =
                &*partial.read().unwrap_or_else(PoisonError::into_inner);
            if *filled {
                add_weighted(stripe.row(route.token), route.weight, &values[start..]);
            }
        }
    });
}
