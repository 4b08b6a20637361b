//! The settings that all GGUF architectures spell alike, under the keys of transformers' configs.

use serde_json::{Map, Value, json};

use crate::Result;
use crate::settings::Settings;
use crate::source::Source;
use crate::source::gguf::{Gguf, Metadata};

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

    pub fn real(&self, key: &str) -> Result<Option<f64>> {
        Ok(self.metadata.real(&self.full(key))?.filter(|&real| real != 0.0))
    }
}

pub(crate) fn architecture(metadata: &Metadata) -> Result<&str> {
    metadata.text("general.architecture")?.ok_or_else(|| metadata.lacks("general.architecture"))
}

/// The config that a file's metadata and its tensors' shapes imply.
pub(crate) fn config(gguf: &mut Gguf) -> Result<Settings> {
    let divisors = gguf.take_setting(ROPE_DIVISORS)?;
    let (keys, metadata, mut values) = (Keys::of(gguf)?, &gguf.metadata, Map::new());
    for (key, own) in REQUIRED_INTEGERS.into_iter().chain(INTEGERS) {
        values.insert(key.into(), keys.integer(own)?.into());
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
    if rotated.is_some() && rotated != head_dim {
        return Err(metadata.unsupported("rotates only a part of each head"));
    }
    if metadata.keys().any(|key| key.starts_with("prism.hadamard.")) {
        return Err(metadata.unsupported("has weights that are Hadamard-rotated"));
    }

    let mut config = Settings::new(gguf.origin().path, values.into());
    config.extend(json!({
        "is_causal": metadata.integer(&keys.full("attention.causal"))? != Some(0),
        "head_dim": head_dim,
        "vocab_size": table[0],
        "tie_word_embeddings": !gguf.has("output.weight"),
        "hidden_act": gguf.has_powerinfer_magic.then_some("relu"),
        "attention_bias": gguf.has("blk.0.attn_output.bias"),
        "rope_theta": keys.real("rope.freq_base")?.unwrap_or(10_000.0),
        "rope_scaling": rope_scaling(&keys, divisors)?,
        "sparse_threshold": metadata.real("powerinfer.sparse_threshold")?,
    }));
    Ok(config)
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
        }),
    })
}

/// The indices of a config's layers. A count that is beyond belief is refused later.
pub(crate) fn layer_indices(config: &Settings) -> Result<std::ops::Range<usize>> {
    Ok(0..config.get::<usize>("num_hidden_layers")?.min(4096))
}
