//! What a token's mixers do with the state of its sequence: sweep the KV cache, and scan recurrences.

use kernels::{KvPrecision, f16};

use crate::format::{Header, Mamba, Mixer};

/// An amount of work on a sequence's state.
#[derive(Clone, Copy, Default)]
pub struct StateCost {
    /// The multiply-adds.
    pub products: f64,
    /// The bytes that are read or written.
    pub bytes: f64,
}

/// One layer's attention.
struct CacheSweep {
    for_each_position: StateCost,
    window: usize,
}

/// The work of all of a model's mixers.
#[derive(Default)]
pub struct StateWork {
    sweeps: Vec<CacheSweep>,
    scans: StateCost,
    /// The precision of the KV cache. The sweeps are counted in f16.
    pub precision: KvPrecision,
}

impl StateWork {
    pub(super) fn of(header: &Header) -> Self {
        let (shape, mut this) = (&header.architecture, Self::default());
        for layer in &header.layers {
            let (products, halves) = match &layer.mixer {
                Mixer::Attention(attention) => {
                    let heads = attention.heads(shape);
                    (2 * heads.query_values(), 2 * heads.key_values())
                }
                Mixer::Latent(latent) => {
                    let row = latent.rank + shape.head_dim;
                    (shape.heads * (row + latent.rank), row)
                }
                Mixer::DeltaNet(scan) | Mixer::Mamba(Mamba { scan, .. }) => {
                    // A value is recalled, decayed, written and read. It is also copied to a new place.
                    let values = (scan.values() * scan.key_dim) as f64;
                    this.scans.products += 4.0 * values;
                    this.scans.bytes += 2.0 * values * size_of::<f32>() as f64;
                    continue;
                }
                Mixer::Convolution(_) => continue,
            };
            let bytes = (halves * size_of::<f16>()) as f64;
            this.sweeps.push(CacheSweep {
                for_each_position: StateCost { products: products as f64, bytes },
                window: layer.window.unwrap_or(usize::MAX),
            });
        }
        this
    }

    /// The work for the token at `position`.
    pub fn at(&self, position: usize) -> StateCost {
        let share = match self.precision {
            KvPrecision::F16 => 1.0,
            KvPrecision::Q8 => 0.5,
        };
        self.sweeps.iter().fold(self.scans, |total, CacheSweep { for_each_position, window }| {
            let seen = position.min(*window) as f64;
            StateCost {
                products: total.products + seen * for_each_position.products,
                bytes: total.bytes + seen * share * for_each_position.bytes,
            }
        })
    }
}
