//! Converting, with downloads and GGUF's block formats left to Python.

use std::path::PathBuf;
use std::sync::Mutex;

use convert::{Host, Job, Listing, Origin, Scheme, SpacePrefix, Strings, TokenKind, TokenList};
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

    fn reserve_memory(&self, bytes: u64) -> engine::Result<()> {
        self.call(|origin| origin.call_method1("reserve_memory", (bytes,)).map(drop))
    }

    fn take_token_list(&self) -> engine::Result<Option<TokenList>> {
        self.call(|origin| {
            let list = origin.call_method0("take_token_list")?;
            (!list.is_none()).then(|| token_list(&list)).transpose()
        })
    }

    fn notify(&self, notice: &str) -> engine::Result<()> {
        self.call(|origin| origin.call_method1("notify", (notice,)).map(drop))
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

/// From a `powerinfer2._gguf.tokenizer.TokenList`.
fn token_list(list: &Bound<PyAny>) -> PyResult<TokenList> {
    let kinds: Vec<i64> = list.getattr("kinds")?.extract()?;
    let kinds = kinds.iter().copied().map(TokenKind::numbered).collect();
    let scheme = list.getattr("scheme")?;
    let scheme = if scheme.hasattr("merges")? {
        Scheme::ByteLevel {
            merges: strings(&scheme.getattr("merges")?)?,
            patterns: scheme.getattr("patterns")?.extract()?,
            whole_words: scheme.getattr("whole_words")?.extract()?,
        }
    } else {
        let has_prefix: bool = scheme.getattr("space_prefix")?.extract()?;
        let prefix = if has_prefix { SpacePrefix::Always } else { SpacePrefix::Never };
        Scheme::SentencePiece { scores: scheme.getattr("scores")?.extract()?, prefix }
    };
    Ok(TokenList { spellings: strings(&list.getattr("spellings")?)?, kinds, scheme })
}

/// From a `powerinfer2._gguf.header.Strings`.
fn strings(packed: &Bound<PyAny>) -> PyResult<Strings> {
    let (text, mut strings, mut start) = (packed.getattr("text")?, Strings::default(), 0);
    let text: &[u8] = text.extract()?;
    for end in packed.getattr("ends")?.try_iter()? {
        let end = end?.extract()?;
        strings.push(&text[start..end]);
        start = end;
    }
    Ok(strings)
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
