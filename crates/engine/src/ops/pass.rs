//! What every task of one forward pass may read.

use std::sync::{Mutex, MutexGuard};

use kernels::{Activation, Kernels};
use platform::lock;

use super::allocator::ScratchAllocator;
use super::observer::{Observer, Site};
use super::recall::Audit;
use crate::format::Architecture;
use crate::pipeline::ClusterPipeline;
use crate::trace::{Span, Trace};
use crate::usage::ChoiceCounts;

/// The part that predictors play in a pass.
#[derive(Clone, Copy, Default)]
pub(crate) enum Predictors<'a> {
    #[default]
    Unused,
    /// Predictors choose the cold neurons.
    Obeyed,
    /// Every gate is computed, and the predictors' choices are checked against what fired.
    Audited(&'a Audit),
}

/// What a pass may do that can change its logits. A pass of more than `MAX_DECODE_ROWS` rows, or
/// over a prompt, takes none.
#[derive(Clone, Copy, Default)]
pub(crate) struct Shortcuts<'a> {
    pub predictors: Predictors<'a>,
    /// Whether routing prefers the experts that are in memory.
    pub favours_residents: bool,
}

impl Shortcuts<'_> {
    /// Whether the pass gives the bits that a prompt of the same tokens would get.
    pub fn is_exact(self) -> bool {
        !(self.favours_residents || matches!(self.predictors, Predictors::Obeyed))
    }
}

/// The scratch of one thread. It is aligned so that no two share a cache line.
#[repr(align(128))]
pub(crate) struct Worker {
    /// Room for any one vector, for one task's queries, or for a cluster's gates and ups.
    pub floats: Vec<f32>,
    /// Room for a cluster's quantized outputs.
    pub blocks: Vec<Activation>,
}

impl Worker {
    pub fn new(floats: usize, blocks: usize, memory: &mut ScratchAllocator) -> Self {
        Self { floats: memory.vec(floats), blocks: memory.vec(blocks) }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Pass<'a> {
    pub kernels: Kernels,
    pub shape: &'a Architecture,
    /// The number of rows in the batch.
    pub rows: usize,
    pub shortcuts: Shortcuts<'a>,
    pub workers: &'a [Mutex<Worker>],
    /// Where the trunk's pieces and the clusters come from. `None` in calibration.
    pub pipeline: Option<&'a ClusterPipeline>,
    pub trace: Option<&'a Trace>,
    /// Where the routers' choices are counted, if they are to be remembered.
    pub choices: Option<&'a ChoiceCounts>,
    /// `None` except in calibration.
    pub observer: Option<&'a Observer>,
}

impl<'a> Pass<'a> {
    /// A pass that takes no shortcut and records nothing.
    pub fn exact(
        kernels: Kernels,
        shape: &'a Architecture,
        workers: &'a [Mutex<Worker>],
        rows: usize,
    ) -> Self {
        let shortcuts = Shortcuts::default();
        Self {
            kernels,
            shape,
            rows,
            shortcuts,
            workers,
            pipeline: None,
            trace: None,
            choices: None,
            observer: None,
        }
    }

    /// A copy of this pass that takes its weights from `pipeline`.
    pub fn through(self, pipeline: &'a ClusterPipeline) -> Self {
        Self { pipeline: Some(pipeline), ..self }
    }

    /// Whether predictors choose the cold neurons.
    pub fn predicts(self) -> bool {
        matches!(self.shortcuts.predictors, Predictors::Obeyed)
    }

    /// The scratch of the thread with this index. The leader's is 0.
    pub fn worker(self, index: usize) -> MutexGuard<'a, Worker> {
        lock(&self.workers[index])
    }

    /// Shows the observer, if there is one, a row's `values` from `first_column` on.
    pub fn observe(self, site: Site, row: usize, first_column: usize, values: &[f32]) {
        self.observer.inspect(|observer| observer.record(site, row, first_column, values));
    }

    /// An event in the trace, if there is one, until the result is dropped.
    pub fn span(self, name: &'static str, worker: usize) -> Option<Span<'a>> {
        self.trace.map(|trace| trace.span(name, worker))
    }
}
