//! A decoder layer: attention, and an FFN.

use engine::format;
use kernels::Encoding;

use super::ffn::Ffn;
use crate::Result;
use crate::columns::Scaling;
use crate::job::Weights;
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
        scalings: LayerScalings,
        activity: &mut dyn Activity,
    ) -> Result<format::Layer> {
        let [query, key, value, output] = self.attention_encodings(writer.weights);
        Ok(format::Layer {
            attention_norm: writer.norm(&self.attention_norm)?,
            qkv: writer.projection(self.qkv.each_ref(), [query, key, value], scalings.qkv)?,
            head_norms: writer.unpadded_vectors(self.head_norms.iter().flatten())?,
            rope: self.rope,
            window: self.window,
            output: writer.projection([&self.output], [output], scalings.output)?,
            ffn_norm: writer.norm(&self.ffn_norm)?,
            ffn: self.ffn.write(writer, scalings.ffn, activity)?,
            parallel: self.parallel,
        })
    }

    /// The encodings of the query, key, value and output matrices.
    ///
    /// Errors in the values cost most for each weight, and then those in the output. They get
    /// 8 bits in that order, as long as that is for no more than a small share of the layer.
    fn attention_encodings(&self, weights: Weights) -> [Encoding; 4] {
        const SHARE: f64 = 0.04;
        let (allowance, bulk) = (SHARE * self.parameters() as f64, weights.bulk());
        let (values, output) = (self.qkv[2].weights.weights(), self.output.weights.weights());
        let up_to = |total: u64| if total as f64 <= allowance { Encoding::Q8 } else { bulk };
        [bulk, bulk, up_to(values), up_to(values + output)]
    }
}
