//! A layer: a mixer, through which tokens see each other, and an FFN, wired to the residual stream.

use std::sync::Arc;

use platform::Team;

use super::attention::{Attention, AttentionScratch};
use super::ffn::{self, Ffn, FfnScratch};
use crate::error::{Interrupt, Result};
use crate::format::{self, Architecture};
use crate::offload::Gpu;
use crate::ops::{Batch, FixedSegment, Pass, Stream};
use crate::pipeline::{ClusterPipeline, FfnStore};
use crate::state::KvPool;

pub(crate) struct Layer {
    mixer: Attention,
    ffn: Ffn,
    /// Whether the FFN reads the layer's input, without what the mixer adds.
    is_parallel: bool,
}

/// All that a layer writes to. The layers of a pass use it in turn.
pub(crate) struct Workspace<'a> {
    pub batch: &'a mut Batch,
    pub stream: &'a mut Stream,
    pub attention: &'a mut AttentionScratch,
    pub ffn: &'a mut FfnScratch,
    pub kv: &'a mut KvPool,
}

impl Layer {
    /// The `index`-th of a model's `layers`.
    pub fn new(
        shape: &Architecture,
        layers: &[format::Layer],
        index: usize,
        fixed: &FixedSegment,
        gpu: Option<&Arc<Gpu>>,
    ) -> Self {
        Self {
            mixer: Attention::new(&layers[index], index, shape, fixed, gpu),
            ffn: Ffn::new(shape, layers, index, fixed, gpu),
            is_parallel: layers[index].parallel,
        }
    }

    pub fn ffn(&self) -> &Ffn {
        &self.ffn
    }

    /// Takes the batch through the layer, with the clusters of `store`.
    pub fn forward(
        &self,
        next: Option<&Self>,
        team: &Team,
        pass: Pass,
        workspace: &mut Workspace,
        store: &FfnStore,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        self.begin(next, team, pass, workspace, Some(&store.clusters))?;
        let Workspace { batch, stream, ffn: scratch, .. } = workspace;
        let pass = Pass { rows: batch.rows(), ..pass };
        ffn::add_clusters(&self.ffn, team, pass, stream, scratch, store, interrupt)?;
        self.end(team, pass, stream)
    }

    /// All that comes before the FFN's clusters: the mixer, and the FFN's norm and router. It asks
    /// `pipeline` for the clusters as soon as it knows which. Calibration has no pipeline.
    ///
    /// Without a `next` layer, it drops the rows that get no logits as soon as the mixer has
    /// remembered them: nothing would read the rest of their work.
    pub fn begin(
        &self,
        next: Option<&Self>,
        team: &Team,
        mut pass: Pass,
        Workspace { batch, stream, attention, ffn: scratch, kv }: &mut Workspace,
        pipeline: Option<&ClusterPipeline>,
    ) -> Result<()> {
        let Self { mixer, ffn, is_parallel } = self;
        let drops_rows = next.is_none()
            && batch.members().iter().any(|member| member.scored_rows < member.rows.len());
        if !drops_rows {
            ffn::route_early(ffn, team, pass, stream, scratch, pipeline);
        }
        let span = pass.span("attention", 0);
        mixer.remember(team, pass, batch, stream, attention, kv)?;
        if drops_rows {
            batch.keep_scored_rows(|from, to| {
                stream.residual.copy_row(from, to);
                attention.move_row(from, to);
            });
            pass.rows = batch.rows();
            ffn::route_early(ffn, team, pass, stream, scratch, pipeline);
        }
        pipeline.inspect(|pipeline| pipeline.pump());
        mixer.attend(team, pass, batch, attention, kv, &mut stream.mixed);
        if !is_parallel {
            mixer.add_output(team, pass, stream)?;
        }
        drop(span);
        ffn::read_input(ffn, next.map(|next| &next.ffn), team, pass, stream, scratch, pipeline)
    }

    /// All that comes after the FFN's clusters have been added to the residual stream.
    pub fn end(&self, team: &Team, pass: Pass, stream: &mut Stream) -> Result<()> {
        ffn::add_biases(&self.ffn, pass, &mut stream.residual);
        if self.is_parallel { self.mixer.add_output(team, pass, stream) } else { Ok(()) }
    }
}
