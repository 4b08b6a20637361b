//! The profiler's FFN, which computes every neuron and notes how strongly each fired.

use engine::Interrupt;
use engine::format::rank_experts;
use half::bf16;
use kernels::{Activation, BLOCK, Encoding, Kernels, MAX_INPUTS, Matrix, padded};
use rayon::prelude::*;

use super::{Firings, Profiler, Rows, multiply};
use crate::Result;
use crate::blueprint::{Expert, Ffn};
use crate::columns::{Columns, Squares};
use crate::pieces::{PIECE_WEIGHTS, ranges};

/// The tokens that go to an expert, with their weights.
type Routes = Vec<(usize, f32)>;

impl Profiler<'_> {
    pub(super) fn route(&self, ffn: &Ffn, input: &Rows) -> Result<Vec<Routes>> {
        let Some(router) = &ffn.router else {
            return Ok(vec![(0..self.tokens).map(|token| (token, 1.0)).collect()]);
        };
        let weights =
            self.checkpoint.read(&router.weights, 0..ffn.experts.len(), 0..input.width)?;
        let weights: Vec<_> = weights.into_iter().map(kernels::f16::from_f32).collect();
        let (mut routes, mut chosen) = (vec![Routes::new(); ffn.experts.len()], Vec::new());
        for token in 0..self.tokens {
            let score = |row| Kernels::best().dot_f16(row, input.row(token));
            let scores: Vec<_> = weights.chunks(input.width).map(score).collect();
            rank_experts(&scores, &mut chosen);
            router.mixing.weigh(&mut chosen, self.blueprint.architecture.active_experts);
            chosen.iter().for_each(|choice| routes[choice.expert].push((token, choice.score)));
        }
        Ok(routes)
    }

    /// Adds the columns of its gate and up to `squares`.
    pub(super) fn expert(
        &mut self,
        expert: &Expert,
        (input, emphasis): (&[Activation], &[f32]),
        routes: Routes,
        squares: &mut Squares,
        interrupt: &mut Interrupt,
    ) -> Result<Firings> {
        let (shape, kernels) = (self.blueprint.architecture, Kernels::best());
        let (width, neurons) = (shape.width(), padded(expert.gate.rows.len()));
        let inputs: Vec<_> =
            routes.iter().map(|route| &input[route.0 * width / BLOCK..][..width / BLOCK]).collect();
        let mut outputs = Rows::zeros(routes.len(), width);
        let (mut strengths, mut gains) =
            (vec![bf16::ZERO; routes.len() * neurons], vec![0.0; neurons]);
        let emphasis: Vec<_> =
            routes.iter().map(|&(token, weight)| emphasis[token] * weight * weight).collect();
        let mut columns =
            Columns { inputs: Squares::zeros(0), weights: Squares::zeros(0), tokens: routes.len() };

        let biases = self.checkpoint.vectors(&expert.biases)?;
        for slab in ranges(neurons, padded(PIECE_WEIGHTS / 2 / width)) {
            let mut rounded = |view| self.rounded(view, slab.clone(), 0..width, squares);
            let gate = rounded(&expert.gate)?;
            let up = expert.up.as_ref().map(rounded).transpose()?.unwrap_or_default();
            let size = slab.len();
            let (mut outgoing, mut incoming) = (Squares::zeros(size), Squares::zeros(size));
            let down = self.rounded(&expert.down, 0..width, slab.clone(), &mut outgoing)?;
            let down = Matrix::new(Encoding::Q8, size, &down);
            // Returns each neuron's total |up|, and the squares of its outputs.
            let tile = |first: usize, outputs: &mut [f32], strengths: &mut [bf16]| {
                let inputs = &inputs[first..inputs.len().min(first + MAX_INPUTS)];
                let [mut gates, ups] = [&gate, &up].map(|bytes| {
                    let mut products = vec![0.0; inputs.len() * size];
                    multiply(Matrix::new(Encoding::Q8, width, bytes), inputs, &mut products, size);
                    products
                });
                let biases = biases.get(slab.clone()).unwrap_or_default().iter().cycle();
                gates.iter_mut().zip(biases).for_each(|(gate, bias)| *gate += bias);
                shape.activation.open(kernels, &mut gates);
                let mut fired = Rows { values: gates.clone(), width: size };
                shape.activation.combine(&mut fired.values, &ups);
                multiply(
                    down,
                    &fired.quantized().chunks(size / BLOCK).collect::<Vec<_>>(),
                    outputs,
                    width,
                );
                let mut totals = vec![0.0; size];
                for (token, strengths) in strengths.chunks_mut(neurons).enumerate() {
                    for (neuron, at) in (token * size..(token + 1) * size).enumerate() {
                        let strength = if fired.values[at] == 0.0 { 0.0 } else { gates[at].abs() };
                        strengths[slab.start + neuron] = bf16::from_f32(strength);
                        totals[neuron] += ups[at].abs();
                    }
                }
                (totals, Squares::of(&fired.values, size, emphasis[first..].iter().copied()))
            };
            let tiles = outputs.values.par_chunks_mut(MAX_INPUTS * width);
            let tiles = tiles.zip(strengths.par_chunks_mut(MAX_INPUTS * neurons)).enumerate();
            let results: Vec<_> =
                self.pool.install(|| tiles.map(|(i, (o, s))| tile(i * MAX_INPUTS, o, s)).collect());
            for (neuron, (gain, square)) in gains[slab].iter_mut().zip(&outgoing.0).enumerate() {
                let total: f32 = results.iter().map(|(totals, _)| totals[neuron]).sum();
                *gain = square.sqrt() * total / routes.len().max(1) as f32;
            }
            results.iter().for_each(|(_, squares)| incoming.add(squares));
            columns.inputs.0.extend(incoming.0);
            columns.weights.0.extend(outgoing.0);
            interrupt()?;
        }
        for (index, &(token, weight)) in routes.iter().enumerate() {
            self.residual.add(token, weight * shape.residual_scale, outputs.row(index));
        }
        let visits = routes.iter().map(|&(token, _)| self.visits[token]).collect();
        Ok(Firings { visits, strengths, gains, thresholds: None, down: columns.scaling() })
    }
}
