//! One answer, produced a token at a time.

use std::time::{Duration, Instant};

use crate::sampling::Draw;
use crate::text::TextStream;
use crate::{Error, Interrupt, Model, Result, Sampling};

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
    /// Keys the draws.
    pub seed: u64,
    /// Texts that end the answer, and are left out of it.
    pub stop: Vec<String>,
    /// Tokens that end the answer, besides the model's own.
    pub stop_tokens: Vec<u32>,
}

/// Why an answer ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinishReason {
    /// An end-of-sequence token or a stop string.
    Stop,
    /// `max_tokens`, or a full context.
    Length,
}

/// The cost of an answer so far.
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
}

fn per_second(count: usize, time: Duration) -> f64 {
    if time.is_zero() { 0.0 } else { count as f64 / time.as_secs_f64() }
}

/// An answer in progress. It does not borrow the model, and can be dropped at any point.
pub struct Generation {
    /// The prompt, then the answer, of which the last few tokens may not have been handed out yet.
    tokens: Vec<u32>,
    /// The length at which `tokens` is full.
    limit: usize,
    draw: Draw,
    stop_tokens: Vec<u32>,
    text: TextStream,
    finish: Option<FinishReason>,
    stats: Stats,
}

impl Generation {
    /// Checks the request. No work is done before the first [`Self::step`].
    pub fn new(model: &Model, request: Request) -> Result<Self> {
        let Request { prompt: mut tokens, max_tokens, sampling, seed, mut stop_tokens, .. } =
            request;
        if tokens.is_empty() {
            let complaint = "the prompt is empty, and this model has no token to start from";
            return Err(Error::Argument(format!("{complaint}; give it some text")));
        }
        sampling.validate()?;
        model.check(&tokens)?;
        let wanted = tokens.len().saturating_add(max_tokens.unwrap_or(usize::MAX));
        let limit = wanted.min(model.budget().context);
        let stats = Stats { prompt_tokens: tokens.len(), ..Stats::default() };
        tokens.reserve_exact(limit - tokens.len());
        let vocabulary = model.tokenizer().vocabulary();
        let starts_text = request.starts_text || tokens.iter().all(|&id| vocabulary.is_control(id));
        // A control token adds no text, so a stop string that spells one has to match its id.
        let spelled = request.stop.iter().filter_map(|stop| model.tokenizer().id_of(stop));
        stop_tokens.extend(spelled.filter(|&id| vocabulary.is_control(id)));
        let text = TextStream::new(request.stop, starts_text && vocabulary.marks_first_space())?;
        stop_tokens.extend(&model.header().text.eos);
        Ok(Self {
            tokens,
            limit,
            draw: Draw { sampling, seed },
            stop_tokens,
            text,
            finish: None,
            stats,
        })
    }

    /// Draws one token, and returns the text that is now certain and the token, unless that ends
    /// the sequence. After an error the step can be tried again.
    pub fn step(
        &mut self,
        model: &mut Model,
        interrupt: &mut Interrupt,
    ) -> Result<(&str, Option<u32>)> {
        self.text.discard_released();
        let mut kept = None;
        if self.finish.is_none() && self.length() < self.limit {
            if self.length() == self.tokens.len() {
                self.advance(model, interrupt)?;
            }
            let token = self.tokens[self.length()];
            self.stats.decoded_tokens = self.stats.generated_tokens;
            if self.stop_tokens.contains(&token) {
                self.finish = Some(FinishReason::Stop);
            } else {
                kept = Some(token);
                self.stats.generated_tokens += 1;
                let vocabulary = model.tokenizer().vocabulary();
                if !vocabulary.is_control(token) {
                    self.text.push(vocabulary.bytes(token));
                }
            }
        }
        if self.text.has_stopped() {
            self.finish = Some(FinishReason::Stop);
        } else if self.finish.is_some() || self.length() == self.limit {
            self.finish.get_or_insert(FinishReason::Length);
            self.text.close();
        }
        // How far the guesses ran past the end is a matter of timing, which must leave no trace.
        let drawn = self.length() + usize::from(kept.is_none());
        if self.finish.is_some() && drawn < self.tokens.len() {
            self.tokens.truncate(drawn);
            model.runner.truncate(drawn - 1);
        }
        Ok((self.text.released(), kept))
    }

    /// The tokens of the prompt, and those that have been handed out.
    fn length(&self) -> usize {
        self.stats.prompt_tokens + self.stats.generated_tokens
    }

    fn advance(&mut self, model: &mut Model, interrupt: &mut Interrupt) -> Result<()> {
        let (before, start) = (model.traffic(), Instant::now());
        let decoding = self.stats.generated_tokens > 0;
        let step =
            model.advance(&mut self.tokens, (self.limit, decoding), &self.draw, interrupt)?;
        let (after, stats) = (model.traffic(), &mut self.stats);
        if decoding {
            stats.decode_time += start.elapsed();
        } else {
            stats.reused_tokens = stats.prompt_tokens - step.computed;
            stats.prefill_time = start.elapsed();
        }
        stats.guessed_tokens += step.guessed;
        stats.accepted_tokens += step.accepted;
        stats.flash_bytes += after.flash_bytes - before.flash_bytes;
        stats.neuron_uses += after.uses - before.uses;
        stats.neuron_hits += after.hits - before.hits;
        stats.io_wait += after.waited - before.waited;
        Ok(())
    }

    /// Why it ended, once it has.
    pub fn finish_reason(&self) -> Option<FinishReason> {
        self.finish
    }

    /// Its cost so far.
    pub fn stats(&self) -> Stats {
        self.stats
    }
}
