//! The one forward pass. It serves every family, because the architecture is data, and every kind
//! of work, because the batch is ragged.

use kernels::Kernels;

use crate::blocks::{LogitSink, PanelReader, Workspace};
use crate::error::{Interrupt, Result};
use crate::offload::Gpu;
use crate::ops::{Batch, Pass, Shortcuts};
use crate::pipeline::{FfnStore, Traffic};
use crate::scratch::Scratch;
use crate::state::{KvPool, State};
use crate::threads::Threads;
use crate::trace::Trace;
use crate::usage::UsageRecorder;
use crate::weights::Weights;

/// A model's weights, and the memory that passes over them use. It belongs to no sequence.
pub(crate) struct Transformer {
    pub weights: Weights,
    pub store: FfnStore,
    /// `None` if the embedding table is in memory.
    pub embedding_reader: Option<PanelReader>,
    pub kv: KvPool,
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
    /// Makes room in `state` for a pass over `tokens`. The pool must have the frames free.
    pub fn prepare(
        &mut self,
        state: &mut State,
        tokens: &[u32],
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        self.recover(interrupt)?;
        state.prepare(tokens, &mut self.kv, &mut || self.store.lend_page(interrupt))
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
        let Self { weights, store, embedding_reader, kv, scratch, batch, .. } = self;
        kv.return_unused_pages(|page| store.take_back(page));
        store.rebalance(interrupt)?;

        let Scratch { stream, attention, ffn, logits, workers } = scratch;
        let (kernels, shape, trace) = (self.kernels, &weights.shape, self.trace.as_ref());
        let (rows, choices) =
            (batch.rows(), self.recorder.as_ref().map(|recorder| &recorder.counts));
        let pass =
            Pass { kernels, shape, rows, shortcuts, workers, trace, choices, observer: None };
        self.is_mid_pass = true;
        threads.enter(pass.rows, |team| {
            let reader = embedding_reader.as_mut();
            weights.embedding.embed(pass, batch, &mut stream.residual, reader, interrupt)?;
            weights.rope.fill_angles(batch, &mut attention.angles);
            let workspace = &mut Workspace { batch, stream, attention, ffn, kv };
            for (index, layer) in weights.layers.iter().enumerate() {
                interrupt()?;
                let next = weights.layers.get(index + 1);
                layer.forward(next, team, pass, workspace, store, interrupt)?;
            }
            weights.head.score(team, pass, batch, stream, logits, sink, interrupt)
        })?;
        self.is_mid_pass = false;
        if let Some(recorder) = &mut self.recorder {
            recorder.passed(rows);
        }
        Ok(())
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
        self.prepare(state, tokens, interrupt)?;
        self.batch.clear();
        self.batch.push(state, tokens, scored_rows);
        self.forward(threads, shortcuts, sink, interrupt)?;
        state.commit(tokens.len(), shortcuts.is_exact(), &mut self.kv);
        Ok(())
    }

    /// The totals of all passes so far.
    pub fn traffic(&self) -> Traffic {
        let flash_bytes = self.embedding_reader.as_ref().map_or(0, |reader| reader.flash_bytes);
        let gpu = self.weights.gpu.as_deref().map(Gpu::traffic).unwrap_or_default();
        self.store.traffic() + Traffic { flash_bytes, ..Traffic::default() } + gpu
    }

    fn recover(&mut self, interrupt: &mut Interrupt) -> Result<()> {
        if self.is_mid_pass {
            self.store.abandon(interrupt)?;
            self.is_mid_pass = false;
        }
        Ok(())
    }
}
