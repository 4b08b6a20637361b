//! Per-layer embeddings: looking them up at the start of a pass, and adding one in each layer.

use std::f32::consts::FRAC_1_SQRT_2;

use kernels::{Grid, normalize_heads, padded};
use platform::Team;

use super::assembly::Assembly;
use super::embedding::{FlashTable, PanelReader};
use crate::error::{Interrupt, Result};
use crate::format::{self, Header};
use crate::ops::{
    Batch, FixedSegment, Linear, Norm, Output, Pass, Stream, Values, add_weighted, quantize_input,
};

/// The table is as large as all the layers together, and a token needs one row. So it stays on flash.
pub(crate) struct LayerEmbeddings {
    table: FlashTable,
    projection: Linear,
    /// For one layer's part of the projection.
    gains: Values<f32>,
}

impl LayerEmbeddings {
    /// `None` if the model has none.
    pub fn new(header: &Header, fixed: &FixedSegment) -> Option<Self> {
        let format::LayerEmbeddings { table, projection, norm, .. } =
            header.layer_embeddings.as_ref()?;
        Some(Self {
            table: FlashTable {
                tensor: table.table,
                panel_crcs: fixed.values(table.panel_crcs).to_vec(),
            },
            projection: Linear::on_cpu(projection, header.architecture.width(), fixed),
            gains: fixed.values(*norm),
        })
    }

    /// Fills `stream.layer_embeddings`, while the residual stream has the ordinary embeddings.
    pub fn embed(
        &self,
        team: &Team,
        pass: Pass,
        batch: &Batch,
        stream: &mut Stream,
        reader: &mut PanelReader,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        round_residual(team, pass, stream, &self.projection);
        let scaled = Output::Replace { scale: (pass.shape.hidden as f32).sqrt().recip() };
        let Stream { input, layer_embeddings, .. } = stream;
        self.projection.apply(team, pass, input, layer_embeddings, scaled, interrupt)?;
        for (row, &token) in layer_embeddings.rows_mut(0..pass.rows).zip(batch.tokens()) {
            let looked_up = &mut pass.worker(0).floats[..row.len()];
            self.table.read_row(token as usize, looked_up, reader, interrupt)?;
            normalize_heads(row, &self.gains, pass.shape.norm_epsilon);
            add_weighted(row, (self.gains.len() as f32).sqrt(), looked_up);
            row.iter_mut().for_each(|value| *value *= FRAC_1_SQRT_2);
        }
        Ok(())
    }
}

pub(super) struct EmbeddingGate {
    gate: Linear,
    output: Linear,
    post_norm: Norm,
    /// The layer's part of a row of `stream.layer_embeddings`.
    columns: std::ops::Range<usize>,
}

impl EmbeddingGate {
    /// The gate of the `index`-th layer.
    pub fn new(stored: &format::EmbeddingGate, assembly: Assembly, index: usize) -> Self {
        let Assembly { shape, fixed, .. } = assembly;
        Self {
            gate: Linear::on_cpu(&stored.gate, shape.width(), fixed),
            output: Linear::on_cpu(&stored.output, padded(stored.dim), fixed),
            post_norm: Norm::new(stored.post_norm, fixed),
            columns: index * stored.dim..(index + 1) * stored.dim,
        }
    }

    /// Adds the layer's embedding to the residual stream. It overwrites `gates`.
    pub fn add(
        &self,
        team: &Team,
        pass: Pass,
        stream: &mut Stream,
        gates: &mut Grid<f32>,
        interrupt: &mut Interrupt,
    ) -> Result<()> {
        let unscaled = Output::Replace { scale: 1.0 };
        round_residual(team, pass, stream, &self.gate);
        self.gate.apply(team, pass, &stream.input, gates, unscaled, interrupt)?;
        let Stream { mixed, layer_embeddings, .. } = stream;
        let rows = gates.rows_mut(0..pass.rows).zip(mixed.rows_mut(0..pass.rows));
        team.share(rows.enumerate(), |(row, (gates, blocks)), _| {
            let gates = &mut gates[..self.gate.height];
            pass.kernels.gelu_tanh(gates);
            let embedding = &layer_embeddings.row(row)[self.columns.clone()];
            gates.iter_mut().zip(embedding).for_each(|(gate, value)| *gate *= value);
            quantize_input(pass.kernels, gates, &self.output.column_scales, blocks);
        });
        self.output.apply(team, pass, &stream.mixed, &mut stream.branch, unscaled, interrupt)?;
        self.post_norm.add_branch(team, pass, stream);
        Ok(())
    }
}

/// Makes the residual stream, with no norm, the input of `reader`.
fn round_residual(
    team: &Team,
    pass: Pass,
    Stream { residual, input, .. }: &mut Stream,
    reader: &Linear,
) {
    team.share(input.rows_mut(0..pass.rows).enumerate(), |(row, blocks), worker| {
        let values = &mut pass.worker(worker).floats[..residual.width()];
        values.copy_from_slice(residual.row(row));
        quantize_input(pass.kernels, values, &reader.column_scales, blocks);
    });
}
