//! The answers to one request, handed out a token at a time.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::decoding::Guesses;
use crate::error::{Error, Interrupt, Result};
use crate::limits::within;
use crate::model::Model;
use crate::runner::Fork;
use crate::sampling::{Draw, Likelihood, MAX_ALTERNATIVES, Sampling};
use crate::sequence::{Rules, Sequence};
use crate::text::{Constraint, OneLine, TextStream};

/// The most answers to one request.
const MAX_SAMPLES: usize = 128;

/// What to generate.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// The tokens to continue.
    pub prompt: Vec<u32>,
    /// Whether the output starts a text of its own, as a reply does, or continues the prompt's.
    pub starts_text: bool,
    /// The most tokens to generate. The context limits it too.
    pub max_tokens: Option<usize>,
    /// How to draw them.
    pub sampling: Sampling,
    /// The number of answers besides the first.
    pub extra_samples: usize,
    /// Keys the draws of the first answer. Each further one has the next seed.
    pub seed: u64,
    /// Texts that end the answer, and are left out of it.
    pub stop: Vec<String>,
    /// Tokens that end the answer, besides the model's own.
    pub stop_tokens: Vec<u32>,
    /// The text of a JSON schema that the answers must match.
    pub json_schema: Option<String>,
    /// Report each token's likelihood, and so many of the likeliest tokens.
    pub logprobs: Option<usize>,
}

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinishReason {
    /// An end-of-sequence token, a stop string, or the end of a schema.
    Stop,
    /// `max_tokens`, or a full context.
    Length,
}

/// The cost so far. But for `generated_tokens`, it is that of all the answers together.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stats {
    /// The length of the prompt.
    pub prompt_tokens: usize,
    /// Those of its tokens that were already in the KV cache.
    pub reused_tokens: usize,
    /// The length of the answer, without an end-of-sequence token.
    pub generated_tokens: usize,
    /// The time of the first step, which computes the prompt and draws a token.
    pub prefill_time: Duration,
    /// The tokens after the first, an end-of-sequence token included.
    pub decoded_tokens: usize,
    /// Their time.
    pub decode_time: Duration,
    /// Guesses that were checked.
    pub guessed_tokens: usize,
    /// Those that were right, each of which saved a pass over the weights.
    pub accepted_tokens: usize,
    /// Weights read from flash.
    pub flash_bytes: u64,
    /// How often a layer needed an FFN neuron.
    pub neuron_uses: u64,
    /// How often that neuron was resident.
    pub neuron_hits: u64,
    /// The time that compute waited for flash, as an average over the threads.
    pub io_wait: Duration,
    /// How often an FFN neuron fired. It is counted only in a model that uses a GPU.
    pub firings: u64,
    /// How often that neuron was on the GPU.
    pub gpu_firings: u64,
}

impl Stats {
    /// Prompt tokens computed per second, or 0 before any are.
    pub fn prefill_speed(&self) -> f64 {
        per_second(self.prompt_tokens - self.reused_tokens, self.prefill_time)
    }

    /// Tokens decoded per second, or 0 before the first.
    pub fn decode_speed(&self) -> f64 {
        per_second(self.decoded_tokens, self.decode_time)
    }

    /// The share of the neurons needed that were resident.
    pub fn hit_rate(&self) -> f64 {
        if self.neuron_uses == 0 { 1.0 } else { self.neuron_hits as f64 / self.neuron_uses as f64 }
    }

    /// The share of the neurons that fired, and so were computed in full, that were on the GPU.
    pub fn gpu_share(&self) -> f64 {
        self.gpu_firings as f64 / self.firings.max(1) as f64
    }
}

fn per_second(count: usize, time: Duration) -> f64 {
    if time.is_zero() { 0.0 } else { count as f64 / time.as_secs_f64() }
}

/// What one answer has gained.
pub struct Step<'a> {
    /// Which answer it is.
    pub sample: usize,
    /// The text that is now certain.
    pub text: &'a str,
    /// The new token, unless that ends the sequence.
    pub token: Option<u32>,
    /// Its likelihood, if those were asked for.
    pub likelihood: Option<Likelihood>,
    /// Why the answer ended, if it has.
    pub finish: Option<FinishReason>,
    /// The cost so far.
    pub stats: Stats,
}

/// What has been handed out of a sequence.
struct Output {
    text: TextStream,
    /// With the prompt's tokens.
    length: usize,
    finished: bool,
}

/// Answers in progress. They do not borrow the model, and can be dropped at any point.
pub struct Generation {
    rules: Rules,
    sequences: Vec<Sequence>,
    outputs: Vec<Output>,
    /// The first of the sequences that are decoded together, and their branches.
    batch: Option<(usize, Fork)>,
    stats: Stats,
}

impl Generation {
    /// Checks the request. No work is done before the first [`Self::step`].
    pub fn new(model: &mut Model, request: Request) -> Result<Self> {
        let Request { prompt, max_tokens, sampling, seed, stop_tokens: mut ends, logprobs, .. } =
            request;
        if prompt.is_empty() {
            let complaint = "the prompt is empty, and this model has no token to start from";
            return Err(Error::Argument(format!("{complaint}; give it some text")));
        }
        let count = request.extra_samples.saturating_add(1);
        within("n", count, 1, MAX_SAMPLES)?;
        within("logprobs", logprobs.unwrap_or(0), 0, MAX_ALTERNATIVES)?;
        sampling.validate()?;
        if request.json_schema.is_some() && !request.stop.is_empty() {
            let complaint = "`stop` could cut the JSON short; with `json_schema`, leave it out";
            return Err(Error::Argument(complaint.into()));
        }
        model.check(&prompt)?;
        let constraint = request.json_schema.map(|schema| model.constraint(&schema)).transpose()?;

        let vocabulary = model.tokenizer().vocabulary();
        let starts_text = request.starts_text || prompt.iter().all(|&id| vocabulary.is_control(id));
        // A control token adds no text, so a stop string that spells one has to match its id.
        let spelled = request.stop.iter().filter_map(|stop| model.tokenizer().id_of(stop));
        ends.extend(spelled.filter(|&id| vocabulary.is_control(id)));
        ends.extend(&model.header().text.eos);
        let wanted = prompt.len().saturating_add(max_tokens.unwrap_or(usize::MAX));
        let limit = wanted.min(model.budget().context);
        let rules = Rules { prompt_tokens: prompt.len(), limit, ends, logprobs };

        let sequence = |index| {
            let draw = Draw { sampling, seed: seed.wrapping_add(index) };
            Sequence::new(&prompt, &rules, draw, constraint.clone())
        };
        let sequences: Vec<_> = (0..count as u64).map(sequence).collect();
        constraint.as_ref().map(Constraint::check_room).transpose()?;
        let stops = Arc::<[_]>::from(request.stop);
        let output = |_| {
            let drop_first_space = starts_text && vocabulary.marks_first_space();
            let mut text = TextStream::new(Arc::clone(&stops), drop_first_space)?;
            text.one_line =
                constraint.as_ref().is_some_and(Constraint::is_one_line).then(OneLine::default);
            Ok(Output { text, length: prompt.len(), finished: false })
        };
        Ok(Self {
            sequences,
            outputs: (0..count).map(output).collect::<Result<_>>()?,
            batch: None,
            stats: Stats { prompt_tokens: prompt.len(), ..Stats::default() },
            rules,
        })
    }

    /// Hands out one token of one answer, or `None` once all have ended. After an error the step
    /// can be tried again.
    pub fn step(
        &mut self,
        model: &mut Model,
        interrupt: &mut Interrupt,
    ) -> Result<Option<Step<'_>>> {
        let has_news = |(sequence, output): (&Sequence, &Output)| {
            !output.finished && (output.length < sequence.tokens.len() || sequence.end.is_some())
        };
        loop {
            if let Some(sample) = self.sequences.iter().zip(&self.outputs).position(has_news) {
                return Ok(Some(self.hand_out(sample, model)));
            }
            match self.sequences.iter().position(|sequence| sequence.end.is_none()) {
                Some(first) => self.advance(first, model, interrupt)?,
                None => return Ok(None),
            }
        }
    }

    fn hand_out(&mut self, sample: usize, model: &mut Model) -> Step<'_> {
        let (sequence, output) = (&mut self.sequences[sample], &mut self.outputs[sample]);
        output.text.discard_released();
        let drawn = sequence.tokens.get(output.length).copied();
        self.stats.decoded_tokens += usize::from(output.length > self.rules.prompt_tokens);
        let token = drawn.filter(|token| !self.rules.ends.contains(token));
        let likelihood = sequence.likelihoods.pop_front().filter(|_| token.is_some());
        let generated_tokens =
            output.length + usize::from(token.is_some()) - self.rules.prompt_tokens;
        output.length += usize::from(drawn.is_some());

        let vocabulary = model.tokenizer().vocabulary();
        if let Some(token) = token.filter(|&token| !vocabulary.is_control(token)) {
            output.text.push(vocabulary.bytes(token));
        }
        if output.text.has_stopped() {
            // How far the guesses ran past the end is a matter of timing, which must leave no trace.
            if output.length < sequence.tokens.len() {
                sequence.tokens.truncate(output.length);
                model.runner.truncate(output.length - 1);
            }
            sequence.end = Some(FinishReason::Stop);
        }
        let finish = sequence.end.filter(|_| output.length == sequence.tokens.len());
        output.finished = finish.is_some();
        if output.finished && !output.text.has_stopped() {
            output.text.close();
        }
        let stats = Stats { generated_tokens, ..self.stats };
        Step { sample, text: output.text.released(), token, likelihood, finish, stats }
    }

    /// Draws more tokens. `first` is the first sequence that goes on.
    fn advance(
        &mut self,
        first: usize,
        model: &mut Model,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        let (before, start, prompt) = (model.traffic(), Instant::now(), self.rules.prompt_tokens);
        if self.sequences.iter().any(|sequence| sequence.tokens.len() == prompt) {
            let computed = model.begin(&mut self.sequences, &self.rules, interrupt)?;
            (self.stats.reused_tokens, self.stats.prefill_time) =
                (prompt - computed, start.elapsed());
        } else {
            let guesses = self.decode(first, model, interrupt)?;
            self.stats.decode_time += start.elapsed();
            self.stats.guessed_tokens += guesses.checked;
            self.stats.accepted_tokens += guesses.right;
        }
        let (after, stats) = (model.traffic(), &mut self.stats);
        stats.flash_bytes += after.flash_bytes - before.flash_bytes;
        stats.neuron_uses += after.uses - before.uses;
        stats.neuron_hits += after.hits - before.hits;
        stats.io_wait += after.waited - before.waited;
        stats.firings += after.firings - before.firings;
        stats.gpu_firings += after.gpu_firings - before.gpu_firings;
        Ok(())
    }

    /// Sequences go in batches, each to its end. One that has lost its batch goes on alone.
    fn decode(
        &mut self,
        first: usize,
        model: &mut Model,
        interrupt: &mut Interrupt,
    ) -> Result<Guesses> {
        let Self { rules, sequences, batch, .. } = self;
        *batch = batch.filter(|(start, fork)| first < start + fork.count);
        let is_new = |sequence: &Sequence| sequence.tokens.len() == rules.prompt_tokens + 1;
        if batch.is_none() && sequences[first..].iter().all(is_new) {
            *batch = model.fork(&sequences[first..], rules, interrupt)?.map(|fork| (first, fork));
        }
        if let Some((start, fork)) = *batch
            && model.decode_together(
                fork,
                &mut sequences[start..][..fork.count],
                rules,
                interrupt,
            )?
        {
            return Ok(Guesses::default());
        }
        *batch = None;
        model.decode(&mut sequences[first], rules, interrupt)
    }
}
