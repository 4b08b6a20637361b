//! A decoder layer: a mixer, and an FFN.

use engine::format;
use kernels::Encoding;

use super::ffn::Ffn;
use super::layer_embeddings::EmbeddingGate;
use super::mixer::Mixer;
use crate::Result;
use crate::columns::Scaling;
use crate::sections::{Activity, Writer};
use crate::view::{Affine, View};

/// [`format::Layer`] explains the fields. The default has none of the optional ones.
#[derive(Default)]
pub(crate) struct Layer {
    pub mixer_norm: Affine,
    pub input: Vec<Affine>,
    /// The queries', and then the keys' if the layer has its own. Empty if there are none.
    pub head_norms: Vec<View>,
    pub rope: bool,
    pub window: Option<usize>,
    pub mixer: Mixer,
    pub output: Affine,
    pub mixer_post_norm: Option<View>,
    pub ffn_norm: Option<Affine>,
    pub ffn: Ffn,
    pub parallel: bool,
    pub embedding_gate: Option<EmbeddingGate>,
    pub output_scale: Option<View>,
}

/// What each of a layer's matrices is rounded to, unless it keeps the checkpoint's blocks.
#[derive(Clone, Copy)]
pub(crate) struct LayerEncodings {
    /// For each input matrix. A mixer may have fewer.
    pub input: [Encoding; 4],
    pub output: Encoding,
    /// For the gate, up and down of every expert but a shared one.
    pub ffn: [Encoding; 3],
    /// For the gate, up and down of a shared expert.
    pub shared: [Encoding; 3],
    /// For any other matrix, such as those inside latent attention.
    pub other: Encoding,
}

impl LayerEncodings {
    pub const Q8: Self = Self {
        input: [Encoding::Q8; 4],
        output: Encoding::Q8,
        ffn: [Encoding::Q8; 3],
        shared: [Encoding::Q8; 3],
        other: Encoding::Q8,
    };
}

/// How to round the columns of each group of matrices that share an input.
pub(crate) struct LayerScalings {
    pub input: Option<Scaling>,
    pub output: Option<Scaling>,
    /// For the gate and up of every expert but a shared one.
    pub ffn: Scaling,
    /// For the gate and up of a shared expert.
    pub shared: Scaling,
}

impl Layer {
    pub fn views(&self) -> impl Iterator<Item = &View> {
        // The pattern has no `..`, so that a new field cannot be forgotten here.
        let Self {
            mixer_norm,
            input,
            head_norms,
            rope: _,
            window: _,
            mixer,
            output,
            mixer_post_norm,
            ffn_norm,
            ffn,
            parallel: _,
            embedding_gate,
            output_scale,
        } = self;
        let modules = [mixer_norm, output].into_iter().chain(ffn_norm).chain(input);
        let vectors = head_norms.iter().chain(mixer_post_norm).chain(output_scale);
        let blocks =
            mixer.views().into_iter().chain(embedding_gate.iter().flat_map(EmbeddingGate::views));
        modules.flat_map(Affine::views).chain(vectors).chain(blocks).chain(ffn.views())
    }

    pub fn parameters(&self) -> u64 {
        self.views().map(View::weights).sum()
    }

    /// The sections lie in the file in the order of the fields here.
    pub fn write(
        &self,
        writer: &mut Writer,
        encodings: LayerEncodings,
        LayerScalings { input, output, ffn, shared }: LayerScalings,
        activity: &mut dyn Activity,
    ) -> Result<format::Layer> {
        let embedding_gate = self.embedding_gate.as_ref();
        Ok(format::Layer {
            mixer_norm: writer.norm(&self.mixer_norm)?,
            input: writer.projection(&self.input, &encodings.input, input)?,
            head_norms: writer.unpadded_vectors(&self.head_norms)?,
            rope: self.rope,
            window: self.window,
            mixer: self.mixer.write(writer, encodings.other)?,
            output: writer.linear(&self.output, encodings.output, output)?,
            mixer_post_norm: writer.vectors(&self.mixer_post_norm)?,
            ffn_norm: self.ffn_norm.as_ref().map(|norm| writer.norm(norm)).transpose()?,
            ffn: self.ffn.write(writer, encodings, ffn, shared, activity)?,
            parallel: self.parallel,
            embedding_gate: embedding_gate
                .map(|gate| gate.write(writer, encodings.other))
                .transpose()?,
            output_scale: writer.unpadded_vectors(&self.output_scale)?,
        })
    }
}
