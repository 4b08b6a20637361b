//! OPT: layer norms, biases, learned positions, and an FFN with no up matrix.

use engine::format::{Architecture, Norm};
use serde_json::{Value, json};

use crate::blueprint::{Blueprint, Layer, Tables};
use crate::mapping::decoder;
use crate::mapping::ffn::{self, FfnSize};
use crate::mapping::{Family, GgufSpelling, Role, Scope, UnknownTensors, require};
use crate::settings::Settings;
use crate::source::gguf::Gguf;
use crate::{Error, Result};

pub(super) const FAMILY: Family = Family {
    gguf: Some(GgufSpelling {
        own_keys,
        unnamed_pre_tokenizer: "gpt-2",
        ..GgufSpelling::new("opt")
    }),
    unknown_tensors: UnknownTensors::Notify,
    ..Family::new("opt", "OPT", blueprint)
};

const EMBEDDING: Role = Role::new("embed_tokens", "token_embd");
const POSITIONS: Role = Role::new("embed_positions", "position_embd");
const ATTENTION_NORM: Role = Role::new("self_attn_layer_norm", "attn_norm");
const OUTPUT: Role = Role::new("self_attn.out_proj", "attn_output");
const FFN_NORM: Role = Role::new("final_layer_norm", "ffn_norm");
const HEAD_NORM: Role = Role::new("final_layer_norm", "output_norm");

/// The rows of the table of positions that come before the first.
const UNUSED_POSITIONS: usize = 2;

fn own_keys(gguf: &Gguf, config: &Settings) -> Result<Value> {
    let table = gguf.shape("position_embd.weight");
    Ok(json!({
        "ffn_dim": config.find::<usize>("intermediate_size")?,
        "max_position_embeddings": table.map(|shape| shape[0].saturating_sub(UNUSED_POSITIONS)),
    }))
}

fn blueprint(config: &Settings, root: &Scope) -> Result<Blueprint> {
    let activation = decoder::plain_activation(config, "activation_function", "relu")?;
    let usual = decoder::architecture(config, activation)?;
    let shape = Architecture { norm: Norm::Layer, norm_epsilon: 1e-5, ..usual };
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
    let layers = decoder::layer_count(config, &shape, FfnSize::dense(neurons))?;
    if [shape.heads, shape.kv_heads].map(|heads| heads * shape.head_dim) != [hidden; 2] {
        return Err(config.error("has heads that do not add up to its hidden size"));
    }

    // A checkpoint that was saved without its head has shorter names.
    let is_bare = root.has("decoder.embed_positions.weight");
    let model = &root.within(if is_bare { "decoder" } else { "model.decoder" });
    let layer = |index| {
        let layer = &model.layer("layers", index);
        Layer {
            mixer_norm: layer.module(ATTENTION_NORM, &[hidden], true),
            input: decoder::qkv(layer, hidden, shape.attention_heads(), biased),
            rope: false,
            output: layer.module(OUTPUT, &[hidden, hidden], biased),
            ffn_norm: Some(layer.module(FFN_NORM, &[hidden], true)),
            ffn: ffn::plain(layer, ["fc1", "fc2"], hidden, neurons, biased),
            ..Layer::default()
        }
    };
    let rows = UNUSED_POSITIONS + shape.context_limit;
    let positions = model.weights(POSITIONS, &[rows, hidden]).of_each(1, UNUSED_POSITIONS..rows);
    let tied = config.or("tie_word_embeddings", true)?;
    let tables = Tables::new(root, model, EMBEDDING, &shape, tied);
    let (layers, head_norm) =
        ((0..layers).map(layer).collect(), model.module(HEAD_NORM, &[hidden], true));
    Ok(Blueprint { positions: Some(positions), ..Blueprint::new(shape, tables, layers, head_norm) })
}
