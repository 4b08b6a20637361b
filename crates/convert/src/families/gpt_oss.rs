//! gpt-oss: biases everywhere, attention sinks, a clamped SwiGLU, and experts in MXFP4.

use engine::format::{ActivationFunction, Architecture, Mixing};
use serde_json::{Value, json};

use crate::Result;
use crate::blueprint::{Attention, Blueprint, Expert, Ffn, Mixer, Router};
use crate::mapping::ffn::{FfnSize, Mixture, MixtureNames};
use crate::mapping::windows::{self, LayerType};
use crate::mapping::{Family, GgufSpelling, Role, Scope, decoder, rope};
use crate::settings::Settings;
use crate::source::gguf::Gguf;
use crate::source::mxfp4;
use crate::view::View;

pub(super) const FAMILY: Family = Family {
    gguf: Some(GgufSpelling { own_keys, ..GgufSpelling::new("gpt-oss") }),
    ..Family::new("gpt_oss", "GptOss", blueprint)
};

const ROUTER: Role = Role::new("mlp.router", "ffn_gate_inp");
const SINKS: Role = Role::new("self_attn.sinks", "attn_sinks.weight");

fn own_keys(_: &Gguf, config: &Settings) -> Result<Value> {
    // The model was trained without rounding YaRN's ramp, which most of its files do not say.
    let scaling: Option<Value> = config.find("rope_scaling")?;
    let scaling =
        scaling.map(|_| rope::parameters(config).with_default("truncate", false).whole::<Value>());
    Ok(json!({"rope_scaling": scaling.transpose()?}))
}

fn blueprint(config: &Settings, root: &Scope) -> Result<Blueprint> {
    let config = &config.with_defaults(json!({
        "head_dim": 64,
        "rope_theta": 150_000.0,
        "rms_norm_eps": 1e-5,
        "attention_bias": true,
        "sliding_window": 128,
    }));
    let activation = ActivationFunction::ClampedSwiglu {
        slope: config.or("swiglu_alpha", 1.702)?,
        limit: config.or("swiglu_limit", 7.0)?,
    };
    let shape = Architecture {
        active_experts: config.or("num_experts_per_tok", 4)?,
        ..decoder::architecture(config, activation)?
    };
    let size = FfnSize {
        experts: config.get("num_local_experts")?,
        neurons: config.get("intermediate_size")?,
    };
    let mixture =
        Mixture { names: MixtureNames::STACKED, size, early: false, mixing: Mixing::Softmax };
    let ffn = |_, layer: &Scope| {
        let expert = |index| match layer.is_gguf() {
            true => gguf_expert(&mixture, layer, shape.hidden, index),
            false => {
                published_expert(&mixture, layer, shape.hidden, index, mxfp4::is_declared(config))
            }
        };
        let module = layer.module(ROUTER, &[size.experts, shape.hidden], true);
        let router =
            Router { biases: module.biases, ..Router::new(module.weights, mixture.mixing) };
        Ffn {
            router: Some(router),
            experts: (0..size.experts).map(expert).collect(),
            ..Ffn::default()
        }
    };
    let mut blueprint = decoder::with_ffn(config, root, shape, size, ffn)?;

    let (window, types) =
        (windows::stated(config)?, windows::layer_types(config, blueprint.layers.len(), 2)?);
    for ((layer, scope), layer_type) in decoder::layers(&mut blueprint, root).zip(types) {
        let sinks = Some(scope.tensor(SINKS, &[shape.heads]));
        layer.mixer = Mixer::Attention(Attention { sinks, ..Attention::default() });
        layer.window = window.filter(|_| layer_type == LayerType::Sliding);
        layer.ffn_norm = Some(scope.module(decoder::POST_ATTENTION_NORM, &[shape.hidden], false));
    }
    Ok(blueprint)
}

/// The `index`-th expert's row of a tensor that has `length` biases for each.
fn biases(mixture: &Mixture, layer: &Scope, name: &str, length: usize, index: usize) -> View {
    let count = mixture.size.experts;
    layer.view(name, &[count * length]).stated_as(&[count, length]).part(index, count)
}

fn gguf_expert(mixture: &Mixture, layer: &Scope, hidden: usize, index: usize) -> Expert {
    let own = |name, length| Some(biases(mixture, layer, name, length, index));
    Expert {
        biases: own("ffn_gate_exps.bias", mixture.size.neurons),
        up_biases: own("ffn_up_exps.bias", mixture.size.neurons),
        output_biases: own("ffn_down_exps.bias", hidden),
        ..Expert::gated(mixture.gguf_matrices(layer, hidden, index))
    }
}

/// Gate and up rows alternate. Matrices in floats are transposed, and those in MXFP4 are not.
fn published_expert(
    mixture: &Mixture,
    layer: &Scope,
    hidden: usize,
    index: usize,
    is_mxfp4: bool,
) -> Expert {
    let (experts, neurons) = (&layer.within("mlp.experts"), mixture.size.neurons);
    let matrix = |name: &str, shape| match is_mxfp4 {
        true => mixture.unstack(experts, &format!("{name}_blocks"), shape, index),
        false => mixture.unstack(experts, name, shape, index).transposed(),
    };
    let alternate = |both: View| [0, 1].map(|first| both.of_each(neurons, first..first + 1));
    let [gate, up] = alternate(matrix("gate_up_proj", [2 * neurons, hidden]));
    let [gate_biases, up_biases] =
        alternate(biases(mixture, experts, "gate_up_proj_bias", 2 * neurons, index));
    Expert {
        biases: Some(gate_biases),
        up_biases: Some(up_biases),
        output_biases: Some(biases(mixture, experts, "down_proj_bias", hidden, index)),
        ..Expert::gated([gate, up, matrix("down_proj", [hidden, neurons])])
    }
}
