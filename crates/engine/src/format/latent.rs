//! Multi-head latent attention (MLA): its fields in the header, and the table of its tensors.
//!
//! A head's key and value are linear in one latent vector, which is all that the cache holds of a
//! position, beside one rotated key that the heads share. The architecture's `head_dim` is the width
//! of that key.

use std::iter::repeat;

use kernels::{KvPrecision, LatentTile, padded};
use serde::{Deserialize, Serialize};

use super::architecture::Architecture;
use super::bounds::{Checked, check_positive, check_range};
use super::sections::SectionTable;
use super::tensor::{Extent, Projection, Tensor};

/// The input matrices give the queries' own latent vector, the cached one, and the rotated key.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Latent {
    /// The width of the latent vector of the queries.
    pub query_rank: usize,
    /// The width of the latent vector of the keys and values.
    pub rank: usize,
    /// The width of the part of a head's query and key that is not rotated.
    pub plain_dim: usize,
    /// The width of a head's value.
    pub value_dim: usize,
    /// f32 `[query_rank + rank]`: the gains of an RMS norm of each latent vector.
    pub norms: Extent,
    /// Added to the mean square in those two norms.
    pub norm_epsilon: f32,
    /// From the queries' latent vector to every head's plain part, and to every head's rotated part.
    pub queries: Projection<[Tensor; 2]>,
    /// For each head, `[rank, plain_dim]`: takes the plain part of its query into the latent space.
    pub keys: Vec<Tensor>,
    /// For each head, `[value_dim, rank]`: takes what it attended to out of the latent space.
    pub values: Vec<Tensor>,
}

impl Latent {
    /// The layout of the cache.
    pub fn tile(&self, architecture: &Architecture, precision: KvPrecision) -> LatentTile {
        LatentTile { rank: self.rank, rotary_dim: architecture.head_dim, precision }
    }

    /// The stored heights of the two matrices of `queries`.
    pub fn query_heights(&self, architecture: &Architecture) -> [usize; 2] {
        [self.plain_dim, architecture.head_dim].map(|dim| padded(architecture.heads * dim))
    }

    pub(super) fn list(&self, architecture: &Architecture, table: &mut SectionTable) {
        let Self { query_rank, rank, plain_dim, value_dim, norms, queries, keys, values, .. } =
            self;
        table.floats("a norm of latent vectors", *norms, query_rank + rank);
        let heights = self.query_heights(architecture);
        table.projection("a query matrix", queries, &heights, padded(*query_rank), None);
        let (rank, plain_dim, value_dim) = (padded(*rank), padded(*plain_dim), padded(*value_dim));
        table.stack("a head's key matrix", keys, repeat(rank), plain_dim, None);
        table.stack("a head's value matrix", values, repeat(value_dim), rank, None);
    }

    pub(super) fn check_numbers(&self, architecture: &Architecture) -> Checked {
        for width in [self.query_rank, self.rank, self.plain_dim, self.value_dim] {
            check_range("a width of latent attention", width, 1..=4096)?;
        }
        for count in [self.keys.len(), self.values.len()] {
            check_range(
                "the number of latent heads",
                count,
                architecture.heads..=architecture.heads,
            )?;
        }
        check_positive([self.norm_epsilon])
    }
}
