//! The short causal convolution that every recurrent mixer has.

use kernels::{Filter, Grid, padded};
use platform::Team;

use crate::format;
use crate::ops::{FixedSegment, Pass, Segment, Values};
use crate::state::{CONVOLUTION_STRIP, StatePool, Tiles};

pub(super) struct Convolution {
    weights: Values<f32>,
    taps: usize,
    /// The number of channels, with padding.
    pub width: usize,
    /// Whether the outputs go through SiLU.
    has_silu: bool,
    history: Tiles,
}

impl Convolution {
    pub fn new(
        format::Convolution { taps, weights }: format::Convolution,
        channels: usize,
        has_silu: bool,
        history: Tiles,
        fixed: &FixedSegment,
    ) -> Self {
        Self { weights: fixed.values(weights), taps, width: padded(channels), has_silu, history }
    }

    /// Replaces the first columns of the segment's `rows` by their convolution. A task is a strip.
    pub fn apply(
        &self,
        team: &Team,
        Pass { kernels, .. }: Pass,
        segment: &Segment,
        rows: &mut Grid<f32>,
        pool: &mut StatePool,
    ) {
        let histories = pool.carry(segment.source, segment.target, self.history);
        let strips = rows.stripes(self.width, CONVOLUTION_STRIP);
        team.share(strips.zip(histories), |(mut strip, history), _| {
            let channels = strip.columns();
            let weights = &self.weights[channels.start..];
            let filter = Filter { weights, stride: self.width, taps: self.taps };
            let history = &mut history.open()[..(self.taps - 1) * channels.len()];
            for row in segment.rows.clone() {
                kernels.convolve(filter, history, strip.row(row));
                if self.has_silu {
                    kernels.silu(strip.row(row));
                }
            }
        });
    }
}
