//! The recurrent mixers: their fields in the header, and the tables of their tensors.

use kernels::padded;
use serde::{Deserialize, Serialize};

use super::bounds::{Checked, check_range};
use super::sections::SectionTable;
use super::tensor::{Extent, is_default};

/// A causal convolution of each channel with taps of its own.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Convolution {
    /// The number of tokens that an output depends on, its own included.
    pub taps: usize,
    /// f32 `[taps + 1, padded channels]`: each tap, the oldest first, and then the biases.
    pub weights: Extent,
}

/// Heads that each remember a `[key_dim, value_dim]` matrix, in place of a KV cache.
///
/// Queries, keys and values go through a convolution and SiLU. A token's *step* is the softplus of
/// its input and a bias, and the matrix decays by `exp(rate * step)` before the token writes to it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scan {
    /// The number of value heads.
    pub heads: usize,
    /// The number of query and key heads, which divides `heads`.
    pub key_heads: usize,
    /// The width of a query and of a key.
    pub key_dim: usize,
    /// The width of a value.
    pub value_dim: usize,
    /// Whether value heads take the key heads in turn. If not, neighbours share one.
    #[serde(default, skip_serializing_if = "is_default")]
    pub alternates: bool,
    /// The convolution of the queries, keys and values.
    pub convolution: Convolution,
    /// f32 `[2, heads]`: the biases of the steps, and then the rates, which are negative.
    pub decays: Extent,
    /// f32: the gains of an RMS norm of the outputs. A delta net's is of each head, before the gate,
    /// with `value_dim` gains. Mamba's is of each key head's outputs, after the gate, with a gain
    /// for every output.
    pub norm: Extent,
}

/// What Mamba-2 has beyond its scan.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Mamba {
    /// In Mamba's own terms the keys are `B`, the queries `C`, and the key heads its groups.
    pub scan: Scan,
    /// f32 `[heads]`: how much of a head's value is added straight to its output.
    pub skips: Extent,
    /// The least and the greatest step.
    pub step_limits: [f32; 2],
}

impl Convolution {
    /// The most taps.
    pub const MAX_TAPS: usize = 16;

    pub(super) fn list(&self, channels: usize, table: &mut SectionTable) {
        table.floats("a convolution", self.weights, (self.taps + 1) * padded(channels));
    }

    pub(super) fn check_numbers(&self) -> Checked {
        check_range("the number of a convolution's taps", self.taps, 2..=Self::MAX_TAPS)
    }
}

impl Scan {
    /// The most heads.
    pub const MAX_HEADS: usize = 256;
    /// The widest key or value.
    pub const MAX_DIM: usize = 512;

    /// The values in all the key heads together.
    pub fn keys(&self) -> usize {
        self.key_heads * self.key_dim
    }

    /// The values in all the value heads together.
    pub fn values(&self) -> usize {
        self.heads * self.value_dim
    }

    /// The channels of the convolution.
    pub fn channels(&self) -> usize {
        2 * self.keys() + self.values()
    }

    pub(super) fn list(&self, gains: usize, table: &mut SectionTable) {
        self.convolution.list(self.channels(), table);
        table.floats("a vector of decays", self.decays, 2 * self.heads);
        table.floats("a norm of heads", self.norm, gains);
    }

    pub(super) fn check_numbers(&self) -> Checked {
        check_range("the number of recurrent heads", self.heads, 1..=Self::MAX_HEADS)?;
        check_range("the number of recurrent key heads", self.key_heads, 1..=self.heads)?;
        for dim in [self.key_dim, self.value_dim] {
            check_range("the size of a recurrent head", dim, 1..=Self::MAX_DIM)?;
        }
        check_range("the number of a convolution's channels", self.channels(), 1..=65_536)?;
        if !self.heads.is_multiple_of(self.key_heads) {
            return Err("recurrent key heads must divide the heads".into());
        }
        self.convolution.check_numbers()
    }
}

impl Mamba {
    pub(super) fn list(&self, table: &mut SectionTable) {
        self.scan.list(self.scan.values(), table);
        table.floats("a vector of skips", self.skips, self.scan.heads);
    }

    pub(super) fn check_numbers(&self) -> Checked {
        let [least, greatest] = self.step_limits;
        if !(0.0..=greatest).contains(&least) {
            return Err("the limits of Mamba's steps are out of order".into());
        }
        self.scan.check_numbers()
    }
}
