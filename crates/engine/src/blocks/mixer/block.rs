//! What all mixers share: the way in from the residual stream, and the way back.

use kernels::{Activation, Grid};
use platform::Team;

use super::attention::Attention;
use super::latent::Latent;
use super::recurrent::Recurrent;
use super::scratch::MixerScratch;
use crate::blocks::Assembly;
use crate::error::{Interrupt, Result};
use crate::format;
use crate::ops::{Batch, Linear, Norm, Output, Pass, Segment, Site, Stream, quantize_input};
use crate::state::StatePool;

pub(crate) struct Mixer {
    norm: Norm,
    input: Linear,
    kind: Kind,
    output: Linear,
    post_norm: Option<Norm>,
}

enum Kind {
    Attention(Attention),
    Latent(Latent),
    Recurrent(Recurrent),
}

impl Mixer {
    /// The mixer of the `index`-th layer.
    pub fn new(assembly: Assembly, index: usize) -> Self {
        let Assembly { shape, layers, fixed, gpu, .. } = assembly;
        let layer = &layers[index];
        let kind = match &layer.mixer {
            format::Mixer::Attention(own) => Kind::Attention(Attention::new(own, assembly, index)),
            format::Mixer::Latent(own) => Kind::Latent(Latent::new(own, assembly, index)),
            _ => Kind::Recurrent(Recurrent::new(assembly, index)),
        };
        let (width, mixed_width) = (shape.width(), layer.mixer.mixed_width(shape));
        Self {
            norm: Norm::new(layer.mixer_norm, fixed),
            input: Linear::new(&layer.input, width, fixed, gpu, |split| &split.layers[index].input),
            kind,
            output: Linear::new(&layer.output, mixed_width, fixed, gpu, |split| {
                &split.layers[index].output
            }),
            post_norm: layer.mixer_post_norm.map(|norm| Norm::new(norm, fixed)),
        }
    }

    /// Projects every row, and writes what later tokens need of it into its sequence's state.
    #[expect(clippy::too_many_arguments, reason = "each is a separate borrow")]
    pub fn remember(
        &self,
        team: &Team,
        pass: Pass,
        batch: &Batch,
        stream: &mut Stream,
        scratch: &mut MixerScratch,
        pool: &mut StatePool,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        let rows = (0..pass.rows).map(|row| (row, ()));
        let observe = |row, (), values: &[f32]| pass.observe(Site::MixerInput, row, 0, values);
        self.norm.fill_input(team, pass, stream, rows, &self.input.column_scales, observe);
        let unscaled = Output::Replace { scale: 1.0 };
        self.input.apply(team, pass, &stream.input, &mut scratch.projected, unscaled, interrupt)?;
        match &self.kind {
            Kind::Attention(attention) => attention.remember(team, pass, batch, scratch, pool),
            Kind::Latent(latent) => latent.remember(pass, batch, scratch, pool),
            Kind::Recurrent(recurrent) => recurrent.remember(team, pass, batch, scratch, pool),
        }
        Ok(())
    }

    /// Writes a recurrence's snapshot again, from the first rows of a pass that had guesses.
    pub fn replay(
        &self,
        team: &Team,
        pass: Pass,
        kept: &Segment,
        scratch: &mut MixerScratch,
        pool: &mut StatePool,
    ) {
        if let Kind::Recurrent(recurrent) = &self.kind {
            recurrent.replay(team, pass, kept, scratch, pool);
        }
    }

    /// Fills each row of `mixed` with what the row takes from its sequence.
    #[expect(clippy::too_many_arguments, reason = "each is a separate borrow")]
    pub fn gather(
        &self,
        team: &Team,
        pass: Pass,
        batch: &Batch,
        scratch: &mut MixerScratch,
        pool: &mut StatePool,
        mixed: &mut Grid<Activation>,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        match &self.kind {
            Kind::Attention(attention) => attention.attend(team, pass, batch, scratch, pool),
            Kind::Latent(latent) => {
                latent.attend(team, pass, batch, scratch, pool, mixed, interrupt)?
            }
            Kind::Recurrent(_) => {}
        }
        let scratch = &*scratch;
        team.share(mixed.rows_mut(0..pass.rows).enumerate(), |(row, blocks), worker| {
            let floats = &mut pass.worker(worker).floats;
            let (gathered, spare) = floats.split_at_mut(self.output.columns);
            gathered.fill(0.0);
            match &self.kind {
                Kind::Attention(attention) => attention.output(pass, row, scratch, gathered),
                Kind::Latent(latent) => latent.output(row, scratch, gathered),
                Kind::Recurrent(recurrent) => recurrent.output(pass, row, scratch, gathered, spare),
            }
            pass.observe(Site::MixerOutput, row, 0, gathered);
            quantize_input(pass.kernels, gathered, &self.output.column_scales, blocks);
        });
        Ok(())
    }

    /// Projects what the rows gathered, and adds it to the residual stream.
    pub fn add_output(
        &self,
        team: &Team,
        pass: Pass,
        stream: &mut Stream,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        let (Stream { mixed, residual, branch, .. }, scale) =
            (&mut *stream, pass.shape.residual_scale);
        let Some(norm) = &self.post_norm else {
            return self.output.apply(
                team,
                pass,
                mixed,
                residual,
                Output::Add { scale },
                interrupt,
            );
        };
        self.output.apply(team, pass, mixed, branch, Output::Replace { scale }, interrupt)?;
        norm.add_branch(team, pass, stream);
        Ok(())
    }
}
