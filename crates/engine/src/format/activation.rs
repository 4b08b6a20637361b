//! The activation functions of an FFN. Every `match` here is exhaustive, so that a new function
//! cannot be taken for an old one.

use kernels::Kernels;
use serde::{Deserialize, Serialize};

use super::bounds::{Checked, check_positive};

/// What a neuron computes from its gate and up rows.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub enum ActivationFunction {
    /// `silu(gate) * up`.
    Swiglu,
    /// `gate * up` where the gate exceeds this threshold, else 0.
    Reglu(f32),
    /// `relu(gate) * relu(up)`.
    Drelu,
    /// `relu(gate)`, with no up row.
    Relu,
    /// `gelu(gate)`, with no up row.
    Gelu,
    /// `relu(gate)` squared, with no up row.
    SquaredRelu,
    /// `gelu(gate) * up`, in GELU's approximation by tanh.
    Geglu,
    /// `gate * sigmoid(slope * gate) * (up + 1)`, as in gpt-oss.
    ClampedSwiglu {
        /// Multiplies the sigmoid's input.
        slope: f32,
        /// The gate is at most this, and so is the magnitude of up.
        limit: f32,
    },
}

use ActivationFunction::{ClampedSwiglu, Drelu, Geglu, Gelu, Reglu, Relu, SquaredRelu, Swiglu};

impl ActivationFunction {
    /// Whether a neuron has an up row.
    pub fn has_up(self) -> bool {
        match self {
            Swiglu | Reglu(_) | Drelu | Geglu | ClampedSwiglu { .. } => true,
            Relu | Gelu | SquaredRelu => false,
        }
    }

    /// Whether scaling a neuron's up row by a positive factor scales its output alike.
    pub fn is_proportional_to_up(self) -> bool {
        match self {
            Swiglu | Reglu(_) | Drelu | Geglu => true,
            Relu | Gelu | SquaredRelu | ClampedSwiglu { .. } => false,
        }
    }

    /// Whether a negative output of the up row counts as 0.
    pub fn rectifies_up(self) -> bool {
        match self {
            Drelu => true,
            Swiglu | Reglu(_) | Relu | Gelu | SquaredRelu | Geglu | ClampedSwiglu { .. } => false,
        }
    }

    /// The input up to which a gate outputs exactly 0. `None` for a smooth function.
    pub fn threshold(self) -> Option<f32> {
        match self {
            Swiglu | Gelu | Geglu | ClampedSwiglu { .. } => None,
            Reglu(threshold) => Some(threshold),
            Drelu | Relu | SquaredRelu => Some(0.0),
        }
    }

    /// Replaces each gate's input by its output, which is 0 if the gate is closed.
    #[inline]
    pub fn open(self, kernels: Kernels, gates: &mut [f32]) {
        let mut close_up_to = |threshold: f32| {
            gates.iter_mut().for_each(|x| *x = if *x <= threshold { 0.0 } else { *x });
        };
        match self {
            Swiglu => kernels.silu(gates),
            Gelu => kernels.gelu(gates),
            Geglu => kernels.gelu_tanh(gates),
            Reglu(threshold) => close_up_to(threshold),
            Drelu | Relu => close_up_to(0.0),
            SquaredRelu => {
                gates.iter_mut().for_each(|x| *x = if *x <= 0.0 { 0.0 } else { *x * *x })
            }
            ClampedSwiglu { slope, limit } => {
                gates.iter_mut().for_each(|x| *x = if *x > limit { limit } else { *x });
                kernels.swish(gates, slope, 0.0);
            }
        }
    }

    /// Multiplies each gate's output by the output of its up row, if neurons have up rows.
    #[inline]
    pub fn combine(self, gates: &mut [f32], ups: &[f32]) {
        let neurons = gates.iter_mut().zip(ups);
        match self {
            Swiglu | Reglu(_) | Geglu => neurons.for_each(|(gate, up)| *gate *= up),
            Drelu => neurons.for_each(|(gate, &up)| *gate *= if up < 0.0 { 0.0 } else { up }),
            ClampedSwiglu { limit, .. } => {
                neurons.for_each(|(gate, up)| *gate *= up.clamp(-limit, limit) + 1.0);
            }
            Relu | Gelu | SquaredRelu => {}
        }
    }

    pub(super) fn check_numbers(self) -> Checked {
        match self {
            Reglu(threshold) if !threshold.is_finite() || threshold < 0.0 => {
                Err("the activation's threshold is negative or infinite".into())
            }
            ClampedSwiglu { slope, limit } => check_positive([slope, limit]),
            Swiglu | Reglu(_) | Drelu | Relu | Gelu | SquaredRelu | Geglu => Ok(()),
        }
    }
}
