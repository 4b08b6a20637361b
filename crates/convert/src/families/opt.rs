//! OPT: layer norms, biases, learned positions, and an FFN with no up matrix.

use engine::format::{Architecture, Norm};

use super::decoder::{architecture, layers, plain_activation, tables};
use super::{Has, ffn, require};
use crate::blueprint::{Blueprint, Layer};
use crate::settings::Settings;
use crate::view::{Affine, View};
use crate::{Error, Result};

/// The rows of the table of positions that come before the first.
const UNUSED_POSITIONS: usize = 2;

pub(super) fn opt(config: &Settings, has: Has) -> Result<Blueprint> {
    let activation = plain_activation(config, "activation_function", "relu")?;
    let shape =
        Architecture { norm: Norm::Layer, norm_epsilon: 1e-5, ..architecture(config, activation)? };
    let hidden = shape.hidden;
    if !config.or("do_layer_norm_before", true)?
        || config.or("word_embed_proj_dim", hidden)? != hidden
    {
        let why = "like OPT-350m, it normalizes after each block or projects its embeddings";
        return Err(Error::Unsupported(format!("{why}; the other sizes of OPT work")));
    }
    require(
        config,
        &[("_remove_final_layer_norm", false), ("layer_norm_elementwise_affine", true)],
    )?;
    let (neurons, biased) = (config.get("ffn_dim")?, config.or("enable_bias", true)?);
    let layers = layers(config, &shape, (1, neurons))?;

    let root = if has("decoder.embed_positions.weight") { "decoder" } else { "model.decoder" };
    let layer = |index| {
        let prefix = format!("{root}.layers.{index}");
        let norm = |name| Affine::module(&format!("{prefix}.{name}_layer_norm"), &[hidden], true);
        let matrix = |name: &str, rows, columns| {
            Affine::module(&format!("{prefix}.{name}"), &[rows, columns], biased)
        };
        let [query, key, value, output] = ["q", "k", "v", "out"]
            .map(|name| matrix(&format!("self_attn.{name}_proj"), hidden, hidden));
        Layer {
            attention_norm: norm("self_attn"),
            qkv: [query, key, value],
            rope: false,
            output,
            ffn_norm: norm("final"),
            ffn: ffn::plain(
                &prefix,
                matrix("fc1", neurons, hidden),
                matrix("fc2", hidden, neurons),
            ),
            ..Layer::default()
        }
    };
    if [shape.heads, shape.kv_heads].map(|heads| heads * shape.head_dim) != [hidden; 2] {
        return Err(config.error("has heads that do not add up to its hidden size"));
    }
    let (rows, tied) =
        (UNUSED_POSITIONS + shape.context_limit, config.or("tie_word_embeddings", true)?);
    let positions = View::whole(format!("{root}.embed_positions.weight"), &[rows, hidden]);
    let (embedding, head) = tables(&shape, &format!("{root}.embed_tokens"), tied);
    Ok(Blueprint {
        architecture: shape,
        rope: vec![1.0; shape.head_dim / 2],
        embedding,
        positions: Some(positions.of_each(1, UNUSED_POSITIONS..rows)),
        layers: (0..layers).map(layer).collect(),
        head_norm: Affine::module(&format!("{root}.final_layer_norm"), &[hidden], true),
        head,
        predictor_threshold: 0.0,
    })
}
