//! A decoder layer: attention, and an FFN.

use engine::format;
use kernels::Encoding;

use super::ffn::Ffn;
use crate::Result;
use crate::columns::Scaling;
use crate::sections::{Activity, Writer};
use crate::view::{Affine, View};

/// [`format::Layer`] explains the fields. The default has none of the optional ones.
#[derive(Default)]
pub(crate) struct Layer {
    pub attention_norm: Affine,
    pub qkv: [Affine; 3],
    pub head_norms: Option<[View; 2]>,
    pub rope: bool,
    pub window: Option<usize>,
    pub output: Affine,
    pub ffn_norm: Affine,
    pub ffn: Ffn,
    pub parallel: bool,
}

/// What each of a layer's matrices is rounded to, unless it keeps the checkpoint's blocks.
#[derive(Clone, Copy)]
pub(crate) struct LayerEncodings {
    pub qkv: [Encoding; 3],
    pub output: Encoding,
    /// For the gate, up and down of every expert.
    pub ffn: [Encoding; 3],
}

impl LayerEncodings {
    pub const Q8: Self =
        Self { qkv: [Encoding::Q8; 3], output: Encoding::Q8, ffn: [Encoding::Q8; 3] };
}

/// How to round the columns of each group of matrices that share an input.
pub(crate) struct LayerScalings {
    pub qkv: Option<Scaling>,
    pub output: Option<Scaling>,
    /// For the gate and up of every expert.
    pub ffn: Scaling,
}

impl Layer {
    pub fn views(&self) -> impl Iterator<Item = &View> {
        // The pattern has no `..`, so that a new field cannot be forgotten here.
        let Self {
            attention_norm,
            qkv,
            head_norms,
            rope: _,
            window: _,
            output,
            ffn_norm,
            ffn,
            parallel: _,
        } = self;
        let modules = [attention_norm, output, ffn_norm].into_iter().chain(qkv);
        modules.flat_map(Affine::views).chain(head_norms.iter().flatten()).chain(ffn.views())
    }

    pub fn parameters(&self) -> u64 {
        self.views().map(View::weights).sum()
    }

    /// The sections lie in the file in the order of the fields here.
    pub fn write(
        &self,
        writer: &mut Writer,
        encodings: LayerEncodings,
        scalings: LayerScalings,
        activity: &mut dyn Activity,
    ) -> Result<format::Layer> {
        Ok(format::Layer {
            attention_norm: writer.norm(&self.attention_norm)?,
            qkv: writer.projection(self.qkv.each_ref(), encodings.qkv, scalings.qkv)?,
            head_norms: writer.unpadded_vectors(self.head_norms.iter().flatten())?,
            rope: self.rope,
            window: self.window,
            output: writer.projection([&self.output], [encodings.output], scalings.output)?,
            ffn_norm: writer.norm(&self.ffn_norm)?,
            ffn: self.ffn.write(writer, encodings.ffn, scalings.ffn, activity)?,
            parallel: self.parallel,
        })
    }
}
