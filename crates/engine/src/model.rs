//! A loaded model, which any number of threads can use at once.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use kernels::Kernels;
use platform::flash::Device;
use platform::lock;

use crate::error::{Error, Interrupt, Result};
use crate::format::{Header, ModelFile};
use crate::limits::within;
use crate::loading::{LoadOptions, Loaded, load};
use crate::memory::Budget;
use crate::ops::{Audit, Predictors, Recall, Shortcuts};
use crate::resizing::{Automatic, CeilingControl, WatchedModel};
use crate::sampling::{Likelihood, MAX_ALTERNATIVES, log_probability};
use crate::scheduler::{Cancellation, Goal, Origin, Outbox, PaceMeter, Scheduler, Sequence};
use crate::text::{CompiledSchema, Form, SchemaCache, Tokenizer};
use crate::trace::Trace;
use crate::turns::Turns;

/// The most continuations that are scored in one job.
const SCORES_AT_ONCE: usize = 64;

/// A model that is ready to run.
pub struct Model {
    header: Arc<Header>,
    ceiling: CeilingControl,
    tokenizer: Arc<Tokenizer>,
    schemas: Mutex<SchemaCache>,
    kernels: Kernels,
    reader: &'static str,
    reads_directly: bool,
    uses_gpu: bool,
    trace: Option<Trace>,
    pace: PaceMeter,
    scheduler: Arc<Turns<Scheduler>>,
    /// Sequences that the next step adds to the scheduler's queue.
    arrivals: Mutex<Vec<Sequence>>,
    notices: Arc<Mutex<Vec<String>>>,
    has_reported_clamping: AtomicBool,
}

/// A caller's hold on some work. Dropping it ends the work.
pub(crate) struct Job {
    pub outbox: Arc<Outbox>,
    /// The sequences, until the caller first asks for a result.
    unsubmitted: Vec<Sequence>,
}

impl Job {
    pub fn new(outbox: Arc<Outbox>, sequences: Vec<Sequence>) -> Self {
        // A sequence with nothing to compute has ended already.
        outbox.publish();
        Self { outbox, unsubmitted: sequences }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.outbox.abandon();
    }
}

impl Model {
    /// Divides the memory, and reads all that stays in it.
    pub fn load(file: ModelFile, options: &LoadOptions, interrupt: &mut Interrupt) -> Result<Self> {
        Self::load_through(file, options, &|device| device, interrupt)
    }

    /// [`Self::load`], with the weights read through a device that `wrap` puts before the real one.
    pub fn load_through(
        file: ModelFile,
        options: &LoadOptions,
        wrap: &dyn Fn(Box<dyn Device>) -> Box<dyn Device>,
        interrupt: &mut Interrupt,
    ) -> Result<Self> {
        platform::trim_heap();
        let probe = options.memory_probe.clone();
        let resident_before = probe.status().map_or(0, |status| status.resident);
        let Loaded { header, resizer, schemas, reader, scheduler } =
            load(file, options, wrap, interrupt)?;
        let Scheduler { tokenizer, transformer, file, .. } = &scheduler;
        let (tokenizer, trace) = (Arc::clone(tokenizer), transformer.trace.clone());
        let (kernels, uses_gpu) = (transformer.kernels, transformer.weights.gpu.is_some());
        let (reads_directly, pace) = (file.flash.is_direct(), scheduler.pace.clone());
        let (scheduler, notices) = (Arc::new(Turns::new(scheduler)), Arc::default());
        let this = Self {
            header,
            ceiling: CeilingControl::new(WatchedModel {
                scheduler: Arc::downgrade(&scheduler),
                resizer: Arc::new(resizer),
                notices: Arc::clone(&notices),
                has_told: Arc::default(),
                probe,
                resident_before,
            }),
            tokenizer,
            schemas: Mutex::new(schemas),
            kernels,
            reader,
            reads_directly,
            uses_gpu,
            trace,
            pace,
            scheduler,
            arrivals: Mutex::default(),
            notices,
            has_reported_clamping: false.into(),
        };
        if let Some(bounds) = options.automatic {
            let budget = this.budget();
            let is_as_planned = options.memory.is_none_or(|memory| budget.ceiling >= memory);
            let headroom = if is_as_planned { options.headroom } else { 0 };
            this.ceiling.watch(bounds, budget.ceiling.saturating_add(headroom))?;
        }
        Ok(this)
    }

    /// Moves the ceiling once the running pass has ended. `memory` is for the model and for the
    /// caller's `reserved` bytes, as far as the model can do without those. With `None` the ceiling
    /// follows what the system can spare. Only in fast mode can an answer change.
    pub fn resize(
        &self,
        memory: Option<usize>,
        reserved: usize,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        let Some(memory) = memory else {
            return self.resize_automatically(Automatic { reserved, most: usize::MAX }, interrupt);
        };
        let mut scheduler = self.scheduler.take(interrupt)?;
        let budget = self.ceiling.budget_for(memory, reserved, &scheduler)?;
        lock(&self.schemas)
            .index_unless_it_fits(budget.request_room, self.tokenizer.vocabulary())?;
        self.ceiling.fix(budget, &mut scheduler, interrupt)
    }

    /// Has the ceiling follow what the system can spare, within `bounds`.
    pub fn resize_automatically(&self, bounds: Automatic, interrupt: &mut Interrupt) -> Result<()> {
        let mut scheduler = self.scheduler.take(interrupt)?;
        self.ceiling.follow_system(bounds, &mut scheduler, interrupt)
    }

    /// The file's header.
    pub fn header(&self) -> &Header {
        &self.header
    }

    /// The tokenizer.
    pub fn tokenizer(&self) -> &Arc<Tokenizer> {
        &self.tokenizer
    }

    /// Where the memory goes now.
    pub fn budget(&self) -> Budget {
        self.ceiling.budget()
    }

    /// How much of its budget the model has really taken. `None` where the system does not say.
    pub fn resident_bytes(&self) -> Option<usize> {
        self.ceiling.resident_bytes()
    }

    /// The instruction set in use.
    pub fn kernels(&self) -> Kernels {
        self.kernels
    }

    /// The name of the device that reads the weights.
    pub fn reader(&self) -> &'static str {
        self.reader
    }

    /// Whether reads bypass the page cache.
    pub fn reads_directly(&self) -> bool {
        self.reads_directly
    }

    /// How long plain decode steps take.
    pub fn pace(&self) -> &PaceMeter {
        &self.pace
    }

    /// A Chrome trace of the work since the last call, if the model was loaded to record one.
    pub fn take_trace(&self) -> Option<String> {
        self.trace.as_ref().map(Trace::take)
    }

    /// What the user should know about the work so far. Each notice comes once.
    pub fn take_notices(&self) -> Vec<String> {
        std::mem::take(&mut lock(&self.notices))
    }

    /// Forgets the conversations that are cached in memory.
    pub fn reset(&self, interrupt: &mut Interrupt) -> Result<()> {
        self.scheduler.take(interrupt).map(|mut scheduler| scheduler.reset())
    }

    /// Frees the weights and the threads once the running pass has ended. Waiting calls fail.
    pub fn close(&self, interrupt: &mut Interrupt) -> Result<()> {
        match self.scheduler.take(interrupt) {
            Err(Error::Closed) => Ok(()),
            turn => turn.map(|turn| {
                self.ceiling.stop_watching();
                turn.close();
            }),
        }
    }

    /// The summed log-probability of each of `continuations` after `prompt`, which is computed once.
    /// `None` if it was cancelled.
    pub fn score(
        &self,
        prompt: &[u32],
        continuations: &[Vec<u32>],
        cancellation: &Cancellation,
        interrupt: &mut Interrupt,
    ) -> Result<Option<Vec<f64>>> {
        self.check_prompt(prompt)?;
        continuations.iter().try_for_each(|tokens| self.check(&[prompt, tokens].concat()))?;
        let mut scores = Vec::with_capacity(continuations.len());
        for group in continuations.chunks(SCORES_AT_ONCE) {
            let outbox = Outbox::new([prompt.len()].into_iter(), group.len(), cancellation.clone());
            let first = group.iter().position(|continuation| !continuation.is_empty());
            let sequence = |(index, continuation): (usize, &Vec<u32>)| {
                let is_first = first == Some(index);
                let origin = Origin { outbox: Arc::clone(&outbox), request: 0, index, is_first };
                let (tokens, goal) = ([prompt, continuation].concat(), Goal::Score { done: 0 });
                let limit = tokens.len();
                Sequence::new(origin, tokens, prompt.len(), limit, goal, self.budget().context)
            };
            let sequences = group.iter().enumerate().map(sequence).collect();
            let mut job = Job::new(outbox, sequences);
            self.work_until_news(&mut job, interrupt)?;
            job.outbox.take(&mut String::new())?;
            let results = job.outbox.results();
            if !results.is_complete() {
                return Ok(None);
            }
            scores.extend(&results.scores);
        }
        Ok(Some(scores))
    }

    /// Passes each token's logits to `sink`, from an empty context. `stepwise` decodes them singly.
    pub fn logits(
        &self,
        tokens: &[u32],
        stepwise: bool,
        sink: &mut dyn FnMut(&[f32]),
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        self.check(tokens)?;
        let mut scheduler = self.scheduler.take(interrupt)?;
        let (rows, shortcuts) = if stepwise {
            (1, scheduler.shortcuts)
        } else {
            (self.budget().chunk, Shortcuts::default())
        };
        scheduler.run_alone(
            tokens,
            rows,
            shortcuts,
            &mut |_, _, logits| sink(logits),
            interrupt,
        )?;
        self.collect_notices(&mut scheduler);
        Ok(())
    }

    /// The negative log-likelihood, in nats, of all of `tokens` but the first.
    pub fn surprisal(
        &self,
        tokens: &[u32],
        stepwise: bool,
        interrupt: &mut Interrupt,
    ) -> Result<f64> {
        let (mut total, mut targets) = (0.0, tokens.iter().skip(1));
        let mut add = |logits: &[f32]| {
            total -= targets.next().map_or(0.0, |&target| log_probability(logits, target));
        };
        self.logits(tokens, stepwise, &mut add, interrupt)?;
        Ok(total)
    }

    /// The likelihood of each of `tokens` but the first, with the `count` likeliest in its place.
    pub fn likelihoods(
        &self,
        tokens: &[u32],
        count: usize,
        interrupt: &mut Interrupt,
    ) -> Result<Vec<Likelihood>> {
        within("top", count, 0, MAX_ALTERNATIVES)?;
        self.check(tokens)?;
        let mut sampler = self.scheduler.take(interrupt)?.sampler.clone();
        let (mut found, mut targets) = (Vec::with_capacity(tokens.len()), tokens.iter().skip(1));
        let mut add = |logits: &[f32]| {
            found.extend(targets.next().map(|&target| sampler.likelihood(logits, target, count)));
        };
        self.logits(&tokens[..tokens.len().saturating_sub(1)], false, &mut add, interrupt)?;
        Ok(found)
    }

    /// Runs `tokens` singly from an empty context, and checks the predictors against what fires.
    pub fn audit(&self, tokens: &[u32], interrupt: &mut Interrupt) -> Result<Recall> {
        if !self.budget().predicts {
            let complaint = "this model has no predictors, or was loaded with `mode=\"exact\"`";
            return Err(Error::Argument(format!("{complaint}, so there is no recall to measure")));
        }
        if self.uses_gpu {
            let complaint = "the GPU does not report which neurons fired";
            return Err(Error::Argument(format!(
                "{complaint}; load the model without `gpu_memory`"
            )));
        }
        self.check(tokens)?;
        let audit = Audit::default();
        let shortcuts = Shortcuts { predictors: Predictors::Audited(&audit), ..Default::default() };
        self.scheduler.take(interrupt)?.run_alone(
            tokens,
            1,
            shortcuts,
            &mut |_, _, _| {},
            interrupt,
        )?;
        Ok(audit.total())
    }

    /// Checks that `tokens` exist and fit the context.
    pub fn check(&self, tokens: &[u32]) -> Result<()> {
        let (context, vocabulary) = (self.budget().context, self.header.architecture.vocabulary);
        if tokens.len() > context {
            return Err(Error::ContextOverflow { tokens: tokens.len(), exact: true, context });
        }
        match tokens.iter().find(|&&id| id as usize >= vocabulary) {
            Some(id) => {
                Err(Error::Argument(format!("there is no token {id}: the model has {vocabulary}")))
            }
            None => Ok(()),
        }
    }

    pub(crate) fn check_prompt(&self, prompt: &[u32]) -> Result<()> {
        if prompt.is_empty() {
            let complaint = "the prompt is empty, and this model has no token to start from";
            return Err(Error::Argument(format!("{complaint}; give it some text")));
        }
        self.check(prompt)
    }

    pub(crate) fn compile(&self, form: &Form) -> Result<Arc<CompiledSchema>> {
        lock(&self.schemas).compile(form, self.tokenizer.vocabulary(), self.budget().request_room)
    }

    /// Runs passes, or waits for another thread's, until the job has a result or has ended.
    pub(crate) fn work_until_news(&self, job: &mut Job, interrupt: &mut Interrupt) -> Result<()> {
        let Job { outbox, unsubmitted } = job;
        outbox.resume();
        // A job that is over already causes no step, so nothing would take it out of the arrivals.
        lock(&self.arrivals).extend(unsubmitted.drain(..).filter(|sequence| !sequence.is_over()));
        let mut work = || {
            while let Some(mut scheduler) =
                self.scheduler.take_unless(|| outbox.has_news(), interrupt)?
            {
                scheduler.queue.add(&mut lock(&self.arrivals));
                scheduler.step(interrupt)?;
                self.collect_notices(&mut scheduler);
            }
            Ok(())
        };
        // After Ctrl-C the caller may never come back, so others must not go on with its prompt.
        work().inspect_err(|_| outbox.pause())
    }

    /// Waits for the running pass, and then frees the sequences that the next step would drop.
    pub fn drop_ended_sequences(&self, interrupt: &mut Interrupt) -> Result<()> {
        let scheduler = &mut *self.scheduler.take(interrupt)?;
        scheduler.queue.add(&mut lock(&self.arrivals));
        scheduler.queue.retire(&mut scheduler.transformer.pool);
        Ok(())
    }

    fn collect_notices(&self, scheduler: &mut Scheduler) {
        let mut notices = lock(&self.notices);
        if scheduler.transformer.pool.has_clamped && !self.has_reported_clamping.swap(true, Relaxed)
        {
            notices.push(
                "this model's attention has keys or values beyond 65504, which its f16 KV cache \
                 cannot hold; they were clamped, so its answers may be wrong"
                    .into(),
            );
        }
        notices.extend(scheduler.prompt_cache.as_mut().and_then(|cache| cache.notice.take()));
    }
}
