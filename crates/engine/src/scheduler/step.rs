//! One step of the engine: admit, plan a pass, run it, draw from its logits, and commit.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::admission::Queue;
use super::checkpoints;
use super::pace::PaceMeter;
use super::pass_plan::{PassPart, PassPlan};
use super::sequence::{Drawing, Goal, Sequence};
use crate::blocks::LogitSink;
use crate::error::{Error, Interrupt, Result};
use crate::format::ModelFile;
use crate::limits::MAX_RUNNING_SEQUENCES;
use crate::ops::Shortcuts;
use crate::pipeline::Traffic;
use crate::reuse::PromptCache;
use crate::sampling::Sampler;
use crate::speculation::{GuessLimits, Guesses, Outcome, Speculator};
use crate::state::State;
use crate::text::Tokenizer;
use crate::threads::Threads;
use crate::transformer::Transformer;

/// All that a pass changes. One caller at a time has it.
pub(crate) struct Scheduler {
    pub transformer: Transformer,
    pub threads: Threads,
    pub queue: Queue,
    pub sampler: Sampler,
    pub speculator: Option<Speculator>,
    pub prompt_cache: Option<PromptCache>,
    /// What a pass over drawn tokens may skip.
    pub shortcuts: Shortcuts<'static>,
    pub tokenizer: Arc<Tokenizer>,

    pub file: ModelFile,
    pub plan: PassPlan,
    /// The number of passes so far.
    pub passes: u64,
    pub pace: PaceMeter,
    /// False while a resize has the memory far from what the model was loaded with.
    pub is_as_planned: bool,
}

impl Scheduler {
    /// Takes all the sequences that can run one pass further. The error of a pass goes to the job
    /// that caused it. After any error it can be called again.
    pub fn step(&mut self, interrupt: &mut Interrupt) -> Result<()> {
        let (began, traffic_before) = (Instant::now(), self.transformer.traffic());
        self.queue.retire(&mut self.transformer.pool);
        self.queue.admit(&mut self.transformer.pool);
        self.restore_prompts(interrupt)?;
        self.plan.fill(&self.queue.running);
        if self.plan.parts.is_empty() {
            return Ok(());
        }
        let guesses = self.guess(interrupt)?;
        self.make_room();

        let pass_began = Instant::now();
        let outcome = self.run_pass(guesses, interrupt);
        let accepted = outcome.as_ref().ok().copied().flatten();
        if let (Some(accepted), Some(guesses), Some(speculator)) =
            (accepted, guesses, &mut self.speculator)
        {
            let tokens = &self.queue.running[0].tokens;
            speculator.learn(Outcome {
                drawn: &tokens[tokens.len() - accepted - 1..],
                checked: guesses.rows() - 1,
                pass_time: pass_began.elapsed(),
                step_time: began.elapsed(),
            });
        }
        if accepted.is_some() && guesses.is_none_or(|guesses| guesses.count() == 0) {
            self.note_pace(pass_began.elapsed(), traffic_before);
        }
        self.publish(began.elapsed(), traffic_before, guesses, accepted.unwrap_or(0));
        match outcome {
            Ok(_) => {}
            Err(Error::Interrupted) => return Err(Error::Interrupted),
            Err(error) => {
                self.blame(error);
                return Ok(());
            }
        }

        self.charge_rent();
        self.save_prompts(interrupt)?;
        self.queue.retire(&mut self.transformer.pool);
        Ok(())
    }

    /// Runs `tokens` from an empty state in passes of `rows`, and passes `sink` each one's logits.
    /// Other sequences wait meanwhile.
    pub fn run_alone(
        &mut self,
        tokens: &[u32],
        rows: usize,
        shortcuts: Shortcuts,
        sink: &mut LogitSink,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        let Self { transformer, threads, queue, .. } = self;
        let cells = transformer.pool.shape.cells(tokens.len());
        queue.retire(&mut transformer.pool);
        while !queue.free_cells(&mut transformer.pool, |_, _| cells) {
            assert!(queue.pause_youngest(&mut transformer.pool), "the pool holds a context");
        }
        let mut state = State::new(tokens.len());
        let outcome = tokens.chunks(rows).try_for_each(|chunk| {
            transformer.extend(threads, &mut state, chunk, chunk.len(), shortcuts, sink, interrupt)
        });
        state.clear(&mut transformer.pool);
        outcome
    }

    /// Forgets every state in memory. An answer in progress computes its own again.
    pub fn reset(&mut self) {
        while self.queue.pause_youngest(&mut self.transformer.pool) {}
        self.queue.conversations.clear(&mut self.transformer.pool);
    }

    /// Widens the pass of an answer that runs alone by guesses at its next tokens. Beside other
    /// sequences, their rows are the better use of a pass.
    fn guess(&mut self, interrupt: &mut Interrupt) -> Result<Option<Guesses>> {
        let Self { speculator: Some(speculator), queue, plan, threads, sampler, .. } = self else {
            return Ok(None);
        };
        let [sequence] = &mut queue.running[..] else { return Ok(None) };
        // An alternative that was right is not in the state, and goes through the model again.
        let most_pending = plan.most_decode_rows().min(1 + usize::from(speculator.branches));
        if !sequence.is_decoding() || sequence.pending().len() > most_pending {
            return Ok(None);
        }
        let reply_start = checkpoints::reply_start(sequence);
        let Sequence { goal: Goal::Answer(answer), tokens, limit, state, .. } = sequence else {
            return Ok(None);
        };
        let known = tokens.len();
        let limits = GuessLimits {
            computed: state.length(),
            longest: *limit - known - 1,
            most_rows: plan.most_decode_rows(),
            reply_start,
        };
        let guessed = speculator.guess(tokens, limits, &answer.draw, threads, sampler, interrupt);
        tokens.truncate(known);
        let guesses = guessed?;
        plan.parts[0].rows = guesses.chain().len();
        Ok(Some(guesses))
    }

    /// Frees the cells that the planned pass needs. If idle conversations and checkpoints have too
    /// few, younger sequences wait. The oldest always fits, because the pool holds a whole context.
    fn make_room(&mut self) {
        let Self { transformer: Transformer { pool, .. }, queue, plan, .. } = self;
        while !queue.free_cells(pool, |running, pool| {
            let wanted =
                |part: &PassPart| running[part.sequence].state.cells_wanted(part.rows, pool);
            plan.parts.iter().map(wanted).sum()
        }) {
            if queue.forget_checkpoint(pool) {
                continue;
            }
            assert!(queue.running.len() > 1, "the pool holds a context");
            queue.pause_youngest(pool);
            plan.fill(&queue.running);
        }
    }

    /// Runs the planned pass, and commits it. Returns how many of the `guesses` were right, or
    /// `None` if the pass was given up because all of its jobs were cancelled.
    fn run_pass(
        &mut self,
        guesses: Option<Guesses>,
        interrupt: &mut Interrupt,
    ) -> Result<Option<usize>> {
        let Self { transformer, threads, queue: Queue { running, waiting, .. }, plan, .. } = self;
        self.passes += 1;
        transformer.batch.clear();
        transformer.batch.has_guesses = guesses.is_some_and(|guesses| guesses.count() > 0);
        let mut outboxes = [const { None }; MAX_RUNNING_SEQUENCES];
        for (part, outbox) in plan.parts.iter().zip(&mut outboxes) {
            let sequence = &mut running[part.sequence];
            let (start, first_scored) = (sequence.state.length(), sequence.next_scored());
            let known = sequence.tokens.get(start..start + part.rows).unwrap_or_default();
            let rows = guesses.as_ref().map_or(known, Guesses::chain);
            transformer.prepare(&mut sequence.state, rows, interrupt)?;
            let scored_rows = (start + rows.len()).saturating_sub(first_scored);
            transformer.batch.push(&sequence.state, rows, scored_rows);
            for alternative in guesses.iter().flat_map(Guesses::alternatives) {
                transformer.batch.push_alternative(alternative.position, alternative.token);
            }
            (sequence.last_pass, *outbox) =
                (self.passes, Some(Arc::clone(&sequence.origin.outbox)));
        }
        for Sequence { origin, missed_passes, .. } in running.iter_mut() {
            let is_served = outboxes.iter().flatten().any(|job| Arc::ptr_eq(job, &origin.outbox));
            *missed_passes = if is_served { 0 } else { *missed_passes + 1 };
        }

        let not_finite = || self.file.damaged("its logits are not finite");
        let vocabulary = self.tokenizer.vocabulary();
        let drawing =
            &mut Drawing { sampler: &mut self.sampler, vocabulary, not_finite: &not_finite };
        let mut draws = 0usize;
        let mut sink = |member: usize, position: usize, logits: &[f32]| {
            let part = plan.parts[if guesses.is_some() { 0 } else { member }];
            let sequence = &mut running[part.sequence];
            if sequence.has_ended || position != sequence.next_scored() {
                return;
            }
            // A guess's logits count only if the token that was just drawn is that guess.
            if let Some(guesses) = &guesses {
                if guesses.token(member, position) != sequence.tokens[position] {
                    return;
                }
                draws += 1;
            }
            let is_first_token = sequence.awaits_first_token();
            sequence.advance(logits, drawing);
            let siblings = waiting.iter_mut().take_while(|_| is_first_token).filter(|other| {
                other.origin.has_request_of(&sequence.origin) && other.awaits_first_token()
            });
            siblings.for_each(|sibling| sibling.advance(logits, drawing));
        };
        let mut is_unwanted = false;
        let mut poll = || {
            is_unwanted = outboxes.iter().flatten().all(|outbox| outbox.is_dropped());
            if is_unwanted { Err(Error::Interrupted) } else { interrupt() }
        };
        let shortcuts = if plan.takes_shortcuts { self.shortcuts } else { Shortcuts::default() };
        match transformer.forward(threads, shortcuts, &mut sink, &mut poll) {
            Err(Error::Interrupted) if is_unwanted => return Ok(None),
            outcome => outcome?,
        }

        let right_rows = guesses.map(|guesses| guesses.right_rows(&running[0].tokens));
        if let Some(rows) = right_rows.filter(|_| transformer.batch.has_guesses) {
            transformer.drop_guesses(threads, rows);
        }
        for part in &plan.parts {
            let sequence = &mut running[part.sequence];
            let valid_rows = right_rows.unwrap_or(part.rows);
            sequence.state.commit(valid_rows, shortcuts.is_exact(), &mut transformer.pool);
            sequence.is_suspect = false;
        }
        Ok(Some(draws.saturating_sub(1)))
    }

    /// Deals with a pass that failed. A damaged expert must fail only the jobs that need it, so if
    /// the pass had several, each tries again alone.
    fn blame(&mut self, error: Error) {
        let (running, parts) = (&mut self.queue.running, &self.plan.parts);
        let first = running[parts[0].sequence].origin.clone();
        if parts.iter().all(|part| running[part.sequence].origin.has_job_of(&first)) {
            first.outbox.fail_pass(error);
        } else {
            parts.iter().for_each(|part| running[part.sequence].is_suspect = true);
        }
    }

    /// Adds a pass without guesses to the pace, if it is the kind that a plan predicts.
    fn note_pace(&self, time: Duration, before: Traffic) {
        if let [PassPart { sequence, rows: 1, is_prefill: false }] = self.plan.parts[..]
            && self.is_as_planned
            && !self.shortcuts.favours_residents
            && self.transformer.trace.is_none()
            && !self.queue.running[sequence].is_score()
        {
            let waited = self.transformer.traffic().waited - before.waited;
            self.pace.add_step(self.queue.running[sequence].state.length(), time, waited);
        }
    }

    /// Adds a step to the stats of each request that was in its pass, and lets the callers see it.
    fn publish(&self, time: Duration, before: Traffic, guesses: Option<Guesses>, accepted: usize) {
        let (after, parts) = (self.transformer.traffic(), &self.plan.parts);
        let origin_of = |part: &PassPart| &self.queue.running[part.sequence].origin;
        for (index, part) in parts.iter().enumerate() {
            let origin = origin_of(part);
            let is_sibling = |other: &&PassPart| origin_of(other).has_request_of(origin);
            if parts[..index].iter().any(|earlier| is_sibling(&earlier)) {
                continue;
            }
            let rows: usize = parts.iter().filter(is_sibling).map(|part| part.rows).sum();
            let stats = &mut origin.outbox.results().stats[origin.request];
            stats.add_traffic(before, after, rows as f64 / self.plan.rows() as f64);
            *if part.is_prefill { &mut stats.prefill_time } else { &mut stats.decode_time } += time;
            stats.guessed_tokens += guesses.map_or(0, |guesses| guesses.count());
            stats.accepted_tokens += accepted;
        }
        parts.iter().for_each(|part| origin_of(part).outbox.publish());
    }

    /// Has the idle conversations pay for the reads that their pages would have saved this pass.
    fn charge_rent(&mut self) {
        let Self { transformer: Transformer { store, pool, .. }, queue, plan, .. } = self;
        if store.clusters.streams() && !queue.conversations.is_empty() {
            let uses = (store.marginal_use() * plan.rows() as f32).min(1.0);
            queue.conversations.charge_rent(uses, pool);
        }
    }
}
