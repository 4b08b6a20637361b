//! Writes the neurons of an FFN's experts as clusters, dense and bundled.

use std::sync::Arc;

use engine::format::{self, Cluster, ClusterFormats, Cold, Extent, Format, Tensor};
use kernels::{Encoding, MAX_ROWS, padded};

use super::activity::{Activity, ExpertActivity, QuantizedPredictor};
use super::choice::{Arrangement, choose};
use super::run::{ClusterStyle, DownSlab, NeuronMatrices, Run};
use super::writer::Writer;
use crate::Result;
use crate::columns::Scaling;
use crate::pieces::PIECE_WEIGHTS;
use crate::quantize::predictor_encoding;
use crate::view::View;

/// About the most of a down matrix that keeps its blocks which is read at once.
const SLAB_BYTES: usize = 32 << 20;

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
    /// The style for an FFN of these `experts`, whose input has this `scaling`. Gate, up and down
    /// have their `wanted` encodings, unless they keep their blocks.
    pub fn cluster_style(
        &self,
        experts: &[NeuronMatrices],
        wanted: [Encoding; 3],
        scaling: Scaling,
        is_sparse: bool,
    ) -> ClusterStyle {
        let choice = |views: Vec<&View>, wanted, sparse_form| {
            let form = if is_sparse { sparse_form } else { Arrangement::Panels };
            choose(self.sink.source(), self.weights, views.into_iter(), wanted, form)
        };
        let (first, all) = (experts[0], || experts.iter());
        let [wanted_gate, wanted_up, wanted_down] = wanted;
        let gate =
            choice(all().map(|own| own.gate).collect(), wanted_gate, Arrangement::BundledRows);
        let up = first.up.map(|_| {
            choice(all().flat_map(|own| own.up).collect(), wanted_up, Arrangement::BundledRows)
        });
        let down =
            choice(all().map(|own| own.down).collect(), wanted_down, Arrangement::BundledColumns);
        let formats = ClusterFormats {
            gate: Format(gate.encoding),
            up: up.map(|up| Format(up.encoding)),
            down: Format(down.encoding),
        };

        // Flash is fastest on reads of 128 KiB to 1 MiB. Within that, smaller clusters share out
        // better among threads, but each adds a whole vector to the residual stream. Staging pages
        // have the largest cluster's size, so beside bundles the dense ones are no larger than those.
        let active =
            padded(first.gate.rows.len()) * self.architecture.active_experts.min(experts.len());
        let bytes = |size| formats.bytes(size, self.architecture.width()).iter().sum::<usize>();
        let suits = |&size: &usize| !is_sparse && bytes(size) <= 512 << 10 && 12 * size <= active;
        let neurons = [1024, 512, 256].into_iter().find(suits).unwrap_or(MAX_ROWS);
        let is_proportional_to_up = self.architecture.activation.is_proportional_to_up();
        let mut style = ClusterStyle {
            formats,
            scaling,
            neurons,
            is_sparse,
            is_proportional_to_up,
            gate,
            up,
            down,
        };
        if style.keeps_rows() {
            style.scaling = style.scaling.unscaled();
        }
        style
    }

    /// The scales of the columns of every gate and up. `None` if those are not scaled.
    pub fn column_scales(&mut self, style: &ClusterStyle) -> Result<Option<Extent>> {
        (!style.keeps_rows()).then(|| self.floats(&style.scaling.scales)).transpose()
    }

    /// Each expert's dense clusters and then its clusters of bundles, expert after expert.
    /// `first` is the first one's index in its FFN.
    pub fn clusters(
        &mut self,
        experts: &[NeuronMatrices],
        first: usize,
        style: &ClusterStyle,
        activity: &dyn Activity,
    ) -> Result<Vec<WrittenExpert>> {
        let width = self.architecture.width();
        let step = (PIECE_WEIGHTS / width).next_multiple_of(style.neurons);
        let runs_in_slab = (SLAB_BYTES / style.down.encoding.bytes(width, step)).max(1);
        let (has_slabs, mut runs) = (style.down.keeps_blocks && !style.is_sparse, Vec::new());
        for (expert, &matrices) in experts.iter().enumerate() {
            let activity = activity.expert(first + expert);
            let (hot, cold) = activity.layout.order.split_at(activity.layout.hot);
            for (neurons, bundled) in [(hot, false), (cold, true)] {
                for group in neurons.chunks(runs_in_slab * step) {
                    let slab = has_slabs.then(|| {
                        let columns = group[0]..group[0] + group.len();
                        Arc::new(DownSlab::new(columns, group.len().div_ceil(step)))
                    });
                    runs.extend(group.chunks(step).map(|neurons| {
                        let slab = slab.clone();
                        Run { expert, matrices, activity, style, neurons, bundled, slab }
                    }));
                }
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
