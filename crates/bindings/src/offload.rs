//! The facts that a placement on the GPU starts from, as JSON, and the placement that comes back.

use std::path::PathBuf;

use engine::format::Part;
use engine::planning::{Adapter, GpuProfile, Stock};
use engine::{Error, Offload};
use pyo3::prelude::*;

use crate::boundary::detached;
use crate::origin::PyOrigin;
use crate::planning::to_json;

/// A `powerinfer2.GpuPlacement`, which Python has checked.
#[derive(FromPyObject)]
pub struct GpuPlacement {
    kind: String,
    memory: usize,
    clusters: Vec<usize>,
    attention: Vec<usize>,
    predictors: Vec<usize>,
    head: bool,
}

impl From<GpuPlacement> for Offload {
    fn from(placed: GpuPlacement) -> Self {
        let GpuPlacement { kind, memory, clusters, attention, predictors, head } = placed;
        let mut parts: Vec<_> = attention.into_iter().map(Part::Attention).collect();
        parts
            .extend(predictors.into_iter().map(Part::Predictors).chain(head.then_some(Part::Head)));
        Self { memory, shares_ram: kind != "discrete", clusters, parts }
    }
}

/// The name of the adapter that would be used.
#[pyfunction]
pub fn find_gpu(py: Python) -> PyResult<String> {
    detached(py, |_| Ok(Adapter::find().map_err(Error::Gpu)?.name()))
}

/// Measures it, in about `sweep_bytes` of its memory.
#[pyfunction]
pub fn measure_gpu(py: Python, sweep_bytes: usize) -> PyResult<String> {
    let measure = || GpuProfile::measure(&Adapter::find()?, sweep_bytes);
    detached(py, |_| to_json(&measure().map_err(Error::Gpu)?))
}

/// All of a converted model that could go to a GPU.
#[pyfunction]
pub fn stock(py: Python, path: PathBuf, exact: bool) -> PyResult<String> {
    detached(py, |caller| {
        to_json(&Stock::of(&caller.with_file(&path, |file| file.header())?, exact))
    })
}

/// The same from a checkpoint's config.
#[pyfunction]
pub fn stock_config(
    origin: &Bound<PyAny>,
    name: &str,
    weights: &str,
    exact: bool,
) -> PyResult<String> {
    PyOrigin::with(origin, |origin, _| {
        to_json(&Stock::of(&convert::project(&origin, name, weights.parse()?)?.header, exact))
    })
}
