//! A loaded model.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use engine::{Generation, Model};
use pyo3::prelude::*;
use pyo3::types::PyByteArray;

use crate::answer::{Answers, Cancellation, Logprob, Request};
use crate::boundary::detached;
use crate::ceiling::{Automatic, Budget};
use crate::handle::ModelHandle;
use crate::load_options::LoadOptions;
use crate::runs::PaceMeter;
use crate::tokenizer::Tokenizer;

/// What was loaded, and how.
#[pyclass(frozen, get_all, module = "powerinfer2._core")]
#[derive(Clone)]
pub struct ModelInfo {
    vocabulary: usize,
    chat_template: Option<String>,
    named_tokens: BTreeMap<String, String>,
    kernels: &'static str,
    reader: &'static str,
    direct_io: bool,
    claimed_bytes: usize,
}

/// How a model's predictors did on some tokens.
#[pyclass(frozen, get_all, module = "powerinfer2._core")]
pub struct Recall {
    recall: f32,
    density: f32,
}

/// Any number of threads can call it at once.
#[pyclass(frozen, module = "powerinfer2._core")]
pub struct Engine {
    model: ModelHandle,
    #[pyo3(get)]
    info: ModelInfo,
}

#[pymethods]
impl Engine {
    #[new]
    fn new(py: Python, path: PathBuf, options: &LoadOptions) -> PyResult<Self> {
        let model = detached(py, |caller| {
            let options = options.open(caller)?;
            let file = caller.with_file(&path, Ok)?;
            Ok(Model::load(file, &options, &mut || caller.poll())?)
        })?;
        let header = model.header();
        let info = ModelInfo {
            vocabulary: header.architecture.vocabulary,
            chat_template: header.text.chat_template.clone(),
            named_tokens: header.text.named_tokens.clone(),
            kernels: model.kernels().name(),
            reader: model.reader(),
            direct_io: model.reads_directly(),
            claimed_bytes: model.budget().claimed_bytes,
        };
        Ok(Self { model: ModelHandle::new(model), info })
    }

    fn resident_bytes(&self, py: Python) -> PyResult<Option<usize>> {
        self.model.run(py, |model, _| Ok(model.resident_bytes()))
    }

    fn pace_meter(&self, py: Python) -> PyResult<PaceMeter> {
        self.model.run(py, |model, _| Ok(PaceMeter(model.pace().clone())))
    }

    fn tokenizer(&self, py: Python) -> PyResult<Tokenizer> {
        self.model.run(py, |model, _| Ok(Tokenizer(Arc::clone(model.tokenizer()))))
    }

    /// Checks the requests. Nothing is computed before their first answer is asked for.
    fn start(
        &self,
        py: Python,
        requests: Vec<Request>,
        cancellation: Option<Cancellation>,
    ) -> PyResult<Answers> {
        self.model.run(py, |model, _| {
            let requests =
                Vec::from_iter(requests.into_iter().map(|r| r.with_defaults(model.header())));
            let generation = Generation::new(model, &requests, cancellation.unwrap_or_default().0)?;
            Ok(Answers::new(self.model.clone(), generation))
        })
    }

    /// `None` if it was cancelled.
    fn score(
        &self,
        py: Python,
        prompt: Vec<u32>,
        continuations: Vec<Vec<u32>>,
        cancellation: Option<Cancellation>,
    ) -> PyResult<Option<Vec<f64>>> {
        let Cancellation(cancellation) = cancellation.unwrap_or_default();
        self.model.run(py, |model, interrupt| {
            Ok(model.score(&prompt, &continuations, &cancellation, interrupt)?)
        })
    }

    /// f32 rows, one for each token.
    fn logits<'py>(
        &self,
        py: Python<'py>,
        ids: Vec<u32>,
        stepwise: bool,
    ) -> PyResult<Bound<'py, PyByteArray>> {
        self.model.run(py, |model, _| Ok(model.check(&ids)?))?;
        let row_bytes = self.info.vocabulary * size_of::<f32>();
        PyByteArray::new_with(py, ids.len() * row_bytes, |bytes| {
            let mut rows = bytes.chunks_exact_mut(row_bytes);
            self.model.run(py, |model, interrupt| {
                let mut store = |logits: &[f32]| {
                    let row = rows.next().expect("a row for each token");
                    row.copy_from_slice(bytemuck::cast_slice(logits));
                };
                Ok(model.logits(&ids, stepwise, &mut store, interrupt)?)
            })
        })
    }

    /// The negative log-likelihood of all but the first token.
    fn surprisal(&self, py: Python, ids: Vec<u32>, stepwise: bool) -> PyResult<f64> {
        self.model.run(py, |model, interrupt| Ok(model.surprisal(&ids, stepwise, interrupt)?))
    }

    /// `None` if it was cancelled.
    fn likelihoods(
        &self,
        py: Python,
        ids: Vec<u32>,
        top: usize,
        cancellation: Cancellation,
    ) -> PyResult<Option<Vec<Logprob>>> {
        self.model.run(py, |model, interrupt| {
            let is_cancelled = || cancellation.0.is_cancelled();
            let poll =
                &mut || if is_cancelled() { Err(engine::Error::Interrupted) } else { interrupt() };
            match model.likelihoods(&ids, top, poll) {
                _ if is_cancelled() => Ok(None),
                found => Ok(Some(found?.into_iter().map(Logprob::from).collect())),
            }
        })
    }

    fn audit(&self, py: Python, ids: Vec<u32>) -> PyResult<Recall> {
        let counts = self.model.run(py, |model, interrupt| Ok(model.audit(&ids, interrupt)?))?;
        Ok(Recall { recall: counts.recall(), density: counts.density() })
    }

    fn take_trace(&self, py: Python) -> PyResult<Option<String>> {
        self.model.run(py, |model, _| Ok(model.take_trace()))
    }

    fn reset(&self, py: Python) -> PyResult<()> {
        self.model.run(py, |model, interrupt| Ok(model.reset(interrupt)?))
    }

    /// `None` if the model is closed, or in a forked child.
    fn budget(&self, py: Python) -> PyResult<Option<Budget>> {
        self.model.peek(py, |model| model.budget().into())
    }

    /// `memory` covers the caller's `reserved` bytes too. `None` starts automatic resizing.
    fn resize(&self, py: Python, memory: Option<usize>, reserved: usize) -> PyResult<()> {
        self.model.run(py, |model, interrupt| Ok(model.resize(memory, reserved, interrupt)?))
    }

    fn resize_automatically(&self, py: Python, automatic: &Automatic) -> PyResult<()> {
        self.model.run(py, |model, interrupt| {
            Ok(model.resize_automatically(automatic.into(), interrupt)?)
        })
    }

    /// Lets a test see what a bug does. No input is known that would cause one.
    fn panic_in_a_pass(&self, py: Python) -> PyResult<()> {
        self.model.run(py, |model, interrupt| {
            Ok(model.logits(&[0], false, &mut |_| panic!("a test asked for it"), interrupt)?)
        })
    }

    /// Waits for the running pass to end.
    fn wait_for_pass(&self, py: Python) -> PyResult<()> {
        self.model.run(py, |model, interrupt| Ok(model.drop_ended_sequences(interrupt)?))
    }

    fn close(&self, py: Python) -> PyResult<()> {
        self.model.close(py)
    }
}
