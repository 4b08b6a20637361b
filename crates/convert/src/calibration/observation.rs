//! What one layer did on the calibration text.

use super::firing::Firings;
use crate::columns::Columns;
use crate::rows::Rows;

pub(crate) struct Observation {
    /// The columns of the query, key and value matrices.
    pub qkv: Columns,
    /// The columns of attention's output matrix.
    pub output: Columns,
    /// The columns of every expert's gate and up.
    pub ffn: Columns,
    /// Each token's residual stream before the FFN's norm.
    pub residual: Rows,
    /// Each token's residual stream after the FFN's norm.
    pub input: Rows,
    pub experts: Vec<Firings>,
}
