//! A layer: a mixer, through which tokens see each other, and an FFN, wired to the residual stream.

use std::sync::Arc;

use platform::Team;

use super::attention::{Attention, AttentionScratch};
use super::ffn::{self, Ffn, FfnScratch};
use crate::error::{Interrupt, Result};
use crate::format::Header;
use crate::offload::Gpu;
use crate::ops::{Batch, FixedSegment, Pass, Stream};
use crate::pipeline::FfnStore;
use crate::state::KvPool;

pub(crate) struct Layer {
    mixer: Attention,
    ffn: Ffn,
    /// Whether the FFN reads the layer's input, without what the mixer adds.
    is_parallel: bool,
}

/// The scratch that all layers use in turn.
pub(crate) struct LayerScratch {
    pub stream: Stream,
    pub attention: AttentionScratch,
    pub ffn: FfnScratch,
}

impl Layer {
    pub fn new(
        header: &Header,
        index: usize,
        fixed: &FixedSegment,
        gpu: Option<&Arc<Gpu>>,
    ) -> Self {
        let layer = &header.layers[index];
        Self {
            mixer: Attention::new(layer, index, &header.architecture, fixed, gpu),
            ffn: Ffn::new(header, index, fixed, gpu),
            is_parallel: layer.parallel,
        }
    }

    /// Takes the batch through the layer. Without a `next` layer, it drops the rows that get no
    /// logits as soon as the mixer has remembered them: nothing would read the rest of their work.
    #[expect(clippy::too_many_arguments, reason = "each is a separate borrow")]
    pub fn forward(
        &self,
        next: Option<&Self>,
        team: &Team,
        mut pass: Pass,
        batch: &mut Batch,
        LayerScratch { stream, attention, ffn: scratch }: &mut LayerScratch,
        kv: &mut KvPool,
        store: &FfnStore,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        let Self { mixer, ffn, is_parallel } = self;
        let drops_rows = next.is_none()
            && batch.members().iter().any(|member| member.scored_rows < member.rows.len());
        if !drops_rows {
            ffn::route_early(ffn, team, pass, stream, scratch, store);
        }
        let span = pass.span("attention", 0);
        mixer.remember(team, pass, batch, stream, attention, kv)?;
        if drops_rows {
            batch.keep_scored_rows(|from, to| {
                stream.residual.copy_row(from, to);
                attention.move_row(from, to);
            });
            pass.rows = batch.rows();
            ffn::route_early(ffn, team, pass, stream, scratch, store);
        }
        store.clusters.pump();
        mixer.attend(team, pass, batch, attention, kv);
        if !is_parallel {
            mixer.add_output(team, pass, attention, &mut stream.residual)?;
        }
        drop(span);

        ffn::read_input(ffn, next.map(|next| &next.ffn), team, pass, stream, scratch, store)?;
        let Stream { residual, input } = stream;
        ffn::add_output(ffn, team, pass, input, residual, scratch, store, interrupt)?;
        if *is_parallel {
            mixer.add_output(team, pass, attention, residual)?;
        }
        Ok(())
    }
}
