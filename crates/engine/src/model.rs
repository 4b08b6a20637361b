//! A loaded model: the transformer, its threads, and the tokens that its KV cache holds.

use std::sync::Arc;

use kernels::Kernels;
use platform::Pool;
use platform::flash::{Device, ReaderKind, ReaderOptions};

use crate::format::{Header, ModelFile};
use crate::forward::{Audit, Embedder, Logits, Predictors, Recall, Scratch, Transformer};
use crate::kv::{KvCache, KvShape};
use crate::pipeline::{BundlePipeline, Pipeline, Sources, Traffic};
use crate::planning::{Demands, Schedule, Storage, automatic_ceiling};
use crate::sampling::Sampler;
use crate::text::{Footprint, Tokenizer};
use crate::trace::Trace;
use crate::weights::Fixed;
use crate::{Budget, Error, Interrupt, Result, Sampling};

/// How to load a model. Only `exact` can change its logits.
#[derive(Clone, Debug, Default)]
pub struct LoadOptions {
    /// A ceiling on all that the model adds to the process.
    pub memory: Option<usize>,
    /// The most tokens in one sequence.
    pub context: Option<usize>,
    /// The threads, the reads and the segments.
    pub schedule: Schedule,
    /// How to read from flash.
    pub reader: ReaderKind,
    /// The instruction set.
    pub kernels: Option<Kernels>,
    /// Leave the predictors unused, and compute every gate.
    pub exact: bool,
    /// Record events for [`Model::take_trace`].
    pub trace: bool,
}

/// A model that is ready to run.
pub struct Model {
    transformer: Transformer,
    decode_pool: Pool,
    /// `None` if it would be the same.
    prefill_pool: Option<Pool>,
    tokenizer: Arc<Tokenizer>,
    sampler: Sampler,
    file: ModelFile,
    budget: Budget,
    reader: &'static str,
    /// The tokens whose keys and values are cached.
    history: Vec<u32>,
    /// A step ended early, and left the pipeline in the middle of a layer.
    unfinished: bool,
}

impl Model {
    /// Divides the memory, and reads all that stays in it.
    pub fn load(file: ModelFile, options: &LoadOptions, interrupt: &mut Interrupt) -> Result<Self> {
        Self::load_through(file, options, |device| device, interrupt)
    }

    /// [`Self::load`], with the weights read through a device that `wrap` puts before the real one.
    pub fn load_through(
        file: ModelFile,
        options: &LoadOptions,
        wrap: impl Fn(Box<dyn Device>) -> Box<dyn Device>,
        interrupt: &mut Interrupt,
    ) -> Result<Self> {
        let (schedule, threads) = (&options.schedule, options.schedule.threads());
        schedule.validate()?;
        let ceiling = options.memory.map_or_else(automatic_ceiling, Ok)?;
        let header = file.header()?;
        let json = file.section(header.text.tokenizer)?;
        let footprint = Footprint::of(json.filled(), header.architecture.vocabulary);
        let modes = (options.exact, options.trace);
        let demands = Demands::new(&header, Storage::of(&file), footprint, threads, modes);
        let budget = Budget::divide(&demands, options, ceiling)?;
        let tokenizer =
            Tokenizer::parse(json.filled(), header.text.bos).map_err(|why| file.damaged(why))?;
        drop(json);
        platform::trim_heap();

        let trace = options.trace.then(Trace::new);
        let shared_cores = &[&schedule.prefill.cores[..], &schedule.decode.cores].concat();
        let open_reader = |index, request_bytes| {
            let (kind, core) = (options.reader, schedule.io_core);
            let watch =
                |device| trace.iter().fold(device, |device, trace| trace.watch(device, index));
            let reader = file.reader(ReaderOptions { kind, core, shared_cores, request_bytes });
            reader.map(|reader| reader.through(&wrap).through(watch))
        };
        let bundles = demands.cold.filter(|_| budget.most_cold_pages > 0).map(|shape| {
            BundlePipeline::new(&file, &header, shape, open_reader(1, None)?, schedule, &budget)
        });
        let (bundles, mut reader) =
            (bundles.transpose()?, open_reader(0, schedule.cluster_request)?);
        let reader_name = reader.name();
        let mut sections = Fixed::sections(&header, budget.predicts);
        let embedding = header.embedding.as_ref().filter(|_| budget.holds_embedding);
        sections.extend(embedding.map(|embedding| embedding.table.data));
        let kernels = options.kernels.unwrap_or_else(Kernels::best);
        Ok(Self {
            sampler: Sampler::new(kernels, header.architecture.vocabulary, &tokenizer),
            transformer: Transformer {
                kernels,
                fixed: Fixed::load(&file, &mut reader, &sections, interrupt)?,
                embedder: Embedder::new(&file),
                sources: Sources {
                    clusters: Pipeline::load(&file, &header, reader, &budget, interrupt)?,
                    bundles,
                },
                kv: KvCache::new(KvShape::of(&header), budget.context, budget.page_bytes),
                scratch: Scratch::new(&header, budget.chunk, threads),
                header,
                trace,
            },
            decode_pool: schedule.decode.pool()?,
            prefill_pool: (schedule.prefill != schedule.decode)
                .then(|| schedule.prefill.pool())
                .transpose()?,
            tokenizer: Arc::new(tokenizer),
            history: Vec::with_capacity(budget.context),
            reader: reader_name,
            unfinished: false,
            file,
            budget,
        })
    }

    /// The file's header.
    pub fn header(&self) -> &Header {
        &self.transformer.header
    }

    /// The tokenizer, which can be used while the model is busy.
    pub fn tokenizer(&self) -> &Arc<Tokenizer> {
        &self.tokenizer
    }

    /// Where the memory goes.
    pub fn budget(&self) -> &Budget {
        &self.budget
    }

    /// The instruction set in use.
    pub fn kernels(&self) -> Kernels {
        self.transformer.kernels
    }

    /// The name of the device that reads the weights.
    pub fn reader(&self) -> &'static str {
        self.reader
    }

    /// Whether reads bypass the page cache.
    pub fn reads_directly(&self) -> bool {
        self.file.flash.is_direct()
    }

    /// A Chrome trace of the work since the last call, if the model was loaded to record one.
    pub fn take_trace(&self) -> Option<String> {
        self.transformer.trace.as_ref().map(Trace::take)
    }

    /// Forgets the reusable prefix.
    pub fn reset(&mut self) {
        self.history.clear();
    }

    /// Passes each token's logits to `sink`, from an empty context.
    pub fn logits(
        &mut self,
        tokens: &[u32],
        stepwise: bool,
        sink: &mut dyn FnMut(&[f32]),
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        self.check(tokens)?;
        self.reset();
        for chunk in tokens.chunks(if stepwise { 1 } else { self.budget.chunk }) {
            self.extend(chunk, self.predictors(stepwise), Logits::Each(sink), interrupt)?;
        }
        Ok(())
    }

    /// The negative log-likelihood, in nats, of all of `tokens` but the first.
    pub fn surprisal(
        &mut self,
        tokens: &[u32],
        stepwise: bool,
        interrupt: &mut Interrupt,
    ) -> Result<f64> {
        let (mut total, mut targets) = (0.0, tokens.iter().skip(1));
        let mut score = |logits: &[f32]| {
            let Some(&target) = targets.next() else { return };
            let peak = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            let odds: f64 = logits.iter().map(|logit| f64::from((logit - peak).exp())).sum();
            total += odds.ln() - f64::from(logits[target as usize] - peak);
        };
        self.logits(tokens, stepwise, &mut score, interrupt)?;
        Ok(total)
    }

    /// Runs `tokens` singly from an empty context, and checks the predictors against what fires.
    pub fn audit(&mut self, tokens: &[u32], interrupt: &mut Interrupt) -> Result<Recall> {
        if !self.budget.predicts {
            let complaint = "this model has no predictors, or was loaded with `mode=\"exact\"`";
            return Err(Error::Argument(format!("{complaint}, so there is no recall to measure")));
        }
        self.check(tokens)?;
        self.reset();
        let audit = Audit::default();
        for token in tokens.chunks(1) {
            self.extend(token, Predictors::Audited(&audit), Logits::Last, interrupt)?;
        }
        Ok(audit.total())
    }

    /// Checks that `tokens` exist and fit the context.
    pub fn check(&self, tokens: &[u32]) -> Result<()> {
        let (context, vocabulary) = (self.budget.context, self.header().architecture.vocabulary);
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

    /// Draws the token after `tokens`, and says how many of those had to be computed.
    ///
    /// It needs no particular state, so generations can take turns on one model. `decoding` says
    /// that the last token was generated: a prompt never goes through the predictors.
    pub(crate) fn predict(
        &mut self,
        tokens: &[u32],
        decoding: bool,
        sampling: &Sampling,
        seed: u64,
        interrupt: &mut Interrupt,
    ) -> Result<(u32, usize)> {
        let shared = self.history.iter().zip(tokens).take_while(|(a, b)| a == b).count();
        // The last token runs even if it is cached, because its logits are not.
        self.history.truncate(shared.min(tokens.len() - 1));
        let new = &tokens[self.history.len()..];
        for chunk in new.chunks(new.len().div_ceil(new.len().div_ceil(self.budget.chunk))) {
            let predictors = self.predictors(decoding && new.len() == 1);
            self.extend(chunk, predictors, Logits::Last, interrupt)?;
        }
        let token = self.sampler.sample(self.transformer.last_logits(), tokens, sampling, seed);
        let token = token.ok_or_else(|| self.file.damaged("its logits are not finite"))?;
        Ok((token, new.len()))
    }

    fn predictors(&self, decoding: bool) -> Predictors<'static> {
        if decoding && self.budget.predicts { Predictors::Obeyed } else { Predictors::Unused }
    }

    fn extend(
        &mut self,
        tokens: &[u32],
        predictors: Predictors,
        logits: Logits,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        let (transformer, start) = (&mut self.transformer, self.history.len());
        if std::mem::replace(&mut self.unfinished, true) {
            transformer.sources.abandon()?;
        }
        transformer.sources.make_room(&mut transformer.kv, start + tokens.len(), &self.budget)?;
        let place = (start, predictors);
        let batch_pool = self.prefill_pool.as_mut().filter(|_| tokens.len() > 1);
        let pool = batch_pool.unwrap_or(&mut self.decode_pool);
        pool.enter(|team| transformer.step(team, tokens, place, logits, interrupt))?;
        self.history.extend(tokens);
        self.unfinished = false;
        Ok(())
    }

    pub(crate) fn traffic(&self) -> Traffic {
        let mut traffic = self.transformer.sources.traffic();
        traffic.flash_bytes += self.transformer.embedder.flash_bytes;
        traffic
    }
}
