//! The head, which turns the last hidden state into logits.

use std::sync::Arc;

use kernels::Grid;
use platform::Team;

use crate::error::{Interrupt, Result};
use crate::format::Header;
use crate::limits::MAX_DECODE_ROWS;
use crate::offload::Gpu;
use crate::ops::{Batch, FixedSegment, Linear, Norm, Output, Pass, Stream};

/// Takes a member's index in the batch, a position in its sequence, and that position's logits.
pub(crate) type LogitSink<'a> = dyn FnMut(usize, usize, &[f32]) + 'a;

/// The logits that one task caps.
const CAP_STRIPE: usize = 8192;

pub(crate) struct Head {
    norm: Norm,
    linear: Linear,
}

impl Head {
    pub fn new(header: &Header, fixed: &FixedSegment, gpu: Option<&Arc<Gpu>>) -> Self {
        let width = header.architecture.width();
        Self {
            norm: Norm::new(header.head_norm, fixed),
            linear: Linear::new(&header.head, width, fixed, gpu, |split| &split.head),
        }
    }

    /// Passes `sink` the logits of each scored row, in order. The batch has no other rows by now.
    ///
    /// A row of logits is large, so `logits` holds only as many as one sweep of the head gives.
    #[expect(clippy::too_many_arguments, reason = "each is a separate borrow")]
    pub fn score(
        &self,
        team: &Team,
        pass: Pass,
        batch: &Batch,
        stream: &mut Stream,
        logits: &mut Grid<f32>,
        sink: &mut LogitSink,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        let _span = pass.span("head", 0);
        let scored_rows = batch.members().iter().map(|member| member.scored_rows).sum();
        let mut owners = batch.members().iter().enumerate().flat_map(|(index, member)| {
            (member.start..member.start + member.scored_rows).map(move |position| (index, position))
        });
        let output = Output::Replace { scale: pass.shape.logit_scale };
        for first_row in (0..scored_rows).step_by(MAX_DECODE_ROWS) {
            interrupt()?;
            let sweep = Pass { rows: MAX_DECODE_ROWS.min(scored_rows - first_row), ..pass };
            let rows = (first_row..first_row + sweep.rows).map(|row| (row, ()));
            self.norm.fill_input(
                team,
                sweep,
                stream,
                rows,
                &self.linear.column_scales,
                |_, (), _| {},
            );
            self.linear.apply(team, sweep, &stream.input, logits, output, interrupt)?;
            if let Some(cap) = pass.shape.logit_cap {
                team.share(logits.stripes(logits.width(), CAP_STRIPE), |mut stripe, _| {
                    for row in 0..sweep.rows {
                        // tanh(x) = 2 sigmoid(2x) - 1
                        pass.kernels.sigmoid(stripe.row(row), 2.0 / cap);
                        stripe.row(row).iter_mut().for_each(|x| *x = cap * (2.0 * *x - 1.0));
                    }
                });
            }
            for (row, (member, position)) in (0..sweep.rows).zip(&mut owners) {
                sink(member, position, &logits.row(row)[..pass.shape.vocabulary]);
            }
        }
        Ok(())
    }
}
