//! The header that a conversion would write, from the config alone, for planning before a download.
//!
//! Only calibration can tell which experts and neurons are used most. Here all experts are used
//! alike, and a ReLU model has the sparsity that the PowerInfer papers report for such models.

use engine::format::{
    self, Cluster, ClusterFormats, Cold, Embedding, Extent, Format, Header, Predictor, Profile,
    Projection, Provenance, SECTION_ALIGNMENT, Tensor, Text,
};
use kernels::{Encoding, LANES, MAX_ROWS, padded};

use crate::blueprint::{Affine, Blueprint, Ffn};
use crate::predictor::Candidate;
use crate::sections::cluster_neurons;
use crate::{Error, Result, Weights, ranges};

/// A tenth of the neurons fire, and predictors pick twice as many.
const SPARSE: Profile =
    Profile { firing_rate: 0.1, skew: 0.25, recall: 1.0, density: 0.2, persistence: 0.0 };
/// More would not fit in a header.
const MAX_CLUSTERS: usize = 1 << 19;

struct Sizer {
    bulk: Encoding,
    length: u64,
}

/// The header, and the size of the file.
pub(crate) fn header(
    blueprint: &Blueprint,
    source: Provenance,
    weights: Weights,
) -> Result<(Header, u64)> {
    let experts = blueprint.layers.iter().flat_map(|layer| &layer.ffn.experts);
    if experts.map(|expert| expert.gate.rows.len().div_ceil(MAX_ROWS)).sum::<usize>() > MAX_CLUSTERS
    {
        return Err(Error::Unsupported("it has more clusters than a header can list".into()));
    }
    let (shape, mut sizer) = (blueprint.architecture, Sizer { bulk: weights.bulk(), length: 0 });
    let (floats, tokens) = (4 * shape.norm_values(), padded(shape.vocabulary));
    let layers = blueprint.layers.iter().map(|layer| {
        let [query, key, value, output] = weights.attention(layer);
        format::Layer {
            attention_norm: sizer.section(floats),
            qkv: sizer.projection(layer.qkv.each_ref(), [query, key, value]),
            head_norms: layer.head_norms.as_ref().map(|_| sizer.section(8 * shape.head_dim)),
            rope: layer.rope,
            parallel: layer.parallel,
            window: layer.window,
            output: sizer.projection([&layer.output], [output]),
            ffn_norm: sizer.section(floats),
            ffn: sizer.ffn(blueprint, &layer.ffn),
        }
    });
    let header = Header {
        layers: layers.collect(),
        source,
        architecture: shape,
        text: Text {
            tokenizer: sizer.section(60 * tokens),
            vocabulary_crc: 0,
            bos: None,
            eos: Vec::new(),
            chat_template: None,
            named_tokens: Default::default(),
        },
        sampling: Default::default(),
        max_tokens: None,
        rope: sizer.section(2 * shape.head_dim),
        embedding: blueprint.embedding.as_ref().map(|_| Embedding {
            table: sizer.tensor(Encoding::Q8, tokens, shape.width()),
            panel_crcs: sizer.section(tokens / LANES * 4),
        }),
        positions: blueprint
            .positions
            .as_ref()
            .map(|view| sizer.tensor(Encoding::Q8, padded(view.rows.len()), shape.width())),
        head_norm: sizer.section(floats),
        head: sizer.projection([&blueprint.head], [Encoding::Q8]),
        miss_rates: Vec::new(),
    };
    Ok((header, sizer.length))
}

impl Sizer {
    fn section(&mut self, bytes: usize) -> Extent {
        let offset = self.length;
        self.length += (bytes as u64).next_multiple_of(SECTION_ALIGNMENT);
        Extent { offset, bytes, crc: 0 }
    }

    fn tensor(&mut self, encoding: Encoding, rows: usize, columns: usize) -> Tensor {
        Tensor { format: Format(encoding), data: self.section(encoding.bytes(rows, columns)) }
    }

    fn projection<const N: usize>(
        &mut self,
        modules: [&Affine; N],
        encodings: [Encoding; N],
    ) -> Projection<N> {
        let views = modules.map(|module| &module.weights);
        let heights = views.iter().map(|view| padded(view.rows.len())).sum::<usize>();
        Projection {
            biases: modules[0].biases.as_ref().map(|_| self.section(4 * heights)),
            column_scales: Some(self.section(4 * padded(views[0].columns()))),
            matrices: std::array::from_fn(|i| {
                self.tensor(encodings[i], padded(views[i].rows.len()), padded(views[i].columns()))
            }),
        }
    }

    fn ffn(&mut self, blueprint: &Blueprint, ffn: &Ffn) -> format::Ffn {
        let (shape, bulk) = (blueprint.architecture, Format(self.bulk));
        let formats = ClusterFormats {
            gate: bulk,
            up: shape.activation.has_up().then_some(bulk),
            down: bulk,
        };
        let active = shape.active_experts.min(ffn.experts.len());
        let (width, neurons) = (shape.width(), padded(ffn.experts[0].gate.rows.len()));
        let sparse = shape.activation.threshold().is_some();
        let size = cluster_neurons(formats, width, neurons * active, sparse);
        let usage = active as f32 / ffn.experts.len() as f32;
        let expert = |expert: &crate::blueprint::Expert| {
            let mut clusters = ranges(neurons, size).map(|own| {
                let (bytes, density) = match sparse {
                    // A curve that falls from 1 to 0, and whose mean is the profile's density.
                    true => (
                        own.len() * formats.bundle(width).bytes(),
                        (1.0 - (own.start + own.end) as f32 / (2 * neurons) as f32)
                            .powf(SPARSE.density.recip() - 1.0),
                    ),
                    false => (formats.bytes(own.len(), width).iter().sum(), 1.0),
                };
                let firing =
                    if sparse { density * SPARSE.firing_rate / SPARSE.density } else { 1.0 };
                Cluster { neurons: own.len(), density, firing, data: self.section(bytes) }
            });
            let hot = clusters.by_ref().take(if sparse { 0 } else { usize::MAX }).collect();
            let bundled = clusters.collect();
            let cold = sparse.then(|| self.cold(bundled, neurons, width));
            let biases = expert.biases.as_ref().map(|_| self.section(4 * neurons));
            format::Expert { usage, clusters: hot, cold, biases }
        };
        format::Ffn {
            experts: ffn.experts.iter().map(expert).collect(),
            router: ffn.router.as_ref().map(|router| format::Router {
                weights: self.section(2 * ffn.experts.len() * width),
                early: router.early,
                mixing: router.mixing,
            }),
            column_scales: Some(self.section(4 * width)),
            output_biases: ffn.output_biases.as_ref().map(|_| self.section(4 * width)),
            formats,
            profile: sparse.then_some(SPARSE),
        }
    }

    fn cold(&mut self, clusters: Vec<Cluster>, neurons: usize, width: usize) -> Cold {
        // As in the predictors that TurboSparse ships.
        let rank = padded(width.min(neurons) / 4);
        let predictor = Predictor {
            shipped: true,
            rank,
            narrow: self.tensor(Candidate::encoding(), rank, width),
            widen: self.tensor(Candidate::encoding(), neurons, rank),
            thresholds: self.section(4 * neurons),
        };
        let checksums = self.section(8 * neurons);
        Cold { clusters, checksums, thresholds: None, predictor: Some(predictor) }
    }
}
