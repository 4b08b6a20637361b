//! A loaded model.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, TryLockError};

use engine::{Interrupt, LoadOptions, Mode, Model};
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyDict};

use crate::answer::{Answer, AnswerRequest, AnswerStep};
use crate::boundary::{Caller, Failure, detached};
use crate::planning::{Plan, kernels_named, reader_named};
use crate::tokenizer::Tokenizer;

/// The arguments of `load`, which Python has checked.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Loading {
    plan: Plan,
    is_given: bool,
    headroom: usize,
    mode: String,
    speculate: bool,
    draft: Option<PathBuf>,
    reader: String,
    kernels: String,
    trace: bool,
}

/// Python serializes the calls on one engine. The mutex only makes that safe to get wrong.
#[pyclass(frozen, module = "powerinfer2._core")]
pub struct Engine {
    model: Mutex<Option<Model>>,
    /// A forked child has neither the threads nor the memory.
    process: u32,
}

impl Engine {
    fn with<T: Send>(
        &self,
        py: Python,
        work: impl FnOnce(&mut Option<Model>, &mut Caller) -> Result<T, Failure> + Send,
    ) -> PyResult<T> {
        detached(py, |caller| {
            if self.process != std::process::id() {
                return Err(Failure::new(
                    "StateError",
                    "a model does not survive fork; load it in the child",
                ));
            }
            let mut model = match self.model.try_lock() {
                Ok(model) => model,
                Err(TryLockError::WouldBlock) => {
                    return Err(Failure::new(
                        "StateError",
                        "a signal handler cannot use a busy model",
                    ));
                }
                Err(TryLockError::Poisoned(poisoned)) => {
                    self.model.clear_poison();
                    let mut model = poisoned.into_inner();
                    *model = None;
                    model
                }
            };
            work(&mut model, caller)
        })
    }

    fn run<T: Send>(
        &self,
        py: Python,
        work: impl FnOnce(&mut Model, &mut Interrupt) -> engine::Result<T> + Send,
    ) -> PyResult<T> {
        let closed = || Failure::new("StateError", "the model is closed; load it again");
        self.with(py, |model, caller| {
            let model = model.as_mut().ok_or_else(closed)?;
            let result = work(model, &mut || caller.poll())?;
            model.take_notice().map(|notice| caller.warn(notice)).transpose()?;
            Ok(result)
        })
    }
}

#[pymethods]
impl Engine {
    #[new]
    fn new(py: Python, path: PathBuf, mut loading: Loading) -> PyResult<Self> {
        let model = detached(py, |caller| {
            let options = LoadOptions {
                memory: Some(loading.plan.memory),
                is_from_a_saved_plan: loading.is_given,
                headroom: loading.headroom,
                context: Some(loading.plan.context),
                offload: loading.plan.gpu.take().map(Into::into).unwrap_or_default(),
                schedule: loading.plan.into(),
                reader: reader_named(&loading.reader)?,
                kernels: Some(kernels_named(&loading.kernels)?),
                mode: match loading.mode.as_str() {
                    "exact" => Mode::Exact,
                    "fast" => Mode::Fast,
                    _ => Mode::Auto,
                },
                speculate: loading.speculate,
                draft: loading
                    .draft
                    .as_deref()
                    .map(|path| caller.with_file(path, Ok))
                    .transpose()?,
                trace: loading.trace,
                stall_limit: None,
            };
            let file = caller.with_file(&path, Ok)?;
            Ok(Model::load(file, &options, &mut || caller.poll())?)
        })?;
        Ok(Self { model: Mutex::new(Some(model)), process: std::process::id() })
    }

    /// What was loaded, and how.
    fn describe<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let (shape, text, kernels, reader, direct) = self.run(py, |model, _| {
            let (header, kernels) = (model.header(), model.kernels().name());
            let (reader, direct) = (model.reader(), model.reads_directly());
            Ok((header.architecture, header.text.clone(), kernels, reader, direct))
        })?;
        let facts = PyDict::new(py);
        facts.set_item("vocabulary", shape.vocabulary)?;
        facts.set_item("chat_template", text.chat_template)?;
        facts.set_item("named_tokens", text.named_tokens)?;
        facts.set_item("kernels", kernels)?;
        facts.set_item("reader", reader)?;
        facts.set_item("direct_io", direct)?;
        Ok(facts)
    }

    fn tokenizer(&self, py: Python) -> PyResult<Tokenizer> {
        self.run(py, |model, _| Ok(Tokenizer(Arc::clone(model.tokenizer()))))
    }

    fn start(&self, py: Python, request: AnswerRequest) -> PyResult<Answer> {
        self.run(py, |model, _| request.start(model))
    }

    /// `None` once every answer has ended, or if they were cancelled.
    fn step(&self, py: Python, answer: &mut Answer) -> PyResult<Option<AnswerStep>> {
        self.run(py, |model, interrupt| answer.step(model, interrupt))
    }

    /// f32 rows, one for each token.
    fn logits<'py>(
        &self,
        py: Python<'py>,
        ids: Vec<u32>,
        stepwise: bool,
    ) -> PyResult<Bound<'py, PyByteArray>> {
        let vocabulary = self.run(py, |model, _| {
            model.check(&ids)?;
            Ok(model.header().architecture.vocabulary)
        })?;
        let row_bytes = vocabulary * size_of::<f32>();
        PyByteArray::new_with(py, ids.len() * row_bytes, |bytes| {
            let mut rows = bytes.chunks_exact_mut(row_bytes);
            self.run(py, |model, interrupt| {
                let mut store = |logits: &[f32]| {
                    rows.next()
                        .expect("a row for each token")
                        .copy_from_slice(bytemuck::cast_slice(logits));
                };
                model.logits(&ids, stepwise, &mut store, interrupt)
            })
        })
    }

    /// The negative log-likelihood of all but the first token.
    fn surprisal(&self, py: Python, ids: Vec<u32>, stepwise: bool) -> PyResult<f64> {
        self.run(py, |model, interrupt| model.surprisal(&ids, stepwise, interrupt))
    }

    /// The predictors' recall and density.
    fn audit(&self, py: Python, ids: Vec<u32>) -> PyResult<(f32, f32)> {
        let counts = self.run(py, |model, interrupt| model.audit(&ids, interrupt))?;
        Ok((counts.recall(), counts.density()))
    }

    fn take_trace(&self, py: Python) -> PyResult<Option<String>> {
        self.run(py, |model, _| Ok(model.take_trace()))
    }

    fn reset(&self, py: Python) -> PyResult<()> {
        self.run(py, |model, _| {
            model.reset();
            Ok(())
        })
    }

    fn close(&self, py: Python) -> PyResult<()> {
        self.with(py, |model, _| {
            *model = None;
            platform::trim_heap();
            Ok(())
        })
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if self.process != std::process::id() {
            std::mem::forget(std::mem::take(&mut self.model));
        }
    }
}
