//! The heads of a gated delta net and of Mamba-2, each of which remembers a matrix.
//!
//! Yang et al., arXiv 2412.06464, describe the first, and Dao and Gu, arXiv 2405.21060, the second.

use kernels::{Grid, LANES, ScanRule, ScanStep, inverse_rms, normalize_heads, padded};
use platform::Team;

use super::scratch::{MAX_STEPS, MixerScratch};
use crate::format::{self, sigmoid};
use crate::ops::{FixedSegment, Pass, Segment, Values, add_weighted};
use crate::state::{StatePool, Tiles};

/// Added to the sum of the squares of a delta net's query or key, before it is scaled to length 1.
const LENGTH_EPSILON: f32 = 1e-6;
/// A smaller decay counts as 0, because it would fill the state with slow, subnormal numbers.
const LEAST_DECAY: f32 = 1e-20;

pub(super) struct Scan {
    shape: format::Scan,
    kind: Kind,
    /// The biases of the heads' steps, and then their rates of decay.
    decays: Values<f32>,
    gains: Values<f32>,
    starts: RowStarts,
    tiles: Tiles,
}

pub(super) enum Kind {
    DeltaNet,
    Mamba { skips: Values<f32>, step_limits: [f32; 2] },
}

/// Where each part of a projected row starts.
#[derive(Clone, Copy)]
struct RowStarts {
    queries: usize,
    keys: usize,
    values: usize,
    gates: usize,
    steps: usize,
    /// Only a delta net has strengths.
    strengths: usize,
}

impl Scan {
    pub fn new(shape: format::Scan, kind: Kind, tiles: Tiles, fixed: &FixedSegment) -> Self {
        let [queries, keys, values] = match kind {
            Kind::DeltaNet => [0, shape.keys(), 2 * shape.keys()],
            Kind::Mamba { .. } => [shape.values() + shape.keys(), shape.values(), 0],
        };
        let gates = padded(shape.channels());
        let steps = gates + padded(shape.values());
        let strengths = steps + padded(shape.heads);
        let starts = RowStarts { queries, keys, values, gates, steps, strengths };
        let (decays, gains) = (fixed.values(shape.decays), fixed.values(shape.norm));
        Self { shape, kind, decays, gains, starts, tiles }
    }

    fn head_width(&self) -> usize {
        self.shape.value_dim.next_multiple_of(LANES)
    }

    /// Scales a delta net's keys to length 1, and its queries to 1 over the root of their width.
    pub fn normalize_rows(&self, team: &Team, pass: Pass, projected: &mut Grid<f32>) {
        let Kind::DeltaNet = self.kind else { return };
        let format::Scan { key_heads, key_dim, .. } = self.shape;
        let per_root = (key_dim as f32).sqrt().recip();
        team.share(projected.rows_mut(0..pass.rows), |row, _| {
            for (index, head) in row.chunks_exact_mut(key_dim).take(2 * key_heads).enumerate() {
                let length = if index < key_heads { per_root } else { 1.0 };
                let scale = length * per_root * inverse_rms(head, LENGTH_EPSILON / key_dim as f32);
                head.iter_mut().for_each(|value| *value *= scale);
            }
        });
    }

    /// Takes every head through the segment's rows. A task is a head.
    pub fn advance(
        &self,
        team: &Team,
        pass: Pass,
        segment: &Segment,
        MixerScratch { projected, head_outputs, .. }: &mut MixerScratch,
        pool: &mut StatePool,
    ) {
        let (rows, width) = (&segment.rows, self.head_width());
        let rule = if let Kind::DeltaNet = self.kind { ScanRule::Delta } else { ScanRule::Add };
        let stripes = head_outputs.stripes(self.shape.heads * width, width);
        let states = pool.carry(segment.source, segment.target, self.tiles);
        team.share(stripes.zip(states).enumerate(), |(head, (mut stripe, state)), worker| {
            let (mut earlier, state) = state.open_uncopied();
            let floats = &mut pass.worker(worker).floats;
            for first in rows.clone().step_by(MAX_STEPS) {
                let steps =
                    &mut [ScanStep::default(); MAX_STEPS][..MAX_STEPS.min(rows.end - first)];
                for (step, row) in steps.iter_mut().zip(first..) {
                    *step = self.step(head, projected.row(row));
                }
                let outputs = &mut floats[..steps.len() * width];
                pass.kernels.scan(rule, earlier.take(), state, steps, outputs);
                for (output, row) in outputs.chunks_exact(width).zip(first..) {
                    stripe.row(row).copy_from_slice(output);
                }
            }
        });
    }

    /// What a projected `row` gives one head.
    fn step<'a>(&self, head: usize, row: &'a [f32]) -> ScanStep<'a> {
        let format::Scan { heads, key_heads, key_dim, value_dim, alternates, .. } = self.shape;
        let key_head = if alternates { head % key_heads } else { head / (heads / key_heads) };
        let raw_step = row[self.starts.steps + head] + self.decays[head];
        let softplus = raw_step.max(0.0) + (-raw_step.abs()).exp().ln_1p();
        let (step, strength) = match self.kind {
            Kind::DeltaNet => (softplus, sigmoid(row[self.starts.strengths + head])),
            Kind::Mamba { step_limits: [least, greatest], .. } => {
                let step = softplus.clamp(least, greatest);
                (step, step)
            }
        };
        let decay = (self.decays[heads + head] * step).exp();
        ScanStep {
            query: &row[self.starts.queries + key_head * key_dim..][..key_dim],
            key: &row[self.starts.keys + key_head * key_dim..][..key_dim],
            value: &row[self.starts.values + head * value_dim..][..value_dim],
            decay: if decay < LEAST_DECAY { 0.0 } else { decay },
            strength,
        }
    }

    /// Puts a row's heads side by side, gated and normalized. `spare` is as long as `gathered`.
    pub fn output(
        &self,
        pass: Pass,
        row: usize,
        scratch: &MixerScratch,
        gathered: &mut [f32],
        spare: &mut [f32],
    ) {
        let (projected, dim) = (scratch.projected.row(row), self.shape.value_dim);
        let gates = &mut spare[..gathered.len()];
        gates.copy_from_slice(&projected[self.starts.gates..][..gathered.len()]);
        pass.kernels.silu(gates);
        let gate =
            |outputs: &mut [f32]| outputs.iter_mut().zip(&*gates).for_each(|(x, gate)| *x *= gate);

        let (outputs, epsilon) = (&mut gathered[..self.shape.values()], pass.shape.norm_epsilon);
        let heads = scratch.head_outputs.row(row).chunks(self.head_width());
        outputs
            .chunks_exact_mut(dim)
            .zip(heads)
            .for_each(|(to, from)| to.copy_from_slice(&from[..dim]));
        match &self.kind {
            Kind::DeltaNet => {
                normalize_heads(outputs, &self.gains, epsilon);
                gate(outputs);
            }
            Kind::Mamba { skips, .. } => {
                let values = projected[self.starts.values..].chunks(dim);
                for ((output, value), &skip) in
                    outputs.chunks_exact_mut(dim).zip(values).zip(&**skips)
                {
                    add_weighted(output, skip, value);
                }
                gate(outputs);
                let group = outputs.len() / self.shape.key_heads;
                for (outputs, gains) in outputs.chunks_mut(group).zip(self.gains.chunks(group)) {
                    normalize_heads(outputs, gains, epsilon);
                }
            }
        }
    }
}
