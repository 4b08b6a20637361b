"""Writes tiny synthetic checkpoints. The same name always gives the same weights."""

import json
from itertools import pairwise

import numpy as np
import numpy_forward
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

CONTROLS = ["<s>", "</s>", "<|turn|>", "<|end|>"]
WORDS = ["the", "sky", "is", "blue", "END", "EN", "ND", "D.", "aa", "aaaa"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
)

# No width is a multiple of 32, and the head size is not hidden_size / heads.
LLAMA = {
    "model_type": "llama",
    "hidden_size": 72,
    "intermediate_size": 200,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 20,
    "vocab_size": 350,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
    "tie_word_embeddings": False,
}
GRANITE = LLAMA | {
    "model_type": "granitemoe",
    "head_dim": 12,
    "num_local_experts": 5,
    "num_experts_per_tok": 3,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
    "tie_word_embeddings": True,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 64}
MIXTRAL = LLAMA | {"model_type": "mixtral", "num_local_experts": 5, "num_experts_per_tok": 2}
LATE_WINDOW = {"use_sliding_window": True, "sliding_window": 30, "max_window_layers": 1}
QWEN3_MOE = LLAMA | {
    "model_type": "qwen3_moe",
    "num_experts": 6,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 100,
    "norm_topk_prob": True,
}
_PLAIN = {key: LLAMA[key] for key in ("hidden_size", "num_hidden_layers", "num_attention_heads")}
_PLAIN |= {"vocab_size": 350, "max_position_embeddings": 512}
OPT = _PLAIN | {"model_type": "opt", "ffn_dim": 200}
FALCON = _PLAIN | {"model_type": "falcon", "ffn_hidden_size": 200, "rope_theta": 500.0}
GROUPED = {"new_decoder_architecture": True, "num_kv_heads": 2, "activation": "relu"}
RECORDED = {
    "llama": LLAMA,
    "llama-tied-mha": LLAMA | {"tie_word_embeddings": True, "num_key_value_heads": 6},
    "llama-llama3-rope": LLAMA | {"rope_scaling": LLAMA3_ROPE},
    "llama-linear-rope": LLAMA
    | {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}},
    "granitemoe": GRANITE,
    "llama-biases": LLAMA | {"attention_bias": True},
    "llama-yarn": LLAMA | {"rope_scaling": YARN},
    "llama-yarn-tuned": LLAMA
    | {
        "rope_scaling": YARN
        | {"beta_fast": 4, "mscale": 0.1, "mscale_all_dim": 1, "truncate": False}
    },
    "mistral": LLAMA | {"model_type": "mistral", "sliding_window": 70},
    "mixtral": MIXTRAL,
    "qwen2": LLAMA | {"model_type": "qwen2", "head_dim": 12, **LATE_WINDOW},
    "qwen3": LLAMA | {"model_type": "qwen3", "tie_word_embeddings": True},
    "qwen3_moe": QWEN3_MOE,
    "qwen3_moe-mixed": QWEN3_MOE | {"norm_topk_prob": False, "mlp_only_layers": [1], **LATE_WINDOW},
    "opt": OPT,
    "falcon": FALCON,
    "falcon-grouped-relu": FALCON | GROUPED | {"bias": True},
    "falcon-serial": FALCON | {"multi_query": False, "parallel_attn": False},
}
# Three KV tiles, of which every eighth position is recorded.
IDS = np.random.RandomState(1).randint(0, 350, 152).tolist()
ROWS = slice(7, None, 8)

# Enough clusters for the cache and the pipeline to matter.
WIDE = {"hidden_size": 256, "num_hidden_layers": 5}
STREAMED = {
    "dense": LLAMA | WIDE | {"intermediate_size": 3000},
    "moe": GRANITE | WIDE | {"intermediate_size": 300, "num_local_experts": 12},
}


def tokenizer(kind):
    """`bytes` is like GPT-2's, with no BOS. `spaces` is like Llama 2's, with one."""
    if kind == "bytes":
        letters, space = sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġ"
    else:
        letters, space = [f"<0x{byte:02X}>" for byte in range(256)], "▁"
        letters += [space, *sorted(set("".join(WORDS)))]
    merges = [(word[:end], word[end]) for word in WORDS for end in range(1, len(word))]
    merges = list(dict.fromkeys(merges + [(space, word) for word in WORDS[:4]]))
    spellings = dict.fromkeys(CONTROLS + letters + [left + right for left, right in merges])
    vocabulary = {spelling: index for index, spelling in enumerate(spellings)}
    result = Tokenizer(models.BPE(vocabulary, merges, byte_fallback=kind != "bytes"))
    result.add_special_tokens(CONTROLS)
    result.add_tokens(["<think>"])
    if kind == "bytes":
        result.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        result.decoder = decoders.ByteLevel()
    else:
        marking = [normalizers.Prepend(space), normalizers.Replace(" ", space)]
        result.normalizer = normalizers.Sequence(marking)
        result.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
        unmarking = [decoders.Replace(space, " "), decoders.ByteFallback(), decoders.Fuse()]
        result.decoder = decoders.Sequence([*unmarking, decoders.Strip(" ", 1, 0)])
    return result


def weights(config):
    """Large enough that attention is sharp, so that a wrong rotation changes the logits."""
    if config["model_type"] in ("opt", "falcon"):
        return _layer_norm_weights(config)
    random = np.random.RandomState(0)
    hidden, neurons, dim = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]

    def matrix(*shape, gain=1.0):
        return random.standard_normal(shape) * gain / shape[-1] ** 0.5

    def gains():
        return random.uniform(0.4, 1.6, hidden)

    tensors = {"model.embed_tokens": matrix(config["vocab_size"], hidden, gain=2.0)}
    for layer in range(config["num_hidden_layers"]):
        parts = {
            "input_layernorm": gains(),
            "self_attn.q_proj": matrix(heads * dim, hidden, gain=1.5),
            "self_attn.k_proj": matrix(kv_heads * dim, hidden),
            "self_attn.v_proj": matrix(kv_heads * dim, hidden),
            "self_attn.o_proj": matrix(hidden, heads * dim),
            "post_attention_layernorm": gains(),
        }
        experts = config.get("num_local_experts") or config.get("moe_num_primary_experts")
        if layout := numpy_forward.LAYOUTS.get(config["model_type"]):
            _, router, (gate, up, down) = layout
            sharpness, gain = (2.0, 0.5) if config["model_type"] == "mixtral" else (5.0, 1.0)
            parts[f"block_sparse_moe.{router}"] = matrix(experts, hidden, gain=sharpness)
            for prefix in (f"block_sparse_moe.experts.{index}" for index in range(experts)):
                parts[f"{prefix}.{gate}"] = matrix(neurons, hidden)
                parts[f"{prefix}.{up}"] = matrix(neurons, hidden)
                parts[f"{prefix}.{down}"] = matrix(hidden, neurons, gain=gain)
        elif config["model_type"] == "qwen3_moe" and layer not in config.get("mlp_only_layers", ()):
            parts["mlp.gate"], size = (
                matrix(config["num_experts"], hidden),
                config["moe_intermediate_size"],
            )
            for prefix in (f"mlp.experts.{index}" for index in range(config["num_experts"])):
                parts |= {f"{prefix}.{name}_proj": matrix(size, hidden) for name in ("gate", "up")}
                parts[f"{prefix}.down_proj"] = matrix(hidden, size)
        elif experts:
            parts["block_sparse_moe.router.layer"] = matrix(experts, hidden, gain=2.0)
            parts["block_sparse_moe.input_linear"] = matrix(experts, 2 * neurons, hidden)
            parts["block_sparse_moe.output_linear"] = matrix(experts, hidden, neurons)
        else:
            parts["mlp.gate_proj"] = matrix(neurons, hidden)
            parts["mlp.up_proj"] = matrix(neurons, hidden)
            parts["mlp.down_proj"] = matrix(hidden, neurons, gain=0.5)
        if config["model_type"].startswith("qwen3"):
            parts |= {f"self_attn.{name}_norm": random.uniform(0.4, 1.6, dim) for name in "qk"}
        biased = (
            "qkvo" if config.get("attention_bias") else "qkv" * (config["model_type"] == "qwen2")
        )
        for module in (f"self_attn.{name}_proj" for name in biased):
            parts[f"{module}.bias"] = random.normal(0, 0.7, len(parts[module]))
        tensors |= {f"model.layers.{layer}.{name}": value for name, value in parts.items()}
    tensors["model.norm"] = gains()
    if not config["tie_word_embeddings"]:
        tensors["lm_head"] = matrix(config["vocab_size"], hidden, gain=2.0)
    return _named(tensors)


def _named(tensors):
    names = {name: name if name.endswith(".bias") else f"{name}.weight" for name in tensors}
    return {names[name]: value.astype(np.float16) for name, value in tensors.items()}


def _layer_norm_weights(config):
    random, hidden, tensors = np.random.RandomState(0), config["hidden_size"], {}
    is_opt, neurons = (
        config["model_type"] == "opt",
        config.get("ffn_dim") or config["ffn_hidden_size"],
    )

    def matrix(name, rows, columns=hidden, gain=1.0, biased=None):
        tensors[name] = random.standard_normal((rows, columns)) * gain / columns**0.5
        if config.get("bias", is_opt) if biased is None else biased:
            tensors[f"{name}.bias"] = random.normal(0, 0.4, rows)

    def norms(*names):
        for name in names:  # The embeddings have a mean, which only a layer norm takes out.
            tensors[name] = random.uniform(0.4, 1.6, hidden)
            tensors[f"{name}.bias"] = random.normal(0, 0.3, hidden)

    table = "model.decoder.embed_tokens" if is_opt else "transformer.word_embeddings"
    matrix(table, config["vocab_size"], gain=4.0, biased=False)
    tensors[table] += 0.2
    norms("model.decoder.final_layer_norm" if is_opt else "transformer.ln_f")
    if is_opt:
        rows = config["max_position_embeddings"] + 2
        matrix("model.decoder.embed_positions", rows, gain=4.0, biased=False)
    for layer in range(config["num_hidden_layers"]):
        if is_opt:
            own = f"model.decoder.layers.{layer}"
            norms(f"{own}.self_attn_layer_norm", f"{own}.final_layer_norm")
            for name in ("q", "k", "v", "out"):
                matrix(f"{own}.self_attn.{name}_proj", hidden, gain=1.5 if name == "q" else 1)
            matrix(f"{own}.fc1", neurons)
            matrix(f"{own}.fc2", hidden, neurons)
            continue
        own, heads = f"transformer.h.{layer}", config["num_attention_heads"]
        names = ["input_layernorm", "post_attention_layernorm"][
            : 2 - config.get("parallel_attn", True)
        ]
        names = ["ln_attn", "ln_mlp"] if config.get("new_decoder_architecture") else names
        norms(*(f"{own}.{name}" for name in names))
        kv_heads = config.get("num_kv_heads", 1 if config.get("multi_query", True) else heads)
        matrix(
            f"{own}.self_attention.query_key_value",
            hidden + 2 * kv_heads * hidden // heads,
            gain=1.3,
        )
        matrix(f"{own}.self_attention.dense", hidden)
        matrix(f"{own}.mlp.dense_h_to_4h", neurons)
        matrix(f"{own}.mlp.dense_4h_to_h", hidden, neurons)
    return _named(tensors)


def write(folder, config=LLAMA, *, tensors=None, kind="bytes", template=TEMPLATE, generation=None):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors or weights(config), folder / "model.safetensors", {"format": "pt"})
    tokenizer(kind).save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "</s>", "chat_template": template}
    files = {
        "config.json": config,
        "tokenizer_config.json": settings | ({"bos_token": "<s>"} if kind == "spaces" else {}),
        "generation_config.json": generation or {},
    }
    for name, values in files.items():
        (folder / name).write_text(json.dumps(values))
    return folder


def write_scripted(folder, script, *, config=None, kind="bytes", **options):
    """A model that follows each token of `script` with the next, whatever came before."""
    config = LLAMA | {"hidden_size": 350, "num_hidden_layers": 1} | (config or {})
    tensors = {name: value * ("norm" in name) for name, value in weights(config).items()}
    tensors["model.embed_tokens.weight"] = np.eye(350, dtype=np.float16)
    ids = [t if isinstance(t, int) else tokenizer(kind).token_to_id(t) for t in script]
    assert None not in ids
    assert len(set(ids[:-1])) == len(ids) - 1
    for current, following in pairwise(ids):
        tensors["lm_head.weight"][following, current] = 10
    return write(folder, config, tensors=tensors, kind=kind, **options)


def write_synthetic(folder, model):
    """A sparse model from the benchmarks' generator."""
    model.write(folder)
    tokenizer("bytes").save(str(folder / "tokenizer.json"))
    return folder
