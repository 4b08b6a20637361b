//! What lies between a mixer's two projections. The types of [`format`] explain the fields.

use engine::format;
use kernels::{Encoding, padded};

use crate::Result;
use crate::checkpoint::Checkpoint;
use crate::sections::Writer;
use crate::view::{Affine, View};

pub(crate) enum Mixer {
    Attention(Attention),
    Latent(Box<Latent>),
    Convolution(Convolution),
    DeltaNet(Box<Scan>),
    Mamba { scan: Box<Scan>, skips: View, step_limits: [f32; 2] },
}

#[derive(Default)]
pub(crate) struct Attention {
    /// All but the two fields that have sections.
    pub options: format::Attention,
    pub rope: Option<Rope>,
    pub sinks: Option<View>,
}

#[derive(Clone)]
pub(crate) struct Rope {
    pub frequencies: Vec<f32>,
    pub gain: f64,
    pub long: Option<LongRope>,
}

#[derive(Clone)]
pub(crate) struct LongRope {
    pub beyond: usize,
    pub frequencies: Vec<f32>,
}

pub(crate) struct Latent {
    /// For the queries' latent vector, and for the cached one.
    pub norms: [View; 2],
    pub norm_epsilon: f32,
    pub queries: [Affine; 2],
    pub keys: Vec<View>,
    pub values: Vec<View>,
}

/// A causal convolution over each channel, with weights of the shape `[channels, taps]`.
pub(crate) struct Convolution(pub Affine);

#[derive(Clone, Copy)]
pub(crate) struct ScanShape {
    pub heads: usize,
    pub key_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    pub alternates: bool,
}

pub(crate) struct Scan {
    pub shape: ScanShape,
    pub convolution: Convolution,
    pub step_biases: View,
    pub decay_rates: View,
    pub norm: View,
}

impl Default for Mixer {
    fn default() -> Self {
        Self::Attention(Attention::default())
    }
}

impl Mixer {
    pub fn views(&self) -> Vec<&View> {
        match self {
            Self::Attention(attention) => attention.sinks.iter().collect(),
            Self::Latent(latent) => {
                let Latent { norms, norm_epsilon: _, queries, keys, values } = &**latent;
                queries
                    .iter()
                    .flat_map(Affine::views)
                    .chain(norms)
                    .chain(keys)
                    .chain(values)
                    .collect()
            }
            Self::Convolution(Convolution(module)) => module.views().collect(),
            Self::DeltaNet(scan) => scan.views().collect(),
            Self::Mamba { scan, skips, .. } => scan.views().chain([skips]).collect(),
        }
    }

    /// `encoding` is for any matrices.
    pub fn write(&self, writer: &mut Writer, encoding: Encoding) -> Result<format::Mixer> {
        Ok(match self {
            Self::Attention(Attention { options, rope, sinks }) => {
                format::Mixer::Attention(format::Attention {
                    rope: rope.as_ref().map(|rope| rope.write(writer)).transpose()?,
                    sinks: writer.unpadded_vectors(sinks)?,
                    ..*options
                })
            }
            Self::Latent(latent) => format::Mixer::Latent(latent.write(writer, encoding)?),
            Self::Convolution(convolution) => {
                format::Mixer::Convolution(convolution.write(writer)?)
            }
            Self::DeltaNet(scan) => format::Mixer::DeltaNet(scan.write(writer)?),
            Self::Mamba { scan, skips, step_limits } => format::Mixer::Mamba(format::Mamba {
                scan: scan.write(writer)?,
                skips: writer.joined_vectors(&[skips])?,
                step_limits: *step_limits,
            }),
        })
    }
}

impl Rope {
    fn write(&self, writer: &mut Writer) -> Result<format::Rope> {
        let frequencies = writer.floats(&self.frequencies)?;
        let long = self.long.as_ref().map(|LongRope { beyond, frequencies }| {
            writer
                .floats(frequencies)
                .map(|frequencies| format::LongRope { beyond: *beyond, frequencies })
        });
        Ok(format::Rope {
            pairs: self.frequencies.len(),
            frequencies,
            gain: self.gain as f32,
            long: long.transpose()?,
        })
    }
}

impl Latent {
    fn write(&self, writer: &mut Writer, encoding: Encoding) -> Result<format::Latent> {
        let [query_rank, rank] = self.norms.each_ref().map(|norm| norm.rows.len());
        let mut matrices = |views: &[View]| -> Result<Vec<_>> {
            views.iter().map(|view| writer.plain_matrix(view, encoding)).collect()
        };
        let (keys, values) = (matrices(&self.keys)?, matrices(&self.values)?);
        Ok(format::Latent {
            query_rank,
            rank,
            plain_dim: self.keys[0].columns(),
            value_dim: self.values[0].rows.len(),
            norms: writer.joined_vectors(&self.norms.each_ref())?,
            norm_epsilon: self.norm_epsilon,
            queries: writer.projection(&self.queries, &[encoding; 2], None)?.into_array(),
            keys,
            values,
        })
    }
}

impl Convolution {
    fn write(&self, writer: &mut Writer) -> Result<format::Convolution> {
        let Affine { weights, biases } = &self.0;
        let (taps, width) = (weights.columns(), padded(weights.rows.len()));
        let by_tap = |checkpoint: &Checkpoint| {
            let by_channel = checkpoint.read(weights, 0..width, 0..taps)?;
            let of_tap = |tap: usize| by_channel[tap..].iter().step_by(taps).copied();
            let mut rows =
                Vec::from_iter((0..taps).flat_map(of_tap).chain(checkpoint.vectors(biases)?));
            rows.resize((taps + 1) * width, 0.0);
            Ok(rows)
        };
        Ok(format::Convolution { taps, weights: writer.sink.values((taps + 1) * width, by_tap)? })
    }
}

impl ScanShape {
    /// The values in all the value heads together.
    pub fn values(self) -> usize {
        self.heads * self.value_dim
    }

    /// The channels of the convolution.
    pub fn channels(self) -> usize {
        2 * self.key_heads * self.key_dim + self.values()
    }
}

impl Scan {
    fn views(&self) -> impl Iterator<Item = &View> {
        let Self { shape: _, convolution, step_biases, decay_rates, norm } = self;
        convolution.0.views().chain([step_biases, decay_rates, norm])
    }

    fn write(&self, writer: &mut Writer) -> Result<format::Scan> {
        let ScanShape { heads, key_heads, key_dim, value_dim, alternates } = self.shape;
        Ok(format::Scan {
            heads,
            key_heads,
            key_dim,
            value_dim,
            alternates,
            convolution: self.convolution.write(writer)?,
            decays: writer.joined_vectors(&[&self.step_biases, &self.decay_rates])?,
            norm: writer.joined_vectors(&[&self.norm])?,
        })
    }
}
