//! A layer: a mixer, through which tokens see each other, and an FFN, wired to the residual stream.

use platform::Team;

use super::assembly::Assembly;
use super::ffn::{self, Ffn, FfnScratch};
use super::layer_embeddings::EmbeddingGate;
use super::mixer::{Mixer, MixerScratch};
use crate::error::{Interrupt, Result};
use crate::format::{self, KvSource};
use crate::ops::{Batch, Pass, Stream, Values};
use crate::pipeline::WeightStore;
use crate::state::StatePool;

pub(crate) struct Layer {
    pub mixer: Mixer,
    pub ffn: Option<Ffn>,
    /// Whether the FFN reads the layer's input, without what the mixer adds.
    is_parallel: bool,
    embedding_gate: Option<EmbeddingGate>,
    /// Multiplies the residual stream at the end, if there is one.
    output_scale: Values<f32>,
    /// Whether no later layer writes to a sequence's state.
    is_last_to_remember: bool,
}

/// All that a layer writes to. The layers of a pass use it in turn.
pub(crate) struct Workspace<'a> {
    pub batch: &'a mut Batch,
    pub stream: &'a mut Stream,
    pub mixer: &'a mut MixerScratch,
    pub ffn: &'a mut FfnScratch,
    pub pool: &'a mut StatePool,
}

impl Layer {
    /// The `index`-th of a model's layers.
    pub fn new(assembly: Assembly, index: usize) -> Self {
        let layer = &assembly.layers[index];
        let remembers = |layer: &format::Layer| match &layer.mixer {
            format::Mixer::Attention(own) => !matches!(own.source, KvSource::Layer(_)),
            _ => true,
        };
        let embedding_gate = layer.embedding_gate.as_ref();
        Self {
            mixer: Mixer::new(assembly, index),
            ffn: Ffn::new(assembly, index),
            is_parallel: layer.parallel,
            embedding_gate: embedding_gate.map(|gate| EmbeddingGate::new(gate, assembly, index)),
            output_scale: assembly.fixed.values(layer.output_scale),
            is_last_to_remember: assembly.layers.iter().rposition(remembers) == Some(index),
        }
    }

    /// Takes the batch through the layer, with the clusters of `store`.
    pub fn forward(
        &self,
        later_layers: &[Self],
        team: &Team,
        pass: Pass,
        workspace: &mut Workspace,
        store: &WeightStore,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        // Experts are not guessed for rows that will have been dropped.
        let with_all_rows = |layer: &&Self| !layer.drops_rows(workspace.batch);
        let next_ffn =
            later_layers.iter().take_while(with_all_rows).find_map(|layer| layer.ffn.as_ref());
        self.begin(next_ffn, team, pass, workspace, interrupt)?;
        let Workspace { batch, stream, mixer, ffn: scratch, .. } = workspace;
        let pass = Pass { rows: batch.rows(), ..pass };
        if let Some(ffn) = &self.ffn {
            ffn::add_clusters(ffn, team, pass, stream, scratch, store, interrupt)?;
        }
        self.end(team, pass, stream, scratch, interrupt)?;
        if let Some(gate) = &self.embedding_gate {
            gate.add(team, pass, stream, &mut mixer.projected, interrupt)?;
        }
        self.scale(pass, stream);
        Ok(())
    }

    /// All that comes before the FFN's clusters: the mixer, and the FFN's norm and router. It asks
    /// the pass's pipeline, if there is one, for the clusters as soon as it knows which.
    ///
    /// The last layer to remember the rows then drops those that get no logits: nothing would read
    /// the rest of their work.
    pub fn begin(
        &self,
        next_ffn: Option<&Ffn>,
        team: &Team,
        pass: Pass,
        Workspace { batch, stream, mixer: mixer_scratch, ffn: scratch, pool }: &mut Workspace,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        let Self { mixer, ffn, is_parallel, .. } = self;
        let mut pass = Pass { rows: batch.rows(), ..pass };
        let drops_rows = self.drops_rows(batch);
        if let Some(ffn) = ffn.as_ref().filter(|_| !drops_rows) {
            ffn::route_early(ffn, team, pass, stream, scratch);
        }
        let span = pass.span("attention", 0);
        mixer.remember(team, pass, batch, stream, mixer_scratch, pool, interrupt)?;
        if drops_rows {
            batch.keep_scored_rows(|from, to| {
                stream.move_row(from, to);
                mixer_scratch.move_row(from, to);
            });
            mixer_scratch.angles.forget();
            pass.rows = batch.rows();
            if let Some(ffn) = ffn {
                ffn::route_early(ffn, team, pass, stream, scratch);
            }
        }
        pass.pipeline.inspect(|pipeline| pipeline.pump());
        mixer.gather(team, pass, batch, mixer_scratch, pool, &mut stream.mixed, interrupt)?;
        if !is_parallel {
            mixer.add_output(team, pass, stream, interrupt)?;
        }
        drop(span);
        let Some(ffn) = ffn else { return Ok(()) };
        ffn::read_input(ffn, next_ffn, team, pass, stream, scratch)
    }

    fn drops_rows(&self, batch: &Batch) -> bool {
        self.is_last_to_remember
            && batch.members().iter().any(|member| member.scored_rows < member.rows.len())
    }

    /// Finishes the FFN and the mixer, once the FFN's clusters have been added up.
    pub fn end(
        &self,
        team: &Team,
        pass: Pass,
        stream: &mut Stream,
        scratch: &FfnScratch,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        if let Some(ffn) = &self.ffn {
            ffn::finish(ffn, team, pass, stream, scratch);
        }
        if self.is_parallel { self.mixer.add_output(team, pass, stream, interrupt) } else { Ok(()) }
    }

    /// The layer's last step.
    pub fn scale(&self, pass: Pass, stream: &mut Stream) {
        if let [scale] = self.output_scale[..] {
            stream.residual.rows_mut(0..pass.rows).flatten().for_each(|value| *value *= scale);
        }
    }
}
