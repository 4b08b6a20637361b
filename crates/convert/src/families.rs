//! One mapping for each `model_type`. Defaults are those of transformers' config classes.

use engine::format::{Activation, Architecture};

use crate::blueprint::{Blueprint, Expert, Ffn, Layer, View};
use crate::settings::Settings;
use crate::{Error, Result, rope};

type Mapping = fn(&Settings) -> Result<Blueprint>;

const FAMILIES: [(&str, Mapping); 2] = [("llama", llama), ("granitemoe", granitemoe)];

/// All the experts of all the layers, each of which has its own entry in the header.
const MAX_EXPERTS: usize = 1 << 17;
const MAX_NEURONS: usize = 1 << 17;

pub(crate) fn blueprint(config: &Settings) -> Result<Blueprint> {
    let quantization = config.section("quantization_config");
    if !quantization.is_empty() {
        let method: String = quantization.or("quant_method", "another tool".into())?;
        let why = format!("it is already quantized by {method}; use the original checkpoint");
        return Err(Error::Unsupported(why));
    }
    let family: String = config.get("model_type")?;
    let Some((_, mapping)) = FAMILIES.iter().find(|(name, _)| *name == family) else {
        let known = FAMILIES.map(|(name, _)| name).join(", ");
        return Err(Error::Unsupported(format!(
            "its family is {family:?}; the known ones are {known}"
        )));
    };
    mapping(config)
}

fn llama(config: &Settings) -> Result<Blueprint> {
    decoder(config, architecture(config)?, 1, |layer, hidden, neurons| {
        let view = |name, shape| View::whole(format!("{layer}.mlp.{name}_proj.weight"), shape);
        let (wide, tall) = ([hidden, neurons], [neurons, hidden]);
        let expert =
            Expert { gate: view("gate", &tall), up: view("up", &tall), down: view("down", &wide) };
        Ffn { router: None, experts: vec![expert] }
    })
}

fn granitemoe(config: &Settings) -> Result<Blueprint> {
    let architecture = Architecture {
        active_experts: config.or("num_experts_per_tok", 2)?,
        embedding_scale: config.or("embedding_multiplier", 1.0)?,
        attention_scale: config.or("attention_multiplier", 1.0)?,
        residual_scale: config.or("residual_multiplier", 1.0)?,
        logit_scale: config.or("logits_scaling", 1.0f32)?.recip(),
        ..architecture(config)?
    };
    let count = config.or("num_local_experts", 8)?;
    decoder(config, architecture, count, |layer, hidden, neurons| {
        let view = |name, shape: &[usize]| {
            View::whole(format!("{layer}.block_sparse_moe.{name}.weight"), shape)
        };
        let inputs = view("input_linear", &[count, 2 * neurons, hidden]);
        let outputs = view("output_linear", &[count, hidden, neurons]);
        let expert = |index| Expert {
            gate: inputs.part(index, count).part(0, 2),
            up: inputs.part(index, count).part(1, 2),
            down: outputs.part(index, count),
        };
        let router = Some(view("router.layer", &[count, hidden]));
        Ffn { router, experts: (0..count).map(expert).collect() }
    })
}

/// The shapes and constants under Llama's config keys.
fn architecture(config: &Settings) -> Result<Architecture> {
    for key in ["attention_bias", "mlp_bias"] {
        if config.or(key, false)? {
            return Err(Error::Unsupported(format!("it sets `{key}`")));
        }
    }
    let activation = match config.or("hidden_act", String::from("silu"))?.as_str() {
        "silu" | "swish" => Activation::Swiglu,
        other => return Err(Error::Unsupported(format!("its activation is {other:?}, not silu"))),
    };
    let (hidden, heads): (usize, usize) =
        (config.get("hidden_size")?, config.get("num_attention_heads")?);
    let head_dim = config.or("head_dim", hidden / heads.max(1))?;
    Ok(Architecture {
        hidden,
        heads,
        kv_heads: config.or("num_key_value_heads", heads)?,
        head_dim,
        vocabulary: config.get("vocab_size")?,
        context_limit: config.or("max_position_embeddings", 2048)?,
        active_experts: 1,
        activation,
        norm_epsilon: config.or("rms_norm_eps", 1e-6)?,
        embedding_scale: 1.0,
        attention_scale: (head_dim as f32).sqrt().recip(),
        residual_scale: 1.0,
        logit_scale: 1.0,
    })
}

/// A decoder with Llama's tensor names, around the FFN that `ffn(prefix, hidden, neurons)` gives.
fn decoder(
    config: &Settings,
    architecture: Architecture,
    experts: usize,
    ffn: impl Fn(&str, usize, usize) -> Ffn,
) -> Result<Blueprint> {
    let (layers, neurons) = (config.get("num_hidden_layers")?, config.get("intermediate_size")?);
    let impossible = |why| config.error(format_args!("describes an impossible model: {why}"));
    architecture.validate(layers, experts).map_err(impossible)?;
    if layers * experts > MAX_EXPERTS || !(1..=MAX_NEURONS).contains(&neurons) {
        let limits = format!("{MAX_EXPERTS} experts in all, of 1 to {MAX_NEURONS} neurons");
        return Err(impossible(format!("it may have {limits}")));
    }

    let Architecture { hidden, heads, kv_heads, head_dim, vocabulary, .. } = architecture;
    let layer = |index| {
        let prefix = format!("model.layers.{index}");
        let view =
            |name: &str, shape: &[usize]| View::whole(format!("{prefix}.{name}.weight"), shape);
        let input =
            |(name, heads)| view(&format!("self_attn.{name}_proj"), &[heads * head_dim, hidden]);
        Layer {
            attention_norm: view("input_layernorm", &[hidden]),
            qkv: [("q", heads), ("k", kv_heads), ("v", kv_heads)].map(input),
            output: view("self_attn.o_proj", &[hidden, heads * head_dim]),
            ffn_norm: view("post_attention_layernorm", &[hidden]),
            ffn: ffn(&prefix, hidden, neurons),
        }
    };
    let table = |name| View::whole(name, &[vocabulary, hidden]);
    let (embedding, head) = match config.or("tie_word_embeddings", false)? {
        true => (None, table("model.embed_tokens.weight")),
        false => (Some(table("model.embed_tokens.weight")), table("lm_head.weight")),
    };
    Ok(Blueprint {
        architecture,
        rope: rope::frequencies(config, head_dim)?,
        embedding,
        layers: (0..layers).map(layer).collect(),
        head_norm: View::whole("model.norm.weight", &[hidden]),
        head,
    })
}
