//! What one layer did on the calibration text.

use super::firing::Firings;
use crate::columns::Columns;
use crate::rows::Rows;

pub(crate) struct Observation {
    /// The columns of the mixer's input matrices.
    pub mixer: Columns,
    /// The columns of the mixer's output matrix.
    pub output: Columns,
    /// The columns of the gate and up of every expert but a shared one.
    pub ffn: Columns,
    /// The columns of a shared expert's gate and up.
    pub shared: Option<Columns>,
    /// Each token's residual stream before the FFN's norm.
    pub residual: Rows,
    /// Each token's residual stream after the FFN's norm.
    pub input: Rows,
    pub experts: Vec<Firings>,
}
