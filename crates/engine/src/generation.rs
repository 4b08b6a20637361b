//! The answers to some requests, handed out a token at a time.

use std::sync::Arc;

use crate::error::{Interrupt, Result};
use crate::limits::within;
use crate::model::{Job, Model};
use crate::nudges::Nudges;
use crate::sampling::{Draw, MAX_ALTERNATIVES, Sampling};
use crate::scheduler::{Answer, Cancellation, Goal, Origin, Outbox, Rules, Sequence, Step};
use crate::text::Form;

/// The most answers to one request.
const MAX_SAMPLES: usize = 128;
/// The most answers in one generation.
const MAX_ANSWERS: usize = 4096;

/// What to generate.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// The tokens to continue.
    pub prompt: Vec<u32>,
    /// Whether the output starts a text of its own, as a reply does, or continues the prompt's.
    pub starts_text: bool,
    /// The most tokens to generate. The context limits it too.
    pub max_tokens: Option<usize>,
    /// How to draw the tokens.
    pub sampling: Sampling,
    /// What to add to the logits first.
    pub nudges: Nudges,
    /// The number of answers besides the first.
    pub extra_samples: usize,
    /// Keys the draws of the first answer. Each further one has the next seed.
    pub seed: u64,
    /// Texts that end the answer, and are left out of it.
    pub stop: Vec<String>,
    /// Tokens that end the answer, besides the model's.
    pub stop_tokens: Vec<u32>,
    /// Control tokens that divide a reply. No text is held back past one.
    pub dividers: Vec<u32>,
    /// What the answers must keep to.
    pub form: Form,
    /// Report each token's likelihood, and so many of the likeliest tokens.
    pub logprobs: Option<usize>,
}

/// Answers in progress. They do not borrow the model, and can be dropped at any point.
pub struct Generation {
    job: Job,
    has_schema: bool,
    /// The text of the step that was last handed out.
    text: String,
}

impl Generation {
    /// Checks the requests. No work is done before the first [`Self::step`].
    pub fn new(model: &Model, requests: &[Request], cancellation: Cancellation) -> Result<Self> {
        let counts = requests.iter().map(|request| request.extra_samples.saturating_add(1));
        counts.clone().try_for_each(|count| within("n", count, 1, MAX_SAMPLES))?;
        let answers = counts.sum();
        within("the number of answers", answers, 0, MAX_ANSWERS)?;

        let outbox = Outbox::new(requests.iter().map(|r| r.prompt.len()), answers, cancellation);
        let (mut sequences, context) = (Vec::with_capacity(answers), model.budget().context);
        for (number, request) in requests.iter().enumerate() {
            let Request { prompt, sampling, seed, .. } = request;
            let (rules, nudges) =
                (Arc::new(request.rules(model)?), Arc::new(request.nudges.clone()));
            let limit =
                prompt.len().saturating_add(request.max_tokens.unwrap_or(usize::MAX)).min(context);
            for sample in 0..=request.extra_samples {
                let (outbox, index) = (Arc::clone(&outbox), sequences.len());
                let origin = Origin { outbox, request: number, index, is_first: sample == 0 };
                let draw = Draw {
                    sampling: *sampling,
                    nudges: Arc::clone(&nudges),
                    prompt_length: prompt.len(),
                    seed: seed.wrapping_add(sample as u64),
                };
                let goal = Goal::Answer(Answer::new(&rules, draw)?);
                sequences.push(Sequence::new(
                    origin,
                    prompt.clone(),
                    prompt.len(),
                    limit,
                    goal,
                    context,
                ));
            }
        }
        let has_schema = requests.iter().any(|request| !request.form.is_free());
        Ok(Self {
            job: Job::new(outbox, sequences),
            has_schema,
            text: String::with_capacity(8 << 10),
        })
    }

    /// Hands out one token of one answer, running passes for all the model's work until there is
    /// one. `None` once all answers have ended, or were cancelled. After an interrupt or a failed
    /// read it can be called again.
    pub fn step(&mut self, model: &Model, interrupt: &mut Interrupt) -> Result<Option<Step<'_>>> {
        model.work_until_news(&mut self.job, interrupt)?;
        self.job.outbox.take(&mut self.text)
    }

    /// Ends the work, as dropping the generation does. If that cuts short an answer with a schema,
    /// it waits until the schema is freed, since the next request may need the room.
    pub fn close(&mut self, model: &Model, interrupt: &mut Interrupt) -> Result<()> {
        self.job.outbox.abandon();
        if self.has_schema && !self.job.outbox.results().is_complete() {
            model.drop_ended_sequences(interrupt)?;
        }
        Ok(())
    }
}

impl Request {
    /// Checks the request, and works out what its answers share.
    fn rules(&self, model: &Model) -> Result<Rules> {
        model.check_prompt(&self.prompt)?;
        within("logprobs", self.logprobs.unwrap_or(0), 0, MAX_ALTERNATIVES)?;
        self.sampling.validate()?;
        self.nudges.validate(model.header().architecture.vocabulary)?;
        let (tokenizer, vocabulary) = (model.tokenizer(), model.tokenizer().vocabulary());
        // A control token adds no text, so a stop string that spells one has to match its id.
        let spelled = self.stop.iter().filter_map(|stop| tokenizer.id_of(stop));
        let mut end_tokens = Vec::from_iter(spelled.filter(|&id| vocabulary.is_control(id)));
        end_tokens.extend(self.stop_tokens.iter().chain(&model.header().text.eos));
        let starts_text =
            self.starts_text || self.prompt.iter().all(|&id| vocabulary.is_control(id));
        Ok(Rules {
            end_tokens,
            stop_strings: self.stop.as_slice().into(),
            drops_first_space: starts_text && vocabulary.marks_first_space(),
            dividers: self.dividers.clone(),
            schema: (!self.form.is_free()).then(|| model.compile(&self.form)).transpose()?,
            logprobs: self.logprobs,
        })
    }
}
