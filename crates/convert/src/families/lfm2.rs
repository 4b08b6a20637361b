//! LFM2, dense and with experts: gated short convolutions, with attention in some layers.

use engine::format::{ActivationFunction, Architecture};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::Result;
use crate::blueprint::{Blueprint, Convolution, Ffn, Mixer};
use crate::mapping::ffn::{self, ExpertNames, FfnSize, Mixture, MixtureNames};
use crate::mapping::gguf_keys::{self, Keys};
use crate::mapping::routing::SigmoidRouting;
use crate::mapping::{Family, GgufSpelling, Role, Scope, decoder, recurrent, windows};
use crate::settings::Settings;
use crate::source::gguf::Gguf;

const SPELLING: GgufSpelling =
    GgufSpelling { own_keys, varies_by_layer: true, ..GgufSpelling::new("lfm2") };

pub(super) const FAMILY: Family =
    Family { gguf: Some(SPELLING), ..Family::new("lfm2", "Lfm2", dense) };

pub(super) const MOE_FAMILY: Family = Family {
    gguf: Some(GgufSpelling { architecture: "lfm2moe", ..SPELLING }),
    ..Family::new("lfm2_moe", "Lfm2Moe", mixture)
};

const DENSE_FFN: [Role; 3] = [
    Role::new("feed_forward.w1", "ffn_gate"),
    Role::new("feed_forward.w3", "ffn_up"),
    Role::new("feed_forward.w2", "ffn_down"),
];
const NAMES: MixtureNames = MixtureNames {
    block: "feed_forward",
    router: "gate",
    experts: ExpertNames::Separate { gate: "w1", up: "w3", down: "w2" },
};
const HEAD_NORMS: [Role; 2] = [
    Role::new("self_attn.q_layernorm", "attn_q_norm"),
    Role::new("self_attn.k_layernorm", "attn_k_norm"),
];

#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    Conv,
    FullAttention,
}

fn own_keys(gguf: &Gguf, config: &Settings) -> Result<Value> {
    let (keys, layers) = (Keys::of(gguf)?, gguf_keys::layer_indices(config)?.len());
    let layer_type =
        |kv_heads| if kv_heads == 0 { LayerType::Conv } else { LayerType::FullAttention };
    let kv_heads = keys.by_layer("attention.head_count_kv", layers)?;
    Ok(json!({
        "layer_types": kv_heads.map(|counts| Vec::from_iter(counts.into_iter().map(layer_type))),
        "conv_L_cache": keys.integer("shortconv.l_cache")?,
        "norm_eps": config.find::<f64>("rms_norm_eps")?,
        "block_auto_adjust_ff_dim": false,
        "num_experts": config.find::<usize>("num_local_experts")?,
        "num_dense_layers": keys.integer("leading_dense_block_count")?.unwrap_or(0),
        "routed_scaling_factor": keys.real("expert_weights_scale")?,
    }))
}

/// The config under Llama's keys.
fn translated(config: &Settings) -> Result<Settings> {
    let mut config = config.with_defaults(json!({
        "rope_theta": 1e6,
        "max_position_embeddings": 128_000,
        "conv_L_cache": 3,
    }));
    config.extend(json!({
        "rms_norm_eps": config.or("norm_eps", 1e-5)?,
        "tie_word_embeddings": config.or("tie_embedding", config.or("tie_word_embeddings", true)?)?,
    }));
    Ok(config)
}

fn dense_ffn(layer: &Scope, hidden: usize, neurons: usize) -> Ffn {
    Ffn { experts: vec![ffn::gated_expert(layer, DENSE_FFN, hidden, neurons)], ..Ffn::default() }
}

fn dense(config: &Settings, root: &Scope) -> Result<Blueprint> {
    let config = &translated(config)?;
    let shape = decoder::architecture(config, ActivationFunction::Swiglu)?;
    let key = if config.mentions("block_ff_dim") { "block_ff_dim" } else { "intermediate_size" };
    let mut neurons = config.size(key, 1..=decoder::MAX_NEURONS)?;
    if config.or("block_auto_adjust_ff_dim", true)? {
        let scaled = config.or("block_ffn_dim_multiplier", 1.0f64)? * (2 * neurons / 3) as f64;
        let step = config.or("block_multiple_of", 256)?;
        neurons = (scaled as usize).checked_next_multiple_of(step).unwrap_or(0);
    }
    let ffn = |_, layer: &Scope| dense_ffn(layer, shape.hidden, neurons);
    with_mixers(decoder::with_ffn(config, root, shape, FfnSize::dense(neurons), ffn)?, config, root)
}

fn mixture(config: &Settings, root: &Scope) -> Result<Blueprint> {
    let config = &translated(config)?;
    let shape = Architecture {
        active_experts: config.or("num_experts_per_tok", 4)?,
        ..decoder::architecture(config, ActivationFunction::Swiglu)?
    };
    let size = FfnSize {
        experts: config.get("num_experts")?,
        neurons: config.get("moe_intermediate_size")?,
    };
    let routing = SigmoidRouting::new(config)?;
    let mixture = Mixture { names: NAMES, size, early: false, mixing: routing.mixing };
    let biases = config.or("use_expert_bias", true)?.then_some("feed_forward.expert_bias");
    let dense_layers = config.or("num_dense_layers", 2)?;
    let dense_neurons = config.size("intermediate_size", 1..=decoder::MAX_NEURONS)?;
    let ffn = |index, layer: &Scope| match index < dense_layers {
        true => dense_ffn(layer, shape.hidden, dense_neurons),
        false => routing.applied_to(mixture.ffn(layer, shape.hidden), layer, biases),
    };
    with_mixers(decoder::with_ffn(config, root, shape, size, ffn)?, config, root)
}

/// Gives a decoder this family's mixers and norms.
fn with_mixers(mut blueprint: Blueprint, config: &Settings, root: &Scope) -> Result<Blueprint> {
    let Architecture { hidden, heads, head_dim, .. } = blueprint.architecture;
    let (taps, biased) = (recurrent::taps(config, "conv_L_cache")?, config.or("conv_bias", false)?);
    let attending: Option<Vec<usize>> = config.find("full_attn_idxs")?;
    let usual = |index| match attending.as_ref().is_none_or(|layers| layers.contains(&index)) {
        true => LayerType::FullAttention,
        false => LayerType::Conv,
    };
    let types = config.list("layer_types", (0..blueprint.layers.len()).map(usual).collect())?;
    let window = windows::stated(config)?.filter(|_| root.is_gguf());
    blueprint.head_norm =
        root.module(Role::new("model.embedding_norm", "token_embd_norm"), &[hidden], false);
    for ((layer, scope), layer_type) in decoder::layers(&mut blueprint, root).zip(types) {
        let module = |transformers, gguf, shape: &[usize], biased| {
            scope.module(Role::new(transformers, gguf), shape, biased)
        };
        layer.mixer_norm = module("operator_norm", "attn_norm", &[hidden], false);
        layer.ffn_norm = Some(module("ffn_norm", "ffn_norm", &[hidden], false));
        match layer_type {
            LayerType::FullAttention => {
                layer.head_norms = HEAD_NORMS.map(|role| scope.weights(role, &[head_dim])).into();
                layer.output =
                    module("self_attn.out_proj", "attn_output", &[hidden, heads * head_dim], false);
                layer.window = window;
            }
            LayerType::Conv => {
                let fused =
                    module("conv.in_proj", "shortconv.in_proj", &[3 * hidden, hidden], biased);
                let [input_gates, output_gates, inputs] = fused.split([hidden; 3]);
                layer.input = vec![input_gates, inputs, output_gates];
                layer.mixer = Mixer::Convolution(Convolution(module(
                    "conv.conv",
                    "shortconv.conv",
                    &[hidden, taps],
                    biased,
                )));
                layer.output =
                    module("conv.out_proj", "shortconv.out_proj", &[hidden, hidden], biased);
                layer.rope = false;
            }
        }
    }
    Ok(blueprint)
}
