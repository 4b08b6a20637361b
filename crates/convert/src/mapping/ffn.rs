//! The ways in which checkpoints store a feed-forward network.

use engine::format::Mixing;

use super::{Role, Scope};
use crate::blueprint::{Expert, Ffn, Router};
use crate::view::View;

const GATE: Role = Role::new("mlp.gate_proj", "ffn_gate");
const UP: Role = Role::new("mlp.up_proj", "ffn_up");
const DOWN: Role = Role::new("mlp.down_proj", "ffn_down");

#[derive(Clone, Copy)]
pub(crate) struct FfnSize {
    pub experts: usize,
    /// The neurons of each expert.
    pub neurons: usize,
}

impl FfnSize {
    pub fn dense(neurons: usize) -> Self {
        Self { experts: 1, neurons }
    }
}

/// Llama's FFN, with gate, up and down matrices.
pub(crate) fn gated(layer: &Scope, hidden: usize, neurons: usize) -> Ffn {
    // Gate may be above up in one tensor. llama.cpp may even keep the name of up for that.
    let is_fused =
        |name: &&str| layer.gguf_shape(name).is_some_and(|shape| shape[0] == 2 * neurons);
    let fused = ["ffn_gate_up.weight", "ffn_up.weight"].into_iter().find(is_fused);
    let [gate, up] = match fused.or(Some("mlp.gate_up_proj.weight").filter(|name| layer.has(name)))
    {
        Some(name) => halves(&layer.view(name, &[2 * neurons, hidden])),
        None => [GATE, UP].map(|role| layer.weights(role, &[neurons, hidden])),
    };
    let expert = Expert::gated([gate, up, down(layer, DOWN, [hidden, neurons])]);
    Ffn { experts: vec![Expert { predictor: dense_predictor(layer), ..expert }], ..Ffn::default() }
}

/// An expert whose gate, up and down have these `roles`.
pub(crate) fn gated_expert(
    scope: &Scope,
    roles: [Role; 3],
    hidden: usize,
    neurons: usize,
) -> Expert {
    let [gate, up, down] = roles;
    let [gate, up] = [gate, up].map(|role| scope.weights(role, &[neurons, hidden]));
    Expert::gated([gate, up, scope.weights(down, &[hidden, neurons])])
}

/// The shared expert of a layer, which transformers has in `module`.
pub(crate) fn shared_expert(layer: &Scope, module: &str, hidden: usize, neurons: usize) -> Expert {
    const ROLES: [Role; 3] = [
        Role::new("gate_proj", "ffn_gate_shexp"),
        Role::new("up_proj", "ffn_up_shexp"),
        Role::new("down_proj", "ffn_down_shexp"),
    ];
    gated_expert(&layer.within(module), ROLES, hidden, neurons)
}

/// An FFN with no up matrix. `modules` are transformers' names for its first and second matrix.
pub(crate) fn plain(
    layer: &Scope,
    modules: [&'static str; 2],
    hidden: usize,
    neurons: usize,
    biased: bool,
) -> Ffn {
    let first = layer.module(Role::new(modules[0], UP.gguf), &[neurons, hidden], biased);
    let second = Role::new(modules[1], DOWN.gguf);
    let output_biases = match "ffn_down_t.bias" {
        name if biased && layer.has(name) => Some(layer.view(name, &[hidden])),
        _ => layer.module(second, &[hidden], biased).biases,
    };
    let expert = Expert {
        gate: first.weights,
        down: down(layer, second, [hidden, neurons]),
        biases: first.biases,
        predictor: dense_predictor(layer),
        ..Expert::default()
    };
    Ffn { experts: vec![expert], output_biases, ..Ffn::default() }
}

/// PowerInfer's GGUF files have a dense FFN's down matrix transposed, under a name of its own.
fn down(layer: &Scope, role: Role, shape: [usize; 2]) -> View {
    match "ffn_down_t.weight" {
        name if layer.has(name) => layer.view(name, &shape).transposed(),
        _ => layer.weights(role, &shape),
    }
}

/// What the names of a dense FFN's predictor start with. In GGUF, that is just the layer's prefix.
fn dense_predictor(layer: &Scope) -> Option<String> {
    Some(layer.within("mlp.predictor").path("").trim_end_matches('.').into())
}

/// The gate and the up matrix, from a view that has the first above the second.
fn halves(view: &View) -> [View; 2] {
    [view.part(0, 2), view.part(1, 2)]
}

/// Where a transformers checkpoint keeps a layer's router and its experts.
#[derive(Clone, Copy)]
pub(crate) struct MixtureNames {
    /// The module that holds them all.
    pub block: &'static str,
    pub router: &'static str,
    pub experts: ExpertNames,
}

#[derive(Clone, Copy)]
pub(crate) enum ExpertNames {
    /// The modules of each expert, under `experts.INDEX`.
    Separate { gate: &'static str, up: &'static str, down: &'static str },
    /// Two tensors with a matrix for each expert: its gate above its up, and its down.
    Stacked { gate_up: &'static str, down: &'static str },
}

impl MixtureNames {
    pub const USUAL: Self = Self {
        block: "mlp",
        router: "gate",
        experts: ExpertNames::Separate { gate: "gate_proj", up: "up_proj", down: "down_proj" },
    };
    pub const STACKED: Self = Self {
        experts: ExpertNames::Stacked {
            gate_up: "experts.gate_up_proj",
            down: "experts.down_proj",
        },
        ..Self::USUAL
    };
}

/// A mixture of experts. [`Router`] explains `early` and `mixing`.
pub(crate) struct Mixture {
    /// The family's own names. Any family may also come under the usual ones, separate or stacked.
    /// GGUF's names are the same for every family.
    pub names: MixtureNames,
    pub size: FfnSize,
    pub early: bool,
    pub mixing: Mixing,
}

impl Mixture {
    pub fn ffn(&self, layer: &Scope, hidden: usize) -> Ffn {
        let names = match () {
            () if layer.has("mlp.experts.gate_up_proj") => MixtureNames::STACKED,
            () if layer.has("mlp.gate.weight") => MixtureNames::USUAL,
            () if layer.within(self.names.block).has("experts.gate_up_proj") => {
                MixtureNames { experts: MixtureNames::STACKED.experts, ..self.names }
            }
            () => self.names,
        };
        let (block, count) = (&layer.within(names.block), self.size.experts);
        let expert = |index| {
            let matrices = match block.is_gguf() {
                true => self.gguf_matrices(block, hidden, index),
                false => self.transformers_matrices(block, names.experts, hidden, index),
            };
            let predictor = Some(block.path(&format!("experts.{index}.predictor")));
            Expert { predictor, ..Expert::gated(matrices) }
        };
        let weights = block.weights(Role::new(names.router, "ffn_gate_inp"), &[count, hidden]);
        Ffn {
            router: Some(Router { early: self.early, ..Router::new(weights, self.mixing) }),
            experts: (0..count).map(expert).collect(),
            ..Ffn::default()
        }
    }

    /// One expert's matrix, of this `shape`, in a tensor that has one for each expert.
    pub fn unstack(
        &self,
        scope: &Scope,
        name: &str,
        [rows, columns]: [usize; 2],
        index: usize,
    ) -> View {
        let count = self.size.experts;
        scope.view(name, &[count, rows, columns]).part(index, count)
    }

    /// An expert's gate, up and down.
    fn transformers_matrices(
        &self,
        block: &Scope,
        names: ExpertNames,
        hidden: usize,
        index: usize,
    ) -> [View; 3] {
        let neurons = self.size.neurons;
        match names {
            ExpertNames::Separate { gate, up, down } => {
                let own = |name, shape: [usize; 2]| {
                    block.view(&format!("experts.{index}.{name}.weight"), &shape)
                };
                [
                    own(gate, [neurons, hidden]),
                    own(up, [neurons, hidden]),
                    own(down, [hidden, neurons]),
                ]
            }
            ExpertNames::Stacked { gate_up, down } => {
                let [gate, up] =
                    halves(&self.unstack(block, gate_up, [2 * neurons, hidden], index));
                [gate, up, self.unstack(block, down, [hidden, neurons], index)]
            }
        }
    }

    /// An expert's gate, up and down.
    pub fn gguf_matrices(&self, layer: &Scope, hidden: usize, index: usize) -> [View; 3] {
        let neurons = self.size.neurons;
        // Early files of Mixtral have a tensor for each expert.
        let matrix = |role: Role, shape: [usize; 2]| match format!("{}.{index}.weight", role.gguf) {
            own if layer.has(&own) => layer.view(&own, &shape),
            _ => self.unstack(layer, &format!("{}_exps.weight", role.gguf), shape, index),
        };
        let [gate, up] = match "ffn_gate_up_exps.weight" {
            name if layer.has(name) => {
                halves(&self.unstack(layer, name, [2 * neurons, hidden], index))
            }
            _ => [GATE, UP].map(|role| matrix(role, [neurons, hidden])),
        };
        let down = matrix(DOWN, [hidden, neurons]);
        [gate, up, if has_transposed_experts(layer, hidden) { down.transposed() } else { down }]
    }
}

/// PowerInfer's SmallThinker files keep the usual name for their transposed down matrices. Where
/// those are square, only the file's name tells.
fn has_transposed_experts(layer: &Scope, hidden: usize) -> bool {
    let is_powerinfers = || {
        let name = layer.gguf().map(|origin| origin.path.to_string_lossy().to_lowercase());
        name.is_some_and(|name| name.ends_with(".powerinfer.gguf"))
    };
    match layer.gguf_shape("ffn_down_exps.weight").as_deref() {
        Some(&[_, rows, columns]) => columns == hidden && (rows != hidden || is_powerinfers()),
        _ => false,
    }
}
