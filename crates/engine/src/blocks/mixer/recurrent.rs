//! The mixers that remember a sequence in a state of fixed size.
//!
//! A pass never updates a snapshot in place. It reads one and writes the next, so a pass that ends
//! early has changed nothing, and a checkpoint is only a snapshot that is kept.

use platform::Team;

use super::convolution::Convolution;
use super::scan::{Kind, Scan};
use super::scratch::MixerScratch;
use crate::blocks::Assembly;
use crate::format::{Mamba, Mixer};
use crate::limits::MAX_DECODE_ROWS;
use crate::ops::{Batch, Pass, Segment};
use crate::state::StatePool;

pub(super) struct Recurrent {
    convolution: Convolution,
    /// `None` in LFM2, whose convolution has a gate on each side instead.
    scan: Option<Scan>,
    /// Where the layer's rows start in the log of a pass with guesses.
    first_log_row: usize,
}

impl Recurrent {
    /// The mixer of the `index`-th layer, which must be recurrent.
    pub fn new(Assembly { shape, layers, state, fixed, .. }: Assembly, index: usize) -> Self {
        let tiles = state.layers[index];
        let scanned = |scan: crate::format::Scan, kind| {
            let convolution =
                Convolution::new(scan.convolution, scan.channels(), true, tiles.history, fixed);
            (convolution, Some(Scan::new(scan, kind, tiles.heads, fixed)))
        };
        let (convolution, scan) = match layers[index].mixer {
            Mixer::Convolution(own) => {
                (Convolution::new(own, shape.hidden, false, tiles.history, fixed), None)
            }
            Mixer::DeltaNet(scan) => scanned(scan, Kind::DeltaNet),
            Mixer::Mamba(Mamba { scan, skips, step_limits }) => {
                scanned(scan, Kind::Mamba { skips: fixed.values(skips), step_limits })
            }
            Mixer::Attention(_) | Mixer::Latent(_) => unreachable!("the mixer is recurrent"),
        };
        let earlier = layers[..index].iter().filter(|layer| layer.mixer.is_recurrent()).count();
        Self { convolution, scan, first_log_row: earlier * MAX_DECODE_ROWS }
    }

    /// Takes every sequence's state through its projected rows.
    pub fn remember(
        &self,
        team: &Team,
        pass: Pass,
        batch: &Batch,
        scratch: &mut MixerScratch,
        pool: &mut StatePool,
    ) {
        if batch.has_guesses {
            // A pass with guesses has one sequence, so its rows are the batch's first.
            let logged = scratch.log.rows_mut(self.first_log_row..self.first_log_row + pass.rows);
            for (row, logged) in logged.enumerate() {
                logged.copy_from_slice(&scratch.projected.row(row)[..logged.len()]);
            }
        }
        self.advance(team, pass, batch.segments(), scratch, pool);
    }

    /// Takes the state through the rows that were `kept` of the last pass, which had guesses.
    pub fn replay(
        &self,
        team: &Team,
        pass: Pass,
        kept: &Segment,
        scratch: &mut MixerScratch,
        pool: &mut StatePool,
    ) {
        for (row, log_row) in scratch.projected.rows_mut(0..pass.rows).zip(self.first_log_row..) {
            let logged = scratch.log.row(log_row);
            row[..logged.len()].copy_from_slice(logged);
        }
        self.advance(team, pass, std::slice::from_ref(kept), scratch, pool);
    }

    fn advance(
        &self,
        team: &Team,
        pass: Pass,
        segments: &[Segment],
        scratch: &mut MixerScratch,
        pool: &mut StatePool,
    ) {
        if self.scan.is_none() {
            team.share(scratch.projected.rows_mut(0..pass.rows), |row, _| {
                let (gates, inputs) = row.split_at_mut(self.convolution.width);
                gates.iter_mut().zip(inputs).for_each(|(gate, input)| *gate *= *input);
            });
        }
        for segment in segments {
            self.convolution.apply(team, pass, segment, &mut scratch.projected, pool);
        }
        let Some(scan) = &self.scan else { return };
        scan.normalize_rows(team, pass, &mut scratch.projected);
        segments.iter().for_each(|segment| scan.advance(team, pass, segment, scratch, pool));
    }

    /// Fills `gathered` with a row's output. `spare` is room to work in.
    pub fn output(
        &self,
        pass: Pass,
        row: usize,
        scratch: &MixerScratch,
        gathered: &mut [f32],
        spare: &mut [f32],
    ) {
        if let Some(scan) = &self.scan {
            return scan.output(pass, row, scratch, gathered, spare);
        }
        let (outputs, gates) = scratch.projected.row(row).split_at(2 * self.convolution.width);
        for ((gathered, output), gate) in gathered.iter_mut().zip(outputs).zip(gates) {
            *gathered = output * gate;
        }
    }
}
