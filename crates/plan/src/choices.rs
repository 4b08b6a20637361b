//! The fields of a plan that the planner chooses, and the options for each.

use std::collections::BTreeSet;

use engine::BundleReads;
use engine::memory::{BUNDLE_REQUESTS, CHUNKS, MemoryNeeds};

use crate::device::{ClassName, Device};
use crate::formula::Choice;
use crate::limits::Limits;
use crate::model_costs::ModelCosts;
use crate::plan::Plan;

const CLUSTER_REQUESTS: [usize; 3] = [512 << 10, 256 << 10, 128 << 10];
/// The shares of the FFN that the cold segment may have.
const COLD_SHARES: [f64; 3] = [1.0 / 32.0, 1.0 / 8.0, 1.0 / 3.0];

/// The fields are those of a [`Plan`]. Their indices are the order in which the search decides
/// them: the choices that matter most come first.
#[derive(Clone)]
pub(crate) struct Choices {
    pub staging_bytes: Choice<usize>,
    pub io_core: Choice<Option<usize>>,
    pub decode_threads: Choice<usize>,
    pub cold_bytes: Choice<usize>,
    pub bundle_request_bytes: Choice<usize>,
    pub bundle_reads: Choice<BundleReads>,
    pub prefill_chunk: Choice<usize>,
    pub prefill_threads: Choice<usize>,
    pub cluster_request_bytes: Choice<Option<usize>>,
}

impl Choices {
    /// Every option for a model on `cores`, which are the allowed ones with the fastest first.
    pub fn new(model: &ModelCosts, device: &Device, cores: &[usize], limits: &Limits) -> Self {
        let (needs, context, page) = (&model.needs, model.context, model.needs.page_bytes);
        let most = cores.len().min(device.most_threads());
        let fewer = device.sets.iter().map(|set| set.threads).filter(|&threads| threads < most);
        let threads = limits.threads.map_or_else(|| fewer.chain([most]).collect(), |own| vec![own]);
        let io_cores = if threads[0] < most { last_of_each_class(device, cores) } else { vec![] };

        let doublings = (0..).map(|doubling| MemoryNeeds::STAGING_PAGES.start() << doubling);
        let staging = doublings.take_while(|pages| MemoryNeeds::STAGING_PAGES.contains(pages));
        let (least_cold, most_cold) = needs.cold_pages().into_inner();
        let cold = COLD_SHARES.map(|share| (share * needs.cluster_bytes as f64) as usize / page);
        let cold = cold.map(|pages| pages.clamp(least_cold, most_cold));
        let cold = BTreeSet::from_iter(cold.into_iter().chain([least_cold]));

        let bundle_requests = if needs.predicts() { BUNDLE_REQUESTS.len() } else { 1 };
        let bundle_reads = match limits.bundle_reads {
            Some(own) => vec![own],
            None if needs.predicts() => vec![BundleReads::Whole, BundleReads::TwoPhase],
            None => vec![BundleReads::Whole],
        };
        let chunks = CHUNKS.into_iter().filter(|&chunk| chunk == CHUNKS[0] || chunk / 2 < context);
        let cluster_requests = CLUSTER_REQUESTS.into_iter().filter(|&bytes| bytes < page);
        Self {
            staging_bytes: choice(0, [0].into_iter().chain(staging.map(|pages| pages * page))),
            io_core: choice(1, none_or(io_cores)),
            decode_threads: choice(2, threads.clone()),
            cold_bytes: choice(3, cold.into_iter().map(|pages| pages * page)),
            bundle_request_bytes: choice(4, BUNDLE_REQUESTS.into_iter().take(bundle_requests)),
            bundle_reads: choice(5, bundle_reads),
            prefill_chunk: choice(6, chunks.map(|chunk| chunk.min(context))),
            prefill_threads: choice(7, threads),
            cluster_request_bytes: choice(8, none_or(cluster_requests)),
        }
    }

    /// Settles every choice as the engine does for `plan`, which may have been edited. The engine
    /// keeps each segment within what it can use, and what it cannot do without.
    pub fn settle_as(&mut self, plan: &Plan, model: &ModelCosts) {
        let (needs, schedule) = (&model.needs, plan.schedule());
        let within = |bytes: usize, (least, most): (usize, usize)| {
            bytes.clamp(least * needs.page_bytes, most * needs.page_bytes)
        };
        let streams = plan.memory < needs.whole(model.context, plan.prefill_chunk);
        let staging = within(plan.staging_bytes, MemoryNeeds::STAGING_PAGES.into_inner());
        self.staging_bytes.options = vec![if streams { staging } else { 0 }];
        self.io_core.options = vec![plan.io_core];
        self.decode_threads.options = vec![plan.decode_threads];
        self.cold_bytes.options = vec![within(plan.cold_bytes, needs.cold_pages().into_inner())];
        self.bundle_request_bytes.options = vec![schedule.bundle_request];
        self.bundle_reads.options = vec![plan.bundle_reads];
        self.prefill_chunk.options = vec![plan.prefill_chunk];
        self.prefill_threads.options = vec![plan.prefill_threads];
        self.cluster_request_bytes.options = vec![plan.cluster_request_bytes];
    }

    /// Only the options in `picks`.
    pub fn only(&self, picks: &[usize]) -> Self {
        fn only<T: Copy>(all: &Choice<T>, picks: &[usize]) -> Choice<T> {
            choice(all.index, [all.options[picks[all.index]]])
        }
        Self {
            staging_bytes: only(&self.staging_bytes, picks),
            io_core: only(&self.io_core, picks),
            decode_threads: only(&self.decode_threads, picks),
            cold_bytes: only(&self.cold_bytes, picks),
            bundle_request_bytes: only(&self.bundle_request_bytes, picks),
            bundle_reads: only(&self.bundle_reads, picks),
            prefill_chunk: only(&self.prefill_chunk, picks),
            prefill_threads: only(&self.prefill_threads, picks),
            cluster_request_bytes: only(&self.cluster_request_bytes, picks),
        }
    }

    /// The number of options of each choice, by its index.
    pub fn option_counts(&self) -> Vec<usize> {
        vec![
            self.staging_bytes.options.len(),
            self.io_core.options.len(),
            self.decode_threads.options.len(),
            self.cold_bytes.options.len(),
            self.bundle_request_bytes.options.len(),
            self.bundle_reads.options.len(),
            self.prefill_chunk.options.len(),
            self.prefill_threads.options.len(),
            self.cluster_request_bytes.options.len(),
        ]
    }

    /// The choices that leave bounds loose while they are open, because each appears in terms that
    /// pull in opposite ways.
    pub fn entangled(&self) -> [usize; 3] {
        [self.cold_bytes.index, self.staging_bytes.index, self.io_core.index]
    }
}

fn choice<T>(index: usize, options: impl IntoIterator<Item = T>) -> Choice<T> {
    Choice { index, options: options.into_iter().collect() }
}

fn none_or(values: impl IntoIterator<Item = usize>) -> impl Iterator<Item = Option<usize>> {
    [None].into_iter().chain(values.into_iter().map(Some))
}

/// The candidates for an I/O core, the slowest class first.
fn last_of_each_class(device: &Device, cores: &[usize]) -> Vec<usize> {
    let mut seen = Vec::<ClassName>::new();
    let is_last = |&core: &usize| {
        let name = device.class_of(core).name;
        let is_new = !seen.contains(&name);
        seen.push(name);
        is_new
    };
    cores.iter().rev().copied().filter(is_last).collect()
}
