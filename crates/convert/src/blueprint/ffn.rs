//! A feed-forward network. A dense one is a mixture of one expert.

use engine::format::{self, Extent, Mixing};

use super::layer::LayerEncodings;
use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::columns::Scaling;
use crate::sections::{Activity, ClusterStyle, Layout, NeuronMatrices, Writer};
use crate::view::{Affine, View};

/// [`format::Ffn`] explains the fields. The default is that of a layer without an FFN.
#[derive(Default)]
pub(crate) struct Ffn {
    pub router: Option<Router>,
    pub experts: Vec<Expert>,
    pub shared: Option<Shared>,
    pub post_norm: Option<View>,
    pub output_biases: Option<View>,
}

/// [`format::Router`] explains the fields.
pub(crate) struct Router {
    pub weights: View,
    pub early: bool,
    pub mixing: Mixing,
    pub norm: Option<View>,
    pub biases: Option<View>,
    pub choice_biases: Option<View>,
    pub scales: Option<View>,
    /// Multiplies the weight of every chosen expert, besides `scales`.
    pub scale: f32,
}

/// [`format::Shared`] explains the fields.
#[derive(Default)]
pub(crate) struct Shared {
    pub norm: Option<Affine>,
    /// `[1, hidden]`.
    pub gate: Option<View>,
    pub post_norms: Option<[Affine; 2]>,
}

#[derive(Default)]
pub(crate) struct Expert {
    pub gate: View,
    pub up: Option<View>,
    pub down: View,
    /// For the gate.
    pub biases: Option<View>,
    pub up_biases: Option<View>,
    pub output_biases: Option<View>,
    /// What the names of its predictor's tensors would start with, if it can ship one.
    pub predictor: Option<String>,
}

/// The two matrices of a predictor that comes with a checkpoint.
pub(crate) struct ShippedPredictor {
    /// `[rank, hidden]`.
    pub narrow: View,
    /// `[neurons, rank]`.
    pub widen: View,
}

impl Ffn {
    /// The experts that are not shared.
    pub fn routed(&self) -> &[Expert] {
        &self.experts[..self.experts.len() - usize::from(self.shared.is_some())]
    }

    /// Adds the `expert` that every token goes through.
    pub fn add_shared(&mut self, expert: Expert, shared: Shared) {
        self.experts.push(expert);
        self.experts.iter_mut().for_each(|expert| expert.predictor = None);
        self.shared = Some(shared);
    }

    pub fn views(&self) -> impl Iterator<Item = &View> {
        let Self { router, experts, shared, post_norm, output_biases } = self;
        let blocks =
            router.iter().flat_map(Router::views).chain(shared.iter().flat_map(Shared::views));
        blocks.chain(post_norm).chain(output_biases).chain(experts.iter().flat_map(Expert::views))
    }

    /// The scalings are for the columns of gate and up.
    pub fn write(
        &self,
        writer: &mut Writer,
        encodings: LayerEncodings,
        routed_scaling: Scaling,
        shared_scaling: Scaling,
        activity: &mut dyn Activity,
    ) -> Result<format::Ffn> {
        if self.experts.is_empty() {
            return Ok(format::Ffn::absent(&writer.architecture));
        }
        let matrices: Vec<_> = self.experts.iter().map(Expert::matrices).collect();
        let (routed, shared_matrices) = matrices.split_at(self.routed().len());
        let bundling = activity.bundling();
        let style =
            writer.cluster_style(routed, encodings.ffn, routed_scaling, bundling.has_bundles);
        let mut written = writer.clusters(routed, 0, &style, activity)?;
        let shared = self.shared.as_ref().map(|shared| {
            let own = writer.cluster_style(
                shared_matrices,
                encodings.shared,
                shared_scaling,
                bundling.has_bundles,
            );
            let own = own.no_larger_than(&style, writer.architecture.width());
            written.extend(writer.clusters(shared_matrices, routed.len(), &own, activity)?);
            shared.write(writer, &own)
        });
        let shared = shared.transpose()?;

        let mut experts = Vec::new();
        for (index, (expert, written)) in self.experts.iter().zip(&mut written).enumerate() {
            let activity = activity.expert(index);
            experts.push(format::Expert {
                usage: activity.usage,
                clusters: std::mem::take(&mut written.dense),
                cold: None,
                biases: write_biases(writer, expert.biases.as_ref(), activity.layout)?,
                up_biases: write_biases(writer, expert.up_biases.as_ref(), activity.layout)?,
                output_biases: writer.vectors(&expert.output_biases)?,
            });
        }
        let router = self.router.as_ref().map(|router| router.write(writer)).transpose()?;
        let column_scales = writer.column_scales(&style)?;
        let output_biases = writer.vectors(&self.output_biases)?;
        for (index, (expert, written)) in experts.iter_mut().zip(written).enumerate() {
            let predictor = activity.predictor(index, style.formats, &style.scaling.scales)?;
            expert.cold = writer.cold(written, activity.expert(index), predictor)?;
        }
        Ok(format::Ffn {
            router,
            column_scales,
            formats: style.formats,
            experts,
            shared,
            post_norm: writer.vectors(&self.post_norm)?,
            output_biases,
            profile: bundling.has_bundles.then(|| activity.profile()),
        })
    }
}

/// One bias for each neuron, in the stored order.
fn write_biases(
    writer: &mut Writer,
    view: Option<&View>,
    layout: &Layout,
) -> Result<Option<Extent>> {
    let Some(view) = view else { return Ok(None) };
    let in_stored_order = |checkpoint: &Checkpoint| {
        let biases = checkpoint.vectors([view])?;
        Ok(Vec::from_iter(layout.order.iter().map(|&neuron| biases[neuron])))
    };
    writer.sink.values(layout.order.len(), in_stored_order).map(Some)
}

impl Router {
    /// A router that reads the FFN's input, and has nothing but its `weights`.
    pub fn new(weights: View, mixing: Mixing) -> Self {
        let (norm, biases, choice_biases, scales) = (None, None, None, None);
        Self { weights, early: false, mixing, norm, biases, choice_biases, scales, scale: 1.0 }
    }

    fn views(&self) -> impl Iterator<Item = &View> {
        let Self { weights, early: _, mixing: _, norm, biases, choice_biases, scales, scale: _ } =
            self;
        [weights].into_iter().chain([norm, biases, choice_biases, scales].into_iter().flatten())
    }

    fn write(&self, writer: &mut Writer) -> Result<format::Router> {
        let experts = self.weights.rows.len();
        let scales = |checkpoint: &Checkpoint| {
            let mut scales = checkpoint.unpadded_vectors(&self.scales)?;
            scales.resize(experts, 1.0);
            Ok(Vec::from_iter(scales.into_iter().map(|own| own * self.scale)))
        };
        let is_scaled = self.scales.is_some() || self.scale != 1.0;
        Ok(format::Router {
            weights: writer.half_matrix(&self.weights)?,
            early: self.early,
            mixing: self.mixing,
            norm: writer.vectors(&self.norm)?,
            biases: writer.unpadded_vectors(&self.biases)?,
            choice_biases: writer.unpadded_vectors(&self.choice_biases)?,
            scales: is_scaled.then(|| writer.sink.values(experts, scales)).transpose()?,
        })
    }
}

impl Shared {
    fn views(&self) -> impl Iterator<Item = &View> {
        let Self { norm, gate, post_norms } = self;
        post_norms.iter().flatten().chain(norm).flat_map(Affine::views).chain(gate)
    }

    fn write(&self, writer: &mut Writer, style: &ClusterStyle) -> Result<format::Shared> {
        Ok(format::Shared {
            norm: self.norm.as_ref().map(|norm| writer.norm(norm)).transpose()?,
            column_scales: writer.column_scales(style)?,
            formats: style.formats,
            gate: self.gate.as_ref().map(|gate| writer.half_matrix(gate)).transpose()?,
            post_norms: match &self.post_norms {
                Some([routed, shared]) => Some([writer.norm(routed)?, writer.norm(shared)?]),
                None => None,
            },
        })
    }
}

impl Expert {
    /// An expert with a gate, an up and a down matrix, and nothing else.
    pub fn gated([gate, up, down]: [View; 3]) -> Self {
        Self { gate, up: Some(up), down, ..Self::default() }
    }

    fn views(&self) -> impl Iterator<Item = &View> {
        let Self { gate, up, down, biases, up_biases, output_biases, predictor: _ } = self;
        [gate, down].into_iter().chain([up, biases, up_biases, output_biases].into_iter().flatten())
    }

    fn matrices(&self) -> NeuronMatrices<'_> {
        NeuronMatrices { gate: &self.gate, up: self.up.as_ref(), down: &self.down }
    }

    /// The names that a shipped predictor's narrow and wide halves would have.
    pub fn predictor_names(&self) -> Option<[String; 2]> {
        let stem = self.predictor.as_ref()?;
        Some(["fc1", "fc2"].map(|half| format!("{stem}.{half}.weight")))
    }

    /// The predictor that the checkpoint has for this expert, whatever its rank.
    pub fn shipped_predictor(&self, checkpoint: &Checkpoint) -> Result<Option<ShippedPredictor>> {
        let names = self.predictor_names().filter(|[narrow, _]| checkpoint.has(narrow));
        let Some([narrow, widen]) = names else { return Ok(None) };
        let rank = checkpoint.shape(&narrow)?.first().map_or(0, |&rank| rank.min(1 << 16));
        Ok(Some(ShippedPredictor {
            narrow: View::whole(narrow, &[rank, self.gate.columns()]),
            widen: View::whole(widen, &[self.gate.rows.len(), rank]),
        }))
    }
}
