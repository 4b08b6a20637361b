//! Lists of what a header locates.

use super::{Cluster, Expert, Extent, Header, Layer, Projection, Tensor};

/// Matrices that every token needs, and that may be held elsewhere than in memory, or not at all.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// The head's.
    Head,
    /// The four of a layer's attention.
    Attention(usize),
    /// Those of a layer's predictors.
    Predictors(usize),
}

impl<const N: usize> Projection<N> {
    fn vectors(&self) -> impl Iterator<Item = Extent> {
        self.column_scales.into_iter().chain(self.biases)
    }
}

impl Header {
    /// Every part, even if it has no matrices.
    pub fn parts(&self) -> impl Iterator<Item = Part> + use<> {
        let own = |layer| [Part::Attention(layer), Part::Predictors(layer)];
        (0..self.layers.len()).flat_map(own).chain([Part::Head])
    }

    /// The matrices of a part, in the order of their use.
    pub fn matrices(&self, part: Part) -> Vec<Tensor> {
        match part {
            Part::Head => self.head.matrices.into(),
            Part::Attention(layer) => {
                let Layer { qkv, output, .. } = &self.layers[layer];
                [&qkv.matrices[..], &output.matrices].concat()
            }
            Part::Predictors(layer) => {
                let predictors =
                    self.layers[layer].ffn.experts.iter().filter_map(Expert::predictor);
                predictors.flat_map(|predictor| [predictor.narrow, predictor.widen]).collect()
            }
        }
    }

    /// The sections that every token needs, but for the parts that are not `held`.
    pub fn fixed_sections(&self, held: impl Fn(Part) -> bool) -> Vec<Extent> {
        let matrices = self.parts().filter(|&part| held(part)).flat_map(|part| self.matrices(part));
        let mut sections: Vec<_> = matrices.chain(self.positions).map(|m| m.data).collect();
        sections.extend([self.rope, self.head_norm].into_iter().chain(self.head.vectors()));
        sections.extend(self.embedding.iter().map(|embedding| embedding.panel_crcs));
        for Layer { attention_norm, qkv, head_norms, output, ffn_norm, ffn, .. } in &self.layers {
            sections.extend([attention_norm, ffn_norm]);
            sections.extend(qkv.vectors().chain(output.vectors()).chain(*head_norms));
            sections.extend(ffn.router.map(|router| router.weights));
            sections.extend(ffn.column_scales.into_iter().chain(ffn.output_biases));
        }
        for expert in self.experts() {
            sections.extend(expert.biases);
            sections.extend(expert.cold.as_ref().and_then(|cold| cold.thresholds));
            sections.extend(expert.predictor().map(|predictor| predictor.thresholds));
        }
        sections.sort_unstable_by_key(|extent| extent.offset);
        sections
    }

    /// The table that embeddings are looked up in.
    pub fn embeddings(&self) -> Tensor {
        self.embedding.as_ref().map_or(self.head.matrices[0], |embedding| embedding.table)
    }

    /// Every section, in the order of the file.
    pub fn sections(&self) -> Vec<Extent> {
        let mut sections = self.fixed_sections(|_| true);
        sections.push(self.text.tokenizer);
        sections.extend(self.embedding.iter().map(|embedding| embedding.table.data));
        sections.extend(self.clusters().map(|cluster| cluster.data));
        sections.extend(self.experts().filter_map(|expert| Some(expert.cold.as_ref()?.checksums)));
        sections.sort_unstable_by_key(|extent| extent.offset);
        sections
    }

    /// The experts of every layer.
    pub fn experts(&self) -> impl Iterator<Item = &Expert> {
        self.layers.iter().flat_map(|layer| &layer.ffn.experts)
    }

    /// The clusters of every layer, dense and bundled, in the order in which they are used.
    pub fn clusters(&self) -> impl Iterator<Item = &Cluster> {
        self.experts().flat_map(Expert::all_clusters)
    }
}
