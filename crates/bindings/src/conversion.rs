//! Converting a checkpoint to a `.pi2` file.

use std::path::PathBuf;

use convert::{Origin, SourceEncoding};
use pyo3::prelude::*;

use crate::boundary::{Failure, detached};
use crate::origin::PyOrigin;

/// One conversion, apart from its checkpoint. [`convert::Job`] explains the fields.
#[pyclass(frozen)]
pub struct ConversionJob {
    name: String,
    output: PathBuf,
    weights: String,
    sparsity: Option<f32>,
    skip_zeros: bool,
    calibration: Option<String>,
    reuse: bool,
    memory: Option<usize>,
}

#[pymethods]
impl ConversionJob {
    #[new]
    #[pyo3(signature = (
        *, name, output, weights, sparsity=None, skip_zeros=false, calibration=None, reuse=false,
        memory=None
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn new(
        name: String,
        output: PathBuf,
        weights: String,
        sparsity: Option<f32>,
        skip_zeros: bool,
        calibration: Option<String>,
        reuse: bool,
        memory: Option<usize>,
    ) -> Self {
        Self { name, output, weights, sparsity, skip_zeros, calibration, reuse, memory }
    }

    /// Whether the output was made in this way from `origin` as it is now.
    fn is_done(&self, origin: &Bound<PyAny>) -> PyResult<bool> {
        PyOrigin::with(origin, |origin, _| Ok(convert::is_done(&self.job(origin)?)?))
    }

    /// Converts. `progress` is told how many weights are done, and how many there are.
    fn run(&self, origin: &Bound<PyAny>, progress: Py<PyAny>) -> PyResult<()> {
        PyOrigin::with(origin, |origin, caller| {
            let mut report =
                |done, total| caller.call(|py| progress.call1(py, (done, total)).map(drop));
            Ok(convert::convert(self.job(origin)?, &mut report)?)
        })
    }
}

impl ConversionJob {
    fn job<'a>(&'a self, origin: Origin<'a>) -> engine::Result<convert::Job<'a>> {
        let Self { ref name, ref output, sparsity, skip_zeros, reuse, memory, .. } = *self;
        let (weights, calibration) = (self.weights.parse()?, self.calibration.as_deref());
        Ok(convert::Job {
            origin,
            name,
            output,
            weights,
            sparsity,
            skip_zeros,
            calibration,
            reuse,
            memory,
        })
    }
}

/// What `weights` comes to for `origin`: see [`convert::resolve_weights`].
#[pyfunction]
pub fn resolve_weights(origin: &Bound<PyAny>, weights: &str) -> PyResult<String> {
    PyOrigin::with(origin, |origin, _| {
        Ok(convert::resolve_weights(&origin, weights.parse()?)?.to_string())
    })
}

/// The float32 values of the whole blocks in `blocks`, as the converter decodes them. `None` for a
/// type that it leaves to the `gguf` package. The tests compare the two.
#[pyfunction]
#[pyo3(signature = (gguf_type, blocks, codebook=None))]
pub fn dequantize(
    py: Python,
    gguf_type: u32,
    blocks: &[u8],
    codebook: Option<Vec<i8>>,
) -> PyResult<Option<Vec<u8>>> {
    detached(py, |_| {
        let found = SourceEncoding::from_gguf(gguf_type, |_| Ok(codebook.unwrap_or_default()))?;
        let Some(encoding) = found else { return Ok(None) };
        let (block, aligned) = (encoding.block(), bytemuck::pod_collect_to_vec::<_, u32>(blocks));
        let count = blocks.len() / block.bytes;
        let (raw, mut values) = (bytemuck::cast_slice(&aligned), vec![0f32; count * block.weights]);
        encoding
            .dequantize(&raw[..count * block.bytes], &mut values, None)
            .map_err(Failure::from)?;
        Ok(Some(bytemuck::cast_slice(&values).to_vec()))
    })
}
