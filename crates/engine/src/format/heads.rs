//! The counts and the size of attention's heads.

use serde::{Deserialize, Serialize};

use super::bounds::{Checked, check_range};

/// The heads of one layer's attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Heads {
    /// The number of query heads.
    pub queries: usize,
    /// The number of key heads, and of value heads.
    pub keys: usize,
    /// The width of a head.
    pub dim: usize,
}

impl Heads {
    /// The values in all the query heads together.
    pub fn query_values(self) -> usize {
        self.queries * self.dim
    }

    /// The values in all the key heads together.
    pub fn key_values(self) -> usize {
        self.keys * self.dim
    }

    /// Checks the counts against the format's limits.
    pub fn validate(self) -> Checked {
        check_range("the number of heads", self.queries, 1..=1024)?;
        check_range("the number of KV heads", self.keys, 1..=self.queries)?;
        check_range("the head size", self.dim, 2..=1024)?;
        if !self.queries.is_multiple_of(self.keys) || !self.dim.is_multiple_of(2) {
            return Err("KV heads must divide the heads, and the head size must be even".into());
        }
        Ok(())
    }
}
