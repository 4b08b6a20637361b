//! Falcon: attention beside an FFN with no up matrix, and one tensor for query, key and value.

use engine::format::{Architecture, Norm};
use serde_json::{Value, json};

use crate::Result;
use crate::blueprint::{Blueprint, Layer, Tables};
use crate::mapping::decoder;
use crate::mapping::ffn::{self, FfnSize};
use crate::mapping::{Family, GgufSpelling, Role, Scope, UnknownTensors, require, rope};
use crate::settings::Settings;
use crate::source::Source;
use crate::source::gguf::Gguf;

pub(super) const FAMILY: Family = Family {
    gguf: Some(GgufSpelling {
        own_keys,
        unnamed_pre_tokenizer: "falcon",
        ..GgufSpelling::new("falcon")
    }),
    unknown_tensors: UnknownTensors::Notify,
    ..Family::new("falcon", "Falcon", blueprint)
};

const EMBEDDING: Role = Role::new("transformer.word_embeddings", "token_embd");
const QKV: Role = Role::new("self_attention.query_key_value", "attn_qkv");
const OUTPUT: Role = Role::new("self_attention.dense", "attn_output");
const FFN: [&str; 2] = ["mlp.dense_h_to_4h", "mlp.dense_4h_to_h"];
const HEAD_NORM: Role = Role::new("transformer.ln_f", "output_norm");
const INPUT_NORM: Role = Role::new("input_layernorm", "attn_norm");
/// The attention's norm and the FFN's, where the FFN comes after the attention.
const SERIAL_NORMS: [Role; 2] = [INPUT_NORM, Role::new("post_attention_layernorm", "ffn_norm")];
/// The attention's norm and the FFN's, where they run side by side and have a norm each.
const PARALLEL_NORMS: [Role; 2] =
    [Role::new("ln_attn", "attn_norm_2"), Role::new("ln_mlp", "attn_norm")];

fn own_keys(gguf: &Gguf, config: &Settings) -> Result<Value> {
    Ok(json!({
        "new_decoder_architecture": true,
        "num_ln_in_parallel_attn": if gguf.has("blk.0.attn_norm_2.weight") { 2 } else { 1 },
        "num_kv_heads": config.find::<usize>("num_key_value_heads")?,
        "ffn_hidden_size": config.find::<usize>("intermediate_size")?,
    }))
}

fn blueprint(config: &Settings, root: &Scope) -> Result<Blueprint> {
    require(config, &[("alibi", false)])?;
    let grouped = config.or("new_decoder_architecture", false)?;
    let parallel = config.or("parallel_attn", true)?;
    require(config, &[("parallel_attn", grouped || parallel)])?;
    let default: String = config.or("hidden_act", "gelu".into())?;
    let activation = decoder::plain_activation(config, "activation", &default)?;
    let usual = decoder::architecture(config, activation)?;
    let kv_heads = match () {
        () if grouped => config.or("num_kv_heads", usual.heads)?,
        () if config.or("multi_query", true)? => 1,
        () => usual.heads,
    };
    let norm_epsilon = config.or("layer_norm_epsilon", 1e-5)?;
    let mut shape = Architecture { kv_heads, norm: Norm::Layer, norm_epsilon, ..usual };
    let Architecture { hidden, heads, head_dim, .. } = shape;
    let neurons = config.or("ffn_hidden_size", hidden.saturating_mul(4))?;
    let layers = decoder::layer_count(config, &shape, FfnSize::dense(neurons))?;
    let biased = config.or("bias", false)?;

    let norms = match () {
        () if !parallel => SERIAL_NORMS,
        () if grouped && config.or("num_ln_in_parallel_attn", 2)? == 2 => PARALLEL_NORMS,
        () => [INPUT_NORM; 2],
    };
    // transformers has each KV head's queries, key and value together. GGUF has all the queries,
    // then all the keys, then all the values.
    let groups = if root.is_gguf() { 1 } else { kv_heads };
    let (queries, keys) = (heads * head_dim / groups, kv_heads * head_dim / groups);
    let parts = [0..queries, queries..queries + keys, queries + keys..queries + 2 * keys];
    let layer = |index| {
        let layer = &root.layer("transformer.h", index);
        let fused = layer.module(QKV, &[groups * (queries + 2 * keys), hidden], biased);
        let [mixer_norm, ffn_norm] = norms.map(|role| layer.module(role, &[hidden], true));
        Layer {
            mixer_norm,
            input: parts.iter().map(|rows| fused.of_each(groups, rows.clone())).collect(),
            rope: true,
            output: layer.module(OUTPUT, &[hidden, heads * head_dim], biased),
            ffn_norm: Some(ffn_norm),
            ffn: ffn::plain(layer, FFN, hidden, neurons, biased),
            parallel,
            ..Layer::default()
        }
    };
    let tables =
        Tables::new(root, root, EMBEDDING, &shape, config.or("tie_word_embeddings", true)?);
    let (layers, head_norm) =
        ((0..layers).map(layer).collect(), root.module(HEAD_NORM, &[hidden], true));
    let rope = rope::frequencies(config, &mut shape)?;
    Ok(Blueprint { rope, ..Blueprint::new(shape, tables, layers, head_norm) })
}
