//! The ways in which checkpoints store a feed-forward network.

use engine::format::Mixing;

use super::Has;
use crate::blueprint::{Expert, Ffn, Router};
use crate::view::{Affine, View};

const USUAL: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];

/// Llama's, under the `layer` with this name.
pub(super) fn dense(layer: &str, hidden: usize, neurons: usize) -> Ffn {
    let experts = vec![expert(&format!("{layer}.mlp"), USUAL, hidden, neurons)];
    Ffn { router: None, experts, output_biases: None }
}

/// One with no up matrix.
pub(super) fn plain(layer: &str, first: Affine, second: Affine) -> Ffn {
    let (gate, biases, predictor) = (first.weights, first.biases, format!("{layer}.mlp.predictor"));
    let experts = vec![Expert { gate, up: None, down: second.weights, biases, predictor }];
    Ffn { router: None, experts, output_biases: second.biases }
}

fn expert(prefix: &str, names: [&str; 3], hidden: usize, neurons: usize) -> Expert {
    let [gate, up, down] = names.map(|name| format!("{prefix}.{name}.weight"));
    Expert {
        gate: View::whole(gate, &[neurons, hidden]),
        up: Some(View::whole(up, &[neurons, hidden])),
        down: View::whole(down, &[hidden, neurons]),
        biases: None,
        predictor: format!("{prefix}.predictor"),
    }
}

/// Where a layer keeps its router and its experts.
#[derive(Clone, Copy)]
pub(super) enum Names {
    /// The block, the router, and each expert's gate, up and down.
    Separate(&'static str, &'static str, [&'static str; 3]),
    /// The block, the router, a tensor of every gate and up, and one of every down.
    Fused(&'static str, &'static str, [&'static str; 2]),
}

impl Names {
    pub const USUAL: Self = Self::Separate("mlp", "gate", USUAL);
    const FUSED: Self = Self::Fused("mlp", "gate", ["experts.gate_up_proj", "experts.down_proj"]);
}

pub(super) struct Mixture {
    /// The family's own. Any family may also come under the usual names, separate or fused.
    pub names: Names,
    pub experts: usize,
    pub neurons: usize,
    pub early: bool,
    pub mixing: Mixing,
}

impl Mixture {
    pub fn sizes(&self) -> (usize, usize) {
        (self.experts, self.neurons)
    }

    pub fn ffn(&self, layer: &str, hidden: usize, has: Has) -> Ffn {
        let Self { experts: count, neurons, early, mixing, .. } = *self;
        let names = match () {
            () if has(&format!("{layer}.mlp.experts.gate_up_proj")) => Names::FUSED,
            () if has(&format!("{layer}.mlp.gate.weight")) => Names::USUAL,
            () => self.names,
        };
        let (Names::Separate(block, router, _) | Names::Fused(block, router, _)) = names;
        let expert = |index| {
            let prefix = format!("{layer}.{block}.experts.{index}");
            let [inputs, outputs] = match names {
                Names::Separate(.., names) => return expert(&prefix, names, hidden, neurons),
                Names::Fused(.., names) => names.map(|name| format!("{layer}.{block}.{name}")),
            };
            let inputs = View::whole(inputs, &[count, 2 * neurons, hidden]).part(index, count);
            Expert {
                gate: inputs.part(0, 2),
                up: Some(inputs.part(1, 2)),
                down: View::whole(outputs, &[count, hidden, neurons]).part(index, count),
                biases: None,
                predictor: format!("{prefix}.predictor"),
            }
        };
        let weights = View::whole(format!("{layer}.{block}.{router}.weight"), &[count, hidden]);
        Ffn {
            router: Some(Router { weights, early, mixing }),
            experts: (0..count).map(expert).collect(),
            output_biases: None,
        }
    }
}
