//! Falcon: attention beside an FFN with no up matrix, and one tensor for query, key and value.

use engine::format::{Architecture, Norm};

use super::decoder::{architecture, layers, plain_activation, tables};
use super::{Has, ffn, require, rope};
use crate::Result;
use crate::blueprint::{Blueprint, Layer};
use crate::settings::Settings;
use crate::view::{Affine, View};

pub(super) fn falcon(config: &Settings, _: Has) -> Result<Blueprint> {
    require(config, &[("alibi", false)])?;
    let grouped = config.or("new_decoder_architecture", false)?;
    let parallel = config.or("parallel_attn", true)?;
    require(config, &[("parallel_attn", grouped || parallel)])?;
    let default: String = config.or("hidden_act", "gelu".into())?;
    let activation = plain_activation(config, "activation", &default)?;
    let usual = architecture(config, activation)?;
    let kv_heads = match () {
        () if grouped => config.or("num_kv_heads", usual.heads)?,
        () if config.or("multi_query", true)? => 1,
        () => usual.heads,
    };
    let norm_epsilon = config.or("layer_norm_epsilon", 1e-5)?;
    let mut shape = Architecture { kv_heads, norm: Norm::Layer, norm_epsilon, ..usual };
    let Architecture { hidden, heads, head_dim, .. } = shape;
    let neurons = config.or("ffn_hidden_size", hidden.saturating_mul(4))?;
    let (layers, biased) = (layers(config, &shape, (1, neurons))?, config.or("bias", false)?);

    let norms = match () {
        () if !parallel => ["input_layernorm", "post_attention_layernorm"],
        () if grouped && config.or("num_ln_in_parallel_attn", 2)? == 2 => ["ln_attn", "ln_mlp"],
        () => ["input_layernorm"; 2],
    };
    // Each KV head has its queries, its key and its value together. A GGUF file has them sorted.
    let groups = if config.or("sorted_qkv", false)? { 1 } else { kv_heads };
    let (queries, keys) = (heads * head_dim / groups, kv_heads * head_dim / groups);
    let parts = [0..queries, queries..queries + keys, queries + keys..queries + 2 * keys];
    let layer = |index| {
        let prefix = format!("transformer.h.{index}");
        let module = |name: &str, shape: &[usize], biased| {
            Affine::module(&format!("{prefix}.{name}"), shape, biased)
        };
        let rows = groups * (queries + 2 * keys);
        let fused = module("self_attention.query_key_value", &[rows, hidden], biased);
        let [attention_norm, ffn_norm] = norms.map(|name| module(name, &[hidden], true));
        let first = module("mlp.dense_h_to_4h", &[neurons, hidden], biased);
        Layer {
            attention_norm,
            qkv: parts.each_ref().map(|rows| {
                let own = |view: &View| view.of_each(groups, rows.clone());
                Affine { weights: own(&fused.weights), biases: fused.biases.as_ref().map(own) }
            }),
            rope: true,
            output: module("self_attention.dense", &[hidden, heads * head_dim], biased),
            ffn_norm,
            ffn: ffn::plain(
                &prefix,
                first,
                module("mlp.dense_4h_to_h", &[hidden, neurons], biased),
            ),
            parallel,
            ..Layer::default()
        }
    };
    let tied = config.or("tie_word_embeddings", true)?;
    let (embedding, head) = tables(&shape, "transformer.word_embeddings", tied);
    Ok(Blueprint {
        rope: rope::frequencies(config, &mut shape)?,
        architecture: shape,
        embedding,
        positions: None,
        layers: (0..layers).map(layer).collect(),
        head_norm: Affine::module("transformer.ln_f", &[hidden], true),
        head,
        predictor_threshold: 0.0,
    })
}
