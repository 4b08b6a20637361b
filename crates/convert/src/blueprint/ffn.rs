//! A feed-forward network. A dense one is a mixture of one expert.

use engine::format::{self, Extent, Mixing};
use kernels::Encoding;

use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::columns::Scaling;
use crate::sections::{Activity, Layout, NeuronMatrices, Writer};
use crate::view::View;

/// [`format::Ffn`] explains the fields.
#[derive(Default)]
pub(crate) struct Ffn {
    pub router: Option<Router>,
    pub experts: Vec<Expert>,
    pub output_biases: Option<View>,
}

/// [`format::Router`] explains the fields.
pub(crate) struct Router {
    pub weights: View,
    pub early: bool,
    pub mixing: Mixing,
}

#[derive(Default)]
pub(crate) struct Expert {
    pub gate: View,
    pub up: Option<View>,
    pub down: View,
    /// For the gate.
    pub biases: Option<View>,
    /// What the names of its predictor's tensors would start with, if it ships one.
    pub predictor: String,
}

/// The two matrices of a predictor that comes with a checkpoint.
pub(crate) struct ShippedPredictor {
    /// `[rank, hidden]`.
    pub narrow: View,
    /// `[neurons, rank]`.
    pub widen: View,
}

impl Ffn {
    pub fn views(&self) -> impl Iterator<Item = &View> {
        let Self { router, experts, output_biases } = self;
        let router = router.iter().map(|router| &router.weights);
        router.chain(output_biases).chain(experts.iter().flat_map(Expert::views))
    }

    /// `encodings` are for gate, up and down. `scaling` is for the columns of every gate and up.
    pub fn write(
        &self,
        writer: &mut Writer,
        encodings: [Encoding; 3],
        scaling: Scaling,
        activity: &mut dyn Activity,
    ) -> Result<format::Ffn> {
        let matrices: Vec<_> = self.experts.iter().map(Expert::matrices).collect();
        let is_sparse = activity.is_sparse();
        let style = writer.cluster_style(&matrices, encodings, scaling, is_sparse);
        let mut written = writer.clusters(&matrices, &style, activity)?;
        let mut experts = Vec::new();
        for (index, (expert, written)) in self.experts.iter().zip(&mut written).enumerate() {
            let activity = activity.expert(index);
            experts.push(format::Expert {
                usage: activity.usage,
                clusters: std::mem::take(&mut written.dense),
                cold: None,
                biases: expert.write_biases(writer, activity.layout)?,
            });
        }
        let router = self.router.as_ref().map(|router| router.write(writer)).transpose()?;
        let column_scales = writer.column_scales(&style)?;
        let output_biases = writer.vectors(&self.output_biases)?;
        for (index, (expert, written)) in experts.iter_mut().zip(written).enumerate() {
            let predictor = activity.predictor(index, style.formats, &style.scaling.scales)?;
            expert.cold = writer.cold(written, activity.expert(index), predictor)?;
        }
        let (formats, profile) = (style.formats, is_sparse.then(|| activity.profile()));
        Ok(format::Ffn { router, column_scales, formats, experts, output_biases, profile })
    }
}

impl Router {
    fn write(&self, writer: &mut Writer) -> Result<format::Router> {
        let Self { ref weights, early, mixing } = *self;
        Ok(format::Router { weights: writer.half_matrix(weights)?, early, mixing })
    }
}

impl Expert {
    fn views(&self) -> impl Iterator<Item = &View> {
        let Self { gate, up, down, biases, predictor: _ } = self;
        [gate, down].into_iter().chain(up).chain(biases)
    }

    fn matrices(&self) -> NeuronMatrices<'_> {
        NeuronMatrices { gate: &self.gate, up: self.up.as_ref(), down: &self.down }
    }

    fn write_biases(&self, writer: &mut Writer, layout: &Layout) -> Result<Option<Extent>> {
        let Some(view) = &self.biases else { return Ok(None) };
        let in_stored_order = |checkpoint: &Checkpoint| {
            let biases = checkpoint.vectors([view])?;
            Ok(Vec::from_iter(layout.order.iter().map(|&neuron| biases[neuron])))
        };
        writer.sink.values(layout.order.len(), in_stored_order).map(Some)
    }

    /// The names that a shipped predictor's narrow and wide halves would have.
    pub fn predictor_names(&self) -> [String; 2] {
        ["fc1", "fc2"].map(|half| format!("{}.{half}.weight", self.predictor))
    }

    /// The predictor that the checkpoint has for this expert, whatever its rank.
    pub fn shipped_predictor(&self, checkpoint: &Checkpoint) -> Result<Option<ShippedPredictor>> {
        let [narrow, widen] = self.predictor_names();
        if !checkpoint.has(&narrow) {
            return Ok(None);
        }
        let rank = checkpoint.shape(&narrow)?.first().map_or(0, |&rank| rank.min(1 << 16));
        Ok(Some(ShippedPredictor {
            narrow: View::whole(narrow, &[rank, self.gate.columns()]),
            widen: View::whole(widen, &[self.gate.rows.len(), rank]),
        }))
    }
}
