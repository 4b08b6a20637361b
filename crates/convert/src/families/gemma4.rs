//! Gemma 4: windowed and global layers with heads of their own, and norms around every block.
//!
//! The 26B has experts beside each dense FFN. E2B and E4B have embeddings for each layer, and late
//! layers that use the KV cache of earlier ones.

use std::collections::BTreeMap;

use engine::format::{self, ActivationFunction, Architecture, Heads, KvSource, Mixing};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::blueprint::{
    Attention, Blueprint, EmbeddingGate, Ffn, Layer, LayerEmbeddings, Mixer, Rope, Shared,
};
use crate::mapping::ffn::{self, FfnSize, Mixture, MixtureNames};
use crate::mapping::gguf_keys::{self, Keys};
use crate::mapping::windows::{self, LayerType};
use crate::mapping::{Family, GgufSpelling, Role, Scope, decoder, require, rope};
use crate::settings::Settings;
use crate::source::Source;
use crate::source::gguf::Gguf;
use crate::view::{Affine, Values};
use crate::{Error, Result};

pub(super) const FAMILY: Family = Family {
    gguf: Some(GgufSpelling { own_keys, varies_by_layer: true, ..GgufSpelling::new("gemma4") }),
    ignored: &[
        "vision_tower.",
        "audio_tower.",
        "embed_vision.",
        "embed_audio.",
        "vision_embedder.",
    ],
    ..Family::new("gemma4", "Gemma4", |config, root| {
        blueprint(&config.with_default(EMBEDDING_DIM, 256), root)
    })
};

/// The 12B takes pictures and sound in another way, and has the same text model.
pub(super) const UNIFIED_FAMILY: Family =
    Family { name: "gemma4_unified", class: "Gemma4Unified", gguf: None, blueprint, ..FAMILY };

const EMBEDDING_DIM: &str = "hidden_size_per_layer_input";
const FFN_NORM: Role = Role::new("pre_feedforward_layernorm", "ffn_norm");
const FFN_POST_NORM: Role = Role::new("post_feedforward_layernorm", "post_ffw_norm");
const EXPERTS_NORM: Role = Role::new("pre_feedforward_layernorm_2", "pre_ffw_norm_2");
/// For the experts' sum, and for the dense FFN beside them.
const BRANCH_NORMS: [Role; 2] = [
    Role::new("post_feedforward_layernorm_2", "post_ffw_norm_2"),
    Role::new("post_feedforward_layernorm_1", "post_ffw_norm_1"),
];
const NAMES: MixtureNames =
    MixtureNames { block: "", router: "router.proj", ..MixtureNames::STACKED };

/// How one layer's heads differ from the config's.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct HeadChanges {
    head_dim: Option<usize>,
    num_key_value_heads: Option<usize>,
}

fn own_keys(gguf: &Gguf, config: &Settings) -> Result<Value> {
    let (keys, layers) = (Keys::of(gguf)?, gguf_keys::layer_indices(config)?.len());
    let list = |key| keys.by_layer(key, layers)?.ok_or_else(|| gguf.metadata.lacks(key));
    let (is_windowed, neurons) =
        (list("attention.sliding_window_pattern")?, list("feed_forward_length")?);
    let global_dim = config.find::<usize>("head_dim")?;
    let changes = is_windowed.iter().zip(list("attention.head_count_kv")?).enumerate().map(
        |(index, (&flag, count))| {
            (
                index.to_string(),
                json!({"head_dim": global_dim.filter(|_| flag == 0), "num_key_value_heads": count}),
            )
        },
    );
    let first_global = is_windowed.iter().position(|&flag| flag == 0).unwrap_or(0);
    let has = |name| gguf.has(&format!("blk.{first_global}.{name}.weight"));
    let global_rope =
        rope::parameters(config).with_default("rope_theta", config.get::<f64>("rope_theta")?);
    Ok(json!({
        "layer_types": windows::layer_type_names(&is_windowed),
        "per_layer_config": serde_json::Map::from_iter(changes),
        "head_dim": keys.integer("attention.key_length_swa")?,
        "attention_k_eq_v": !(has("attn_v") || has("attn_qkv")),
        "num_kv_shared_layers": keys.integer("attention.shared_kv_layers")?,
        "intermediate_size": neurons.first(),
        "use_double_wide_mlp": neurons.first() != neurons.last(),
        EMBEDDING_DIM: keys.integer("embedding_length_per_layer_input")?.unwrap_or(0),
        "final_logit_softcapping": keys.real("final_logit_softcapping")?,
        "enable_moe_block": has("ffn_gate_inp"),
        "num_experts": config.find::<usize>("num_local_experts")?,
        "top_k_experts": config.find::<usize>("num_experts_per_tok")?,
        "rope_parameters": {
            "full_attention": global_rope.whole::<Value>()?,
            "sliding_attention": {"rope_theta": keys.real("rope.freq_base_swa")?.unwrap_or(10_000.0)},
        },
    }))
}

fn blueprint(config: &Settings, root: &Scope) -> Result<Blueprint> {
    require(config, &[("attention_bias", false)])?;
    if config.or("use_bidirectional_attention", String::new())? == "all" {
        return Err(Error::Unsupported("its attention is not causal".into()));
    }
    let activation = config.or("hidden_activation", String::from("gelu_pytorch_tanh"))?;
    if activation != "gelu_pytorch_tanh" {
        return Err(Error::Unsupported(format!(
            "its activation is {activation:?}, not gelu_pytorch_tanh"
        )));
    }
    let config = &config.with_defaults(json!({
        "head_dim": 256,
        "tie_word_embeddings": true,
        "max_position_embeddings": 131_072,
        "sliding_window": 512,
        EMBEDDING_DIM: 0,
        "num_kv_shared_layers": 0,
        "rope_parameters": {
            "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
            "sliding_attention": {"rope_theta": 10_000.0},
        },
    }));
    let usual = decoder::architecture(config, ActivationFunction::Geglu)?;
    let has_experts = config.or("enable_moe_block", false)?;
    let shape = Architecture {
        active_experts: if has_experts { config.get("top_k_experts")? } else { 1 },
        embedding_scale: (usual.hidden as f32).sqrt(),
        attention_scale: 1.0,
        logit_cap: config.find("final_logit_softcapping")?,
        ..usual
    };
    let neurons = config.size("intermediate_size", 1..=decoder::MAX_NEURONS / 2)?;
    let size = match has_experts {
        true => FfnSize {
            experts: config.get("num_experts")?,
            neurons: match config.find("expert_intermediate_size")? {
                Some(neurons) => neurons,
                None => config.get("moe_intermediate_size")?,
            },
        },
        false => FfnSize::dense(neurons),
    };
    let layers = decoder::layer_count(config, &shape, size)?;
    let layers_with_keys = layers - config.size("num_kv_shared_layers", 0..=layers - 1)?;
    let late_neurons = if config.or("use_double_wide_mlp", false)? { 2 * neurons } else { neurons };
    let dense = |index, layer: &Scope| {
        ffn::gated(
            layer,
            shape.hidden,
            if index < layers_with_keys { neurons } else { late_neurons },
        )
    };
    let mut blueprint = decoder::without_rope(config, root, shape, size, dense)?;
    for (layer, scope) in decoder::layers(&mut blueprint, root) {
        let norm = |role| scope.weights(role, &[shape.hidden]);
        layer.mixer_post_norm = Some(norm(decoder::POST_ATTENTION_NORM));
        layer.ffn_norm = Some(norm(FFN_NORM).into());
        if has_experts {
            add_experts(layer, &scope, shape.hidden, size);
        }
        layer.ffn.post_norm = Some(norm(FFN_POST_NORM));
        let scalar = Role::new("layer_scalar", "layer_output_scale.weight");
        let is_stored = !scope.is_gguf() || scope.has(scalar.gguf);
        layer.output_scale = is_stored.then(|| scope.tensor(scalar, &[1]));
    }
    set_attention(&mut blueprint, config, root, layers_with_keys)?;
    add_layer_embeddings(&mut blueprint, config, root)?;
    Ok(blueprint)
}

/// Makes the layer's dense FFN the shared expert of a mixture.
fn add_experts(layer: &mut Layer, scope: &Scope, hidden: usize, size: FfnSize) {
    let norm = |role| scope.module(role, &[hidden], false);
    let mixture = Mixture { names: NAMES, size, early: false, mixing: Mixing::Softmax };
    let Ffn { experts: dense, .. } = std::mem::replace(&mut layer.ffn, mixture.ffn(scope, hidden));
    for expert in dense {
        let own_norm = layer.ffn_norm.replace(norm(EXPERTS_NORM));
        layer.ffn.add_shared(
            expert,
            Shared { norm: own_norm, gate: None, post_norms: Some(BRANCH_NORMS.map(norm)) },
        );
    }
    if let Some(router) = &mut layer.ffn.router {
        let gains = scope.tensor(Role::new("router.scale", "ffn_gate_inp.scale"), &[hidden]);
        router.norm = Some(gains.with_values(Values::Times((hidden as f32).sqrt().recip())));
        let scales = Role::new("router.per_expert_scale", "ffn_down_exps.scale");
        router.scales = Some(scope.tensor(scales, &[size.experts]));
    }
}

/// The layers from `layers_with_keys` on use the cache of the last one of their type before that.
fn set_attention(
    blueprint: &mut Blueprint,
    config: &Settings,
    root: &Scope,
    layers_with_keys: usize,
) -> Result<()> {
    let (mut shape, layers) = (blueprint.architecture, blueprint.layers.len());
    let mut types = windows::layer_types(config, layers, 6)?;
    types[layers - 1] = LayerType::Full;
    let keys_are_values = config.or("attention_k_eq_v", false)?;
    let global = HeadChanges {
        head_dim: Some(config.or("global_head_dim", 512)?),
        num_key_value_heads: config.find("num_global_key_value_heads")?.filter(|_| keys_are_values),
    };
    let by_layer: Option<BTreeMap<String, HeadChanges>> = config.find("per_layer_config")?;
    let by_layer = by_layer.map(|all| {
        BTreeMap::from_iter(all.into_iter().map(|(index, own)| (index.parse::<usize>().ok(), own)))
    });

    for (index, &layer_type) in types.iter().enumerate() {
        let (scope, is_global) = (decoder::layer_scope(root, index), layer_type == LayerType::Full);
        let changes = by_layer
            .as_ref()
            .map_or(is_global.then_some(global), |all| all.get(&Some(index)).copied());
        let HeadChanges { head_dim, num_key_value_heads } = changes.unwrap_or_default();
        let heads = Heads {
            queries: shape.heads,
            keys: num_key_value_heads.unwrap_or(shape.kv_heads),
            dim: head_dim.unwrap_or(shape.head_dim),
        };
        heads
            .validate()
            .map_err(|why| config.error(format_args!("describes an impossible model: {why}")))?;
        let earlier = types[..layers_with_keys].iter().rposition(|&other| other == layer_type);
        let source = match () {
            () if index >= layers_with_keys => KvSource::Layer(
                earlier.ok_or_else(|| config.error("has a layer with no KV cache to share"))?,
            ),
            () if is_global && keys_are_values => KvSource::KeyMatrix,
            () => KvSource::Matrices,
        };
        let parameters = config.section("rope_parameters").section(if is_global {
            "full_attention"
        } else {
            "sliding_attention"
        });
        let rope = rope::own(config, &parameters, heads.dim, &mut shape)?;
        let layer = &mut blueprint.layers[index];
        layer.window = windows::stated(config)?.filter(|_| !is_global);
        blueprint.unused.extend(set_heads(layer, &scope, shape.hidden, heads, source, rope));
    }
    Ok(())
}

/// Returns the names of the tensors that a checkpoint may have for this layer, and does not use.
fn set_heads(
    layer: &mut Layer,
    scope: &Scope,
    hidden: usize,
    heads: Heads,
    source: KvSource,
    rope: Rope,
) -> Vec<String> {
    let (matrices, norms) = match source {
        KvSource::Matrices => (3, 2),
        KvSource::KeyMatrix => (2, 2),
        KvSource::Layer(_) => (1, 1),
    };
    layer.input = decoder::qkv(scope, hidden, heads, false);
    layer.head_norms = decoder::HEAD_NORMS.map(|role| scope.weights(role, &[heads.dim])).into();
    layer.output = scope.module(decoder::OUTPUT, &[hidden, heads.query_values()], false);
    let options = format::Attention {
        heads: Some(heads),
        source,
        normalizes_values: true,
        ..Default::default()
    };
    layer.mixer = Mixer::Attention(Attention { options, rope: Some(rope), sinks: None });
    let spare_matrices = layer.input.drain(matrices..).map(|Affine { weights, .. }| weights);
    let spare = spare_matrices.chain(layer.head_norms.drain(norms..));
    // A layer whose keys double as its values has no `v_proj`, and one that is found is an error.
    spare.filter(|_| source != KvSource::KeyMatrix).map(|view| view.tensor).collect()
}

fn add_layer_embeddings(blueprint: &mut Blueprint, config: &Settings, root: &Scope) -> Result<()> {
    let Architecture { hidden, vocabulary, .. } = blueprint.architecture;
    let dim = config.size(EMBEDDING_DIM, 0..=65_536 / blueprint.layers.len())?;
    if dim == 0 {
        return Ok(());
    }
    if config.or("vocab_size_per_layer_input", vocabulary)? != vocabulary {
        return Err(Error::Unsupported(
            "only some of its tokens have embeddings for each layer".into(),
        ));
    }
    let width = blueprint.layers.len() * dim;
    blueprint.layer_embeddings = Some(LayerEmbeddings {
        table: root.weights(
            Role::new("model.embed_tokens_per_layer", "per_layer_token_embd"),
            &[vocabulary, width],
        ),
        projection: root.module(
            Role::new("model.per_layer_model_projection", "per_layer_model_proj"),
            &[width, hidden],
            false,
        ),
        norm: root
            .weights(Role::new("model.per_layer_projection_norm", "per_layer_proj_norm"), &[dim]),
    });
    for (layer, scope) in decoder::layers(blueprint, root) {
        let module = |transformers, gguf, shape: &[usize]| {
            scope.module(Role::new(transformers, gguf), shape, false)
        };
        layer.embedding_gate = Some(EmbeddingGate {
            gate: module("per_layer_input_gate", "inp_gate", &[dim, hidden]),
            output: module("per_layer_projection", "proj", &[hidden, dim]),
            post_norm: module("post_per_layer_input_norm", "post_norm", &[hidden]),
        });
    }
    Ok(())
}
