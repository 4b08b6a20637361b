//! Runs calibration text through the checkpoint, one layer at a time, and sees what fires
//! and how large each matrix's inputs are.
//!
//! Weights are read in pieces and rounded to 8 bits on the way, so the memory depends on the
//! number of tokens and on one layer's widths, and not on the size of the model.

mod attention;
mod feed_forward;
mod firing;
mod miss_curve;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use engine::Interrupt;
use kernels::{Activation, BLOCK, Encoding, Kernels, LANES, MAX_INPUTS, Matrix, padded};
use rayon::prelude::*;

pub(crate) use self::firing::{Firings, Visit};
pub(crate) use self::miss_curve::MissCurve;
use crate::Result;
use crate::blueprint::{Blueprint, Layer};
use crate::checkpoint::Checkpoint;
use crate::columns::{Columns, Squares};
use crate::pieces::{PIECE_WEIGHTS, ranges};
use crate::quantize::quantize;
use crate::view::{Affine, View};

/// Prose, chat, code and several languages, written for this project.
pub(crate) const DEFAULT_TEXT: &str = include_str!("calibration.txt");
pub(crate) const MIN_TOKENS: usize = 128;
pub(crate) const MAX_TOKENS: usize = 4096;

/// One row of floats for each calibration token.
#[derive(Clone)]
pub(crate) struct Rows {
    pub values: Vec<f32>,
    pub width: usize,
}

impl Rows {
    fn zeros(count: usize, width: usize) -> Self {
        Self { values: vec![0.0; count * width], width }
    }

    pub fn row(&self, index: usize) -> &[f32] {
        &self.values[index * self.width..][..self.width]
    }

    pub fn quantized(&self) -> Vec<Activation> {
        let mut blocks = vec![Activation::default(); self.values.len() / BLOCK];
        Kernels::best().quantize(&self.values, &mut blocks);
        blocks
    }

    fn add(&mut self, index: usize, weight: f32, other: &[f32]) {
        let row = &mut self.values[index * self.width..][..self.width];
        row.iter_mut().zip(other).for_each(|(value, other)| *value += weight * other);
    }
}

/// Adds `weights` times each of a few `inputs` to the start of its row of `outputs`.
pub(crate) fn multiply(
    weights: Matrix,
    inputs: &[&[Activation]],
    outputs: &mut [f32],
    stride: usize,
) {
    Kernels::best().multiply(weights, inputs, |input, row, sums| {
        let outputs = &mut outputs[input * stride + row..][..LANES];
        outputs.iter_mut().zip(sums).for_each(|(output, sum)| *output += sum);
    });
}

/// What one layer did.
pub(crate) struct Observation {
    /// Of query, key and value, of attention's output, and of every expert's gate and up.
    pub columns: [Columns; 3],
    /// The residual stream before the FFN's norm, and after it.
    pub residual: Rows,
    pub input: Rows,
    pub experts: Vec<Firings>,
}

pub(crate) struct Profiler<'a> {
    checkpoint: &'a Checkpoint<'a>,
    blueprint: &'a Blueprint,
    pool: &'a rayon::ThreadPool,
    residual: Rows,
    tokens: usize,
    visits: Vec<Visit>,
    /// The text runs in windows of this many tokens, each from an empty context.
    window: usize,
}

/// Holds out every fourth window, and every fourth id in order of frequency.
fn visits(ids: &[usize], window: usize) -> Vec<Visit> {
    let mut counts = BTreeMap::<usize, usize>::new();
    ids.iter().for_each(|&id| *counts.entry(id).or_default() += 1);
    let mut ranked = Vec::from_iter(counts);
    ranked.sort_by_key(|&(_, count)| Reverse(count));
    let unseen: BTreeSet<_> = ranked.iter().skip(3).step_by(4).map(|&(id, _)| id).collect();
    let visit = |(token, id)| Visit {
        token,
        held_out: token / window % 4 == 3,
        unseen: unseen.contains(id),
    };
    ids.iter().enumerate().map(visit).collect()
}

fn embed(
    checkpoint: &Checkpoint,
    blueprint: &Blueprint,
    ids: &[usize],
    window: usize,
) -> Result<Vec<f32>> {
    let table = blueprint.embedding.as_ref().unwrap_or(&blueprint.head.weights);
    let mut values = checkpoint.gather_rows(table, ids)?;
    values.iter_mut().for_each(|value| *value *= blueprint.architecture.embedding_scale);
    if let Some(positions) = &blueprint.positions {
        let learned = checkpoint.gather_rows(positions, &Vec::from_iter(0..window))?;
        values.iter_mut().zip(learned.iter().cycle()).for_each(|(value, own)| *value += own);
    }
    Ok(values)
}

impl<'a> Profiler<'a> {
    /// Starts from the embeddings, or from a residual stream that was `saved`.
    pub fn new(
        checkpoint: &'a Checkpoint<'a>,
        blueprint: &'a Blueprint,
        pool: &'a rayon::ThreadPool,
        (text, bos): (&[u32], Option<u32>),
        saved: Option<Vec<f32>>,
    ) -> Result<Self> {
        let shape = blueprint.architecture;
        let window = (text.len() / 16).clamp(2, 128).min(shape.context_limit.max(2));
        let lead = Vec::from_iter(bos);
        let windows = text.chunks(window - lead.len()).flat_map(|part| lead.iter().chain(part));
        let ids: Vec<_> = windows.map(|&id| id as usize).collect();
        let values = saved.map_or_else(|| embed(checkpoint, blueprint, &ids, window), Ok)?;
        let residual = Rows { values, width: shape.width() };
        let visits = visits(&ids, window);
        Ok(Self { checkpoint, blueprint, pool, residual, tokens: ids.len(), visits, window })
    }

    pub fn residual(&self) -> &[f32] {
        &self.residual.values
    }

    /// Takes the text through the next layer.
    pub fn run(&mut self, layer: &Layer, interrupt: &mut Interrupt) -> Result<Observation> {
        let early = layer.ffn.router.as_ref().is_some_and(|router| router.early);
        let early_routes = early.then(|| self.route(&layer.ffn, &self.residual)).transpose()?;
        let before = layer.parallel.then(|| self.residual.clone());
        let [qkv, output] = self.attend(layer, interrupt)?;
        let residual = before.unwrap_or_else(|| self.residual.clone());
        let input = self.normalized(&residual, &layer.ffn_norm)?;
        let routes = early_routes.map_or_else(|| self.route(&layer.ffn, &input), Ok)?;
        let (blocks, emphasis) = (input.quantized(), self.emphasis());
        let mut ffn = self.columns(&input);
        let experts = layer.ffn.experts.iter().zip(routes).map(|(expert, routes)| {
            self.expert(expert, (&blocks, &emphasis), routes, &mut ffn.weights, interrupt)
        });
        let experts = experts.collect::<Result<_>>()?;
        let biases = self.checkpoint.vectors(&layer.ffn.output_biases)?;
        let scale = self.blueprint.architecture.residual_scale;
        (0..self.tokens).for_each(|token| self.residual.add(token, scale, &biases));
        Ok(Observation { experts, residual, input, columns: [qkv, output, ffn] })
    }

    /// How much an error counts in each token: the next norm divides it by the residual's size.
    /// This also keeps the huge activations of a window's first token from drowning the others.
    fn emphasis(&self) -> Vec<f32> {
        let energy = |row: &[f32]| row.iter().map(|value| value * value).sum::<f32>();
        let rows = self.residual.values.chunks(self.residual.width);
        rows.map(|row| energy(row).max(1e-12).recip()).collect()
    }

    /// The weights are yet to be added.
    fn columns(&self, input: &Rows) -> Columns {
        let inputs = Squares::of(&input.values, input.width, self.emphasis());
        Columns { inputs, weights: Squares::zeros(input.width), tokens: self.tokens }
    }

    fn normalized(&self, residual: &Rows, norm: &Affine) -> Result<Rows> {
        let (shape, values) = (self.blueprint.architecture, self.checkpoint.vectors(norm.views())?);
        let mut rows = Rows::zeros(self.tokens, shape.width());
        for (token, out) in rows.values.chunks_mut(shape.width()).enumerate() {
            shape.normalize(Kernels::best(), residual.row(token), &values, out);
        }
        Ok(rows)
    }

    /// Part of a view, in 8 bits. Its columns are added to `squares`.
    fn rounded(
        &self,
        view: &View,
        rows: Range<usize>,
        columns: Range<usize>,
        squares: &mut Squares,
    ) -> Result<Vec<u8>> {
        let round = |part: Range<usize>| {
            let part = rows.start + part.start..rows.start + part.end;
            let values = self.checkpoint.read(view, part, columns.clone())?;
            let squares = Squares::of(&values, columns.len(), std::iter::repeat(1.0));
            Ok((quantize(Encoding::Q8, &values, columns.len()), squares))
        };
        let parts: Vec<_> = ranges(rows.len(), 4 * BLOCK).collect();
        let parts: Result<Vec<_>> =
            self.pool.install(|| parts.into_par_iter().map(round).collect());
        let mut bytes = Vec::with_capacity(Encoding::Q8.bytes(rows.len(), columns.len()));
        for (part, part_squares) in parts? {
            bytes.extend(part);
            squares.add(&part_squares);
        }
        Ok(bytes)
    }

    /// Adds the view's columns to `squares`, where each matrix counts alike.
    fn project(
        &self,
        Affine { weights: view, biases }: &Affine,
        inputs: &[Activation],
        squares: &mut Squares,
        interrupt: &mut Interrupt,
    ) -> Result<Rows> {
        let (height, width) = (padded(view.rows.len()), padded(view.columns()));
        let inputs: Vec<_> = inputs.chunks(width / BLOCK).collect();
        let (mut outputs, mut own) = (Rows::zeros(self.tokens, height), Squares::zeros(width));
        for rows in ranges(height, padded(PIECE_WEIGHTS / width)) {
            let bytes = self.rounded(view, rows.clone(), 0..width, &mut own)?;
            let weights = Matrix::new(Encoding::Q8, width, &bytes);
            let tiles = outputs
                .values
                .par_chunks_mut(MAX_INPUTS * height)
                .zip(inputs.par_chunks(MAX_INPUTS));
            self.pool.install(|| {
                tiles.for_each(|(out, inputs)| {
                    multiply(weights, inputs, &mut out[rows.start..], height)
                })
            });
            interrupt()?;
        }
        squares.add(&own.relative(0.0));
        let biases = self.checkpoint.vectors(biases)?;
        (0..self.tokens).for_each(|token| outputs.add(token, 1.0, &biases));
        Ok(outputs)
    }
}
