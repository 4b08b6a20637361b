//! Writes the neurons of an FFN's experts as clusters, dense and bundled.

use std::ops::Range;

use engine::format::{self, Cluster, ClusterFormats, Cold, Format, Tensor};
use kernels::{BLOCK, LANES, MAX_ROWS, SPAN, fold_row, padded};

use super::activity::{Activity, ExpertActivity, QuantizedPredictor};
use super::sink::SectionBatch;
use super::writer::Writer;
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::columns::Scaling;
use crate::pieces::{PIECE_WEIGHTS, ranges};
use crate::quantize::{predictor_encoding, quantize_weighted};
use crate::view::View;

/// One expert's matrices. A neuron is a row of `gate`, a row of `up` and a column of `down`.
#[derive(Clone, Copy)]
pub(crate) struct NeuronMatrices<'a> {
    pub gate: &'a View,
    pub up: Option<&'a View>,
    pub down: &'a View,
}

/// What all the clusters of one FFN have in common.
pub(crate) struct ClusterStyle {
    pub formats: ClusterFormats,
    /// For the columns of gate and up.
    pub scaling: Scaling,
    /// The neurons in a full cluster.
    neurons: usize,
    /// Whether the columns of down may be scaled. Their scales are carried by the up rows.
    scales_down: bool,
}

/// The clusters of one expert, as they were written.
#[derive(Clone, Default)]
pub(crate) struct WrittenExpert {
    pub dense: Vec<Cluster>,
    bundled: Vec<Cluster>,
    neurons: usize,
    /// For each bundle, the CRC-32 of its gate row and that of the rest.
    checksums: Vec<[u32; 2]>,
}

impl Writer<'_, '_> {
    /// The style for an FFN of `experts` like `first`, whose input has this `scaling`.
    pub fn cluster_style(
        &self,
        first: NeuronMatrices,
        experts: usize,
        scaling: Scaling,
        is_sparse: bool,
    ) -> Result<ClusterStyle> {
        let choose = |view, by_column| self.choose_encoding(view, self.weights.bulk(), by_column);
        let (gate, down) = (choose(first.gate, false)?, choose(first.down, is_sparse)?);
        let up = first.up.map(|view| choose(view, false)).transpose()?;
        let up_format = up.map(|up| Format(up.encoding));
        let formats = ClusterFormats {
            gate: Format(gate.encoding),
            up: up_format,
            down: Format(down.encoding),
        };
        let keeps_rows = gate.keeps_blocks || up.is_some_and(|up| up.keeps_blocks);

        // Flash is fastest on reads of 128 KiB to 1 MiB. Within that, smaller clusters share out
        // better among threads, but each adds a whole vector to the residual stream. All clusters
        // take a page of one size, so beside bundles the dense ones are no larger than those.
        let active = padded(first.gate.rows.len()) * self.architecture.active_experts.min(experts);
        let bytes = |size| formats.bytes(size, self.architecture.width()).iter().sum::<usize>();
        let suits = |&size: &usize| !is_sparse && bytes(size) <= 512 << 10 && 12 * size <= active;
        Ok(ClusterStyle {
            formats,
            scaling: if keeps_rows { scaling.unscaled() } else { scaling },
            neurons: [1024, 512, 256].into_iter().find(suits).unwrap_or(MAX_ROWS),
            scales_down: !down.keeps_blocks && up.is_some_and(|up| !up.keeps_blocks),
        })
    }

    /// Each expert's dense clusters and then its clusters of bundles, expert after expert.
    pub fn clusters(
        &mut self,
        experts: &[NeuronMatrices],
        style: &ClusterStyle,
        activity: &dyn Activity,
    ) -> Result<Vec<WrittenExpert>> {
        let width = self.architecture.width();
        let (step, mut runs) =
            ((PIECE_WEIGHTS / width).next_multiple_of(style.neurons), Vec::new());
        for (expert, &matrices) in experts.iter().enumerate() {
            let activity = activity.expert(expert);
            let (hot, cold) = activity.layout.order.split_at(activity.layout.hot);
            for (neurons, bundled) in [(hot, false), (cold, true)] {
                let run = |neurons| Run { expert, matrices, activity, style, neurons, bundled };
                runs.extend(neurons.chunks(step).map(run));
            }
        }
        let bundle = style.formats.bundle(width);
        let (gate_bytes, bundle_bytes) = (bundle.gate.len(), bundle.bytes());
        let mut written = vec![WrittenExpert::default(); experts.len()];
        self.sink.batches(&runs, |run, data, contents| {
            let (written, layout) = (&mut written[run.expert], run.activity.layout);
            let end = if run.bundled { layout.order.len() } else { layout.hot };
            let neurons = style.neurons.min(end - written.neurons);
            // A lossy threshold silences only bundles.
            let always_fires = run.activity.lossy_thresholds.is_some() && !run.bundled;
            let firing = if always_fires { 1.0 } else { layout.firing(written.neurons, neurons) };
            let cluster = Cluster { neurons, density: 1.0, firing, data };
            written.neurons += neurons;
            if run.bundled {
                written.bundled.push(cluster);
                written.checksums.extend(contents.chunks(bundle_bytes).map(|bundle| {
                    <[_; 2]>::from(bundle.split_at(gate_bytes)).map(crc32fast::hash)
                }));
            } else {
                written.dense.push(cluster);
            }
        })?;
        Ok(written)
    }

    /// The sections that go with an expert's bundles. `None` if it has no bundles.
    pub fn cold(
        &mut self,
        WrittenExpert { bundled: mut clusters, checksums, .. }: WrittenExpert,
        activity: ExpertActivity,
        predictor: Option<QuantizedPredictor>,
    ) -> Result<Option<Cold>> {
        let cold = activity.layout.cold();
        if cold.is_empty() {
            return Ok(None);
        }
        let in_order = |all: &[f32]| Vec::from_iter(cold.iter().map(|&neuron| all[neuron]));
        let thresholds = activity.lossy_thresholds.map(|all| self.floats(&in_order(all)));
        let thresholds = thresholds.transpose()?;
        let densities = predictor.iter().flat_map(|predictor| &predictor.densities);
        clusters.iter_mut().zip(densities).for_each(|(cluster, &share)| cluster.density = share);
        let predictor = predictor.map(|made| self.predictor(made, cold.len())).transpose()?;
        let checksums = self.sink.values(cold.len(), |_| Ok(checksums))?;
        Ok(Some(Cold { clusters, checksums, thresholds, predictor }))
    }

    fn predictor(&mut self, made: QuantizedPredictor, neurons: usize) -> Result<format::Predictor> {
        let QuantizedPredictor { shipped, rank, narrow, widen, thresholds, .. } = made;
        let (encoding, width) = (predictor_encoding(), self.architecture.width());
        let mut matrix = |bytes: Vec<u8>, rows, columns| -> Result<_> {
            let data = self.sink.values(encoding.bytes(rows, columns), |_| Ok(bytes))?;
            Ok(Tensor { format: Format(encoding), data })
        };
        let (narrow, widen) = (matrix(narrow, rank, width)?, matrix(widen, neurons, rank)?);
        let thresholds = self.sink.values(neurons, |_| Ok(thresholds))?;
        Ok(format::Predictor { shipped, rank, narrow, widen, thresholds })
    }
}

/// Some neurons of one expert. They are several clusters, because the columns of down that one
/// cluster has are scattered over the whole matrix, and are best gathered in one reading of it.
struct Run<'a> {
    expert: usize,
    matrices: NeuronMatrices<'a>,
    activity: ExpertActivity<'a>,
    style: &'a ClusterStyle,
    /// The neurons' indices in the checkpoint.
    neurons: &'a [usize],
    bundled: bool,
}

/// One cluster's weights, padded. `gate` and `up` are `[neurons, width]`, and `down` is
/// `[width, neurons]`. `up` is empty in a model that has none.
struct ClusterValues {
    gate: Vec<f32>,
    up: Vec<f32>,
    down: Vec<f32>,
}

impl SectionBatch for Run<'_> {
    fn weights(&self) -> usize {
        let matrices = 2 + usize::from(self.matrices.up.is_some());
        matrices * self.neurons.len() * self.matrices.gate.columns()
    }

    fn sizes(&self) -> impl Iterator<Item = usize> {
        let (formats, width) = (self.style.formats, self.width());
        let bundle_bytes = formats.bundle(width).bytes();
        self.neurons.chunks(self.style.neurons).map(move |cluster| match self.bundled {
            true => cluster.len() * bundle_bytes,
            false => formats.bytes(cluster.len(), width).iter().sum(),
        })
    }

    fn make(&self, checkpoint: &Checkpoint) -> Result<Vec<Vec<u8>>> {
        let columns = checkpoint.gather_columns(self.matrices.down, self.neurons)?;
        let cluster = |part: Range<usize>| {
            let neurons = &self.neurons[part.clone()];
            let scaled_rows = |view| -> Result<_> {
                let mut rows = checkpoint.gather_rows(view, neurons)?;
                self.style.scaling.divide(&mut rows);
                Ok(rows)
            };
            let down_rows = columns.chunks(self.neurons.len());
            let values = ClusterValues {
                gate: scaled_rows(self.matrices.gate)?,
                up: self.matrices.up.map(scaled_rows).transpose()?.unwrap_or_default(),
                down: down_rows.flat_map(|row| &row[part.clone()]).copied().collect(),
            };
            Ok(if self.bundled { self.bundles(&values) } else { self.dense(values, neurons) })
        };
        ranges(self.neurons.len(), self.style.neurons).map(cluster).collect()
    }
}

impl Run<'_> {
    fn width(&self) -> usize {
        padded(self.matrices.gate.columns())
    }

    /// Three matrices, one after another.
    fn dense(&self, values: ClusterValues, neurons: &[usize]) -> Vec<u8> {
        let ClusterValues { gate, mut up, mut down } = values;
        let (width, style) = (self.width(), self.style);
        let outgoing = self.activity.down.map(|all| all.gather(neurons));
        let outgoing = outgoing.map(|down| if style.scales_down { down } else { down.unscaled() });
        // A neuron's output is proportional to its up row, which can so carry its scale.
        if let Some(outgoing) = &outgoing {
            outgoing.divide(&mut down);
            for (row, scale) in up.chunks_mut(width).zip(&outgoing.scales) {
                row.iter_mut().for_each(|weight| *weight *= scale);
            }
        }
        let down_importance = outgoing.as_ref().map_or(&[1.0; BLOCK][..], |all| &all.importance);
        let [gate_encoding, up_encoding, down_encoding] = style.formats.encodings();
        [
            quantize_weighted(gate_encoding, &gate, width, &style.scaling.importance),
            quantize_weighted(up_encoding, &up, width, &style.scaling.importance),
            quantize_weighted(down_encoding, &down, neurons.len(), down_importance),
        ]
        .concat()
    }

    /// For each neuron: its gate row, its up row and its down column. The column has block scales
    /// of its own, so it needs no scaling.
    fn bundles(&self, ClusterValues { gate, up, down }: &ClusterValues) -> Vec<u8> {
        let (width, encodings) = (self.width(), self.style.formats.encodings());
        let (neurons, folded_width) = (gate.len() / width, width.next_multiple_of(SPAN) / LANES);
        let row_importance = fold_row(&self.style.scaling.importance);
        let importances = [&row_importance[..], &row_importance, &[1.0; BLOCK]];
        let mut bytes = Vec::new();
        for neuron in 0..neurons {
            let column: Vec<_> = down[neuron..].iter().step_by(neurons).copied().collect();
            let row = neuron * width..(neuron + 1) * width;
            let rows = [&gate[row.clone()], up.get(row).unwrap_or_default(), &column];
            for ((row, encoding), importance) in rows.into_iter().zip(encodings).zip(importances) {
                bytes.extend(quantize_weighted(encoding, &fold_row(row), folded_width, importance));
            }
        }
        bytes
    }
}
