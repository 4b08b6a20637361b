//! Qwen3.5, 3.6 and 3.8: gated delta nets, with gated attention in every fourth layer.

use engine::format::{self, Architecture};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{qwen2_moe, qwen3_moe};
use crate::Result;
use crate::blueprint::{Attention, Blueprint, Layer, Mixer, Rope, ScanShape};
use crate::mapping::ffn::{self, FfnSize};
use crate::mapping::gguf_keys::{self, Keys, merged};
use crate::mapping::recurrent::{self, ScanKeys};
use crate::mapping::{Family, GgufSpelling, Role, Scope, decoder, require, rope};
use crate::settings::Settings;
use crate::source::gguf::Gguf;
use crate::view::{Affine, Values};

const SPELLING: GgufSpelling =
    GgufSpelling { own_keys, rotates_part: true, ..GgufSpelling::new("qwen35") };

pub(super) const FAMILY: Family = Family {
    gguf: Some(SPELLING),
    ignored: &["visual.", "mtp."],
    ..Family::new("qwen3_5", "Qwen3_5", dense)
};

pub(super) const MOE_FAMILY: Family = Family {
    name: "qwen3_5_moe",
    class: "Qwen3_5Moe",
    gguf: Some(GgufSpelling { architecture: "qwen35moe", ..SPELLING }),
    blueprint: mixture,
    ..FAMILY
};

const SCAN: ScanKeys = ScanKeys {
    heads: "linear_num_value_heads",
    key_heads: "linear_num_key_heads",
    key_dim: "linear_key_head_dim",
    value_dim: "linear_value_head_dim",
};
const CHANNELS: Role = Role::new("in_proj_qkv", "attn_qkv");
const GATES: Role = Role::new("in_proj_z", "attn_gate");
const STRENGTHS: Role = Role::new("in_proj_b", "ssm_beta");
const STEPS: Role = Role::new("in_proj_a", "ssm_alpha");

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum LayerType {
    LinearAttention,
    FullAttention,
}

fn own_keys(gguf: &Gguf, config: &Settings) -> Result<Value> {
    let (keys, layers) = (&Keys::of(gguf)?, gguf_keys::layer_indices(config)?.len());
    let layer_type =
        |flag| if flag == 0 { LayerType::FullAttention } else { LayerType::LinearAttention };
    let recurrent = keys.by_layer("attention.recurrent_layers", layers)?;
    let own = json!({
        "linear_conv_kernel_dim": keys.integer("ssm.conv_kernel")?,
        "full_attention_interval": keys.integer("full_attention_interval")?,
        "layer_types": recurrent.map(|flags| Vec::from_iter(flags.into_iter().map(layer_type))),
    });
    Ok(merged([own, SCAN.gguf_keys(keys)?, qwen2_moe::own_keys(gguf, config)?]))
}

fn with_defaults(config: &Settings) -> Settings {
    config.with_defaults(json!({
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "max_position_embeddings": 32_768,
        "linear_conv_kernel_dim": 4,
        "norm_topk_prob": true,
    }))
}

fn dense(config: &Settings, root: &Scope) -> Result<Blueprint> {
    let config = &with_defaults(config);
    let shape = decoder::architecture(config, decoder::activation(config)?)?;
    let neurons = config.get("intermediate_size")?;
    let ffn = |_, layer: &Scope| ffn::gated(layer, shape.hidden, neurons);
    with_mixers(
        decoder::without_rope(config, root, shape, FfnSize::dense(neurons), ffn)?,
        config,
        root,
    )
}

fn mixture(config: &Settings, root: &Scope) -> Result<Blueprint> {
    let config = &with_defaults(config);
    let shape = Architecture {
        active_experts: config.or("num_experts_per_tok", 8)?,
        ..decoder::architecture(config, decoder::activation(config)?)?
    };
    let mixture = qwen3_moe::mixture(config)?;
    let ffn = |_, layer: &Scope| mixture.ffn(layer, shape.hidden);
    let mut blueprint = decoder::without_rope(config, root, shape, mixture.size, ffn)?;
    qwen2_moe::add_shared_experts(&mut blueprint, config, root)?;
    with_mixers(blueprint, config, root)
}

/// Gives a decoder this family's mixers and norms.
fn with_mixers(mut blueprint: Blueprint, config: &Settings, root: &Scope) -> Result<Blueprint> {
    require(config, &[("attention_bias", false)])?;
    let rope = rope::partial(config, &rope::parameters(config), &mut blueprint.architecture)?;
    let (shape, taps) =
        (blueprint.architecture, recurrent::taps(config, "linear_conv_kernel_dim")?);
    // llama.cpp's converter reorders the value heads, in every tensor that has them.
    let scan = ScanShape { alternates: root.is_gguf(), ..SCAN.shape(config)? };
    // It also adds the 1 that transformers adds to the gains of all norms but the delta net's.
    let gains = if root.is_gguf() { Values::AsStored } else { Values::PlusOne };

    let period = config.or("full_attention_interval", 4)?;
    let usual = |count: usize| {
        if count.is_multiple_of(period) {
            LayerType::FullAttention
        } else {
            LayerType::LinearAttention
        }
    };
    let types = config.list("layer_types", (1..=blueprint.layers.len()).map(usual).collect())?;
    blueprint.head_norm.weights.values = gains;
    for ((layer, scope), layer_type) in decoder::layers(&mut blueprint, root).zip(types) {
        match layer_type {
            LayerType::FullAttention => set_attention(layer, &scope, &shape, &rope),
            LayerType::LinearAttention => {
                set_delta_net(layer, &scope.within("linear_attn"), shape.hidden, scan, taps)
            }
        }
        let ffn_norm = scope.weights(decoder::POST_ATTENTION_NORM, &[shape.hidden]);
        layer.ffn_norm = Some(ffn_norm.with_values(gains).into());
        layer
            .head_norms
            .iter_mut()
            .chain([&mut layer.mixer_norm.weights])
            .for_each(|norm| norm.values = gains);
    }
    Ok(blueprint)
}

fn set_attention(layer: &mut Layer, scope: &Scope, shape: &Architecture, rope: &Rope) {
    let heads @ format::Heads { queries: count, dim, .. } = shape.attention_heads();
    let heights = [2 * heads.query_values(), heads.key_values(), heads.key_values()];
    // Each head's queries are above its gates.
    let [both, keys, values] = decoder::projections(scope, shape.hidden, heights, false);
    layer.input =
        vec![both.of_each(count, 0..dim), keys, values, both.of_each(count, dim..2 * dim)];
    layer.head_norms = decoder::HEAD_NORMS.map(|role| scope.weights(role, &[dim])).into();
    let options = format::Attention { gated: true, ..Default::default() };
    layer.mixer = Mixer::Attention(Attention { options, rope: Some(rope.clone()), sinks: None });
}

fn set_delta_net(layer: &mut Layer, scope: &Scope, hidden: usize, scan: ScanShape, taps: usize) {
    // A GGUF file may have two matrices in one tensor, under the name `fused`.
    let pair = |fused: &str, roles: [Role; 2], heights: [usize; 2]| match scope.has(fused) {
        true => Affine::from(scope.view(fused, &[heights.iter().sum(), hidden])).split(heights),
        false => [0, 1].map(|index| scope.module(roles[index], &[heights[index], hidden], false)),
    };
    let [channels, gates] =
        pair("attn_qkv_gate.weight", [CHANNELS, GATES], [scan.channels(), scan.values()]);
    let [strengths, steps] = pair("ssm_beta_alpha.weight", [STRENGTHS, STEPS], [scan.heads; 2]);
    let norm = scope.weights(Role::new("norm", "ssm_norm"), &[scan.value_dim]);
    layer.input = vec![channels, gates, steps, strengths];
    layer.mixer = Mixer::DeltaNet(recurrent::scan(scope, scan, taps, false, norm));
    layer.output = scope.module(Role::new("out_proj", "ssm_out"), &[hidden, scan.values()], false);
    layer.rope = false;
}
