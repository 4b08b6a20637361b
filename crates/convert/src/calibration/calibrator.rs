//! Has the engine take the calibration text through one layer after another, and watches.

use engine::calibration::{Calibration, Site};
use kernels::padded;

use super::expert::ExpertFeeder;
use super::observation::Observation;
use super::sketch::InputSketch;
use super::text::{Visit, Windows};
use super::weights::{column_squares, embeddings, without_clusters};
use crate::Result;
use crate::blueprint::{Blueprint, Layer};
use crate::columns::Squares;
use crate::rows::Rows;
use crate::sections::Workshop;

pub(crate) struct Calibrator<'a, 'm> {
    workshop: Workshop<'a, 'm>,
    blueprint: &'a Blueprint,
    engine: Calibration,
    /// One for each token of the text.
    visits: Vec<Visit>,
    /// Whether the weights will be rounded to under 8 bits, which needs more of their inputs.
    is_narrow: bool,
}

impl<'a, 'm> Calibrator<'a, 'm> {
    /// Starts from the embeddings of `text`, or from a residual stream that was `saved`.
    pub fn new(
        workshop: Workshop<'a, 'm>,
        blueprint: &'a Blueprint,
        text: &[u32],
        bos: Option<u32>,
        is_narrow: bool,
        saved: Option<Vec<f32>>,
    ) -> Result<Self> {
        let (shape, threads) = (blueprint.architecture, workshop.pool.current_num_threads());
        let windows = Windows::new(text, bos, shape.context_limit);
        let residual =
            saved.map_or_else(|| embeddings(workshop.checkpoint, blueprint, &windows), Ok)?;
        let engine = Calibration::new(shape, &windows.ids, windows.length, &residual, threads)?;
        Ok(Self { workshop, blueprint, engine, visits: windows.visits(), is_narrow })
    }

    /// The residual stream after the layers so far, from which a conversion can resume.
    pub fn residual(&self) -> Vec<f32> {
        Vec::from_iter(self.engine.residual()).concat()
    }

    /// Takes the text through the next layer.
    pub fn observe(&mut self, layer: &Layer) -> Result<Observation> {
        let Self { workshop, blueprint, ref mut engine, ref visits, is_narrow } = *self;
        let (shape, tokens) = (blueprint.architecture, visits.len());
        let width = shape.width();

        let mixer_emphasis = emphasis(engine.residual());
        let sketch = |width| InputSketch::new(workshop.pool, width, is_narrow);
        let (mut mixer_inputs, mut shared_inputs) = (sketch(width), sketch(width));
        let mut output_inputs = sketch(padded(layer.output.weights.columns()));
        let mut input = Rows { values: Vec::with_capacity(tokens * width), width };
        let see = &mut |site, token: usize, values: &[f32]| match site {
            Site::MixerInput => mixer_inputs.add(values, mixer_emphasis[token]),
            Site::MixerOutput => output_inputs.add(values, mixer_emphasis[token]),
            Site::FfnInput => input.values.extend(values),
            Site::SharedInput => shared_inputs.add(values, mixer_emphasis[token]),
            Site::Gates | Site::Ups => unreachable!("no cluster has been computed"),
        };
        let stored = without_clusters(workshop, blueprint, layer)?;
        let mut open = engine.begin_layer(stored, see, &mut || workshop.meter.poll())?;

        let mixer = mixer_inputs.into_columns(column_squares(workshop, &layer.input)?);
        let output = std::slice::from_ref(&layer.output);
        let output = output_inputs.into_columns(column_squares(workshop, output)?);

        let residual = Rows { values: Vec::from_iter(open.residual()).concat(), width };
        let (emphasis, mut ffn_inputs) = (&emphasis(open.residual()), sketch(width));
        (0..tokens).for_each(|token| ffn_inputs.add(input.row(token), emphasis[token]));
        let weight_squares = Squares::zeros(width);
        let mut feeder =
            ExpertFeeder { workshop, shape, visits, emphasis, is_narrow, weight_squares };
        let feed = |(index, expert)| feeder.feed(&mut open, index, expert);
        let mut experts: Vec<_> =
            layer.ffn.routed().iter().enumerate().map(feed).collect::<Result<_>>()?;
        let ffn = ffn_inputs
            .into_columns(std::mem::replace(&mut feeder.weight_squares, Squares::zeros(width)));
        let mut shared = None;
        if let Some(expert) = layer.ffn.experts.get(experts.len()) {
            experts.push(feeder.feed(&mut open, experts.len(), expert)?);
            shared = Some(shared_inputs.into_columns(feeder.weight_squares));
        }
        open.end()?;
        Ok(Observation { mixer, output, ffn, shared, residual, input, experts })
    }
}

/// How much an error counts in each token: the next norm divides it by the residual's size.
/// This also keeps the huge activations of a window's first token from drowning the others.
fn emphasis<'a>(residual: impl Iterator<Item = &'a [f32]>) -> Vec<f32> {
    let energy = |row: &[f32]| row.iter().map(|value| value * value).sum::<f32>();
    residual.map(|row| energy(row).max(1e-12).recip()).collect()
}
