//! Converting, with downloads and GGUF's block formats left to Python.

use std::path::PathBuf;
use std::sync::Mutex;

use convert::{Host, Job, Listing, Origin};
use platform::lock;
use pyo3::prelude::*;

use crate::boundary::{Failure, detached};

/// A `powerinfer2._origins.Origin`.
pub struct PyOrigin {
    path: PathBuf,
    listing: Option<Listing>,
    version: Option<String>,
    streamed: bool,
    object: Py<PyAny>,
    /// What one of its methods raised, on whichever thread.
    raised: Mutex<Option<PyErr>>,
}

impl PyOrigin {
    /// Runs `work` as [`detached`] does. Without `listed`, a GGUF file is not parsed.
    pub fn with<T: Send>(
        object: &Bound<PyAny>,
        listed: bool,
        work: impl FnOnce(Origin, &mut crate::boundary::Caller) -> Result<T, Failure> + Send,
    ) -> PyResult<T> {
        let json: Option<String> =
            if listed { object.call_method0("listing")?.extract()? } else { None };
        let mut this = Self {
            path: object.getattr("path")?.extract()?,
            listing: None,
            version: object.getattr("version")?.extract()?,
            streamed: object.getattr("streamed")?.extract()?,
            object: object.clone().unbind(),
            raised: Mutex::default(),
        };
        let outcome = detached(object.py(), |caller| {
            let listing = json.map(|json| serde_json::from_str(&json)).transpose();
            this.listing = listing.map_err(|error| Failure::internal(&error.to_string()))?;
            let Self { path, listing, version, streamed, .. } = &this;
            let (listing, version) = (listing.as_ref(), version.as_deref());
            work(Origin { path, listing, version, streamed: *streamed, host: Some(&this) }, caller)
        });
        outcome.map_err(|error| lock(&this.raised).take().unwrap_or(error))
    }

    fn call<T>(&self, code: impl FnOnce(&Bound<PyAny>) -> PyResult<T>) -> engine::Result<T> {
        let outcome = Python::try_attach(|py| code(self.object.bind(py)));
        outcome.ok_or(engine::Error::Interrupted)?.map_err(|raised| {
            *lock(&self.raised) = Some(raised);
            engine::Error::Interrupted
        })
    }
}

impl Host for PyOrigin {
    fn reserve(&self, file_bytes: u64, source_bytes: u64) -> engine::Result<()> {
        self.call(|origin| origin.call_method1("reserve", (file_bytes, source_bytes)).map(drop))
    }

    fn fetch(&self, shard: &str) -> engine::Result<PathBuf> {
        self.call(|origin| origin.call_method1("fetch", (shard,))?.extract())
    }

    fn release(&self, shard: &str) -> engine::Result<()> {
        self.call(|origin| origin.call_method1("release", (shard,)).map(drop))
    }

    fn dequantize(&self, kind: &str, blocks: &[u8], values: &mut [f32]) -> engine::Result<()> {
        self.call(|origin| {
            let floats = origin.call_method1("dequantize", (kind, blocks))?;
            bytemuck::cast_slice_mut(values).copy_from_slice(floats.extract::<&[u8]>()?);
            Ok(())
        })
    }
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Recipe {
    name: String,
    output: PathBuf,
    weights: String,
    sparsity: Option<f32>,
    calibration: Option<String>,
    reuse: bool,
    memory: Option<usize>,
}

impl Recipe {
    fn job<'a>(&'a self, origin: Origin<'a>) -> engine::Result<Job<'a>> {
        let Self { ref name, ref output, sparsity, reuse, memory, .. } = *self;
        let (weights, calibration) = (self.weights.parse()?, self.calibration.as_deref());
        Ok(Job { origin, name, output, weights, sparsity, calibration, reuse, memory })
    }
}

#[pyfunction]
pub fn is_converted(origin: &Bound<PyAny>, recipe: Recipe) -> PyResult<bool> {
    PyOrigin::with(origin, false, |origin, _| Ok(convert::is_done(&recipe.job(origin)?)?))
}

#[pyfunction]
pub fn run_conversion(origin: &Bound<PyAny>, recipe: Recipe, progress: Py<PyAny>) -> PyResult<()> {
    PyOrigin::with(origin, true, |origin, caller| {
        let mut report =
            |done, total| caller.call(|py| progress.call1(py, (done, total)).map(drop));
        Ok(convert::convert(recipe.job(origin)?, &mut report)?)
    })
}
