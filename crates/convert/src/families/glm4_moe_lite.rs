//! GLM-4.7-Flash: latent attention, and experts beside a shared one. Its GGUF files say `deepseek2`.

use engine::format::Architecture;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::blueprint::{Blueprint, Latent, Layer, Mixer, Shared};
use crate::mapping::ffn::{self, FfnSize, Mixture, MixtureNames};
use crate::mapping::gguf_keys::{Keys, merged};
use crate::mapping::routing::{self, CHOICE_BIASES, SigmoidRouting};
use crate::mapping::{Family, GgufSpelling, Role, Scope, decoder, require, rope};
use crate::settings::Settings;
use crate::source::Source;
use crate::source::gguf::Gguf;
use crate::view::View;
use crate::{Error, Result};

pub(super) const FAMILY: Family = Family {
    gguf: Some(GgufSpelling { own_keys, rotates_part: true, ..GgufSpelling::new("deepseek2") }),
    ..Family::new("glm4_moe_lite", "Glm4MoeLite", blueprint)
};

const NARROW_QUERIES: Role = Role::new("self_attn.q_a_proj", "attn_q_a");
const QUERY_NORM: Role = Role::new("self_attn.q_a_layernorm", "attn_q_a_norm");
const WIDE_QUERIES: Role = Role::new("self_attn.q_b_proj", "attn_q_b");
const LATENT_AND_KEY: Role = Role::new("self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa");
const LATENT_NORM: Role = Role::new("self_attn.kv_a_layernorm", "attn_kv_a_norm");
const KEYS_AND_VALUES: Role = Role::new("self_attn.kv_b_proj", "attn_kv_b");
/// transformers gives the two latent norms this, whatever the config's `rms_norm_eps`.
const LATENT_EPSILON: f32 = 1e-6;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum FfnType {
    Dense,
    Sparse,
}

/// The widths of latent attention. [`engine::format::Latent`] explains them.
#[derive(Clone, Copy)]
struct Widths {
    query_rank: usize,
    rank: usize,
    plain_dim: usize,
    value_dim: usize,
    /// Whether each rotated dimension turns against its neighbour.
    is_interleaved: bool,
}

fn own_keys(gguf: &Gguf, config: &Settings) -> Result<Value> {
    /// The value of `expert_gating_func` that stands for softmax.
    const SOFTMAX: i64 = 1;
    let keys = &Keys::of(gguf)?;
    let has_choice_biases = gguf.names().any(|name| name.ends_with(CHOICE_BIASES));
    if !has_choice_biases || keys.integer("expert_gating_func")? == Some(SOFTMAX) {
        return Err(gguf
            .metadata
            .unsupported("is of the architecture 'deepseek2', but does not route as GLM does"));
    }
    let either = |own, usual| Ok::<_, Error>(keys.integer(own)?.or(keys.integer(usual)?));
    let (key_dim, rotary_dim) = (
        either("attention.key_length_mla", "attention.key_length")?,
        keys.integer("rope.dimension_count")?,
    );
    let own = json!({
        "q_lora_rank": keys.integer("attention.q_lora_rank")?,
        "kv_lora_rank": keys.integer("attention.kv_lora_rank")?,
        "qk_rope_head_dim": rotary_dim,
        "qk_nope_head_dim": key_dim.zip(rotary_dim).map(|(all, rotary)| all.saturating_sub(rotary)),
        "v_head_dim": either("attention.value_length_mla", "attention.value_length")?,
        "n_routed_experts": config.find::<usize>("num_local_experts")?,
        "n_shared_experts": keys.integer("expert_shared_count")?.unwrap_or(0),
        "first_k_dense_replace": keys.integer("leading_dense_block_count")?.unwrap_or(0),
    });
    Ok(merged([own, routing::gguf_keys(keys)?]))
}

fn blueprint(config: &Settings, root: &Scope) -> Result<Blueprint> {
    require(config, &[("attention_bias", false)])?;
    let scaling = rope::parameters(config);
    if scaling.or("rope_type", scaling.or("type", String::from("default"))?)? != "default" {
        return Err(Error::Unsupported("it scales the rope of latent attention".into()));
    }
    let width = |key| config.size(key, 1..=4096);
    let widths = Widths {
        query_rank: width("q_lora_rank")?,
        rank: width("kv_lora_rank")?,
        plain_dim: width("qk_nope_head_dim")?,
        value_dim: width("v_head_dim")?,
        is_interleaved: config.or("rope_interleave", true)?,
    };
    let head_dim = width("qk_rope_head_dim")?;
    let shape = Architecture {
        kv_heads: 1,
        head_dim,
        active_experts: config.or("num_experts_per_tok", 4)?,
        norm_epsilon: config.or("rms_norm_eps", 1e-5)?,
        attention_scale: ((widths.plain_dim + head_dim) as f32).sqrt().recip(),
        ..decoder::architecture(config, decoder::activation(config)?)?
    };

    let size = FfnSize {
        experts: config.get("n_routed_experts")?,
        neurons: config.get("moe_intermediate_size")?,
    };
    let (hidden, layers) = (shape.hidden, decoder::layer_count(config, &shape, size)?);
    let dense_neurons = config.size("intermediate_size", 1..=decoder::MAX_NEURONS)?;
    let shared_count =
        config.with_default("n_shared_experts", 1).size("n_shared_experts", 0..=16)?;
    let dense_layers = config.or("first_k_dense_replace", 1)?;
    let usual = (0..layers)
        .map(|index| if index < dense_layers { FfnType::Dense } else { FfnType::Sparse });
    let types = config.list("mlp_layer_types", usual.collect())?;
    let routing = SigmoidRouting::new(
        &config.with_default("routed_scaling_factor", if root.is_gguf() { 1.0 } else { 1.8 }),
    )?;
    let mixture =
        Mixture { names: MixtureNames::USUAL, size, early: false, mixing: routing.mixing };
    let ffn = |index: usize, layer: &Scope| {
        if types[index] == FfnType::Dense {
            return ffn::gated(layer, hidden, dense_neurons);
        }
        let mut ffn = routing.applied_to(
            mixture.ffn(layer, hidden),
            layer,
            Some("mlp.gate.e_score_correction_bias"),
        );
        if shared_count > 0 {
            let expert = ffn::shared_expert(
                layer,
                "mlp.shared_experts",
                hidden,
                shared_count * size.neurons,
            );
            ffn.add_shared(expert, Shared::default());
        }
        ffn
    };
    let mut blueprint = decoder::with_ffn(config, root, shape, size, ffn)?;
    decoder::layers(&mut blueprint, root)
        .for_each(|(layer, scope)| set_attention(layer, &scope, &shape, widths));
    Ok(blueprint)
}

fn set_attention(layer: &mut Layer, scope: &Scope, shape: &Architecture, widths: Widths) {
    let Architecture { hidden, heads, head_dim: rotary_dim, .. } = *shape;
    let Widths { query_rank, rank, plain_dim, value_dim, is_interleaved } = widths;
    let [latent, mut key] =
        scope.module(LATENT_AND_KEY, &[rank + rotary_dim, hidden], false).split([rank, rotary_dim]);
    let query_dim = plain_dim + rotary_dim;
    let queries = scope.module(WIDE_QUERIES, &[heads * query_dim, query_rank], false);
    let [plain, mut rotary] =
        [0..plain_dim, plain_dim..query_dim].map(|rows| queries.of_each(heads, rows));
    for module in [&mut key, &mut rotary] {
        module.weights.interleaved_head = is_interleaved.then_some(rotary_dim);
    }
    let (keys, values) =
        (0..heads).map(|head| head_matrices(scope, widths, head, heads).into()).unzip();
    layer.input = vec![scope.module(NARROW_QUERIES, &[query_rank, hidden], false), latent, key];
    layer.mixer = Mixer::Latent(Box::new(Latent {
        norms: [scope.weights(QUERY_NORM, &[query_rank]), scope.weights(LATENT_NORM, &[rank])],
        norm_epsilon: LATENT_EPSILON,
        queries: [plain, rotary],
        keys,
        values,
    }));
    layer.output = scope.module(decoder::OUTPUT, &[hidden, heads * value_dim], false);
}

/// One head's matrix into the latent space, and its matrix out of it.
fn head_matrices(scope: &Scope, widths: Widths, head: usize, heads: usize) -> [View; 2] {
    let Widths { rank, plain_dim, value_dim, .. } = widths;
    if scope.has("attn_k_b.weight") {
        let keys = scope.view("attn_k_b.weight", &[heads, rank, plain_dim]);
        let values = scope.view("attn_v_b.weight", &[heads, value_dim, rank]);
        return [keys, values].map(|all| all.part(head, heads));
    }
    // One matrix has each head's keys above its values. A key matrix is needed transposed.
    let height = plain_dim + value_dim;
    let both = scope.weights(KEYS_AND_VALUES, &[heads * height, rank]);
    let transposed = scope.weights(KEYS_AND_VALUES, &[heads, rank, height]).transposed();
    let keys = transposed.stated_as(&both.shape).part(head, heads).with_columns(0..plain_dim);
    [keys, both.part(head, heads).of_each(1, plain_dim..height)]
}
