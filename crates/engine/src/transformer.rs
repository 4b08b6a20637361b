//! The one forward pass. It serves every family, because the architecture is data, and every kind
//! of work, because the batch is ragged.

use kernels::Kernels;

use crate::blocks::{LogitSink, PanelReader, Workspace};
use crate::error::{Interrupt, Result};
use crate::offload::Gpu;
use crate::ops::{Batch, Pass, Segment, Shortcuts};
use crate::pipeline::{Traffic, WeightStore};
use crate::scratch::Scratch;
use crate::state::{State, StatePool};
use crate::threads::Threads;
use crate::trace::Trace;
use crate::usage::UsageRecorder;
use crate::weights::Weights;

/// A model's weights, and the memory that passes over them use. It belongs to no sequence.
pub(crate) struct Transformer {
    pub weights: Weights,
    pub store: WeightStore,
    /// `None` if no table of embeddings is on flash.
    pub embedding_reader: Option<PanelReader>,
    pub pool: StatePool,
    pub scratch: Scratch,
    /// The rows of the next pass.
    pub batch: Batch,
    pub kernels: Kernels,
    pub trace: Option<Trace>,
    /// `None` unless the routers' choices are to be remembered.
    pub recorder: Option<UsageRecorder>,
    /// Whether a pass ended early, and left the pipeline in the middle of a layer.
    pub is_mid_pass: bool,
}

impl Transformer {
    /// Makes room in `state` for a pass over `tokens`. The pool must have the cells free.
    pub fn prepare(
        &mut self,
        state: &mut State,
        tokens: &[u32],
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        self.recover(interrupt)?;
        state.prepare(tokens, &mut self.pool, &mut || self.store.lend_page(interrupt))
    }

    /// Makes room in an empty `state` for the saved pieces of `tokens`.
    pub fn prepare_to_load(
        &mut self,
        state: &mut State,
        tokens: &[u32],
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        self.recover(interrupt)?;
        state.prepare_to_load(tokens, &mut self.pool, &mut || self.store.lend_page(interrupt))
    }

    /// Runs [`Self::batch`], and passes `sink` the logits of its scored rows. It changes no state:
    /// the caller commits what it wants to keep.
    pub fn forward(
        &mut self,
        threads: &mut Threads,
        shortcuts: Shortcuts,
        sink: &mut LogitSink,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        self.recover(interrupt)?;
        let Self { weights, store, embedding_reader, pool, scratch, batch, .. } = self;
        pool.return_unused_pages(|page| store.take_back(page));
        store.rebalance(interrupt)?;

        let Scratch { stream, mixer, ffn, logits, workers } = scratch;
        let (kernels, shape, trace) = (self.kernels, &weights.shape, self.trace.as_ref());
        let (rows, choices) =
            (batch.rows(), self.recorder.as_ref().map(|recorder| &recorder.counts));
        let (pipeline, observer) = (None, None);
        let pass =
            Pass { kernels, shape, rows, shortcuts, workers, pipeline, trace, choices, observer };
        self.is_mid_pass = true;
        store.widen_staging(rows, weights.layers.len());
        threads.enter(pass.rows, |team| {
            let (first, reader) = (pass.through(&store.clusters), embedding_reader.as_mut());
            weights.embedding.embed(team, first, batch, &mut stream.residual, reader, interrupt)?;
            if let Some((embeddings, reader)) =
                weights.layer_embeddings.as_ref().zip(embedding_reader.as_mut())
            {
                embeddings.embed(team, first, batch, stream, reader, interrupt)?;
            }
            mixer.angles.forget();
            let workspace = &mut Workspace { batch, stream, mixer, ffn, pool };
            for (index, layer) in weights.layers.iter().enumerate() {
                interrupt()?;
                let (later, pass) = (&weights.layers[index + 1..], pass.through(&store.clusters));
                layer.forward(later, team, pass, workspace, store, interrupt)?;
                store.heed_gauge(interrupt)?;
            }
            store.narrow_staging(interrupt)?;
            let pass = pass.through(&store.clusters);
            weights.head.score(team, pass, batch, stream, logits, sink, interrupt)
        })?;
        self.is_mid_pass = false;
        if let Some(recorder) = &mut self.recorder {
            recorder.passed(rows);
        }
        Ok(())
    }

    /// After a pass with guesses, takes the recurrences back to the end of its first `kept_rows`.
    pub fn drop_guesses(&mut self, threads: &mut Threads, kept_rows: usize) {
        let Self { weights, pool, scratch: Scratch { mixer, workers, .. }, batch, .. } = self;
        let [whole] = batch.segments() else { return };
        if kept_rows < whole.rows.len() {
            let kept = Segment { rows: 0..kept_rows, ..whole.clone() };
            let pass = Pass::exact(self.kernels, &weights.shape, workers, kept_rows);
            threads.enter(kept_rows, |team| {
                for layer in &weights.layers {
                    layer.mixer.replay(team, pass, &kept, mixer, pool);
                }
            });
        }
    }

    /// A whole step for a lone sequence: one pass over `tokens`, all of which are committed.
    #[expect(clippy::too_many_arguments, reason = "they are those of the three steps")]
    pub fn extend(
        &mut self,
        threads: &mut Threads,
        state: &mut State,
        tokens: &[u32],
        scored_rows: usize,
        shortcuts: Shortcuts,
        sink: &mut LogitSink,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        while state.cells_wanted(tokens.len(), &self.pool) > self.pool.free_cells() {
            assert!(state.forget_checkpoint(&mut self.pool), "the pool holds a context");
        }
        self.prepare(state, tokens, interrupt)?;
        self.batch.clear();
        self.batch.push(state, tokens, scored_rows);
        self.forward(threads, shortcuts, sink, interrupt)?;
        state.commit(tokens.len(), shortcuts.is_exact(), &mut self.pool);
        Ok(())
    }

    /// The totals of all passes so far.
    pub fn traffic(&self) -> Traffic {
        let flash_bytes = self.embedding_reader.as_ref().map_or(0, |reader| reader.flash_bytes);
        let gpu = self.weights.gpu.as_deref().map(Gpu::traffic).unwrap_or_default();
        self.store.traffic() + Traffic { flash_bytes, ..Traffic::default() } + gpu
    }

    /// Makes a clean start, if the last pass ended early.
    pub fn recover(&mut self, interrupt: &mut Interrupt) -> Result<()> {
        if self.is_mid_pass {
            self.store.abandon(interrupt)?;
            self.is_mid_pass = false;
        }
        Ok(())
    }
}
