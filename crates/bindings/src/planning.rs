//! The planner: a model's facts, its costs within some limits, and the plans that follow.

use std::path::PathBuf;
use std::sync::Arc;

use plan::{AllowedCores, Limits, Turn};
use pyo3::prelude::*;

use crate::boundary::{Caller, Failure, detached};
use crate::device::Device;
use crate::origin::PyOrigin;
use crate::records::{extract, to_dataclass};
use crate::smt::Z3;

/// From a `powerinfer2._planning.limits.Limits`, whose values Python has checked.
fn limits_of(limits: &Bound<PyAny>) -> PyResult<Limits> {
    let (cores, gpu) = (limits.getattr("cores")?, limits.getattr("gpu")?);
    let cores = match cores.extract::<Option<usize>>() {
        Ok(count) => count.map(AllowedCores::Best),
        Err(_) => Some(AllowedCores::Ids(cores.extract()?)),
    };
    let bundle_reads: Option<String> = limits.getattr("bundle_reads")?.extract()?;
    let bundle_reads = serde_json::from_value(bundle_reads.into())
        .map_err(|error| Failure::internal(&error.to_string()).into_exception(limits.py()))?;
    let kv: Option<String> = limits.getattr("kv")?.extract()?;
    let kv = (kv.as_deref().map(plan::parse_kv).transpose())
        .map_err(|error| Failure::from(error).into_exception(limits.py()))?;
    Ok(Limits {
        memory: limits.getattr("memory")?.extract()?,
        reserve: limits.getattr("reserve")?.extract()?,
        context: limits.getattr("context")?.extract()?,
        kv: kv.unwrap_or_default(),
        cores,
        min_speed: limits.getattr("min_speed")?.extract()?,
        threads: limits.getattr("threads")?.extract()?,
        bundle_reads,
        exact: limits.getattr("mode")?.eq("exact")?,
        trace: limits.getattr("trace")?.extract()?,
        gpu: (!gpu.is_none()).then(|| extract(&gpu)).transpose()?,
    })
}

/// See [`plan::ModelFacts`].
#[pyclass(frozen, module = "powerinfer2._core")]
pub struct ModelFacts {
    pub facts: plan::ModelFacts,
    /// The size of the checkpoint's weights. `None` if the model has been converted.
    #[pyo3(get)]
    download_bytes: Option<u64>,
}

fn with_draft(
    facts: plan::ModelFacts,
    draft: Option<PathBuf>,
    caller: &mut Caller,
) -> engine::Result<plan::ModelFacts> {
    match draft {
        Some(path) => caller.with_file(&path, move |file| facts.with_draft(&file)),
        None => Ok(facts),
    }
}

#[pymethods]
impl ModelFacts {
    #[staticmethod]
    fn read(py: Python, path: PathBuf, draft: Option<PathBuf>) -> PyResult<Self> {
        detached(py, |caller| {
            let facts = caller.with_file(&path, |file| plan::ModelFacts::read(&file))?;
            Ok(Self { facts: with_draft(facts, draft, caller)?, download_bytes: None })
        })
    }

    /// From a checkpoint's config alone.
    #[staticmethod]
    fn project(
        origin: &Bound<PyAny>,
        name: &str,
        weights: &str,
        draft: Option<PathBuf>,
    ) -> PyResult<Self> {
        PyOrigin::with(origin, |origin, caller| {
            let projection = convert::project(&origin, name, weights.parse()?)?;
            let download_bytes = Some(projection.download_bytes);
            let facts = plan::ModelFacts::projected(projection.header, projection.file_bytes);
            Ok(Self { facts: with_draft(facts, draft, caller)?, download_bytes })
        })
    }

    /// The best use of `memory` bytes on the device's GPU. `exact` leaves the predictors unused.
    fn place<'py>(
        &self,
        py: Python<'py>,
        device: &Device,
        memory: usize,
        exact: bool,
        z3: Option<Py<PyAny>>,
    ) -> PyResult<Bound<'py, PyAny>> {
        let placement =
            Z3::with(py, z3, |z3| Ok(self.facts.place(&device.0, memory, exact, z3)?))?;
        to_dataclass(py, &placement)
    }

    fn has_outgrown(&self, placement: &Bound<PyAny>) -> PyResult<bool> {
        let (py, placement) = (placement.py(), extract(placement)?);
        detached(py, |_| Ok(self.facts.has_outgrown(&placement)))
    }

    fn with_learned_usage(&self, py: Python, path: PathBuf) -> PyResult<Self> {
        detached(py, |_| Ok(Self { facts: self.facts.clone().with_learned_usage(&path), ..*self }))
    }

    /// Whether a router chooses among the experts of any layer.
    #[getter]
    fn is_mixture(&self) -> bool {
        self.facts.outline.header.is_mixture()
    }

    #[getter]
    fn is_calibrated(&self) -> bool {
        self.facts.outline.header.is_calibrated()
    }

    #[getter]
    fn learned_tokens(&self) -> usize {
        self.facts.usage.learned_tokens()
    }

    #[getter]
    fn name(&self) -> &str {
        &self.facts.outline.header.source.name
    }

    #[getter]
    fn weights(&self) -> &str {
        &self.facts.outline.header.source.weights
    }

    #[getter]
    fn checksum(&self) -> Option<u32> {
        self.facts.checksum
    }

    #[getter]
    fn draft(&self) -> Option<String> {
        self.facts.draft_label()
    }

    #[getter]
    fn file_bytes(&self) -> u64 {
        self.facts.file_bytes
    }
}

/// See [`plan::ModelCosts`].
#[pyclass(frozen, module = "powerinfer2._core")]
pub struct ModelCosts(Arc<plan::ModelCosts>);

/// See [`engine::memory::MemoryLayout`].
#[pyclass(frozen, get_all, module = "powerinfer2._core")]
pub struct MemoryLayout {
    /// The tokens that `kv_cache` holds.
    positions: usize,
    fixed_weights: usize,
    trunk: usize,
    runtime: usize,
    draft: usize,
    scratch: usize,
    kv_cache: usize,
    kv_room: usize,
    staging: usize,
    cold_segment: usize,
    embeddings: usize,
    hot_segment: usize,
    unused: usize,
    full_trunk: usize,
    full_kv_cache: usize,
    full_hot_segment: usize,
}

#[pymethods]
impl ModelCosts {
    #[new]
    fn new(facts: &ModelFacts, limits: &Bound<PyAny>, usable_cores: usize) -> PyResult<Self> {
        let (py, limits) = (limits.py(), limits_of(limits)?);
        detached(py, |_| {
            Ok(Self(Arc::new(plan::ModelCosts::new(facts.facts.clone(), &limits, usable_cores)?)))
        })
    }

    /// How the engine divides a plan's memory, at the position that plans are made for.
    fn layout(&self, plan: &Bound<PyAny>) -> PyResult<MemoryLayout> {
        let (py, plan, costs) = (plan.py(), extract(plan)?, &self.0);
        let positions = Turn::TYPICAL.within(costs.context).position;
        let parts = detached(py, |_| Ok(costs.layout(&plan, positions)?))?;
        Ok(MemoryLayout {
            positions,
            fixed_weights: parts.fixed_weights,
            trunk: parts.trunk,
            runtime: parts.runtime,
            draft: parts.draft,
            scratch: parts.scratch,
            kv_cache: parts.kv_cache,
            kv_room: parts.kv_room,
            staging: parts.staging,
            cold_segment: parts.cold_segment,
            embeddings: parts.embeddings,
            hot_segment: parts.hot_segment,
            unused: parts.unused,
            full_trunk: parts.full_trunk,
            full_kv_cache: parts.full_kv_cache,
            full_hot_segment: parts.full_hot_segment,
        })
    }

    /// The bytes of weights and state that a decode step at `position` goes through.
    fn step_bytes(&self, position: usize) -> f64 {
        self.0.work.step_bytes(position)
    }

    /// The int8 multiply-adds for each token of a long prompt.
    #[getter]
    fn prefill_products(&self) -> f64 {
        self.0.work.prefill_products()
    }

    /// The memory that holds the model whole, with a prefill chunk of `chunk` tokens.
    fn whole(&self, chunk: usize) -> usize {
        self.0.needs.whole(self.0.context, chunk)
    }

    #[getter]
    fn ceiling(&self) -> usize {
        self.0.ceiling
    }

    #[getter]
    fn reserved(&self) -> usize {
        self.0.reserved
    }

    #[getter]
    fn context(&self) -> usize {
        self.0.context
    }

    #[getter]
    fn wanted_context(&self) -> usize {
        self.0.wanted_context
    }

    #[getter]
    fn minimum(&self) -> usize {
        self.0.minimum()
    }

    #[getter]
    fn ample(&self) -> usize {
        self.0.ample()
    }

    #[getter]
    fn predicts(&self) -> bool {
        self.0.needs.predicts()
    }

    #[getter]
    fn gpu_bytes(&self) -> usize {
        self.0.needs.gpu_bytes()
    }
}

/// See [`plan::Speeds`].
#[pyclass(frozen, get_all, module = "powerinfer2._core")]
pub struct Speeds {
    prefill: f64,
    decode: f64,
}

/// See [`plan::Planner`].
#[pyclass(frozen, module = "powerinfer2._core")]
pub struct Planner(plan::Planner);

#[pymethods]
impl Planner {
    #[new]
    fn new(costs: &ModelCosts, device: &Device, limits: &Bound<PyAny>) -> PyResult<Self> {
        let (py, limits) = (limits.py(), limits_of(limits)?);
        detached(py, |_| Ok(Self(plan::Planner::new(costs.0.clone(), device.0.clone(), limits)?)))
    }

    fn plan<'py>(
        &self,
        py: Python<'py>,
        z3: Option<Py<PyAny>>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let plan = Z3::with(py, z3, |z3| Ok(self.0.plan(z3)?))?;
        plan.map(|plan| to_dataclass(py, &plan)).transpose()
    }

    fn least_memory(
        &self,
        py: Python,
        speed: f64,
        z3: Option<Py<PyAny>>,
    ) -> PyResult<Option<usize>> {
        Z3::with(py, z3, |z3| Ok(self.0.least_memory(speed, z3)?))
    }

    fn speed_at(&self, py: Python, memory: usize) -> PyResult<f64> {
        detached(py, |_| Ok(self.0.speed_at(memory)))
    }

    fn top_speed(&self, py: Python, memory: usize) -> PyResult<f64> {
        detached(py, |_| Ok(self.0.top_speed(memory)))
    }

    fn has_outgrown(&self, plan: &Bound<PyAny>) -> PyResult<bool> {
        let (py, plan) = (plan.py(), extract(plan)?);
        detached(py, |_| Ok(self.0.has_outgrown(&plan)))
    }

    fn predict(&self, plan: &Bound<PyAny>, prompt: usize, position: usize) -> PyResult<Speeds> {
        let (py, plan) = (plan.py(), extract(plan)?);
        let speeds = detached(py, |_| Ok(self.0.predict(&plan, Turn { prompt, position })?))?;
        Ok(Speeds { prefill: speeds.prefill, decode: speeds.decode })
    }
}
