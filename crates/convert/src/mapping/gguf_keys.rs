//! The settings that all GGUF architectures spell alike, under the keys of transformers' configs.

use serde_json::{Map, Value, json};

use super::GgufSpelling;
use crate::Result;
use crate::settings::Settings;
use crate::source::Source;
use crate::source::gguf::{Gguf, Metadata, Number};

/// transformers' key, and GGUF's key without the architecture before it.
type Key = (&'static str, &'static str);

const REQUIRED_INTEGERS: [Key; 3] = [
    ("hidden_size", "embedding_length"),
    ("num_hidden_layers", "block_count"),
    ("num_attention_heads", "attention.head_count"),
];
const INTEGERS: [Key; 8] = [
    ("num_key_value_heads", "attention.head_count_kv"),
    ("head_dim", "attention.key_length"),
    ("intermediate_size", "feed_forward_length"),
    ("moe_intermediate_size", "expert_feed_forward_length"),
    ("max_position_embeddings", "context_length"),
    ("num_local_experts", "expert_count"),
    ("num_experts_per_tok", "expert_used_count"),
    ("sliding_window", "attention.sliding_window"),
];
const REALS: [Key; 2] = [
    ("rms_norm_eps", "attention.layer_norm_rms_epsilon"),
    ("layer_norm_epsilon", "attention.layer_norm_epsilon"),
];
/// Llama 3's rope scaling: what to divide each frequency by.
const ROPE_DIVISORS: &str = "rope_freqs.weight";
/// LongRoPE's divisors, for short contexts and for long ones.
const LONG_ROPE_DIVISORS: [&str; 2] = ["rope_factors_short.weight", "rope_factors_long.weight"];
/// A count of layers that is beyond belief is refused later.
const MOST_LAYERS: usize = 4096;

/// The keys of a file's own architecture, such as `llama.block_count`. Zero counts as absent.
pub(crate) struct Keys<'a> {
    metadata: &'a Metadata,
    architecture: &'a str,
}

impl<'a> Keys<'a> {
    pub fn of(Gguf { metadata, .. }: &'a Gguf) -> Result<Self> {
        Ok(Self { metadata, architecture: architecture(metadata)? })
    }

    fn full(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    pub fn integer(&self, key: &str) -> Result<Option<i64>> {
        Ok(self.metadata.integer(&self.full(key))?.filter(|&integer| integer != 0))
    }

    /// A key's value for each of the first `layers`, whether the file has one for all or a list.
    pub fn by_layer(&self, key: &str, layers: usize) -> Result<Option<Vec<i64>>> {
        let key = &self.full(key);
        let Ok(Some(numbers)) = self.metadata.numbers(key) else {
            return Ok(self.metadata.integer(key)?.map(|for_all| vec![for_all; layers]));
        };
        let list: Option<Vec<_>> = numbers.take(layers).map(Number::integer).collect();
        list.filter(|list| list.len() == layers).map(Some).ok_or_else(|| self.metadata.wrong(key))
    }

    pub fn real(&self, key: &str) -> Result<Option<f64>> {
        Ok(self.metadata.real(&self.full(key))?.filter(|&real| real != 0.0))
    }
}

pub(crate) fn architecture(metadata: &Metadata) -> Result<&str> {
    metadata.text("general.architecture")?.ok_or_else(|| metadata.lacks("general.architecture"))
}

/// The config that a file's metadata and its tensors' shapes imply.
pub(crate) fn config(gguf: &mut Gguf, spelling: &GgufSpelling) -> Result<Settings> {
    let divisors = gguf.take_setting(ROPE_DIVISORS)?;
    let [short, long] = LONG_ROPE_DIVISORS.map(|name| gguf.take_setting(name));
    let (keys, metadata, mut values) = (Keys::of(gguf)?, &gguf.metadata, Map::new());
    let guessing_layers = keys.integer("nextn_predict_layers")?;
    let layers =
        keys.integer("block_count")?.map(|all| all.saturating_sub(guessing_layers.unwrap_or(0)));
    for (key, own) in REQUIRED_INTEGERS.into_iter().chain(INTEGERS) {
        let value = match spelling.varies_by_layer {
            true => {
                let count = layers.unwrap_or(1).clamp(1, MOST_LAYERS as i64) as usize;
                keys.by_layer(own, count)?.into_iter().flatten().max().filter(|&most| most != 0)
            }
            false => keys.integer(own)?,
        };
        values.insert(key.into(), value.into());
    }
    for (key, own) in REALS {
        values.insert(key.into(), keys.real(own)?.into());
    }
    for own in REQUIRED_INTEGERS.map(|(_, own)| keys.full(own)) {
        metadata.integer(&own)?.ok_or_else(|| metadata.lacks(&own))?;
    }
    let table =
        gguf.shape("token_embd.weight").ok_or_else(|| metadata.damaged("has no weights"))?;

    let size = |key: &str| values[key].as_i64();
    let divided = size("hidden_size").zip(size("num_attention_heads"));
    let head_dim = size("head_dim").or(divided.and_then(|(all, heads)| all.checked_div(heads)));
    let rotated = metadata.integer(&keys.full("rope.dimension_count"))?;
    if rotated.is_some() && rotated != head_dim && !spelling.rotates_part {
        return Err(metadata.unsupported("rotates only a part of each head"));
    }
    if metadata.keys().any(|key| key.starts_with("prism.hadamard.")) {
        return Err(metadata.unsupported("has weights that are Hadamard-rotated"));
    }

    let mut config = Settings::new(gguf.origin().path, values.into());
    config.extend(json!({
        "is_causal": metadata.integer(&keys.full("attention.causal"))? != Some(0),
        "num_hidden_layers": layers,
        "num_nextn_predict_layers": guessing_layers,
        "head_dim": head_dim,
        "rotary_dim": rotated,
        "vocab_size": table[0],
        "tie_word_embeddings": !gguf.has("output.weight"),
        "hidden_act": gguf.has_powerinfer_magic.then_some("relu"),
        "attention_bias": gguf.has("blk.0.attn_output.bias"),
        "rope_theta": keys.real("rope.freq_base")?.unwrap_or(10_000.0),
        "rope_scaling": match short?.zip(long?) {
            Some((short, long)) => long_rope(&keys, short, long)?,
            None => rope_scaling(&keys, divisors)?,
        },
        "sparse_threshold": metadata.real("powerinfer.sparse_threshold")?,
    }));
    Ok(config)
}

fn long_rope(keys: &Keys, short: Vec<f32>, long: Vec<f32>) -> Result<Value> {
    Ok(json!({
        "rope_type": "longrope",
        "short_factor": short,
        "long_factor": long,
        "attention_factor": keys.real("rope.scaling.attn_factor")?.unwrap_or(1.0),
        "original_max_position_embeddings": keys.integer("rope.scaling.original_context_length")?,
    }))
}

fn rope_scaling(keys: &Keys, divisors: Option<Vec<f32>>) -> Result<Value> {
    let factor = keys.real("rope.scaling.factor")?.or(keys.real("rope.scale_linear")?);
    let kind = keys.metadata.text(&keys.full("rope.scaling.type"))?.filter(|kind| !kind.is_empty());
    if keys.real("rope.scaling.attn_factor")?.is_some_and(|factor| factor != 1.0) {
        let key = keys.full("rope.scaling.attn_factor");
        return Err(keys.metadata.unsupported(format_args!("sets `{key}`")));
    }
    if let Some(divisors) = divisors {
        let divisors = Vec::from_iter(divisors.into_iter().map(f64::from));
        return Ok(json!({"rope_type": "divisors", "divisors": divisors}));
    }
    Ok(match kind.or(factor.map(|_| "linear")) {
        None | Some("none") => Value::Null,
        Some(kind) => json!({
            "rope_type": kind,
            "factor": factor.unwrap_or(1.0),
            "original_max_position_embeddings": keys.real("rope.scaling.original_context_length")?,
            "beta_fast": keys.real("rope.scaling.yarn_beta_fast")?,
            "beta_slow": keys.real("rope.scaling.yarn_beta_slow")?,
            "truncate": keys.metadata.integer(&keys.full("rope.scaling.yarn_truncate"))?.map(|flag| flag != 0),
        }),
    })
}

/// The indices of a config's layers.
pub(crate) fn layer_indices(config: &Settings) -> Result<std::ops::Range<usize>> {
    Ok(0..config.get::<usize>("num_hidden_layers")?.min(MOST_LAYERS))
}

/// All the keys of several JSON objects.
pub(crate) fn merged(objects: impl IntoIterator<Item = Value>) -> Value {
    let entries = objects.into_iter().flat_map(|object| match object {
        Value::Object(entries) => entries,
        _ => Map::new(),
    });
    Value::Object(entries.collect())
}
