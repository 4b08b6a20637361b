//! Nemotron-H: blocks that are each only Mamba-2, only attention, or only an FFN with a squared ReLU.
//!
//! A layer here is a mixer's block, with the FFN's block that follows it, if one does.

use engine::format::{ActivationFunction, Architecture};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::blueprint::{Blueprint, Expert, Ffn, Layer, Mixer, Router, ScanShape, Shared, Tables};
use crate::mapping::ffn::{FfnSize, Mixture, MixtureNames};
use crate::mapping::gguf_keys::{self, Keys, merged};
use crate::mapping::recurrent::{self, ScanKeys};
use crate::mapping::routing::{self, SigmoidRouting};
use crate::mapping::{Family, GgufSpelling, Role, Scope, decoder, require};
use crate::settings::Settings;
use crate::source::Source;
use crate::source::gguf::Gguf;
use crate::{Error, Result};

const SPELLING: GgufSpelling = GgufSpelling {
    own_keys,
    varies_by_layer: true,
    rotates_part: true,
    ..GgufSpelling::new("nemotron_h")
};

pub(super) const FAMILY: Family = Family {
    gguf: Some(SPELLING),
    ignored: &["mtp."],
    ..Family::new("nemotron_h", "NemotronH", blueprint)
};

/// Only GGUF files have another name for a model with experts.
pub(super) const MOE_FAMILY: Family = Family {
    name: "nemotron_h_moe",
    gguf: Some(GgufSpelling { architecture: "nemotron_h_moe", ..SPELLING }),
    ..FAMILY
};

const SCAN: ScanKeys = ScanKeys {
    heads: "mamba_num_heads",
    key_heads: "n_groups",
    key_dim: "ssm_state_size",
    value_dim: "mamba_head_dim",
};
const NORM: Role = Role::new("norm", "attn_norm");
const QKV: [Role; 3] =
    [Role::new("q_proj", "attn_q"), Role::new("k_proj", "attn_k"), Role::new("v_proj", "attn_v")];
const DENSE_FFN: [Role; 2] = [Role::new("up_proj", "ffn_up"), Role::new("down_proj", "ffn_down")];
const SHARED_EXPERT: [Role; 2] = [
    Role::new("shared_experts.up_proj", "ffn_up_shexp"),
    Role::new("shared_experts.down_proj", "ffn_down_shexp"),
];

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Block {
    #[serde(alias = "linear_attention")]
    Mamba,
    #[serde(alias = "full_attention")]
    Attention,
    Moe,
    Mlp,
}

fn own_keys(gguf: &Gguf, config: &Settings) -> Result<Value> {
    let block = |index| {
        let has = |name| gguf.has(&format!("blk.{index}.{name}.weight"));
        match () {
            () if has("ssm_in") => Block::Mamba,
            () if has("ffn_gate_inp") => Block::Moe,
            () if has("ffn_up") => Block::Mlp,
            () => Block::Attention,
        }
    };
    let keys = &Keys::of(gguf)?;
    let own = json!({
        "layers_block_type": Vec::from_iter(gguf_keys::layer_indices(config)?.map(block)),
        "layer_norm_epsilon": config.find::<f64>("rms_norm_eps")?.or(config.find("layer_norm_epsilon")?),
        "conv_kernel": keys.integer("ssm.conv_kernel")?,
        "use_conv_bias": gguf.names().any(|name| name.ends_with("ssm_conv1d.bias")),
        "n_routed_experts": config.find::<usize>("num_local_experts")?,
        "moe_shared_expert_intermediate_size": keys.integer("expert_shared_feed_forward_length")?,
        "moe_latent_size": keys.integer("moe_latent_size")?,
    });
    Ok(merged([own, SCAN.gguf_keys(keys)?, routing::gguf_keys(keys)?]))
}

fn blocks(config: &Settings) -> Result<Vec<Block>> {
    if let Some(blocks) = config.find("layers_block_type")? {
        return Ok(blocks);
    }
    let block = |letter| match letter {
        'M' => Ok(Block::Mamba),
        '*' => Ok(Block::Attention),
        'E' => Ok(Block::Moe),
        '-' => Ok(Block::Mlp),
        other => Err(config.error(format_args!("has {other:?} in `hybrid_override_pattern`"))),
    };
    config.get::<String>("hybrid_override_pattern")?.chars().map(block).collect()
}

fn blueprint(config: &Settings, root: &Scope) -> Result<Blueprint> {
    let unbiased = ["attention_bias", "mlp_bias", "use_bias", "mamba_proj_bias"];
    require(config, &unbiased.map(|key| (key, false)))?;
    if config.find::<usize>("moe_latent_size")?.is_some() {
        return Err(Error::Unsupported("its experts work in a latent space".into()));
    }
    for (key, usual) in [("mlp_hidden_act", "relu2"), ("mamba_hidden_act", "silu")] {
        if config.or(key, String::from(usual))? != usual {
            return Err(Error::Unsupported(format!("its `{key}` is not {usual}")));
        }
    }
    let blocks = blocks(config)?;
    let mut config = config.with_defaults(json!({
        "head_dim": config.or("attention_head_dim", 128)?,
        "max_position_embeddings": 4096,
        "conv_kernel": 4,
    }));
    config.extend(json!({"num_hidden_layers": blocks.len()}));
    let (config, has_experts) = (&config, blocks.contains(&Block::Moe));
    let shape = Architecture {
        active_experts: if has_experts { config.get("num_experts_per_tok")? } else { 1 },
        norm_epsilon: config.or("layer_norm_epsilon", 1e-5)?,
        ..decoder::architecture(config, ActivationFunction::SquaredRelu)?
    };
    let size = match has_experts {
        true => FfnSize {
            experts: config.get("n_routed_experts")?,
            neurons: config.get("moe_intermediate_size")?,
        },
        false => FfnSize::dense(1),
    };
    decoder::layer_count(config, &shape, size)?;

    let mut layers: Vec<Layer> = Vec::new();
    for (index, block) in blocks.into_iter().enumerate() {
        let scope = decoder::layer_scope(root, index);
        let (mixer_norm, scope) =
            (scope.module(NORM, &[shape.hidden], false), &scope.within("mixer"));
        let ffn = match block {
            Block::Mamba | Block::Attention => {
                let layer = if block == Block::Mamba {
                    mamba(config, scope, shape.hidden)?
                } else {
                    attention(scope, &shape)
                };
                layers.push(Layer { mixer_norm, ..layer });
                continue;
            }
            Block::Moe => mixture(config, scope, shape.hidden, size)?,
            Block::Mlp => {
                let neurons = config.size("intermediate_size", 1..=decoder::MAX_NEURONS)?;
                Ffn {
                    experts: vec![expert(scope, DENSE_FFN, shape.hidden, neurons)],
                    ..Ffn::default()
                }
            }
        };
        let lone =
            || Error::Unsupported(format!("its block {index} is an FFN that follows no mixer"));
        let layer = layers.last_mut().filter(|layer| layer.ffn_norm.is_none()).ok_or_else(lone)?;
        (layer.ffn_norm, layer.ffn) = (Some(mixer_norm), ffn);
    }
    let (embedding, tied) =
        (Role::new("model.embeddings", "token_embd"), config.or("tie_word_embeddings", false)?);
    let head_norm = root.module(Role::new("model.norm_f", "output_norm"), &[shape.hidden], false);
    Ok(Blueprint::new(shape, Tables::new(root, root, embedding, &shape, tied), layers, head_norm))
}

fn attention(scope: &Scope, shape: &Architecture) -> Layer {
    let (hidden, heads) = (shape.hidden, shape.attention_heads());
    let heights = [heads.query_values(), heads.key_values(), heads.key_values()];
    let input = match scope.is_gguf() {
        true => decoder::qkv(scope, hidden, heads, false),
        false => QKV
            .into_iter()
            .zip(heights)
            .map(|(role, rows)| scope.module(role, &[rows, hidden], false))
            .collect(),
    };
    let output = scope.module(Role::new("o_proj", "attn_output"), &[hidden, heights[0]], false);
    Layer { input, output, ..Layer::default() }
}

fn mamba(config: &Settings, scope: &Scope, hidden: usize) -> Result<Layer> {
    let shape @ ScanShape { heads, key_heads: groups, .. } = SCAN.shape(config)?;
    let heights = [shape.values(), shape.channels(), heads];
    let fused =
        scope.module(Role::new("in_proj", "ssm_in"), &[heights.iter().sum(), hidden], false);
    let [gates, channels, steps] = fused.split(heights);
    let norm = scope.weights(Role::new("norm", "ssm_norm"), &[shape.values()]);
    let norm =
        if scope.is_gguf() { norm.stated_as(&[groups, shape.values() / groups]) } else { norm };
    let (taps, biased) =
        (recurrent::taps(config, "conv_kernel")?, config.or("use_conv_bias", true)?);
    // transformers saves an infinite limit as an object.
    let limits = config.list("time_step_limit", vec![json!(0), Value::Null])?;
    let limit = |index: usize| {
        limits[index].as_f64().map_or(f32::MAX, |limit| (limit as f32).min(f32::MAX))
    };
    Ok(Layer {
        input: vec![channels, gates, steps],
        mixer: Mixer::Mamba {
            scan: recurrent::scan(scope, shape, taps, biased, norm),
            skips: scope.tensor(Role::new("D", "ssm_d"), &[heads]),
            step_limits: [limit(0), limit(1)],
        },
        output: scope.module(Role::new("out_proj", "ssm_out"), &[hidden, shape.values()], false),
        ..Layer::default()
    })
}

/// What the checkpoint calls up is the engine's gate, because it goes through the activation.
fn expert(scope: &Scope, [up, down]: [Role; 2], hidden: usize, neurons: usize) -> Expert {
    let (gate, down) =
        (scope.weights(up, &[neurons, hidden]), scope.weights(down, &[hidden, neurons]));
    Expert { gate, down, ..Expert::default() }
}

fn mixture(config: &Settings, scope: &Scope, hidden: usize, size: FfnSize) -> Result<Ffn> {
    let routing = SigmoidRouting::new(config)?;
    let stacks =
        Mixture { names: MixtureNames::STACKED, size, early: false, mixing: routing.mixing };
    let [ups, downs] =
        [("experts.up_proj", "ffn_up_exps.weight"), ("experts.down_proj", "ffn_down_exps.weight")]
            .map(|(transformers, gguf)| scope.name(Role::new(transformers, gguf)));
    let routed = |index| match scope.has(ups) {
        true => Expert {
            gate: stacks.unstack(scope, ups, [size.neurons, hidden], index),
            down: stacks.unstack(scope, downs, [hidden, size.neurons], index),
            ..Expert::default()
        },
        false => {
            expert(&scope.within(&format!("experts.{index}")), DENSE_FFN, hidden, size.neurons)
        }
    };
    let weights = scope.weights(Role::new("gate", "ffn_gate_inp"), &[size.experts, hidden]);
    let router = Some(Router::new(weights, routing.mixing));
    let mut ffn =
        Ffn { router, experts: (0..size.experts).map(routed).collect(), ..Ffn::default() };
    let neurons = config.size("moe_shared_expert_intermediate_size", 1..=decoder::MAX_NEURONS)?;
    ffn.add_shared(expert(scope, SHARED_EXPERT, hidden, neurons), Shared::default());
    Ok(routing.applied_to(ffn, scope, Some("gate.e_score_correction_bias")))
}
