//! The facts that the planner starts from, as JSON, and the schedule that it comes back with.

use std::path::PathBuf;

use engine::memory::{Placement, Schedule};
use engine::planning::{Hardware, Survey, SurveyOptions};
use engine::{BundleReads, Error};
use kernels::Kernels;
use platform::Cores;
use platform::flash::ReaderKind;
use pyo3::prelude::*;

use crate::boundary::{Failure, detached};
use crate::offload::GpuPlacement;
use crate::origin::PyOrigin;

pub fn reader_named(name: &str) -> engine::Result<ReaderKind> {
    match name {
        "auto" => Ok(ReaderKind::Auto),
        "io_uring" => Ok(ReaderKind::IoUring),
        "pread" => Ok(ReaderKind::Pread),
        _ => Err(Error::Argument(format!("`reader` is {name:?}; choose auto, io_uring or pread"))),
    }
}

pub fn kernels_named(name: &str) -> engine::Result<Kernels> {
    Kernels::available().find(|kernels| name == "auto" || name == kernels.name()).ok_or_else(|| {
        let names = Kernels::available().map(Kernels::name).collect::<Vec<_>>().join(", ");
        Error::Argument(format!("`kernels` is {name:?}; on this CPU choose auto, {names}"))
    })
}

/// A `powerinfer2.Plan`, which Python has checked.
#[derive(FromPyObject)]
pub struct Plan {
    pub memory: usize,
    pub context: usize,
    prefill_threads: usize,
    prefill_cores: Vec<usize>,
    decode_threads: usize,
    decode_cores: Vec<usize>,
    io_core: Option<usize>,
    prefill_chunk: usize,
    staging_bytes: usize,
    cold_bytes: usize,
    cluster_request_bytes: Option<usize>,
    bundle_request_bytes: Option<usize>,
    bundle_reads: String,
    pub gpu: Option<GpuPlacement>,
}

impl From<Plan> for Schedule {
    fn from(plan: Plan) -> Self {
        Self {
            prefill: Placement { threads: plan.prefill_threads, cores: plan.prefill_cores },
            decode: Placement { threads: plan.decode_threads, cores: plan.decode_cores },
            io_core: plan.io_core,
            chunk: plan.prefill_chunk,
            staging_bytes: plan.staging_bytes,
            cold_bytes: plan.cold_bytes,
            cluster_request: plan.cluster_request_bytes,
            bundle_request: plan.bundle_request_bytes.unwrap_or(Self::default().bundle_request),
            bundle_reads: match plan.bundle_reads.as_str() {
                "two-phase" => BundleReads::TwoPhase,
                "blocking" => BundleReads::Blocking,
                _ => BundleReads::Whole,
            },
        }
    }
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Surveying {
    memory: Option<usize>,
    reserve: usize,
    context: Option<usize>,
    threads: usize,
    exact: bool,
    trace: bool,
    draft: Option<PathBuf>,
    gpu: Option<GpuPlacement>,
}

impl From<Surveying> for SurveyOptions {
    fn from(options: Surveying) -> Self {
        let Surveying { memory, reserve, context, threads, exact, trace, draft, gpu } = options;
        let offload = gpu.map(Into::into).unwrap_or_default();
        Self { memory, reserve, context, threads, exact, trace, draft, offload }
    }
}

/// See [`platform::MemoryLimit`].
#[pyclass(frozen, get_all, module = "powerinfer2._core")]
pub struct MemoryLimit {
    total: u64,
    left: u64,
    is_cgroup: bool,
}

#[pyfunction]
pub fn memory_limit() -> Option<MemoryLimit> {
    let platform::MemoryLimit { total, left, is_cgroup } = platform::memory_limit()?;
    Some(MemoryLimit { total, left, is_cgroup })
}

pub fn to_json(value: &impl serde::Serialize) -> Result<String, Failure> {
    serde_json::to_string(value).map_err(|error| Failure::internal(&error.to_string()))
}

/// What a converted model needs and does.
#[pyfunction]
pub fn survey(py: Python, path: PathBuf, options: Surveying) -> PyResult<String> {
    detached(py, |caller| {
        to_json(&caller.with_file(&path, |file| Survey::of(&file, options.into()))?)
    })
}

/// The same from a checkpoint's config, and the size of its download.
#[pyfunction]
pub fn survey_config(
    origin: &Bound<PyAny>,
    name: &str,
    weights: &str,
    options: Surveying,
) -> PyResult<(String, u64)> {
    PyOrigin::with(origin, |origin, _| {
        let projection = convert::project(&origin, name, weights.parse()?)?;
        let survey = Survey::projected(&projection.header, projection.file_bytes, options.into())?;
        Ok((to_json(&survey)?, projection.download_bytes))
    })
}

type Classes = Vec<(&'static str, Vec<usize>)>;

/// The allowed cores by class, how many can run at once, and the name of the instruction set.
#[pyfunction]
pub fn topology(py: Python, kernels: &str) -> PyResult<(Classes, usize, &'static str)> {
    detached(py, |_| {
        let cores = Cores::detect();
        let classes = cores.classes().map(|(class, ids)| (class.name(), ids)).collect();
        Ok((classes, cores.usable(), kernels_named(kernels)?.name()))
    })
}

/// Whether other programs are using the cores now.
#[pyfunction]
pub fn is_busy(py: Python) -> PyResult<bool> {
    detached(py, |_| Ok(Hardware::is_busy()?))
}

/// Measures the cores, the memory, and the disk that `path` is on.
#[pyfunction]
pub fn measure_hardware(
    py: Python,
    path: PathBuf,
    kernels: &str,
    reader: &str,
    sweep_bytes: usize,
) -> PyResult<String> {
    detached(py, |caller| {
        let (kernels, reader) = (kernels_named(kernels)?, reader_named(reader)?);
        to_json(&Hardware::measure(&path, kernels, reader, sweep_bytes, &mut || caller.poll())?)
    })
}
