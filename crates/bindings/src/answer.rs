//! Answers in progress.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use engine::{Error, FinishReason, Generation, Interrupt, Model, Request, Sampling};
use pyo3::prelude::*;

/// Lets another thread end the answers, even in the middle of their prompt.
#[pyclass(frozen, from_py_object, module = "powerinfer2._core")]
#[derive(Clone, Default)]
pub struct Cancellation(Arc<AtomicBool>);

#[pymethods]
impl Cancellation {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    fn cancel(&self) {
        self.0.store(true, Relaxed);
    }
}

/// The model has defaults for the options that the caller left out.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct AnswerRequest {
    prompt: Vec<u32>,
    starts_text: bool,
    stop_tokens: Vec<u32>,
    n: usize,
    cancellation: Option<Cancellation>,
    max_tokens: Option<usize>,
    temperature: Option<f32>,
    top_k: Option<usize>,
    top_p: Option<f32>,
    min_p: Option<f32>,
    repetition_penalty: Option<f32>,
    seed: u64,
    stop: Vec<String>,
    json_schema: Option<String>,
    logprobs: Option<usize>,
}

impl AnswerRequest {
    pub fn start(self, model: &mut Model) -> engine::Result<Answer> {
        let Self { prompt, starts_text, stop_tokens, seed, stop, json_schema, logprobs, .. } = self;
        let defaults = model.header().sampling;
        let request = Request {
            prompt,
            starts_text,
            max_tokens: self.max_tokens.or(model.header().max_tokens),
            sampling: Sampling {
                temperature: self.temperature.unwrap_or(defaults.temperature),
                top_k: self.top_k.unwrap_or(defaults.top_k),
                top_p: self.top_p.unwrap_or(defaults.top_p),
                min_p: self.min_p.unwrap_or(defaults.min_p),
                repetition_penalty: self.repetition_penalty.unwrap_or(defaults.repetition_penalty),
            },
            extra_samples: self.n.saturating_sub(1),
            seed,
            stop,
            stop_tokens,
            json_schema,
            logprobs,
        };
        let cancellation = self.cancellation.unwrap_or_default();
        Ok(Answer { generation: Generation::new(model, request)?, cancellation })
    }
}

#[pyclass(module = "powerinfer2._core")]
pub struct Answer {
    generation: Generation,
    cancellation: Cancellation,
}

#[derive(IntoPyObject)]
pub struct AnswerStep {
    index: usize,
    text: String,
    token: Option<u32>,
    likelihood: Option<(f32, Vec<(u32, f32)>)>,
    finish_reason: Option<&'static str>,
    /// The fields of `powerinfer2.Stats`, in order.
    stats: (usize, usize, usize, f64, f64, u64, f64, f64, usize, usize, f64),
}

impl Answer {
    pub fn step(
        &mut self,
        model: &mut Model,
        interrupt: &mut Interrupt,
    ) -> engine::Result<Option<AnswerStep>> {
        let is_cancelled = || self.cancellation.0.load(Relaxed);
        let mut poll = || if is_cancelled() { Err(Error::Interrupted) } else { interrupt() };
        let step = match self.generation.step(model, &mut poll) {
            Err(Error::Interrupted) if is_cancelled() => None,
            outcome => outcome?,
        };
        Ok(step.map(|engine::Step { sample, text, token, likelihood, finish, stats }| AnswerStep {
            index: sample,
            text: text.into(),
            token,
            likelihood: likelihood.map(|own| (own.own, own.best().into())),
            finish_reason: finish
                .map(|why| if why == FinishReason::Stop { "stop" } else { "length" }),
            stats: (
                stats.prompt_tokens,
                stats.reused_tokens,
                stats.generated_tokens,
                stats.prefill_speed(),
                stats.decode_speed(),
                stats.flash_bytes,
                stats.hit_rate(),
                stats.io_wait.as_secs_f64(),
                stats.guessed_tokens,
                stats.accepted_tokens,
                stats.gpu_share(),
            ),
        }))
    }
}
