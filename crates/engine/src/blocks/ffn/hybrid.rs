//! The GPU's share of an FFN. It is started before the CPU's share, and added once after it.

use std::sync::atomic::Ordering::Relaxed;

use gpu::Visit;
use kernels::{Activation, Grid};

use super::neurons::all_of;
use super::scratch::FfnScratch;
use super::weights::Ffn;
use crate::error::Result;
use crate::offload::{Gpu, NeuronTable};
use crate::ops::{Pass, add_weighted, program_rows};
use crate::pipeline::ClusterPipeline;

/// Work that the GPU is doing.
#[must_use]
pub(super) struct GpuWork<'a>(&'a Gpu);

impl<'a> GpuWork<'a> {
    /// `None` if no row needs any of the layer's clusters that are on the GPU.
    pub fn start(
        ffn: &'a Ffn,
        pass: Pass,
        input: &Grid<Activation>,
        FfnScratch { routes, prediction, .. }: &FfnScratch,
        pipeline: &ClusterPipeline,
    ) -> Result<Option<Self>> {
        let Some((gpu, share)) = ffn.on_gpu() else { return Ok(None) };
        let needed = share.tables.iter().filter(|table| !routes.to(table.expert).is_empty());
        if needed.clone().next().is_none() {
            return Ok(None);
        }
        let (_span, mut hits) = (pass.span("submit to GPU", 0), 0);
        gpu.start(program_rows(pass.rows), |program, rows| {
            program.begin(rows.clone().map(|row| input.row(row)), rows.len(), pass.shape.width());
            for NeuronTable { slab, expert, entries } in needed.clone() {
                let routes = routes.within(*expert, rows.clone());
                let visit = |visit: usize| {
                    let row = routes[visit].row - rows.start;
                    Visit { input: row, output: row, weight: routes[visit].weight }
                };
                program.visit(slab, routes.len(), visit, |visit, slot| {
                    let info = &entries[slot];
                    if !(pass.predicts() && info.predicted) {
                        return all_of(info);
                    }
                    let picked = prediction.picks.row(routes[visit].index())[info.index];
                    hits += picked.count_ones();
                    picked
                });
            }
        })?;
        pipeline.count_hits(hits);
        Ok(Some(Self(gpu)))
    }

    /// Waits for the work, and adds its outputs to `sums`.
    pub fn add_to(self, pass: Pass, sums: &mut Grid<f32>) -> Result<()> {
        let (_span, width) = (pass.span("wait for GPU", 0), sums.width());
        let firings = self.0.finish(|outputs| {
            let rows = sums.rows_mut(0..pass.rows).zip(outputs.chunks_exact(width));
            rows.for_each(|(sums, output)| add_weighted(sums, 1.0, output));
        })?;
        self.0.firings.fetch_add(firings.into(), Relaxed);
        Ok(())
    }
}
