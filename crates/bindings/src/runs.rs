//! The speeds that a model has reached, by which later plans are corrected.

use plan::Record;
use pyo3::prelude::*;

use crate::boundary::detached;
use crate::device::Device;
use crate::planning::ModelFacts;
use crate::records::extract;

/// See [`engine::PaceMeter`]. It does not keep its model in memory.
#[pyclass(frozen, module = "powerinfer2._core")]
pub struct PaceMeter(pub engine::PaceMeter);

/// See [`plan::RunHistory`].
#[pyclass(frozen, module = "powerinfer2._core")]
pub struct RunHistory(plan::RunHistory);

#[pymethods]
impl RunHistory {
    /// Text that is not a history gives an empty one.
    #[new]
    fn new(text: &str) -> Self {
        Self(plan::RunHistory::from_json(text).unwrap_or_default())
    }

    /// The history's text with one more run. `None` if that run was too short to count.
    fn with_run(&self, plan: &Bound<PyAny>, meter: &PaceMeter) -> PyResult<Option<String>> {
        let mut history = self.0.clone();
        Ok(history.add(extract(plan)?, meter.0.read()).then(|| history.to_json()))
    }

    fn correct(&self, py: Python, model: &ModelFacts, device: &Device) -> PyResult<Device> {
        detached(py, |_| Ok(Device(self.0.correct(&model.facts, &device.0))))
    }

    #[getter]
    fn count(&self) -> usize {
        self.0.count()
    }
}
