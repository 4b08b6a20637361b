//! The GPU's share of an FFN. It is started before the CPU's own, and added once after it.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use gpu::Visit;

use super::neurons::all_of;
use super::{Scratch, Step, add_weighted};
use crate::error::Result;
use crate::offload::{Gpu, NeuronTable, SUBMISSION_TOKENS};
use crate::pipeline::ClusterPipeline;

/// Work that the GPU is doing.
#[must_use]
pub(super) struct Started<'a>(&'a Gpu);

impl<'a> Step<'a> {
    /// The tokens of each submission.
    pub(super) fn batches(self) -> impl Iterator<Item = Range<usize>> {
        (0..self.tokens)
            .step_by(SUBMISSION_TOKENS)
            .map(move |first| first..self.tokens.min(first + SUBMISSION_TOKENS))
    }

    /// `None` if no token needs any of the layer's clusters there.
    pub(super) fn start_gpu(
        self,
        layer: usize,
        pipeline: &ClusterPipeline,
        Scratch { input, routes, picks, residual, .. }: &Scratch,
    ) -> Result<Option<Started<'a>>> {
        let Some(gpu) = self.pass.gpu else { return Ok(None) };
        let tables = gpu.split.layers[layer].tables.iter();
        let needed = tables.filter(|table| !routes.to(table.expert).is_empty());
        if needed.clone().next().is_none() {
            return Ok(None);
        }
        let (_span, mut hits) = (self.span("submit to GPU", 0), 0);
        gpu.start(self.batches(), |program, tokens| {
            program.begin(tokens.clone().map(|t| input.row(t)), tokens.len(), residual.width());
            for NeuronTable { slab, expert, entries } in needed.clone() {
                let routes = routes.within(*expert, tokens.clone());
                let visit = |i: usize| {
                    let row = routes[i].token - tokens.start;
                    Visit { input: row, output: row, weight: routes[i].weight }
                };
                program.visit(slab, routes.len(), visit, |i, slot| {
                    if !(self.predicts() && entries[slot].predicted) {
                        return all_of(entries[slot]);
                    }
                    let picked = picks.row(routes[i].index)[entries[slot].index];
                    hits += picked.count_ones();
                    picked
                });
            }
        })?;
        pipeline.count_hits(hits);
        Ok(Some(Started(gpu)))
    }

    pub(super) fn merge_gpu(self, Started(gpu): Started, scratch: &mut Scratch) -> Result<()> {
        let (_span, width) = (self.span("wait for GPU", 0), scratch.residual.width());
        let firings = gpu.finish(|sums| {
            let rows = scratch.residual.rows_mut(0..self.tokens).zip(sums.chunks_exact(width));
            rows.for_each(|(residual, sum)| add_weighted(residual, 1.0, sum));
        })?;
        gpu.firings.fetch_add(firings.into(), Relaxed);
        Ok(())
    }
}
