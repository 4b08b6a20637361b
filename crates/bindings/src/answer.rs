//! Requests, and their answers in progress.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard};

use engine::format::Header;
use engine::{Bias, FinishReason, Form, Generation, Likelihood, Nudges, Sampling, ValueForm};
use pyo3::prelude::*;

use crate::boundary::Failure;
use crate::handle::ModelHandle;

/// Lets any thread end some work, even in the middle of its prompt.
#[pyclass(frozen, from_py_object, module = "powerinfer2._core")]
#[derive(Clone, Default)]
pub struct Cancellation(pub engine::Cancellation);

#[pymethods]
impl Cancellation {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn cancel(&self) {
        self.0.cancel();
    }

    #[getter]
    fn is_cancelled(&self) -> bool {
        self.0.is_cancelled()
    }
}

/// See [`engine::Guide`].
#[pyclass(frozen, from_py_object, module = "powerinfer2._core")]
#[derive(Clone)]
pub struct Guide(engine::Guide);

#[pymethods]
impl Guide {
    #[new]
    #[pyo3(signature = (*, lark, schemas, control_tokens))]
    fn new(lark: String, schemas: Vec<String>, control_tokens: Vec<u32>) -> Self {
        Self(engine::Guide { lark, schemas, control_tokens })
    }
}

/// What to generate. The model has defaults for the options that are `None`.
#[pyclass(frozen, from_py_object, module = "powerinfer2._core")]
#[derive(Clone)]
pub struct Request {
    /// All but the sampling options.
    partial: engine::Request,
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
}

#[pymethods]
impl Request {
    #[new]
    #[pyo3(signature = (
        *, prompt, starts_text, stop_tokens, n, seed, stop, max_tokens, temperature, top_k, top_p,
        min_p, repetition_penalty, presence_penalty, frequency_penalty, logit_bias, json_schema,
        regex, guide, dividers, logprobs,
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn new(
        prompt: Vec<u32>,
        starts_text: bool,
        stop_tokens: Vec<u32>,
        n: usize,
        seed: u64,
        stop: Vec<String>,
        max_tokens: Option<usize>,
        temperature: Option<f32>,
        top_k: Option<usize>,
        top_p: Option<f32>,
        min_p: Option<f32>,
        repetition_penalty: Option<f32>,
        presence_penalty: f32,
        frequency_penalty: f32,
        logit_bias: BTreeMap<u32, f32>,
        json_schema: Option<String>,
        regex: Option<String>,
        guide: Option<Guide>,
        dividers: Vec<u32>,
        logprobs: Option<usize>,
    ) -> Self {
        let biases = logit_bias.into_iter().map(|(token, amount)| Bias { token, amount }).collect();
        let value = json_schema.map(ValueForm::Json).or(regex.map(ValueForm::Regex));
        let partial = engine::Request {
            prompt,
            starts_text,
            max_tokens,
            sampling: Sampling::default(),
            extra_samples: n.saturating_sub(1),
            seed,
            stop,
            stop_tokens,
            nudges: Nudges { presence_penalty, frequency_penalty, biases },
            dividers,
            form: Form { guide: guide.map(|guide| guide.0), value },
            logprobs,
        };
        Self { partial, temperature, top_k, top_p, min_p, repetition_penalty }
    }
}

impl Request {
    pub fn with_defaults(self, header: &Header) -> engine::Request {
        let defaults = header.sampling;
        engine::Request {
            max_tokens: self.partial.max_tokens.or(header.max_tokens),
            sampling: Sampling {
                temperature: self.temperature.unwrap_or(defaults.temperature),
                top_k: self.top_k.unwrap_or(defaults.top_k),
                top_p: self.top_p.unwrap_or(defaults.top_p),
                min_p: self.min_p.unwrap_or(defaults.min_p),
                repetition_penalty: self.repetition_penalty.unwrap_or(defaults.repetition_penalty),
            },
            ..self.partial
        }
    }
}

/// The fields of `powerinfer2.Stats`.
#[pyclass(frozen, get_all, module = "powerinfer2._core")]
#[derive(Clone)]
pub struct Stats {
    prompt_tokens: usize,
    reused_tokens: usize,
    generated_tokens: usize,
    prefill_tokens_per_second: f64,
    decode_tokens_per_second: f64,
    flash_bytes: u64,
    cache_hit_rate: f64,
    io_wait_seconds: f64,
    guessed_tokens: usize,
    accepted_tokens: usize,
    gpu_share: f64,
}

/// See [`Likelihood`].
#[pyclass(frozen, get_all, module = "powerinfer2._core")]
#[derive(Clone)]
pub struct Logprob {
    logprob: f32,
    /// The likeliest tokens with their log-probabilities.
    top: Vec<(u32, f32)>,
}

impl From<Likelihood> for Logprob {
    fn from(likelihood: Likelihood) -> Self {
        Self { logprob: likelihood.drawn, top: likelihood.best().into() }
    }
}

/// See [`engine::Step`].
#[pyclass(frozen, get_all, module = "powerinfer2._core")]
pub struct Step {
    index: usize,
    text: String,
    token: Option<u32>,
    likelihood: Option<Logprob>,
    finish_reason: Option<&'static str>,
    stop_string: Option<usize>,
    stats: Stats,
}

impl From<engine::Step<'_>> for Step {
    fn from(step: engine::Step) -> Self {
        let engine::Step { index, text, token, likelihood, finish, stop_string, stats } = step;
        Self {
            index,
            text: text.into(),
            token,
            likelihood: likelihood.map(Logprob::from),
            stop_string,
            finish_reason: finish.map(|reason| match reason {
                FinishReason::Stop => "stop",
                FinishReason::Length => "length",
            }),
            stats: Stats {
                prompt_tokens: stats.prompt_tokens,
                reused_tokens: stats.reused_tokens,
                generated_tokens: stats.generated_tokens,
                prefill_tokens_per_second: stats.prefill_speed(),
                decode_tokens_per_second: stats.decode_speed(),
                flash_bytes: stats.flash_bytes,
                cache_hit_rate: stats.hit_rate(),
                io_wait_seconds: stats.io_wait.as_secs_f64(),
                guessed_tokens: stats.guessed_tokens,
                accepted_tokens: stats.accepted_tokens,
                gpu_share: stats.gpu_share(),
            },
        }
    }
}

/// The answers to some requests.
#[pyclass(frozen, module = "powerinfer2._core")]
pub struct Answers {
    model: ModelHandle,
    /// Locked while a thread waits in `next`.
    generation: Mutex<Generation>,
}

impl Answers {
    pub fn new(model: ModelHandle, generation: Generation) -> Self {
        Self { model, generation: Mutex::new(generation) }
    }

    fn generation(&self) -> Result<MutexGuard<'_, Generation>, Failure> {
        let busy = |_| Failure::new("StateError", "a stream can have only one reader at a time");
        self.generation.try_lock().map_err(busy)
    }
}

#[pymethods]
impl Answers {
    /// `None` once every answer has ended, or if they were cancelled or closed.
    fn next(&self, py: Python) -> PyResult<Option<Step>> {
        self.model.run(py, |model, interrupt| {
            Ok(self.generation()?.step(model, interrupt)?.map(Step::from))
        })
    }

    fn close(&self, py: Python) -> PyResult<()> {
        self.model.run(py, |model, interrupt| Ok(self.generation()?.close(model, interrupt)?))
    }
}
