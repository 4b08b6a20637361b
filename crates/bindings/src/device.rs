//! This device: its cores and memory, and the profiles that measuring gives.

use std::path::PathBuf;

use plan::{ProbeOptions, Record};
use platform::Cores;
use pyo3::prelude::*;

use crate::boundary::detached;
use crate::load_options::{kernels_named, reader_named};

/// See [`plan::Device`].
#[pyclass(frozen, module = "powerinfer2._core")]
#[derive(Clone)]
pub struct Device(pub plan::Device);

#[pymethods]
impl Device {
    #[staticmethod]
    fn from_json(py: Python, text: &str) -> PyResult<Self> {
        detached(py, |_| Ok(Self(plan::Device::from_json(text)?)))
    }

    fn to_json(&self) -> String {
        self.0.to_json()
    }

    fn with_gpu(&self, gpu: &Gpu) -> Self {
        Self(plan::Device { gpu: Some(gpu.0.clone()), ..self.0.clone() })
    }

    fn class_of(&self, core: usize) -> &'static str {
        self.0.class_of(core).name.as_str()
    }

    #[getter]
    fn name(&self) -> &str {
        &self.0.name
    }

    #[getter]
    fn origin(&self) -> &str {
        &self.0.origin
    }

    #[getter]
    fn memory(&self) -> usize {
        self.0.memory
    }

    #[getter]
    fn cores(&self) -> Vec<usize> {
        self.0.cores()
    }

    #[getter]
    fn most_threads(&self) -> usize {
        self.0.most_threads()
    }
}

/// See [`plan::Gpu`].
#[pyclass(frozen, module = "powerinfer2._core")]
pub struct Gpu(plan::Gpu);

#[pymethods]
impl Gpu {
    #[staticmethod]
    fn from_json(py: Python, text: &str) -> PyResult<Self> {
        detached(py, |_| Ok(Self(plan::Gpu::from_json(text)?)))
    }

    fn to_json(&self) -> String {
        self.0.to_json()
    }
}

/// See [`plan::Measurement`].
#[pyclass(frozen, get_all, module = "powerinfer2._core")]
pub struct Measurement {
    device: Device,
    was_busy: bool,
}

/// The cores that this process may use.
#[pyclass(frozen, get_all, module = "powerinfer2._core")]
pub struct Topology {
    /// The name and the core ids of each class, the fastest first.
    classes: Vec<(&'static str, Vec<usize>)>,
    /// How many cores can run at once, within any quota.
    usable_cores: usize,
    /// The name of the instruction set.
    kernels: &'static str,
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

#[pyfunction]
pub fn topology(py: Python, kernels: &str) -> PyResult<Topology> {
    detached(py, |_| {
        let (cores, kernels) = (Cores::detect(), kernels_named(kernels)?.name());
        let classes = cores.classes().map(|(class, ids)| (class.name(), ids)).collect();
        Ok(Topology { classes, usable_cores: cores.usable(), kernels })
    })
}

/// Whether other programs are using the cores now.
#[pyfunction]
pub fn is_busy(py: Python) -> PyResult<bool> {
    detached(py, |_| Ok(plan::is_busy()?))
}

/// Measures the cores, the memory, and the disk that `file` is on. See [`ProbeOptions`].
#[pyfunction]
pub fn measure_device(
    py: Python,
    name: &str,
    file: PathBuf,
    kernels: &str,
    reader: &str,
    memory: usize,
    sweep_bytes: usize,
) -> PyResult<Measurement> {
    detached(py, |caller| {
        let (kernels, reader) = (kernels_named(kernels)?, reader_named(reader)?);
        let options = ProbeOptions { name, memory, file: &file, kernels, reader, sweep_bytes };
        let measured = plan::measure(&options, &mut || caller.poll())?;
        Ok(Measurement { device: Device(measured.device), was_busy: measured.was_busy })
    })
}

/// The name of the adapter that would be used.
#[pyfunction]
pub fn find_gpu(py: Python) -> PyResult<String> {
    detached(py, |_| Ok(plan::find_gpu()?))
}

/// Measures that adapter, in about `sweep_bytes` of its memory.
#[pyfunction]
pub fn measure_gpu(py: Python, sweep_bytes: usize) -> PyResult<Gpu> {
    detached(py, |_| Ok(Gpu(plan::measure_gpu(sweep_bytes)?)))
}
