//! The readers that a model's weights come through.

use std::time::Duration;

use platform::flash::{Device, Reader, ReaderKind, ReaderOptions};

use crate::error::{Interrupt, Result};
use crate::format::{Header, ModelFile};
use crate::memory::Schedule;
use crate::pipeline::{BundleOptions, BundlePipeline, ColdShape, PageShares};
use crate::trace::Trace;

/// The groups of tracks in a trace that the two pipelines' reads go on.
const CLUSTER_TRACK: usize = 0;
const BUNDLE_TRACK: usize = 1;

/// Puts a device before the real one, as a test that injects faults does.
pub(crate) type WrapDevice<'a> = dyn Fn(Box<dyn Device>) -> Box<dyn Device> + 'a;

/// How one model's readers are made.
pub(crate) struct Readers {
    pub kind: ReaderKind,
    pub stall_limit: Option<Duration>,
    pub schedule: Schedule,
    pub trace: Option<Trace>,
}

impl Readers {
    /// The cluster pipeline's reader.
    pub fn for_clusters(&self, file: &ModelFile, wrap: &WrapDevice) -> Result<Reader> {
        self.streaming(file, CLUSTER_TRACK, self.schedule.cluster_request, wrap)
    }

    /// A bundle pipeline, with a reader of its own.
    pub fn bundle_pipeline(
        &self,
        file: &ModelFile,
        header: &Header,
        shape: ColdShape,
        shares: PageShares,
        wrap: &WrapDevice,
        interrupt: &mut Interrupt,
    ) -> Result<BundlePipeline> {
        let Schedule { bundle_reads: reads, bundle_request: request_bytes, .. } = self.schedule;
        let reader = self.streaming(file, BUNDLE_TRACK, None, wrap)?;
        let options = BundleOptions { reads, request_bytes };
        BundlePipeline::new(file, header, shape, reader, options, shares, interrupt)
    }

    /// A reader that has one read in flight at a time.
    pub fn single(&self, file: &ModelFile, wrap: &WrapDevice) -> Result<Reader> {
        self.open(file, ReaderOptions { one_at_a_time: true, ..Default::default() }, wrap)
    }

    /// A reader that has many reads in flight.
    fn streaming(
        &self,
        file: &ModelFile,
        track: usize,
        request_bytes: Option<usize>,
        wrap: &WrapDevice,
    ) -> Result<Reader> {
        let core = self.schedule.io_core;
        let options = ReaderOptions { core, request_bytes, ..Default::default() };
        let reader = self.open(file, options, wrap)?;
        Ok(match &self.trace {
            Some(trace) => reader.through(|device| trace.watch(device, track)),
            None => reader,
        })
    }

    fn open(&self, file: &ModelFile, options: ReaderOptions, wrap: &WrapDevice) -> Result<Reader> {
        let Self { kind, stall_limit, ref schedule, .. } = *self;
        let shared_cores = &[&schedule.prefill.cores[..], &schedule.decode.cores].concat();
        Ok(file.reader(ReaderOptions { kind, shared_cores, stall_limit, ..options })?.through(wrap))
    }
}
