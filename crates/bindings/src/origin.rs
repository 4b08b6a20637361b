//! Lets the converter call a `powerinfer2._origins.Origin`, which downloads, checks for room, and
//! has the `gguf` package supply codebooks and dequantize the rarest types.

use std::path::PathBuf;
use std::sync::Mutex;

use convert::{Host, HostEncoding, Origin, RangedFile, ShardRange, StageRequest};
use platform::lock;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

use crate::boundary::{Caller, Failure, detached};

pub struct PyOrigin {
    object: Py<PyAny>,
    /// What one of the object's methods raised, on whichever thread.
    raised: Mutex<Option<PyErr>>,
}

/// The object's attributes. [`Origin`] explains them.
#[derive(FromPyObject)]
struct Attributes {
    path: PathBuf,
    gguf_parts: Vec<String>,
    version: Option<String>,
    drops_shards: bool,
}

impl PyOrigin {
    /// Runs `work` on the checkpoint that `object` stands for, as [`detached`] does.
    pub fn with<T: Send>(
        object: &Bound<PyAny>,
        work: impl FnOnce(Origin, &mut Caller) -> Result<T, Failure> + Send,
    ) -> PyResult<T> {
        let Attributes { path, gguf_parts, version, drops_shards } = &object.extract()?;
        let this = Self { object: object.clone().unbind(), raised: Mutex::default() };
        let (version, drops_shards) = (version.as_deref(), *drops_shards);
        let origin = Origin { path, gguf_parts, version, drops_shards, host: Some(&this) };
        let outcome = detached(object.py(), |caller| work(origin, caller));
        outcome.map_err(|error| lock(&this.raised).take().unwrap_or(error))
    }

    /// An exception interrupts the converter, and is what [`Self::with`] then raises.
    fn call<T>(&self, code: impl FnOnce(&Bound<PyAny>) -> PyResult<T>) -> engine::Result<T> {
        let outcome = Python::try_attach(|py| code(self.object.bind(py)));
        outcome.ok_or(engine::Error::Interrupted)?.map_err(|raised| {
            *lock(&self.raised) = Some(raised);
            engine::Error::Interrupted
        })
    }
}

impl Host for PyOrigin {
    fn reserve(&self, file_bytes: u64) -> engine::Result<()> {
        self.call(|origin| origin.call_method1("reserve", (file_bytes,)).map(drop))
    }

    fn reserve_memory(&self, bytes: u64) -> engine::Result<()> {
        self.call(|origin| origin.call_method1("reserve_memory", (bytes,)).map(drop))
    }

    fn notify(&self, notice: &str) -> engine::Result<()> {
        self.call(|origin| origin.call_method1("notify", (notice,)).map(drop))
    }

    fn fetch(&self, shard: &str) -> engine::Result<PathBuf> {
        self.call(|origin| origin.call_method1("fetch", (shard,))?.extract())
    }

    fn stream(&self, shard: &str) -> engine::Result<Option<Box<dyn RangedFile + '_>>> {
        self.call(|origin| {
            let file = origin.call_method1("stream", (shard,))?;
            if file.is_none() {
                return Ok(None);
            }
            let size = file.getattr("size")?.extract()?;
            Ok(Some(Box::new(PyRangedFile { origin: self, object: file.unbind(), size }) as _))
        })
    }

    fn staged_size(&self, shard: &str) -> engine::Result<Option<u64>> {
        self.call(|origin| origin.call_method1("staged_size", (shard,))?.extract())
    }

    fn stage(&self, request: StageRequest) -> engine::Result<Vec<PathBuf>> {
        self.call(|origin| {
            let class = origin.py().import("powerinfer2._origins")?.getattr("ShardRange")?;
            let listed = |ranges: &[ShardRange]| -> PyResult<Vec<_>> {
                ranges.iter().map(|own| class.call1((&own.shard, own.start, own.end))).collect()
            };
            let arguments = (listed(request.now)?, listed(request.next)?, request.later_bytes);
            origin.call_method1("stage", arguments)?.extract()
        })
    }

    fn finish_staging(&self) -> engine::Result<bool> {
        self.call(|origin| origin.call_method0("finish_staging")?.extract())
    }

    fn release(&self, shard: &str) -> engine::Result<()> {
        self.call(|origin| origin.call_method1("release", (shard,)).map(drop))
    }

    fn codebook(&self, name: &str) -> engine::Result<Vec<i8>> {
        self.call(|origin| origin.call_method1("codebook", (name,))?.extract())
    }

    fn encoding(&self, gguf_type: u32, tensor: &str) -> engine::Result<HostEncoding> {
        self.call(|origin| {
            let found = origin.call_method1("encoding", (gguf_type, tensor))?;
            Ok(HostEncoding {
                gguf_type,
                name: found.getattr("name")?.extract()?,
                block_weights: found.getattr("block_weights")?.extract()?,
                block_bytes: found.getattr("block_bytes")?.extract()?,
            })
        })
    }

    fn dequantize(&self, gguf_type: u32, blocks: &[u8], values: &mut [f32]) -> engine::Result<()> {
        self.call(|origin| {
            let floats = origin.call_method1("dequantize", (gguf_type, blocks))?;
            copy_bytes(&floats, bytemuck::cast_slice_mut(values))
        })
    }
}

/// A `powerinfer2._origins.RangedFile`. Dropping it closes its connection.
struct PyRangedFile<'a> {
    origin: &'a PyOrigin,
    object: Py<PyAny>,
    size: u64,
}

impl RangedFile for PyRangedFile<'_> {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, offset: u64, bytes: &mut [u8]) -> convert::Result<()> {
        Ok(self.origin.call(|origin| {
            let file = self.object.bind(origin.py());
            copy_bytes(&file.call_method1("read_at", (offset, bytes.len()))?, bytes)
        })?)
    }
}

impl Drop for PyRangedFile<'_> {
    fn drop(&mut self) {
        // All that was wanted has been read, so a failure to close changes nothing.
        Python::try_attach(|py| drop(self.object.call_method0(py, "close")));
    }
}

fn copy_bytes(from: &Bound<PyAny>, to: &mut [u8]) -> PyResult<()> {
    let from: &[u8] = from.extract()?;
    if from.len() != to.len() {
        return Err(PyValueError::new_err(format!("got {} bytes, not {}", from.len(), to.len())));
    }
    to.copy_from_slice(from);
    Ok(())
}
