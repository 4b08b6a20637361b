//! The activation functions of an FFN. Every `match` here is exhaustive, so that a new function
//! cannot be taken for an old one.

use kernels::Kernels;
use serde::{Deserialize, Serialize};

/// What a neuron computes from its gate and up rows.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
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
}

impl ActivationFunction {
    /// Whether a neuron has an up row.
    pub fn has_up(self) -> bool {
        match self {
            Self::Swiglu | Self::Reglu(_) | Self::Drelu => true,
            Self::Relu | Self::Gelu => false,
        }
    }

    /// Whether a negative output of the up row counts as 0.
    pub fn rectifies_up(self) -> bool {
        match self {
            Self::Drelu => true,
            Self::Swiglu | Self::Reglu(_) | Self::Relu | Self::Gelu => false,
        }
    }

    /// The input up to which a gate outputs exactly 0. `None` for a smooth function.
    pub fn threshold(self) -> Option<f32> {
        match self {
            Self::Swiglu | Self::Gelu => None,
            Self::Reglu(threshold) => Some(threshold),
            Self::Drelu | Self::Relu => Some(0.0),
        }
    }

    /// Replaces each gate's input by its output, which is 0 if the gate is closed.
    pub fn open(self, kernels: Kernels, gates: &mut [f32]) {
        let mut close_up_to = |threshold: f32| {
            gates.iter_mut().for_each(|x| *x = if *x <= threshold { 0.0 } else { *x });
        };
        match self {
            Self::Swiglu => kernels.silu(gates),
            Self::Gelu => kernels.gelu(gates),
            Self::Reglu(threshold) => close_up_to(threshold),
            Self::Drelu | Self::Relu => close_up_to(0.0),
        }
    }

    /// Multiplies each gate's output by the output of its up row, if neurons have up rows.
    pub fn combine(self, gates: &mut [f32], ups: &[f32]) {
        let ups = if self.has_up() { ups } else { &[] };
        let floor = if self.rectifies_up() { 0.0 } else { f32::NEG_INFINITY };
        for (gate, &up) in gates.iter_mut().zip(ups) {
            *gate *= if up < floor { floor } else { up };
        }
    }
}
