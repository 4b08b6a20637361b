//! One mapping for each `model_type`. Defaults are those of transformers' config classes.

use std::num::NonZero;

use engine::format::{Activation, Architecture, Mixing};

use crate::blueprint::{Blueprint, Expert, Ffn, Layer, Router, View};
use crate::settings::Settings;
use crate::{Error, Result, rope};

type Mapping = fn(&Settings) -> Result<Blueprint>;

const FAMILIES: [(&str, Mapping); 6] = [
    ("llama", llama),
    ("sparsellama", llama),
    ("bamboo", bamboo),
    ("granitemoe", granitemoe),
    ("turbosparsemixtral", turbosparsemixtral),
    ("smallthinker", smallthinker),
];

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

/// Also ReluLLaMA and ProSparse, which differ only in their activation.
fn llama(config: &Settings) -> Result<Blueprint> {
    dense(config, architecture(config, activation(config)?)?)
}

/// Bamboo and TurboSparse-Mistral. Their configs say `relu`, and mean it for up as well.
fn bamboo(config: &Settings) -> Result<Blueprint> {
    windowed(dense(config, architecture(config, Activation::Drelu)?)?, config)
}

fn turbosparsemixtral(config: &Settings) -> Result<Blueprint> {
    let active_experts = config.or("num_experts_per_tok", 2)?;
    let shape = Architecture { active_experts, ..architecture(config, Activation::Drelu)? };
    let (count, neurons) = (config.or("num_local_experts", 8)?, config.get("intermediate_size")?);
    let blueprint = decoder(config, shape, count, neurons, |layer| {
        let block = format!("{layer}.block_sparse_moe");
        let weights = View::whole(format!("{block}.gate.weight"), &[count, shape.hidden]);
        let expert =
            |index| expert(&format!("{block}.experts.{index}"), ["w1", "w3", "w2"], shape, neurons);
        let router = Some(Router { weights, early: false, mixing: Mixing::Softmax });
        Ffn { router, experts: (0..count).map(expert).collect() }
    });
    windowed(blueprint?, config)
}

fn smallthinker(config: &Settings) -> Result<Blueprint> {
    let active_experts = config.get("moe_num_active_primary_experts")?;
    let shape = Architecture { active_experts, ..architecture(config, Activation::Reglu(0.0))? };
    let (count, neurons) =
        (config.get("moe_num_primary_experts")?, config.get("moe_ffn_hidden_size")?);
    let softmax = config.or("moe_primary_router_apply_softmax", false)?;
    let mixing = if softmax { Mixing::Softmax } else { Mixing::Sigmoid };
    let mut blueprint = decoder(config, shape, count, neurons, |layer| {
        let block = format!("{layer}.block_sparse_moe");
        let weights = View::whole(format!("{block}.primary_router.weight"), &[count, shape.hidden]);
        let expert = |index| {
            expert(&format!("{block}.experts.{index}"), ["gate", "up", "down"], shape, neurons)
        };
        Ffn {
            router: Some(Router { weights, early: true, mixing }),
            experts: (0..count).map(expert).collect(),
        }
    })?;

    let layers = blueprint.layers.len();
    let layout = |key, default| match config.or(key, vec![default; layers])? {
        flags if flags.len() == layers => Ok(flags),
        _ => Err(config.error(format_args!("needs one entry for each layer in `{key}`"))),
    };
    let flags = layout("rope_layout", 1u8)?.into_iter().zip(layout("sliding_window_layout", 0)?);
    for (layer, (rope, windowed)) in blueprint.layers.iter_mut().zip(flags) {
        layer.rope = rope != 0;
        layer.window = (windowed != 0)
            .then(|| config.get("sliding_window_size").map(NonZero::get))
            .transpose()?;
    }
    Ok(blueprint)
}

fn granitemoe(config: &Settings) -> Result<Blueprint> {
    let architecture = Architecture {
        active_experts: config.or("num_experts_per_tok", 2)?,
        embedding_scale: config.or("embedding_multiplier", 1.0)?,
        attention_scale: config.or("attention_multiplier", 1.0)?,
        residual_scale: config.or("residual_multiplier", 1.0)?,
        logit_scale: config.or("logits_scaling", 1.0f32)?.recip(),
        ..architecture(config, activation(config)?)?
    };
    let (count, neurons) = (config.or("num_local_experts", 8)?, config.get("intermediate_size")?);
    decoder(config, architecture, count, neurons, |layer| {
        let hidden = architecture.hidden;
        let view = |name, shape: &[usize]| {
            View::whole(format!("{layer}.block_sparse_moe.{name}.weight"), shape)
        };
        let inputs = view("input_linear", &[count, 2 * neurons, hidden]);
        let outputs = view("output_linear", &[count, hidden, neurons]);
        let expert = |index| Expert {
            gate: inputs.part(index, count).part(0, 2),
            up: inputs.part(index, count).part(1, 2),
            down: outputs.part(index, count),
            predictor: format!("{layer}.block_sparse_moe.experts.{index}.predictor"),
        };
        let weights = view("router.layer", &[count, hidden]);
        let router = Some(Router { weights, early: false, mixing: Mixing::Softmax });
        Ffn { router, experts: (0..count).map(expert).collect() }
    })
}

fn dense(config: &Settings, shape: Architecture) -> Result<Blueprint> {
    let (neurons, names) =
        (config.get("intermediate_size")?, ["gate_proj", "up_proj", "down_proj"]);
    let ffn = |layer: &str| Ffn {
        router: None,
        experts: vec![expert(&format!("{layer}.mlp"), names, shape, neurons)],
    };
    decoder(config, shape, 1, neurons, ffn)
}

/// An expert whose gate, up and down are separate tensors with these `names`.
fn expert(prefix: &str, names: [&str; 3], shape: Architecture, neurons: usize) -> Expert {
    let [gate, up, down] = names.map(|name| format!("{prefix}.{name}.weight"));
    Expert {
        gate: View::whole(gate, &[neurons, shape.hidden]),
        up: View::whole(up, &[neurons, shape.hidden]),
        down: View::whole(down, &[shape.hidden, neurons]),
        predictor: format!("{prefix}.predictor"),
    }
}

/// Applies Mistral's one window to every layer.
fn windowed(mut blueprint: Blueprint, config: &Settings) -> Result<Blueprint> {
    let window = config.find("sliding_window")?.map(NonZero::get);
    blueprint.layers.iter_mut().for_each(|layer| layer.window = window);
    Ok(blueprint)
}

fn activation(config: &Settings) -> Result<Activation> {
    match config.or("hidden_act", String::from("silu"))?.as_str() {
        "silu" | "swish" => Ok(Activation::Swiglu),
        "relu" => Ok(Activation::Reglu(0.0)),
        "fatrelu" => Ok(Activation::Reglu(config.or("hidden_act_param", 0.01)?)),
        other => Err(Error::Unsupported(format!(
            "its activation is {other:?}, not silu, relu or fatrelu"
        ))),
    }
}

/// The shapes and constants under Llama's config keys.
fn architecture(config: &Settings, activation: Activation) -> Result<Architecture> {
    for key in ["attention_bias", "mlp_bias"] {
        if config.or(key, false)? {
            return Err(Error::Unsupported(format!("it sets `{key}`")));
        }
    }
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

/// A decoder with Llama's tensor names, around the FFN that `ffn(prefix)` gives.
fn decoder(
    config: &Settings,
    architecture: Architecture,
    experts: usize,
    neurons: usize,
    ffn: impl Fn(&str) -> Ffn,
) -> Result<Blueprint> {
    let layers = config.get("num_hidden_layers")?;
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
            rope: true,
            window: None,
            output: view("self_attn.o_proj", &[hidden, heads * head_dim]),
            ffn_norm: view("post_attention_layernorm", &[hidden]),
            ffn: ffn(&prefix),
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
