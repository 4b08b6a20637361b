//! The FFN for one token. A cluster is one task, with no barrier between gate, up and down, and
//! resident clusters compute while the missing ones load.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{PoisonError, RwLockWriteGuard};

use kernels::{BLOCK, MAX_ROWS};
use platform::lock;

use super::neurons::{Neurons, Values, all_of, nonzero};
use super::projection::gemv;
use super::scratch::{Partial, Worker};
use super::{Pass, Predictors, Scratch, Step, add_weighted, predictor};
use crate::Result;
use crate::format::Ffn;
use crate::pipeline::{BundlePipeline, Entry, Flight, Job, Lease, Mask, Progress, Sources};

#[derive(Clone, Copy)]
struct Layer<'a> {
    pass: Pass<'a>,
    ffn: &'a Ffn,
    sources: &'a Sources,
    scratch: &'a Scratch,
}

pub(super) fn feed_forward(
    step: Step,
    ffn: &Ffn,
    sources: &Sources,
    scratch: &mut Scratch,
) -> Result<()> {
    let singles = sources.bundles.as_ref().filter(|_| !scratch.needs.scattered.is_empty());
    if !matches!(step.predictors, Predictors::Unused) {
        predictor::narrow(step, ffn, scratch);
    }
    singles.inspect(|singles| singles.begin(&scratch.needs.scattered, &sources.clusters));
    let unclaimed = AtomicUsize::new(scratch.needs.whole.len());
    let layer = Layer { pass: step.pass, ffn, sources, scratch };
    step.team.share(0..step.threads, |_, worker| layer.work(worker, singles, &unclaimed));
    if let Some(error) = sources.clusters.take_failure().or_else(|| singles?.take_failure()) {
        return Err(error);
    }
    add_partials(step, scratch);
    Ok(())
}

impl<'a> Layer<'a> {
    /// Does jobs until none are left. Those that start reads, or free slots for more, go first.
    fn work(self, worker: usize, singles: Option<&BundlePipeline>, unclaimed: &AtomicUsize) {
        let take_turn =
            || unclaimed.fetch_update(Relaxed, Relaxed, |left| left.checked_sub(1)).is_ok();
        loop {
            if let Some(singles) = singles
                && let Some(job) = singles.next_job()
            {
                self.advance(singles, job, worker);
            } else if !singles.is_some_and(BundlePipeline::is_blocking) && take_turn() {
                let Some(cluster) = self.sources.clusters.claim(None, self.pass.threads) else {
                    return;
                };
                match cluster.entry().first_bundle {
                    None => self.dense(&cluster, worker),
                    Some(_) => self.bundled(&cluster, worker),
                }
            } else {
                match singles.map(|singles| singles.wait(self.pass.threads)) {
                    Some(Progress::Pending) => {}
                    Some(Progress::Done) if unclaimed.load(Relaxed) > 0 => {}
                    Some(Progress::Done | Progress::Failed) | None => return,
                }
            }
        }
    }

    /// The place for a cluster's output.
    fn partial(self, id: usize, entry: Entry) -> RwLockWriteGuard<'a, Partial> {
        let index = self.scratch.needs.all.partition_point(|&other| other < id);
        let mut partial =
            self.scratch.partials[index].write().unwrap_or_else(PoisonError::into_inner);
        partial.weight = self.scratch.routes.to(entry.expert)[0].weight;
        partial
    }

    fn dense(self, cluster: &Lease, worker: usize) {
        let _span = self.pass.span("dense cluster", worker);
        let (kernels, activation) = (self.pass.kernels, self.pass.header.architecture.activation);
        let ([gate, up, down], input) = (cluster.matrices(), self.scratch.input.row(0));
        let Worker { row, blocks } = &mut *lock(&self.scratch.workers[worker]);
        let (gates, ups) = row[..2 * down.columns()].split_at_mut(down.columns());
        let fired = &mut blocks[..down.columns() / BLOCK];
        gemv(kernels, gate, input, gates);
        gemv(kernels, up, input, ups);
        activation.open(kernels, gates);
        activation.combine(gates, ups);
        kernels.quantize(gates, fired);
        if let Predictors::Audited(audit) = self.pass.predictors {
            let fired = gates.iter().filter(|&&output| output != 0.0).count() as u32;
            audit.count(cluster.entry(), gates.len() as u32, fired, fired);
        }
        let mut partial = self.partial(cluster.id, cluster.entry());
        gemv(kernels, down, fired, &mut partial.values);
        partial.filled = true;
    }

    /// A cluster of bundles that is in memory whole.
    fn bundled(self, cluster: &Lease, worker: usize) {
        let _span = self.pass.span("resident bundles", worker);
        let (entry, mut mask) = (cluster.entry(), all_of(cluster.entry()));
        let pick =
            || predictor::pick(self.pass, self.ffn, entry, self.scratch.middles.row(entry.expert));
        if self.pass.predicts() && entry.predicted {
            mask = pick();
            self.sources.clusters.count_hits(mask.count_ones());
        }
        let neurons = Neurons::new(self.pass, self.ffn, entry, cluster.bundles());
        let mut gates = [[0.0; MAX_ROWS]];
        neurons.gates(mask, &[self.scratch.interleaved.row(0)], &mut gates);
        let fired = self.finish(cluster.id, entry, &neurons, gates[0]);
        if let Predictors::Audited(audit) = self.pass.predictors {
            let picked = if entry.predicted { pick() } else { all_of(entry) };
            audit.count(
                entry,
                picked.count_ones(),
                fired.count_ones(),
                (picked & fired).count_ones(),
            );
        }
    }

    /// One stage of a cluster whose bundles come singly.
    fn advance(self, singles: &BundlePipeline, job: Job, worker: usize) {
        match job {
            Job::Predict { flight, id } => {
                let (_span, entry) =
                    (self.pass.span("predict", worker), self.sources.clusters.entry(id));
                let middle = self.scratch.middles.row(entry.expert);
                singles.pick(flight, predictor::pick(self.pass, self.ffn, entry, middle));
            }
            Job::Compute(mut flight) => {
                let _span = self.pass.span("fetched bundles", worker);
                let lacking = self.compute(singles, &mut flight);
                singles.release(&flight, lacking);
            }
        }
    }

    /// Goes as far as the bundles in memory allow, and returns those that are still lacking.
    fn compute(self, singles: &BundlePipeline, flight: &mut Flight) -> Mask {
        let (entry, slots) = (self.sources.clusters.entry(flight.id), singles.borrow(flight));
        let neurons =
            Neurons::new(self.pass, self.ffn, entry, |i| slots[i].as_deref().unwrap_or_default());
        let gates = *flight.gates.get_or_insert_with(|| {
            let mut gates = [[0.0; MAX_ROWS]];
            neurons.gates(flight.picked, &[self.scratch.interleaved.row(0)], &mut gates);
            gates[0]
        });
        let lacking = flight.partial & nonzero(&gates);
        if lacking == 0 {
            self.finish(flight.id, entry, &neurons, gates);
        }
        lacking
    }

    fn finish<'b>(
        self,
        id: usize,
        entry: Entry,
        neurons: &Neurons<'b, impl Fn(usize) -> &'b [u8]>,
        gates: Values,
    ) -> Mask {
        let partial = &mut *self.partial(id, entry);
        let fired = neurons.finish(gates, self.scratch.interleaved.row(0), &mut partial.values);
        partial.filled = fired != 0;
        fired
    }
}

/// The clusters finished in any order. Adding them in the stored order makes that invisible.
fn add_partials(step: Step, scratch: &mut Scratch) {
    let Scratch { residual, partials, needs, .. } = scratch;
    step.team.share(residual.stripes(residual.width(), 512), |mut stripe, _| {
        let start = stripe.columns().start;
        for partial in &partials[..needs.all.len()] {
            let partial = partial.read().unwrap_or_else(PoisonError::into_inner);
            if partial.filled {
                add_weighted(stripe.row(0), partial.weight, &partial.values[start..]);
            }
        }
    });
}
